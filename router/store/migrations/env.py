"""Alembic runs this, inside the transaction that `router.store.migrate` has begun."""

from alembic import context

context.configure(**context.config.attributes)
context.run_migrations()
