"""Submits a batch of any size, a few items at a time.

Such a batch has a lane of its own in `tasks`, which claims find only through its row in `batches`.
So writing or ending that one row shows or hides all of its tasks, and routers of release 0d9b204,
which could not run them, never see them.
"""

import asyncio
from array import array
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from zlib import crc32

import numpy as np
from blake3 import blake3
from sqlalchemy import Connection, insert, select, update

from router.batch.controls import lock_queue
from router.batch.formats import ID_PREFIXES, Endpoint, StagedApi
from router.batch.leftovers import discard
from router.batch.outbox import add_events
from router.batch.queue import Queue
from router.batch.records import Batch, is_repeat, own_lane, sortable_id
from router.batch.staging import Staging
from router.batch.submissions import (
    Item,
    add_to_backlog,
    batch_items,
    check_quota,
    find_duplicate,
    hash_items,
)
from router.errors import Problem, RequestError
from router.request import Caller
from router.settings import QueueSettings
from router.store.database import Unavailable
from router.store.tables import batches, items, tasks

_PREFIXES = (128, 512, 2048, 8192, 32768)  # bytes; items that share one run together
_TASKS_AT_ONCE = 4000
_RETRY_SECONDS, _RETRY_BATCHES = 900, 100  # the SDKs wait for ten minutes before they retry
_TASK_COLUMNS = tasks.c["turn", "item", "size", "prefix", "batch", "model", "account", "strikes"]


def staged_bytes(settings: QueueSettings) -> int:
    return min(int(settings.max_file_size), int(settings.max_queued_size))


class StagedBatch:
    """Holds a few numbers for each item, and none of its text."""

    def __init__(
        self,
        queue: Queue,
        caller: Caller,
        api: StagedApi,
        endpoint: Endpoint,
        idempotency: bytes | None,
    ) -> None:
        self.idempotency, self._is_repeat = idempotency, False
        self._api, self._endpoint, self._settings = api, endpoint, queue.settings
        self._sizes, self._prefixes = array("I"), array("I")
        self._contents = blake3(endpoint.encode())
        self.staging = Staging(queue, caller, "batch", self._check_room)

    @asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        """A repeat's items are only hashed, so it needs no room in the queue."""
        queue, account = self.staging.queue, self.staging.caller.account
        self._is_repeat = await queue.read_for(account, is_repeat, account, self.idempotency)
        async with self.staging.holding(batch_items(self._settings.queue) + 1):
            yield

    async def add(self, some: list[Item]) -> None:
        staging, size = self.staging, sum(len(item.body) for item in some)
        most_items, most_bytes = batch_items(limits := self._settings.queue), staged_bytes(limits)
        if len(self._sizes) + len(some) > most_items or staging.size + size > most_bytes:
            message = f"A batch may have {most_items:,} requests and {most_bytes:,} bytes."
            raise RequestError(Problem.TOO_LARGE, f"{message} Split it.", "requests")
        numbered = enumerate(some, staging.first + len(self._sizes))
        rows = [(number, item.reference, item.body) for number, item in numbered]
        hash_items(self._contents, some)
        self._sizes.extend(len(item.body) for item in some)
        self._prefixes.extend(crc32(item.prompt[:end]) for item in some for end in _PREFIXES)
        if self._is_repeat:
            rows, size = [], 0
        await staging.write(items.c["number", "reference", "body"], rows, size)

    async def submit(self, model: str, details: bytes, *, is_retry: bool) -> Batch:
        """Returns once the batch is on disk. A repeat gets the earlier batch instead."""
        if not self._is_repeat:
            await self._write_tasks(model)
        contents, idempotency = self._contents.update(model.encode()).digest(), self.idempotency

        def commit(connection: Connection, now: float) -> Batch:
            batch = replace(self._new(model, details, now), idempotency=idempotency)
            batch = replace(batch, total=len(self._sizes), contents=contents)
            earlier = find_duplicate(connection, batch.account, idempotency, contents)
            if is_retry and not idempotency:
                earlier = _first_try(connection, batch)
            if earlier:
                discard(connection, "batch", batch.first, batch.total)
                return earlier
            if self._is_repeat:
                raise Unavailable("the batch that a submit repeats has just been deleted")
            self._check_room(connection, self.staging.size)
            add_to_backlog(connection, batch, batch.total, self.staging.size)
            return self._insert(connection, batch)

        batch = await self.staging.commit(commit)
        self.staging.queue.changed.set()
        return batch

    async def mark_answered(self, batch: Batch) -> None:
        """Once its reply is sent, a retry with the same input belongs to another call."""

        async def mark() -> None:
            with suppress(Unavailable):
                await self.staging.queue.write(
                    _forget_contents, batch, durable=False, account=batch.account
                )

        if not batch.idempotency:
            await asyncio.shield(mark())  # a call is cancelled when its reply ends

    async def fail(self, model: str, details: bytes) -> Batch:
        """Stores a batch that has no items, to say why."""

        def commit(connection: Connection, now: float) -> Batch:
            discard(connection, "batch", self.staging.first, len(self._sizes))
            batch = replace(self._new(model, details, now), status="failed", ended=now)
            return self._insert(connection, batch)

        return await self.staging.commit(commit)

    async def _write_tasks(self, model: str) -> None:
        first, account = self.staging.first, self.staging.caller.account
        order = np.lexsort(np.asarray(self._prefixes).reshape(-1, len(_PREFIXES)).T[::-1])
        shared = 0, first, own_lane(model, first), account, 0
        for start in range(0, len(order), _TASKS_AT_ONCE):
            turns = enumerate(order[start : start + _TASKS_AT_ONCE].tolist(), first + start)
            rows = [(turn, first + index, self._sizes[index], *shared) for turn, index in turns]
            await self.staging.write(_TASK_COLUMNS, rows)

    def _check_room(self, connection: Connection, size: int) -> None:
        account = self.staging.caller.account
        check_quota(connection, account, len(self._sizes), size, self._settings.queue)

    def _new(self, model: str, details: bytes, now: float) -> Batch:
        caller, name = self.staging.caller, sortable_id(ID_PREFIXES[self._api], now)
        return Batch(
            *(self.staging.first, name, caller.account, model, caller.key, self._api),
            *("queued", 0, now),
            endpoint=self._endpoint,
            details=details,
            has_files_due=self._api == "openai" or None,
        )

    def _insert(self, connection: Connection, batch: Batch) -> Batch:
        connection.execute(insert(batches).values(vars(batch)))
        add_events(connection, batch, self._settings.webhooks, batch.created)
        return batch


def _forget_contents(connection: Connection, batch: Batch, now: float) -> None:
    lock_queue(connection)
    connection.execute(update(batches).filter_by(first=batch.first).values(contents=None))


def _first_try(connection: Connection, retry: Batch) -> Batch | None:
    """The SDKs send no idempotency key, so a retry gets an unanswered batch just like it."""
    own = select(batches.c.first, batches.c.contents).filter_by(account=retry.account)
    latest = connection.execute(own.order_by(batches.c.first.desc()).limit(_RETRY_BATCHES))
    alike = batches.c.first.in_([row.first for row in latest if row.contents == retry.contents])
    for row in connection.execute(select(batches).where(alike).order_by(batches.c.first.desc())):
        is_recent = row.created > retry.created - _RETRY_SECONDS and row.status != "cancelled"
        if is_recent and (row.key, row.details, row.idempotency) == (
            retry.key,
            retry.details,
            None,
        ):
            return Batch(**row._asdict())
    return None
