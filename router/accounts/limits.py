"""Rate limits of accounts and keys, as token buckets in the database that all routers share.

A bucket is stored as the time at which it will be full again (as in GCRA). Taking a tenth of
the limit for one minute moves that time forward by a tenth of a minute.
"""

import asyncio
import math
import time
from collections import defaultdict
from typing import NamedTuple, TypeAlias

from sqlalchemy import Connection, select, update

from router.accounts.quotas import Quotas
from router.errors import Problem, RequestError
from router.request import Allowance, Caller
from router.store.database import Database, Unavailable, add_to
from router.store.tables import buckets

_MINUTE = 60
TIMEOUT_SECONDS = 0.1  # short, because an interactive request is waiting
_LOCAL_SECONDS = 2  # how long limits are enforced locally after the database fails
_ROUNDING_SECONDS = 1e-6  # of a float that holds a Unix time


class Times(NamedTuple):
    """Seconds, for each of a limit's two buckets."""

    requests: float = 0.0
    tokens: float = 0.0


class _Limit(NamedTuple):
    """The rates of an account, or of one of its keys. 0 is no limit."""

    account: str
    key: str | None
    rates: tuple[int, int]

    @property
    def name(self) -> str:
        """A bucket's time is only meaningful at one rate, so changed rates get new buckets."""
        return f"{self.account} {self.rates}" + (f" {self.key}" if self.key else "")

    def cost(self, *amounts: int) -> Times:
        pairs = zip(amounts, self.rates, strict=True)
        return Times(*(amount * _MINUTE / rate if rate else 0 for amount, rate in pairs))


_ByLimit: TypeAlias = dict[_Limit, Times]


def waits(full_at: Times, cost: Times, now: float) -> Times:
    """Seconds until each bucket can pay its cost. A cost above the limit needs a full bucket."""
    ends = (max(at - now, 0) + min(own, _MINUTE) for at, own in zip(full_at, cost, strict=True))
    return Times(*(max(end - _MINUTE, 0) * (own > 0) for end, own in zip(ends, cost, strict=True)))


def taken(full_at: Times, cost: Times, now: float) -> Times:
    return Times(*(max(at, now) + own for at, own in zip(full_at, cost, strict=True)))


class Limiter:
    """Caches buckets, to reject floods cheaply and to limit locally while the database is slow."""

    def __init__(self, database: Database, quotas: Quotas) -> None:
        self._database, self._quotas = database, quotas
        self._seen: _ByLimit = defaultdict(Times)
        self._local_until = 0.0
        self._unsynced: set[_Limit] = set()  # with local charges that the database lacks
        self._charges: set[asyncio.Task] = set()
        self._overdue: set[asyncio.Task] = set()

    def allowances(self, caller: Caller) -> dict[str, Allowance]:
        """For "requests" and "tokens", the limit that has the least left, if there is one."""
        found, now = defaultdict(list), time.time()
        for limit in self._limits(caller):
            for what, rate, at in zip(Times._fields, limit.rates, self._seen[limit], strict=True):
                if rate:
                    used = math.ceil(max(at - now - _ROUNDING_SECONDS, 0) * rate / _MINUTE)
                    found[what].append(Allowance(max(rate - used, 0), rate, max(at, now)))
        return {what: min(own) for what, own in found.items()}

    def check(self, caller: Caller, tokens: int = 1, requests: int = 1) -> None:
        """Rejects a request that the cached buckets show is over a limit, and charges nothing."""
        if costs := self._costs(caller, requests, tokens):
            _reject(caller, _take_from(self._seen, costs, may_reject=True)[1])

    async def admit(self, caller: Caller, tokens: int) -> None:
        """Charges one request and its prompt tokens, or rejects the request."""
        self.check(caller, tokens)
        if costs := self._costs(caller, 1, tokens):
            _reject(caller, await self._take(costs, may_reject=True))

    def charge(self, caller: Caller, requests: int, tokens: int) -> None:
        """Charges in the background and never rejects. Negative amounts are refunds."""
        if costs := self._costs(caller, requests, tokens):
            _track(asyncio.create_task(self._take(costs, may_reject=False)), self._charges)

    async def _take(self, costs: _ByLimit, *, may_reject: bool) -> _ByLimit:
        if not self._overdue and time.monotonic() >= self._local_until:
            write = asyncio.create_task(self._take_remote(costs, may_reject))
            try:
                await asyncio.wait([write], timeout=TIMEOUT_SECONDS)
            finally:
                if not write.done():
                    _track(write, self._overdue)
            if write.done() and (short := write.result()) is not None:
                return short
        full_at, short = _take_from(self._seen, costs, may_reject)
        self._seen.update(full_at)
        self._unsynced.update(costs)
        return short

    async def _take_remote(self, costs: _ByLimit, may_reject: bool) -> _ByLimit | None:
        """Charges the shared buckets. Returns the waits, or None if the database failed."""
        local = {own: self._seen[own] if own in self._unsynced else Times() for own in costs}
        self._unsynced.difference_update(costs)
        try:
            full_at, short = await self._database.write(
                _take_shared, local, costs, may_reject, durable=False
            )
        except Unavailable:
            self._local_until = time.monotonic() + _LOCAL_SECONDS
            return None
        for limit, at in full_at.items():
            self._seen[limit] = _later(at, self._seen[limit]) if limit in self._unsynced else at
        return short

    def _limits(self, caller: Caller) -> list[_Limit]:
        return [
            _Limit(caller.account, key, (own.requests_per_minute or 0, own.tokens_per_minute or 0))
            for key, own in self._quotas.of(caller).items()
            if own.requests_per_minute or own.tokens_per_minute
        ]

    def _costs(self, caller: Caller, requests: int, tokens: int) -> _ByLimit:
        costs = ((limit, limit.cost(requests, tokens)) for limit in self._limits(caller))
        return {limit: cost for limit, cost in costs if any(cost)}


def _reject(caller: Caller, short: _ByLimit) -> None:
    if not short:
        return
    limit = max(short, key=lambda each: max(short[each]))
    seconds, what, rate = max(zip(short[limit], Times._fields, limit.rates, strict=True))
    message = (
        f"{caller.title(limit.key)} is over its limit of {rate:,} {what} a minute. Try again "
        f"in {math.ceil(seconds)} s, or send bulk work to the asynchronous API "
        "(`queueRequest=true` on the run route), where this limit does not apply."
    )
    raise RequestError(Problem.LIMITED, message, retry_after=math.ceil(seconds))


def _take_from(full_at: _ByLimit, costs: _ByLimit, may_reject: bool) -> tuple[_ByLimit, _ByLimit]:
    """Returns the updated buckets, and the waits of those that are short. All pay, or none."""
    now = time.time()
    found = {limit: waits(full_at[limit], cost, now) for limit, cost in costs.items()}
    if may_reject and (short := {limit: wait for limit, wait in found.items() if any(wait)}):
        return {limit: full_at[limit] for limit in costs}, short
    return {limit: taken(full_at[limit], cost, now) for limit, cost in costs.items()}, {}


def _take_shared(
    connection: Connection, local: _ByLimit, costs: _ByLimit, may_reject: bool
) -> tuple[_ByLimit, _ByLimit]:
    limits = {limit.name: limit for limit in costs}
    add_to(connection, buckets, [{"name": n, **Times()._asdict()} for n in limits])  # locks them
    rows = connection.execute(select(buckets).where(buckets.c.name.in_(limits)))
    stored = {limits[name]: _later(Times(*at), local[limits[name]]) for name, *at in rows}
    full_at, short = _take_from(stored, costs, may_reject)
    for limit, at in full_at.items():
        connection.execute(update(buckets).filter_by(name=limit.name).values(at._asdict()))
    return full_at, short


def _later(one: Times, other: Times) -> Times:
    return Times(*map(max, one, other))


def _track(task: asyncio.Task, tasks: set[asyncio.Task]) -> None:
    tasks.add(task)
    task.add_done_callback(tasks.discard)
