"""Budgets: refuses new work once an account or a key has spent its money for the day or month.

What was spent is read from the usage tables for every request, so all routers agree on it. A reply
ends only once its usage is in them, so only the requests in flight can overshoot a budget.
"""

import asyncio
import math
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Literal

from msgspec import Struct
from sqlalchemy import Connection, select

from router.accounts.ledger import Ledger
from router.accounts.quotas import Budget, Quotas
from router.accounts.report import cost_of, dollars
from router.errors import Problem, RequestError
from router.request import Caller
from router.store.database import Database, Unavailable
from router.store.tables import daily_key_usage, daily_usage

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
        budgets = {key: own.budget for key, own in self._quotas.of(caller).items() if own.budget}
        if not budgets:
            return {}
        await self._ledger.flush(caller.account)  # such as of a request whose client has just left

        def read(connection: Connection) -> dict[str | None, BudgetStatus]:
            account, now = caller.account, time.time()
            return {k: budget_status(connection, account, k, b, now) for k, b in budgets.items()}

        return await self._database.read(read)

    async def check(self, caller: Caller) -> None:
        """Also refuses if usage cannot be read or written, since nothing would then bound it."""
        statuses = (await self.statuses(caller)).items()
        used_up = [(k, own) for k, own in statuses if Decimal(own.spent) >= Decimal(own.amount)]
        if not used_up:
            return
        key, status = max(used_up, key=lambda pair: pair[1].resets_at)
        message = (
            f"{caller.title(key)} has spent ${status.spent} of its budget of ${status.amount} a "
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


def budget_status(
    connection: Connection, account: str, key: str | None, budget: Budget, now: float
) -> BudgetStatus:
    """`key` is None for an account's budget. All of the period counts, even before it was set."""
    start = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    end = start + timedelta(days=1)
    if budget.period == "month":
        start = start.replace(day=1)
        end = (start + timedelta(days=31)).replace(day=1)
    own = select(daily_key_usage).filter_by(key=key) if key else select(daily_usage)
    day = own.selected_columns.day
    rows = connection.execute(
        own.filter_by(account=account).where(day >= str(start.date()), day < str(end.date()))
    )
    spent, _ = cost_of(rows)
    return BudgetStatus(dollars(budget.amount), budget.period, dollars(spent), end)
