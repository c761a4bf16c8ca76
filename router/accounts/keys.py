"""API keys in the database. Keys are long and random, so an unsalted hash protects them."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import Connection, Select, insert, select, update

from router.accounts.quotas import NO_QUOTA, Quota, columns_of, pop_quota
from router.settings import Settings
from router.store.tables import keys, keys_revision

ID_PATTERN = re.compile(r"[0-9a-f]{12}")
KEY_PATTERN = re.compile(rf"baton_({ID_PATTERN.pattern})_[0-9a-f]{{48}}")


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

    def status(self, now: float) -> Literal["active", "expired", "revoked"]:
        if self.revoked:
            return "revoked"
        return "expired" if self.expires and self.expires <= now else "active"


def is_open(settings: Settings, all_keys: list[Key]) -> bool:
    """Revoking keys opens a cluster only if its operator asked for that, and expiry never does."""
    if settings.is_open:
        return all(key.revoked for key in all_keys)
    return settings.is_loopback and not all_keys


def new_secret() -> str:
    return f"baton_{secrets.token_hex(6)}_{secrets.token_hex(24)}"


def id_of(secret: str) -> str | None:
    """Returns None if the text is not a Baton key."""
    return found[1] if (found := KEY_PATTERN.fullmatch(secret)) else None


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def create_key(
    connection: Connection,
    account: str,
    now: float,
    name: str = "",
    is_admin: bool = False,
    **fields: Any,
) -> str:
    """Returns the secret, of which only a hash is stored. `fields` are those of `Key`."""
    secret = new_secret()
    key = Key(str(id_of(secret)), digest_of(secret), account, name, is_admin, now, **fields)
    bump_revision(connection)
    connection.execute(insert(keys).values(_row_of(key)))
    return secret


def save_key(connection: Connection, key: Key) -> None:
    bump_revision(connection)
    connection.execute(update(keys).filter_by(id=key.id).values(_row_of(key)))


def revoke_key(connection: Connection, key: str, now: float) -> None:
    """Leaves its batches to the routers. `router.batch.revocation.revoke` cancels them at once."""
    bump_revision(connection)
    active = (keys.c.id == key) & keys.c.revoked.is_(None)
    connection.execute(update(keys).where(active).values(revoked=now))


def revoked_among(connection: Connection, ids: Iterable[str]) -> set[str]:
    if not (given := set(filter(None, ids))):  # callers of an open cluster have no key
        return set()
    found = select(keys.c.id).where(keys.c.id.in_(given), keys.c.revoked.is_not(None))
    return set(connection.scalars(found))


def list_keys(connection: Connection, account: str | None = None) -> list[Key]:
    """Returns the keys of one account or of all, including revoked ones, oldest first."""
    found = select(keys).order_by(keys.c.created)
    return _read(connection, found.filter_by(account=account) if account else found)


def find_key(connection: Connection, key_id: str) -> Key | None:
    if not ID_PATTERN.fullmatch(key_id):  # PostgreSQL fails on some text
        return None
    return next(iter(_read(connection, select(keys).filter_by(id=key_id))), None)


def keys_revision_of(connection: Connection) -> int:
    return connection.execute(select(keys_revision.c.number)).scalar_one()


def keys_since(connection: Connection, revision: int | None) -> tuple[int, list[Key]] | None:
    """Returns the current revision and all keys, or None if `revision` is still current."""
    current = keys_revision_of(connection)
    return None if current == revision else (current, list_keys(connection))


def lock_keys(connection: Connection) -> None:
    """Until the transaction ends, no other can change a key or an account."""
    connection.execute(select(keys_revision).with_for_update())


def bump_revision(connection: Connection) -> None:
    """Makes routers reload the keys and the accounts' quotas."""
    connection.execute(update(keys_revision).values(number=keys_revision.c.number + 1))


def _read(connection: Connection, query: Select) -> list[Key]:
    rows = map(dict, connection.execute(query).mappings())
    return [Key(quota=pop_quota(row), **row) for row in rows]


def _row_of(key: Key) -> dict[str, Any]:
    row = dict(vars(key))
    return columns_of(row.pop("quota")) | row
