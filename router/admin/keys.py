"""Creates, describes, changes and revokes keys."""

import dataclasses
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict
from sqlalchemy import Connection

from baton.specs import AccountName
from router.accounts import keys
from router.accounts.budgets import BudgetStatus, budget_status, key_budget_statuses
from router.accounts.keys import Key
from router.accounts.quotas import NO_QUOTA
from router.admin.accounts import QuotaChanges, quota_state
from router.admin.actors import Actor
from router.admin.audit import Action, record
from router.admin.expiry import read_expiry
from router.batch.controls import lock_queue
from router.batch.outbox import timestamp
from router.batch.revocation import doomed_batches
from router.errors import Problem, RequestError, invalid
from router.request import Caller

_NAME_CHARACTERS = 200


class KeyChanges(QuotaChanges, kw_only=True):
    """Null clears a field. `expires_at` is an RFC 3339 time, a date, or Unix seconds."""

    name: str | UnsetType | None = UNSET
    expires_at: str | float | UnsetType | None = UNSET


class KeyOrder(KeyChanges, kw_only=True):
    """A read-only key changes nothing and runs nothing, even if `admin` is true."""

    account: AccountName | None = None
    admin: bool | None = None
    read_only: bool | None = None


class KeyDescription(Struct, kw_only=True):
    id: str
    account: str
    name: str
    admin: bool
    read_only: bool
    created_at: str
    expires_at: str | None
    revoked_at: str | None
    status: Literal["active", "expired", "revoked"]
    requests_per_minute: int | None
    tokens_per_minute: int | None
    budget: BudgetStatus | None


class CreatedKey(KeyDescription, kw_only=True):
    """`key` is the secret, which cannot be shown again."""

    key: str


class RevokedKey(KeyDescription, kw_only=True):
    cancelled_batches: int


class KeyList(Struct):
    keys: list[KeyDescription]


def list_keys(connection: Connection, account: str | None, now: float) -> KeyList:
    found = keys.list_keys(connection, account)
    budgets = {key.id: key.quota.budget for key in found if key.quota.budget}
    statuses = key_budget_statuses(connection, budgets, account, now)
    return KeyList([_with_budget(key, statuses.get(key.id), now) for key in found])


def get_key(connection: Connection, key_id: str, now: float) -> KeyDescription:
    return _describe(connection, _find(connection, key_id), now)


def create_key(connection: Connection, actor: Actor, order: KeyOrder, now: float) -> CreatedKey:
    who = actor.admit(connection, now)
    secret = keys.create_key(
        connection,
        order.account or Caller().account,
        now,
        is_admin=bool(order.admin and not order.read_only),
        is_read_only=bool(order.read_only),
        quota=order.applied_to(NO_QUOTA),
        **_name_and_expiry(order, now),
    )
    key = _find(connection, str(keys.id_of(secret)))
    _record(connection, who, "key.create", None, key, now)
    return CreatedKey(**asdict(_describe(connection, key, now)), key=secret)


def change_key(
    connection: Connection, actor: Actor, key_id: str, changes: KeyChanges, now: float
) -> KeyDescription:
    who, old = actor.admit(connection, now), _find(connection, key_id)
    if old.revoked:
        raise RequestError(Problem.INVALID, f"The key {old.id} is revoked, which is final.")
    quota = changes.applied_to(old.quota)
    new = dataclasses.replace(old, quota=quota, **_name_and_expiry(changes, now))
    keys.save_key(connection, new)
    _record(connection, who, "key.change", old, new, now)
    return _describe(connection, new, now)


def revoke_key(connection: Connection, actor: Actor, key_id: str, now: float) -> RevokedKey:
    """Counts its unfinished batches, for `router.batch.revocation` to cancel afterwards."""
    lock_queue(connection)  # so a submit is either among those counted, or sees the revocation
    who, old = actor.admit(connection, now), _find(connection, key_id)
    keys.revoke_key(connection, key_id, now)
    new = _find(connection, key_id)
    _record(connection, who, "key.revoke", old, new, now)
    batches = len(doomed_batches(connection, key_id))
    return RevokedKey(**asdict(_describe(connection, new, now)), cancelled_batches=batches)


def _find(connection: Connection, key_id: str) -> Key:
    if key := keys.find_key(connection, key_id):
        return key
    # The text is not repeated, since it may be a secret.
    message = "There is no such key. `baton keys list` and GET /admin/keys give the keys' ids."
    raise RequestError(Problem.NO_SUCH_KEY, message)


def _name_and_expiry(changes: KeyChanges, now: float) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if changes.name is not UNSET:
        fields["name"] = name = changes.name or ""
        if len(name) > _NAME_CHARACTERS or not name.isprintable():
            raise invalid("name", f"it should be one line of up to {_NAME_CHARACTERS} characters")
        if keys.KEY_PATTERN.search(name):
            raise invalid("name", "it holds an API key, which lists and the audit log would show")
    if changes.expires_at is not UNSET:
        fields["expires"] = read_expiry(changes.expires_at, now)
    return fields


def _record(
    connection: Connection, who: str, action: Action, old: Key | None, new: Key, now: float
) -> None:
    before, after = old and _state(old), _state(new)
    record(connection, who, action, before, after, now, account=new.account, key=new.id)


def _state(key: Key) -> dict[str, Any]:
    """What admins have set, without anything that time or usage changes."""
    return {
        "name": key.name,
        "admin": key.is_admin,
        "read_only": key.is_read_only,
        "expires_at": key.expires and timestamp(key.expires),
        "revoked_at": key.revoked and timestamp(key.revoked),
    } | quota_state(key.quota)


def _describe(connection: Connection, key: Key, now: float) -> KeyDescription:
    budget = key.quota.budget
    status = budget_status(connection, key.account, key.id, budget, now) if budget else None
    return _with_budget(key, status, now)


def _with_budget(key: Key, budget: BudgetStatus | None, now: float) -> KeyDescription:
    state: dict[str, Any] = _state(key) | {"budget": budget}
    return KeyDescription(
        id=key.id,
        account=key.account,
        created_at=timestamp(key.created),
        status=key.status(now),
        **state,
    )
