"""The async interface to the durable queue, for the API routes and the consumer."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection

from router.batch import submissions
from router.batch.claims import Snapshot, snapshot
from router.batch.outbox import count_events
from router.batch.records import (
    Api,
    Batch,
    Page,
    Result,
    find_batch,
    list_batches,
    oldest_batches,
    read_results,
    result_pages,
)
from router.batch.turns import Turns
from router.settings import Settings
from router.store.database import Database
from router.telemetry.metrics import Backlog

_Result = TypeVar("_Result")

_READERS = 2  # fewer than the database's threads, so that key lookups never wait for polls


class Queue:
    """Where an account may be None, that finds the batches of all, for an admin."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self.settings = database, settings
        self._reads, self._writes = Turns(_READERS), Turns(1)
        self.changed = asyncio.Event()  # set by this router; others' changes are found by polling

    async def submit(self, submission: submissions.Submission) -> Batch:
        """Returns once the batch is on disk."""
        account = submission.caller.account
        batch = await self.write(submissions.submit, submission, self.settings, account=account)
        self.changed.set()
        return batch

    async def cancel(self, account: str | None, batch: str) -> Batch:
        ended = await self.write(submissions.cancel, account, batch, self.settings, account=account)
        self.changed.set()
        return ended

    async def find(self, account: str | None, batch: str, api: Api | None = None) -> Batch:
        return await self.read_for(account, find_batch, account, batch, api)

    async def newest(self, account: str | None, before: str | None, limit: int) -> list[Batch]:
        return await self.read_for(account, list_batches, account, before, limit)

    async def pages(self, batch: Batch) -> list[Page]:
        return await self.read_for(batch.account, result_pages, batch)

    async def results(self, batch: Batch, page: Page) -> list[Result]:
        return await self.read_for(batch.account, read_results, batch, page.positions)

    async def snapshot(self) -> Snapshot:
        return await self._database.read(snapshot, self.settings.queue, time.time())

    async def backlogs(self, found: Snapshot | None = None) -> list[Backlog]:
        found = found or await self.snapshot()
        oldest, now = await self._database.read(oldest_batches), time.time()
        lanes = sorted(found.backlogs.items())
        return [Backlog(*lane, count, max(now - oldest.get(lane, now), 0)) for lane, count in lanes]

    async def undelivered_events(self) -> int:
        return await self._database.read(count_events)

    async def read(self, job: Callable[..., _Result], *arguments: Any) -> _Result:
        """For the router's own reads, which wait for no account's."""
        return await self._database.read(job, *arguments)

    async def write(
        self,
        job: Callable[..., _Result],
        *arguments: Any,
        durable: bool = True,
        account: str | None = None,
    ) -> _Result:
        """Runs a job that locks the queue, passing the current time as its last argument.

        Jobs wait here rather than in the database threads, which usage and rate limits also need.
        Those with no `account` take turns as one more.
        """

        def timed(connection: Connection) -> _Result:
            return job(connection, *arguments, time.time())

        run = partial(self._database.write, timed, durable=durable)
        return await self._writes.run(account or "", run, rests=bool(account))

    async def read_for(
        self, account: str | None, job: Callable[..., _Result], *arguments: Any
    ) -> _Result:
        return await self._reads.run(account or "", partial(self._database.read, job, *arguments))
