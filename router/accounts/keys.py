"""API keys in the database. Keys are long and random, so an unsalted hash protects them."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import Connection, insert, select, update

from router.accounts.quotas import NO_QUOTA, Quota, columns_of, pop_quota
from router.store.tables import keys, keys_revision

_KEY_PATTERN = re.compile(r"baton_([0-9a-f]{12})_[0-9a-f]{48}")


@dataclass(frozen=True)
class Key:
    id: str
    digest: bytes
    account: str
    name: str
    is_admin: bool
    created: float
    revoked: float | None = None
    is_read_only: bool = False
    expires: float | None = None
    quota: Quota = NO_QUOTA


def new_secret() -> str:
    return f"baton_{secrets.token_hex(6)}_{secrets.token_hex(24)}"


def id_of(secret: str) -> str | None:
    """Returns None if the text is not a Baton key."""
    return found[1] if (found := _KEY_PATTERN.fullmatch(secret)) else None


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def create_key(
    connection: Connection, account: str, now: float, name: str = "", is_admin: bool = False
) -> str:
    """Returns the secret. Only its hash is stored, so it cannot be recovered later."""
    secret = new_secret()
    key = Key(str(id_of(secret)), digest_of(secret), account, name, is_admin, now)
    _bump(connection)
    row = dict(vars(key))
    connection.execute(insert(keys).values(columns_of(row.pop("quota")) | row))
    return secret


def revoke_key(connection: Connection, key: str, now: float) -> None:
    """Leaves its batches to the routers. `router.batch.revocation.revoke` cancels them at once."""
    _bump(connection)
    active = (keys.c.id == key) & keys.c.revoked.is_(None)
    connection.execute(update(keys).where(active).values(revoked=now))


def revoked_among(connection: Connection, ids: Iterable[str]) -> set[str]:
    if not (given := set(filter(None, ids))):  # callers of an open cluster have no key
        return set()
    found = select(keys.c.id).where(keys.c.id.in_(given), keys.c.revoked.is_not(None))
    return set(connection.scalars(found))


def list_keys(connection: Connection) -> list[Key]:
    """Returns all keys, including revoked ones, oldest first."""
    rows = map(dict, connection.execute(select(keys).order_by(keys.c.created)).mappings())
    return [Key(quota=pop_quota(row), **row) for row in rows]


def keys_revision_of(connection: Connection) -> int:
    return connection.execute(select(keys_revision.c.number)).scalar_one()


def keys_since(connection: Connection, revision: int | None) -> tuple[int, list[Key]] | None:
    """Returns the current revision and all keys, or None if `revision` is still current."""
    current = keys_revision_of(connection)
    return None if current == revision else (current, list_keys(connection))


def _bump(connection: Connection) -> None:
    connection.execute(update(keys_revision).values(number=keys_revision.c.number + 1))
