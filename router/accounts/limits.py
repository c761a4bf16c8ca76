"""Per-account rate limits, as token buckets in the database that all routers share.

A bucket is stored as the time at which it will be full again (as in GCRA). Taking a tenth of
the limit for one minute moves that time forward by a tenth of a minute.
"""

import asyncio
import math
import time
from typing import NamedTuple

from sqlalchemy import Connection, select, update

from router.errors import Problem, RequestError
from router.settings import Settings
from router.store.database import Database, Unavailable, add_to
from router.store.tables import buckets

_MINUTE = 60
TIMEOUT_SECONDS = 0.1  # short, because an interactive request is waiting
_LOCAL_SECONDS = 2  # how long limits are enforced locally after the database fails


class Times(NamedTuple):
    """Seconds, for each of an account's two buckets."""

    requests: float = 0.0
    tokens: float = 0.0


def waits(full_at: Times, cost: Times, now: float) -> Times:
    """Seconds until each bucket can pay its cost. A cost above the limit needs a full bucket."""
    ends = (max(at - now, 0) + min(own, _MINUTE) for at, own in zip(full_at, cost, strict=True))
    return Times(*(max(end - _MINUTE, 0) * (own > 0) for end, own in zip(ends, cost, strict=True)))


def taken(full_at: Times, cost: Times, now: float) -> Times:
    return Times(*(max(at, now) + own for at, own in zip(full_at, cost, strict=True)))


class Limiter:
    """Caches buckets, to reject floods cheaply and to limit locally while the database is slow."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        self._seen: dict[str, Times] = {}
        self._local_until = 0.0
        self._unsynced: set[str] = set()  # accounts with local charges that the database lacks
        self._charges: set[asyncio.Task] = set()
        self._overdue: set[asyncio.Task] = set()

    def limits(self, account: str) -> tuple[int, int]:
        """Requests and tokens a minute, where 0 is no limit."""
        default = self._settings.limits
        own = self._settings.account_limits.get(account, default)
        requests, tokens = own.requests_per_minute, own.tokens_per_minute
        return (
            (default.requests_per_minute if requests is None else requests) or 0,
            (default.tokens_per_minute if tokens is None else tokens) or 0,
        )

    def check(self, account: str, tokens: int = 1) -> None:
        """Rejects a request that the cached buckets show is over a limit, and charges nothing."""
        if any(cost := self._cost(account, 1, tokens)):
            self._reject(account, waits(self._seen.get(account, Times()), cost, time.time()))

    async def admit(self, account: str, tokens: int) -> None:
        """Charges one request and its prompt tokens, or rejects the request."""
        self.check(account, tokens)
        if any(cost := self._cost(account, 1, tokens)):
            self._reject(account, await self._take(account, cost, may_reject=True))

    def charge(self, account: str, requests: int, tokens: int) -> None:
        """Charges in the background and never rejects. Negative amounts are refunds."""
        if any(cost := self._cost(account, requests, tokens)):
            _track(asyncio.create_task(self._take(account, cost, may_reject=False)), self._charges)

    async def _take(self, account: str, cost: Times, *, may_reject: bool) -> Times:
        if not self._overdue and time.monotonic() >= self._local_until:
            write = asyncio.create_task(self._take_remote(account, cost, may_reject))
            try:
                await asyncio.wait([write], timeout=TIMEOUT_SECONDS)
            finally:
                if not write.done():
                    _track(write, self._overdue)
            if write.done() and (wait := write.result()) is not None:
                return wait
        self._seen[account], wait = _take_from(self._seen.get(account, Times()), cost, may_reject)
        self._unsynced.add(account)
        return wait

    async def _take_remote(self, account: str, cost: Times, may_reject: bool) -> Times | None:
        """Charges the shared buckets. Returns the wait, or None if the database failed."""
        # A bucket's time is only meaningful at one rate, so changed limits get new buckets.
        name = f"{account} {self.limits(account)}"
        local = self._seen[account] if account in self._unsynced else Times()
        self._unsynced.discard(account)
        try:
            full_at, wait = await self._database.write(
                _take_shared, name, local, cost, may_reject, durable=False
            )
        except Unavailable:
            self._local_until = time.monotonic() + _LOCAL_SECONDS
            return None
        is_behind = account in self._unsynced
        self._seen[account] = _later(full_at, self._seen[account]) if is_behind else full_at
        return wait

    def _cost(self, account: str, requests: int, tokens: int) -> Times:
        pairs = zip((requests, tokens), self.limits(account), strict=True)
        return Times(*(amount * _MINUTE / limit if limit else 0 for amount, limit in pairs))

    def _reject(self, account: str, wait: Times) -> None:
        seconds, what, limit = max(zip(wait, Times._fields, self.limits(account), strict=True))
        if seconds:
            message = (
                f"The account {account} is over its limit of {limit:,} {what} a minute. Try again "
                f"in {math.ceil(seconds)} s, or send bulk work to the asynchronous API "
                "(`queueRequest=true` on the run route), where this limit does not apply."
            )
            raise RequestError(Problem.LIMITED, message, retry_after=math.ceil(seconds))


def _take_from(full_at: Times, cost: Times, may_reject: bool) -> tuple[Times, Times]:
    """Returns the updated buckets and the wait, which is zero if the cost was charged."""
    now = time.time()
    wait = waits(full_at, cost, now) if may_reject else Times()
    return full_at if any(wait) else taken(full_at, cost, now), wait


def _take_shared(
    connection: Connection, name: str, local: Times, cost: Times, may_reject: bool
) -> tuple[Times, Times]:
    add_to(connection, buckets, [{"name": name, **Times()._asdict()}])  # creates and locks the row
    own = buckets.c.name == name
    row = connection.execute(select(buckets.c.requests, buckets.c.tokens).where(own)).one()
    full_at, wait = _take_from(_later(Times(*row), local), cost, may_reject)
    connection.execute(update(buckets).where(own).values(full_at._asdict()))
    return full_at, wait


def _later(one: Times, other: Times) -> Times:
    return Times(*map(max, one, other))


def _track(task: asyncio.Task, tasks: set[asyncio.Task]) -> None:
    tasks.add(task)
    task.add_done_callback(tasks.discard)
