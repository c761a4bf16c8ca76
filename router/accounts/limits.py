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
_PATIENCE = 0.5  # a person is waiting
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
    keeps the limits on this router alone while the database does not answer."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        self._seen: dict[str, Pair] = {}
        self._alone_until = 0.0
        self._writes: set[asyncio.Task] = set()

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
            write = asyncio.create_task(self._take(account, cost, may_refuse=False))
            self._writes.add(write)
            write.add_done_callback(self._writes.discard)

    async def _take(self, account: str, cost: Pair, *, may_refuse: bool) -> Pair:
        if time.monotonic() >= self._alone_until:
            try:
                self._seen[account], wait = await self._database.write(
                    _take_shared, account, cost, may_refuse, durable=False, patience=_PATIENCE
                )
                return wait
            except Unavailable:
                self._alone_until = time.monotonic() + _ALONE_SECONDS
        self._seen[account], wait = _take_from(self._seen.get(account, Pair()), cost, may_refuse)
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
    connection: Connection, account: str, cost: Pair, may_refuse: bool
) -> tuple[Pair, Pair]:
    add_to(connection, buckets, [{"account": account, **Pair()._asdict()}])  # which locks it
    own = buckets.c.account == account
    row = connection.execute(select(buckets.c.requests, buckets.c.tokens).where(own)).one()
    full_at, wait = _take_from(Pair(*row), cost, may_refuse)
    connection.execute(update(buckets).where(own).values(full_at._asdict()))
    return full_at, wait
