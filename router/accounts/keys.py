"""API keys in the database. A key is random, so a plain digest hides it well enough."""

import hashlib
import re
import secrets
from dataclasses import dataclass

from sqlalchemy import Connection, insert, select, update

from router.store.tables import keys, keys_revision

_FORM = re.compile(r"baton_([0-9a-f]{12})_[0-9a-f]{48}")


@dataclass(frozen=True)
class Key:
    id: str
    digest: bytes
    account: str
    name: str
    is_admin: bool
    created: float
    revoked: float | None = None


def new_secret() -> str:
    return f"baton_{secrets.token_hex(6)}_{secrets.token_hex(24)}"


def id_of(secret: str) -> str | None:
    """None for text that is no key of Baton's."""
    return found[1] if (found := _FORM.fullmatch(secret)) else None


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def create_key(
    connection: Connection, account: str, now: float, name: str = "", is_admin: bool = False
) -> str:
    """Gives the key itself, which cannot be had again."""
    secret = new_secret()
    key = Key(str(id_of(secret)), digest_of(secret), account, name, is_admin, now)
    _bump(connection)
    connection.execute(insert(keys).values(vars(key)))
    return secret


def revoke_key(connection: Connection, key: str, now: float) -> None:
    _bump(connection)
    in_force = (keys.c.id == key) & keys.c.revoked.is_(None)
    connection.execute(update(keys).where(in_force).values(revoked=now))


def list_keys(connection: Connection) -> list[Key]:
    """Revoked ones too, the oldest first."""
    return [Key(*row) for row in connection.execute(select(keys).order_by(keys.c.created))]


def keys_since(connection: Connection, revision: int | None) -> tuple[int, list[Key]] | None:
    """The revision and all keys, unless nothing has changed since `revision`."""
    current = connection.execute(select(keys_revision.c.number)).scalar_one()
    return None if current == revision else (current, list_keys(connection))


def _bump(connection: Connection) -> None:
    connection.execute(update(keys_revision).values(number=keys_revision.c.number + 1))
