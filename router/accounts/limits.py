"""Requests and tokens a minute. The buckets are in the database, so all routers share them.

A bucket is known by the time at which it will be full again. To take from it moves that time on,
by the share of a minute that was taken.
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
PATIENCE = 0.1  # a person is waiting
_ALONE_SECONDS = 2  # after a failure, before the database is asked again


class Pair(NamedTuple):
    """Seconds, for each of an account's two buckets."""

    requests: float = 0.0
    tokens: float = 0.0


def waits(full_at: Pair, cost: Pair, now: float) -> Pair:
    """Until each bucket holds its cost. One that is over a minute's worth needs a full bucket."""
    ends = (max(at - now, 0) + min(own, _MINUTE) for at, own in zip(full_at, cost, strict=True))
    return Pair(*(max(end - _MINUTE, 0) * (own > 0) for end, own in zip(ends, cost, strict=True)))


def taken(full_at: Pair, cost: Pair, now: float) -> Pair:
    return Pair(*(max(at, now) + own for at, own in zip(full_at, cost, strict=True)))


class Limiter:
    """It remembers each bucket as last seen. That refuses a flood without asking the database, and
    keeps the limits on this router alone while the database is slow or down."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        self._seen: dict[str, Pair] = {}
        self._alone_until = 0.0
        self._unshared: set[str] = set()  # accounts that it has taken from by itself
        self._charges: set[asyncio.Task] = set()
        self._overdue: set[asyncio.Task] = set()

    def limits(self, account: str) -> tuple[int, int]:
        """Requests and tokens a minute, where 0 is no limit."""
        usual = self._settings.limits
        own = self._settings.account_limits.get(account, usual)
        requests, tokens = own.requests_per_minute, own.tokens_per_minute
        return (
            (usual.requests_per_minute if requests is None else requests) or 0,
            (usual.tokens_per_minute if tokens is None else tokens) or 0,
        )

    def check(self, account: str, tokens: int = 1) -> None:
        """Refuses what this router can tell is over a limit, and takes nothing."""
        if any(cost := self._cost(account, 1, tokens)):
            self._refuse(account, waits(self._seen.get(account, Pair()), cost, time.time()))

    async def admit(self, account: str, tokens: int) -> None:
        """Takes one request and its prompt's tokens, or refuses."""
        self.check(account, tokens)
        if any(cost := self._cost(account, 1, tokens)):
            self._refuse(account, await self._take(account, cost, may_refuse=True))

    def charge(self, account: str, requests: int, tokens: int) -> None:
        """Takes without asking, or gives back if the amounts are negative."""
        if any(cost := self._cost(account, requests, tokens)):
            _hold(asyncio.create_task(self._take(account, cost, may_refuse=False)), self._charges)

    async def _take(self, account: str, cost: Pair, *, may_refuse: bool) -> Pair:
        if not self._overdue and time.monotonic() >= self._alone_until:
            write = asyncio.create_task(self._share(account, cost, may_refuse))
            try:
                await asyncio.wait([write], timeout=PATIENCE)
            finally:
                if not write.done():
                    _hold(write, self._overdue)
            if write.done() and (wait := write.result()) is not None:
                return wait
        self._seen[account], wait = _take_from(self._seen.get(account, Pair()), cost, may_refuse)
        self._unshared.add(account)
        return wait

    async def _share(self, account: str, cost: Pair, may_refuse: bool) -> Pair | None:
        """The wait, or None if the database failed."""
        # A debt is in seconds at one rate, so other limits start with buckets of their own.
        name = f"{account} {self.limits(account)}"
        least = self._seen[account] if account in self._unshared else Pair()
        self._unshared.discard(account)
        try:
            full_at, wait = await self._database.write(
                _take_shared, name, least, cost, may_refuse, durable=False
            )
        except Unavailable:
            self._alone_until = time.monotonic() + _ALONE_SECONDS
            return None
        is_behind = account in self._unshared
        self._seen[account] = _later(full_at, self._seen[account]) if is_behind else full_at
        return wait

    def _cost(self, account: str, requests: int, tokens: int) -> Pair:
        pairs = zip((requests, tokens), self.limits(account), strict=True)
        return Pair(*(amount * _MINUTE / limit if limit else 0 for amount, limit in pairs))

    def _refuse(self, account: str, wait: Pair) -> None:
        seconds, what, limit = max(zip(wait, Pair._fields, self.limits(account), strict=True))
        if seconds:
            message = (
                f"The account {account} is over its limit of {limit:,} {what} a minute. Try again "
                f"in {math.ceil(seconds)} s, or send bulk work to the asynchronous API "
                "(`queueRequest=true` on the run route), where this limit does not apply."
            )
            raise RequestError(Problem.LIMITED, message, retry_after=math.ceil(seconds))


def _take_from(full_at: Pair, cost: Pair, may_refuse: bool) -> tuple[Pair, Pair]:
    """The buckets afterwards, and the wait, which is nothing if the cost was taken."""
    now = time.time()
    wait = waits(full_at, cost, now) if may_refuse else Pair()
    return full_at if any(wait) else taken(full_at, cost, now), wait


def _take_shared(
    connection: Connection, name: str, least: Pair, cost: Pair, may_refuse: bool
) -> tuple[Pair, Pair]:
    add_to(connection, buckets, [{"name": name, **Pair()._asdict()}])  # which locks it
    own = buckets.c.name == name
    row = connection.execute(select(buckets.c.requests, buckets.c.tokens).where(own)).one()
    full_at, wait = _take_from(_later(Pair(*row), least), cost, may_refuse)
    connection.execute(update(buckets).where(own).values(full_at._asdict()))
    return full_at, wait


def _later(one: Pair, other: Pair) -> Pair:
    return Pair(*map(max, one, other))


def _hold(task: asyncio.Task, tasks: set[asyncio.Task]) -> None:
    tasks.add(task)
    task.add_done_callback(tasks.discard)
