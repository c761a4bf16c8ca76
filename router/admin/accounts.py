"""Describes and changes accounts' limits and budgets. Any valid name is an account."""

from collections import Counter
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, delete, insert

from router.accounts.budgets import BudgetStatus, budget_status
from router.accounts.keys import bump_revision, list_keys
from router.accounts.quotas import NO_QUOTA, Budget, Quota, Quotas, account_quotas, columns_of
from router.accounts.report import dollars
from router.admin.actors import Actor
from router.admin.audit import record
from router.request import Caller
from router.settings import MAX_COUNT, Settings
from router.store.tables import accounts

_Rate = Annotated[int, Meta(ge=0, le=MAX_COUNT, description="0 is no limit.")]


class QuotaChanges(Struct, kw_only=True, forbid_unknown_fields=True):
    """Null clears a field. An account then has the cluster file's rate."""

    requests_per_minute: _Rate | UnsetType | None = UNSET
    tokens_per_minute: _Rate | UnsetType | None = UNSET
    budget: Budget | UnsetType | None = UNSET

    def applied_to(self, quota: Quota) -> Quota:
        given = {name: getattr(self, name) for name in Quota.__struct_fields__}
        return replace(quota, **{name: new for name, new in given.items() if new is not UNSET})


class EffectiveLimits(Struct):
    """An admin's rates, or else the cluster file's. 0 is no limit."""

    requests_per_minute: int
    tokens_per_minute: int


class AccountDescription(Struct, kw_only=True):
    name: str
    requests_per_minute: int | None
    tokens_per_minute: int | None
    budget: BudgetStatus | None
    effective: EffectiveLimits
    active_keys: int


class AccountList(Struct):
    accounts: list[AccountDescription]


def quota_state(quota: Quota) -> dict[str, Any]:
    """For the audit log."""
    own = quota.budget
    return asdict(quota) | {"budget": own and {"amount": dollars(own.amount), "period": own.period}}


def list_accounts(
    connection: Connection, settings: Settings, now: float, only: str | None = None
) -> AccountList:
    """Those that have a key, a quota or an entry in the cluster file, or else `only`."""
    keys, own = list_keys(connection, only), account_quotas(connection)
    active = Counter(key.account for key in keys if key.status(now) == "active")
    in_use = {key.account for key in keys} or {Caller().account}
    quotas = Quotas(settings)
    quotas.load(own, {})

    def describe(name: str) -> AccountDescription:
        quota, effective = own.get(name, NO_QUOTA), quotas.of_account(name)
        budget = quota.budget
        return AccountDescription(
            name=name,
            requests_per_minute=quota.requests_per_minute,
            tokens_per_minute=quota.tokens_per_minute,
            budget=budget_status(connection, name, None, budget, now) if budget else None,
            effective=EffectiveLimits(
                effective.requests_per_minute or 0, effective.tokens_per_minute or 0
            ),
            active_keys=active[name],
        )

    names = [only] if only else sorted({*in_use, *own, *settings.account_limits})
    return AccountList(list(map(describe, names)))


def get_account(
    connection: Connection, name: str, settings: Settings, now: float
) -> AccountDescription:
    return list_accounts(connection, settings, now, name).accounts[0]


def change_account(
    connection: Connection,
    actor: Actor,
    name: str,
    changes: QuotaChanges,
    settings: Settings,
    now: float,
) -> AccountDescription:
    who, old = actor.admit(connection, now), account_quotas(connection).get(name, NO_QUOTA)
    new = changes.applied_to(old)
    bump_revision(connection)
    connection.execute(delete(accounts).filter_by(name=name))
    if new != NO_QUOTA:
        connection.execute(insert(accounts).values(name=name, **columns_of(new)))
    record(connection, who, "account.change", quota_state(old), quota_state(new), now, account=name)
    return get_account(connection, name, settings, now)
