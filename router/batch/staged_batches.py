"""Submits a batch of any size, a few items at a time.

Such a batch has a lane of its own in `tasks`, which claims find only through its row in `batches`.
So writing or ending that one row shows or hides all of its tasks, and routers of release 0d9b204,
which could not run them, never see them.
"""

from array import array
from dataclasses import replace
from functools import partial
from zlib import crc32

import numpy as np
from blake3 import blake3
from sqlalchemy import Connection, insert, select

from router.batch.formats import ID_PREFIXES, Endpoint, StagedApi
from router.batch.leftovers import discard
from router.batch.outbox import add_events
from router.batch.queue import Queue
from router.batch.records import Batch, own_lane, sortable_id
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
from router.store.tables import batches, items, tasks

_PREFIXES = (128, 512, 2048, 8192, 32768)  # bytes; items that share one run together
_TASKS_AT_ONCE = 4000
_RETRY_SECONDS, _RETRY_BATCHES = 900, 100  # the SDKs wait for ten minutes before they retry
_TASK_COLUMNS = tasks.c["turn", "item", "size", "prefix", "batch", "model", "account", "strikes"]


def staged_bytes(settings: QueueSettings) -> int:
    return min(int(settings.max_file_size), int(settings.max_queued_size))


class StagedBatch:
    """Holds a few numbers for each item, and none of its text."""

    def __init__(self, queue: Queue, caller: Caller, api: StagedApi, endpoint: Endpoint) -> None:
        self._api, self._endpoint, self._settings = api, endpoint, queue.settings
        self._sizes, self._prefixes = array("I"), array("I")
        self._contents = blake3(endpoint.encode())
        self.staging = Staging(queue, caller, "batch", self._check_room)
        self.holding = partial(self.staging.holding, batch_items(self._settings.queue) + 1)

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
        await staging.write(items.c["number", "reference", "body"], rows, size)

    async def submit(
        self, model: str, details: bytes, idempotency: bytes | None, *, is_retry: bool
    ) -> Batch:
        """Returns once the batch is on disk. A repeat gets the earlier batch instead."""
        await self._write_tasks(model)
        contents = self._contents.update(model.encode()).digest()

        def commit(connection: Connection, now: float) -> Batch:
            batch = replace(self._new(model, details, now), idempotency=idempotency)
            batch = replace(batch, total=len(self._sizes), contents=contents)
            earlier = find_duplicate(connection, batch.account, idempotency, contents)
            if is_retry and not idempotency:
                earlier = _first_try(connection, batch)
            if earlier:
                discard(connection, "batch", batch.first, batch.total)
                return earlier
            self._check_room(connection, self.staging.size)
            add_to_backlog(connection, batch, batch.total, self.staging.size)
            return self._insert(connection, batch)

        batch = await self.staging.commit(commit)
        self.staging.queue.changed.set()
        return batch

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


def _first_try(connection: Connection, retry: Batch) -> Batch | None:
    """The SDKs send no idempotency key, so a retry is matched with a recent batch just like it."""
    own = select(batches.c.first, batches.c.contents).filter_by(account=retry.account)
    latest = connection.execute(own.order_by(batches.c.first.desc()).limit(_RETRY_BATCHES))
    alike = batches.c.first.in_([row.first for row in latest if row.contents == retry.contents])
    for row in connection.execute(select(batches).where(alike).order_by(batches.c.first.desc())):
        is_recent = row.created > retry.created - _RETRY_SECONDS and row.status != "cancelled"
        if is_recent and (row.key, row.details) == (retry.key, retry.details):
            return Batch(**row._asdict())
    return None
