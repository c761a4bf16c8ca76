"""The async interface to stored responses, for the API routes and the runner."""

import asyncio
import math
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection

from router.batch.turns import Turns
from router.request import Caller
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


class Storage:
    def __init__(self, database: Database, settings: ResponseSettings) -> None:
        self.database, self.settings = database, settings
        self._reads, self._writes = Turns(_READERS), Turns(2 if database.is_postgres else 1)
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
        """Returns once the response is on disk."""
        await self._add(turn.account, seconds, space.save, turn, int(self.settings.max_size))

    async def submit(
        self, turn: space.Turn, caller: Caller, lane: runs.Lane, opening: runs.Step
    ) -> None:
        arguments = turn, caller, lane, opening, self.settings
        await self._add(turn.account, ASKED_SECONDS, runs.submit, *arguments)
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
        arguments = account, response, step, events, self._oldest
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

    async def _add(
        self, account: str, seconds: float, job: Callable[..., bool], *arguments: Any
    ) -> None:
        deadline = time.monotonic() + seconds

        def if_awaited(connection: Connection, now: float) -> bool:
            """A job that waited long for a lock must not store what its client was refused."""
            return time.monotonic() < deadline and job(connection, *arguments, now)

        try:
            async with asyncio.timeout(seconds):
                while not await self.write(account, if_awaited):
                    pass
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
