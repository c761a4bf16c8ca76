"""The audit log: who changed what, and when. Its rows are never changed or deleted."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from sqlalchemy import Connection, func, insert, select

from baton.specs import AccountName
from router.batch.outbox import timestamp
from router.store.tables import audit

Action = Literal[
    "key.create", "key.change", "key.revoke", "account.change", "queue.change", "batch.cancel"
]
DEFAULT_PAGE, MAX_PAGE, MAX_ID = 100, 1000, 2**53


class AuditQuery(Struct):
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = DEFAULT_PAGE
    before: Annotated[int, Meta(ge=1, le=MAX_ID, description="A change's id.")] | None = None
    account: AccountName | None = None


class Change(Struct):
    """`account` and `key_id` are those that were changed. `before` is null for a new key."""

    id: int
    time: str
    actor: str
    action: Action
    account: str | None
    key_id: str | None
    before: dict[str, Any] | None
    after: dict[str, Any]


class AuditPage(Struct):
    changes: list[Change]
    has_more: bool


def record(
    connection: Connection,
    actor: str,
    action: Action,
    before: object,
    after: object,
    now: float,
    *,
    account: str | None = None,
    key: str | None = None,
) -> None:
    """Skips what changed nothing. `Actor.admit`'s lock makes ids follow the order of commits."""
    if before == after:
        return
    last = connection.scalar(select(func.max(audit.c.id))) or 0
    row = {"id": last + 1, "time": now, "actor": actor, "action": action, "account": account}
    old, new = (msgspec.json.encode(state).decode() for state in (before, after))
    connection.execute(insert(audit).values(**row, key=key, before=old, after=new))


def read_audit(connection: Connection, query: AuditQuery) -> AuditPage:
    """Newest first."""
    found = select(audit).order_by(audit.c.id.desc()).limit(query.limit + 1)
    if query.before:
        found = found.where(audit.c.id < query.before)
    if query.account:
        found = found.where(audit.c.account == query.account)
    changes = [
        Change(
            *(row.id, timestamp(row.time), row.actor, row.action, row.account, row.key),
            before=msgspec.json.decode(row.before),
            after=msgspec.json.decode(row.after),
        )
        for row in connection.execute(found)
    ]
    return AuditPage(changes[: query.limit], len(changes) > query.limit)
