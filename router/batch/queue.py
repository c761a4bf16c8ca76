"""The async interface to the durable queue, for the API routes and the consumer."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from router.batch import submissions
from router.batch.claims import Snapshot, snapshot
from router.batch.controls import Changes, change_controls
from router.batch.outbox import count_events
from router.batch.records import (
    RESULTS_PAGE,
    Batch,
    Result,
    find_batch,
    list_batches,
    oldest_batches,
    read_results,
)
from router.settings import Settings
from router.store.database import Database, Unavailable
from router.telemetry.metrics import Backlog

_Result = TypeVar("_Result")

_LOCK_TIMEOUT = 20


class Queue:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self.settings = database, settings
        self._lock = asyncio.Lock()
        self.changed = asyncio.Event()  # set by this router; others' changes are found by polling

    async def submit(self, submission: submissions.Submission) -> Batch:
        """Returns once the batch is on disk."""
        batch = await self.write(submissions.submit, submission, self.settings)
        self.changed.set()
        return batch

    async def cancel(self, account: str, batch: str) -> Batch:
        return await self.write(submissions.cancel, account, batch, self.settings)

    async def find(self, account: str, batch: str) -> Batch:
        return await self._database.read(find_batch, account, batch)

    async def newest(self, account: str, before: str | None, limit: int) -> list[Batch]:
        return await self._database.read(list_batches, account, before, limit)

    async def results(self, batch: Batch) -> AsyncIterator[list[Result]]:
        for start in range(0, batch.total, RESULTS_PAGE):
            yield await self._database.read(read_results, batch, start)

    async def snapshot(self) -> Snapshot:
        return await self._database.read(snapshot, self.settings.queue, time.time())

    async def backlogs(self, found: Snapshot | None = None) -> list[Backlog]:
        found = found or await self.snapshot()
        oldest, now = await self._database.read(oldest_batches), time.time()
        lanes = sorted(found.backlogs.items())
        return [Backlog(*lane, count, max(now - oldest.get(lane, now), 0)) for lane, count in lanes]

    async def undelivered_events(self) -> int:
        return await self._database.read(count_events)

    async def control(self, changes: Changes) -> None:
        await self._database.write(change_controls, changes)
        self.changed.set()

    async def write(
        self, job: Callable[..., _Result], *arguments: Any, durable: bool = True
    ) -> _Result:
        """Runs a job that locks the queue, passing the current time as its last argument.

        Jobs wait here rather than in the database threads, which keys and rate limits also need.
        """
        try:
            async with asyncio.timeout(_LOCK_TIMEOUT):
                await self._lock.acquire()
        except TimeoutError:
            raise Unavailable("the queue's earlier writes have not ended") from None
        try:
            return await self._database.write(
                lambda connection: job(connection, *arguments, time.time()), durable=durable
            )
        finally:
            self._lock.release()
