"""Quotas: the rate limits and the budget of an account or of a key. A request must fit both's."""

from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import Connection, select

from router.request import Caller
from router.settings import Limits, Settings
from router.store.tables import accounts

_MAX_DOLLARS = 10**12


class Budget(Struct, frozen=True, forbid_unknown_fields=True):
    """USD for each calendar day or month, in UTC."""

    amount: Decimal
    period: Literal["day", "month"]

    def __post_init__(self) -> None:
        amount = self.amount
        if not (amount.is_finite() and 0 <= amount <= _MAX_DOLLARS and amount == round(amount, 12)):
            raise ValueError("`amount` should be from 0 to a trillion, with up to 12 decimals")


class Quota(Limits, frozen=True, kw_only=True):
    """A rate of 0 is no limit. None is none for a key, and the cluster file's for an account."""

    budget: Budget | None = None


NO_QUOTA = Quota()


class Quotas:
    """A router's copy of all quotas, which is reloaded together with the keys."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._accounts: dict[str, Quota] = {}
        self._keys: dict[str, Quota] = {}

    def load(self, by_account: dict[str, Quota], by_key: dict[str, Quota]) -> None:
        self._accounts, self._keys = by_account, by_key

    def of(self, caller: Caller) -> dict[str | None, Quota]:
        """The account's quota under None, and the key's under its id."""
        own = self._keys.get(caller.key)
        return {None: self.of_account(caller.account)} | ({caller.key: own} if own else {})

    def of_account(self, account: str) -> Quota:
        """A rate that an admin set comes before the cluster file's, for the account or for all."""
        own, settings = self._accounts.get(account, NO_QUOTA), self._settings
        layers = own, settings.account_limits.get(account, NO_QUOTA), settings.limits
        rates = {
            name: next((rate for each in layers if (rate := getattr(each, name)) is not None), 0)
            for name in Limits.__struct_fields__
        }
        return Quota(**rates, budget=own.budget)


def account_quotas(connection: Connection) -> dict[str, Quota]:
    rows = map(dict, connection.execute(select(accounts)).mappings())
    return {row["name"]: pop_quota(row) for row in rows}


def columns_of(quota: Quota) -> dict[str, Any]:
    rates, budget = {name: getattr(quota, name) for name in Limits.__struct_fields__}, quota.budget
    amount, period = (f"{budget.amount.normalize():f}", budget.period) if budget else (None, None)
    return rates | {"budget": amount, "budget_period": period}


def pop_quota(row: dict[str, Any]) -> Quota:
    """Removes the quota's columns from a row of `keys` or `accounts`."""
    amount, period = row.pop("budget"), row.pop("budget_period")
    rates = {name: row.pop(name) for name in Limits.__struct_fields__}
    return Quota(**rates, budget=Budget(Decimal(amount), period) if period else None)
