"""The async interface to stored responses, for the API routes and the runner."""

import asyncio
import math
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from sqlalchemy import Connection

from router.batch.turns import Turns
from router.errors import RequestError
from router.responses import endings, records, runs, space
from router.responses.records import Stored
from router.settings import ResponseSettings
from router.store.database import Database, Unavailable

_Result = TypeVar("_Result")

ID_PATTERN = re.compile(r"resp_[0-9a-f]{32}")
# The longest that a reply waits to be stored: if its client asked for that, and if not.
ASKED_SECONDS, UNASKED_SECONDS = 15, 3
_PROBE_SECONDS = 0.5
_READERS = 2  # fewer than the database's threads, so that key lookups seldom wait
_PAUSE_SECONDS = 0.1  # between transactions, since SQLite's lock is not fair to waiters
_GROUP_SIZE, _GROUP_BYTES = 200, 8 << 20


@dataclass(eq=False)
class _Save:
    turn: space.Turn
    error: RequestError | None = None


class Storage:
    def __init__(self, database: Database, settings: ResponseSettings) -> None:
        self.database, self.settings = database, settings
        self._reads, self._writes = Turns(_READERS), Turns(2 if database.is_postgres else 1)
        self._max_size = int(settings.max_size)
        self._unsaved: dict[str, dict[_Save, None]] = {}  # an ordered set for each account
        self.streams: Counter[str] = Counter()  # that poll for pages, by account
        self.changed = asyncio.Event()  # this router has a reason to look for runs to claim
        self._has_failed, self._failed_at = asyncio.Event(), math.inf

    @property
    def is_down(self) -> bool:
        """Whether a write has failed and the database has not answered since."""
        return time.monotonic() > self._failed_at + _PROBE_SECONDS

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._expire())
            group.create_task(self._probe())

    async def save(self, turn: space.Turn, seconds: float) -> None:
        """Returns once it is on disk. An account's responses that wait share a transaction."""
        space.check_size(turn, self._max_size)
        own, waiting = _Save(turn), self._unsaved.setdefault(turn.account, {})
        waiting[own] = None
        try:
            async with self._within(seconds):
                while own in waiting:
                    await self._writes.run(turn.account, partial(self._save_with, own, waiting))
                if own.error:
                    raise own.error
        finally:
            waiting.pop(own, None)

    async def submit(self, turn: space.Turn, lane: runs.Lane, opening: runs.Step) -> None:
        space.check_size(turn, self._max_size)
        deadline, arguments = time.monotonic() + ASKED_SECONDS, (turn, lane, opening)

        def if_awaited(connection: Connection, now: float) -> bool:
            """A job that waited long for a lock must not start what its client was refused."""
            is_awaited = time.monotonic() < deadline
            return is_awaited and runs.submit(connection, *arguments, self.settings, now)

        async with self._within(ASKED_SECONDS):
            while not await self.write(turn.account, if_awaited):
                pass
        self.changed.set()

    async def find(self, account: str, response: str) -> Stored:
        if not (found := await self.find_all(account, [response])):
            raise records.not_found(response)
        return found[0]

    async def find_all(self, account: str, ids: Iterable[str]) -> list[Stored]:
        """Takes any text as an id. No other method does."""
        possible = set(filter(ID_PATTERN.fullmatch, ids))
        return await self.read(account, records.find_all, account, possible, self._oldest)

    async def cancel(self, account: str, stored: Stored) -> None:
        await self.write(account, endings.cancel, account, stored.id, self._oldest)

    async def delete(self, account: str, stored: Stored) -> None:
        await self.write(account, endings.remove, account, stored.id, self._oldest)

    async def page(self, account: str, response: str, step: int, events: int) -> runs.Page:
        """An account's streams take turns apart from its other reads, which they would delay."""
        arguments = response, step, events, self._oldest
        return await self.read(f"{account} streams", runs.read_page, *arguments)

    async def read(self, account: str, job: Callable[..., _Result], *arguments: Any) -> _Result:
        return await self._reads.run(account, partial(self.database.read, job, *arguments))

    async def write(self, account: str, job: Callable[..., _Result], *arguments: Any) -> _Result:
        """Passes the current time as the job's last argument. Accounts take turns."""
        return await self._writes.run(account, partial(self.write_now, job, *arguments), rests=True)

    async def write_now(self, job: Callable[..., _Result], *arguments: Any) -> _Result:
        """For the router's own writes, which wait for no account's turn."""
        return await self.database.write(lambda own: job(own, *arguments, time.time()))

    @property
    def _oldest(self) -> float:
        return records.oldest_kept(self.settings, time.time())

    async def _save_with(self, first: _Save, waiting: dict[_Save, None]) -> None:
        if first not in waiting:
            return
        group, room = [first], min(_GROUP_BYTES, self._max_size // 8) - first.turn.size
        for other in islice((each for each in waiting if each is not first), _GROUP_SIZE):
            if (room := room - other.turn.size) > 0:
                group.append(other)

        def save_awaited(connection: Connection, now: float) -> bool:
            """A reply that has stopped waiting has said that it is not stored."""
            turns = [each.turn for each in group if each in waiting]
            return not turns or space.save(connection, turns, self._max_size, now)

        failure = None
        try:
            if not await self.write_now(save_awaited):
                return
        except RequestError as error:
            failure = error
        for each in group:
            each.error = failure
            waiting.pop(each, None)

    @asynccontextmanager
    async def _within(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except (TimeoutError, Unavailable) as error:
            self._failed_at = min(self._failed_at, time.monotonic())
            self._has_failed.set()
            if isinstance(error, Unavailable):
                raise
            raise Unavailable(f"it did not answer within {seconds:g} s") from None

    async def _probe(self) -> None:
        """Finds out when the database is back, so that no reply has to wait for it meanwhile."""
        while True:
            await self._has_failed.wait()
            try:
                await self.database.write(lambda connection: None, durable=False)
            except Unavailable:
                await asyncio.sleep(_PROBE_SECONDS)
            else:
                self._failed_at = math.inf
                self._has_failed.clear()

    async def _expire(self) -> None:
        period = min(max(self.settings.retention_days * 86_400 / 4, 1), 60)
        while True:
            await asyncio.sleep(period)
            with suppress(Unavailable):
                while account := await self.database.read(space.expired_account, self._oldest):
                    await self.database.write(space.expire, account, self._oldest, durable=False)
                    await asyncio.sleep(_PAUSE_SECONDS)
