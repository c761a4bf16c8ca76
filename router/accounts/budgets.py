"""Budgets: refuses new work once an account or a key has spent its money for the day or month.

What was spent is read from the usage tables for every request, so all routers agree on it. A reply
ends only once its usage is in them, so only the requests in flight can overshoot a budget.
"""

import asyncio
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import Connection, func, select, tuple_

from router.accounts.ledger import Ledger
from router.accounts.quotas import Budget, Quotas
from router.accounts.report import cost_of, dollars
from router.errors import Problem, RequestError
from router.request import Caller
from router.store.database import Database, Unavailable
from router.store.tables import PRICES, TOKENS, daily_key_usage, daily_usage, keys

_SETTLE_SECONDS = 5  # the longest that a slow database delays a reply's end


class BudgetStatus(Struct):
    """Amounts are USD, as strings because a JSON number would be rounded."""

    amount: str
    period: Literal["day", "month"]
    spent: str
    resets_at: datetime


class Budgets:
    def __init__(self, database: Database, quotas: Quotas, ledger: Ledger) -> None:
        self._database, self._quotas, self._ledger = database, quotas, ledger

    def covers(self, caller: Caller) -> bool:
        return any(quota.budget for quota in self._quotas.of(caller).values())

    async def statuses(self, caller: Caller) -> dict[str | None, BudgetStatus]:
        """The status of each budget, under the key's id, or under None for the account's."""
        if not self.covers(caller):
            return {}
        await self.settle(caller.account)
        return await self._read(caller)

    async def check(self, caller: Caller) -> None:
        """Also refuses if usage cannot be read or written, since nothing would then bound it."""
        if not self.covers(caller):
            return
        await self._ledger.flush(caller.account)  # such as of a request whose client has just left
        statuses = (await self._read(caller)).items()
        used_up = [(k, own) for k, own in statuses if Decimal(own.spent) >= Decimal(own.amount)]
        if not used_up:
            return
        key, status = max(used_up, key=lambda pair: pair[1].resets_at)
        spent, amount = (re.sub(r"(\.\d)$", r"\g<1>0", n) for n in (status.spent, status.amount))
        message = (
            f"{caller.title(key)} has spent ${spent} of its budget of ${amount} a "
            f"{status.period}. It starts again on {status.resets_at:%F} (UTC), or an admin can "
            "raise it."
        )
        seconds = max(math.ceil(status.resets_at.timestamp() - time.time()), 1)
        raise RequestError(Problem.OVER_BUDGET, message, retry_after=seconds)

    async def settle(self, account: str) -> None:
        """Writes the account's usage. If that fails, the ledger retries, and `check` refuses."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_SETTLE_SECONDS):
                await self._ledger.flush(account)

    async def _read(self, caller: Caller) -> dict[str | None, BudgetStatus]:
        budgets = {key: own.budget for key, own in self._quotas.of(caller).items() if own.budget}

        def read(connection: Connection) -> dict[str | None, BudgetStatus]:
            account, now = caller.account, time.time()
            return {k: budget_status(connection, account, k, b, now) for k, b in budgets.items()}

        return await self._database.read(read)


def budget_status(
    connection: Connection, account: str, key: str | None, budget: Budget, now: float
) -> BudgetStatus:
    """`key` is None for an account's budget. All of the period counts, even before it was set."""
    start, end = _span(budget.period, now)
    own = select(daily_key_usage).filter_by(key=key) if key else select(daily_usage)
    day = own.selected_columns.day
    rows = connection.execute(
        own.filter_by(account=account).where(day >= str(start.date()), day < str(end.date()))
    )
    return _status(budget, rows, end)


def key_budget_statuses(
    connection: Connection, budgets: dict[str, Budget], account: str | None, now: float
) -> dict[str, BudgetStatus]:
    """By key id, for all keys or all of an account's, with one query for each kind of period."""
    statuses: dict[str, BudgetStatus] = {}
    usage = daily_key_usage.c
    groups = usage["key", *PRICES]
    sums = select(*groups, *(func.sum(usage[n]).label(n) for n in TOKENS)).group_by(*groups)
    owners = select(keys.c.account, keys.c.id)
    owners = owners.filter_by(account=account) if account else owners
    for period in {budget.period for budget in budgets.values()}:
        (start, end), rows = _span(period, now), defaultdict(list)
        own = tuple_(usage.account, usage["key"]).in_(owners.filter_by(budget_period=period))
        days = usage.day >= str(start.date()), usage.day < str(end.date())
        for row in connection.execute(sums.where(own, *days)):
            rows[row.key].append(row)
        statuses |= {k: _status(b, rows[k], end) for k, b in budgets.items() if b.period == period}
    return statuses


def _span(period: str, now: float) -> tuple[datetime, datetime]:
    start = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if period == "day":
        return start, start + timedelta(days=1)
    start = start.replace(day=1)
    return start, (start + timedelta(days=31)).replace(day=1)


def _status(budget: Budget, rows: Iterable[Any], end: datetime) -> BudgetStatus:
    spent, _ = cost_of(rows)
    return BudgetStatus(dollars(budget.amount), budget.period, dollars(spent), end)
