"""The queue's consumer: claims tasks when workers have room, runs them, and writes their acks."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial

from router.batch.acks import Ack, Nack, settle
from router.batch.attempt import Attempt, ItemParser
from router.batch.claims import EXPIRED_LEASE, Claim, claim, renew
from router.batch.fairness import MAX_CLAIM, FairQueue, Grant, Lane
from router.batch.queue import Queue
from router.batch.records import Api
from router.model import Model
from router.placement.headroom import free_slots
from router.store.database import Unavailable

_POLL_SECONDS, _CAPACITY_SECONDS = 0.5, 0.05  # between reads of the database; of worker loads
_PLACING_SECONDS = 1  # the longest wait for a claim's placement; an item may be fetching images
_GATHER_SECONDS = 0.5
_MAX_ACKS = 256  # in one write; claiming pauses while this many are unwritten


class Consumer:
    def __init__(
        self, queue: Queue, models: list[Model], parsers: Mapping[Api, ItemParser]
    ) -> None:
        self._queue, self._settings, self._parsers = queue, queue.settings, parsers
        self._models = {model.spec.name: model for model in models}
        self._name = uuid.uuid4().hex
        self._fair_queue, self._threshold = FairQueue(), 0.0
        self._lanes: set[Lane] = set()  # lanes that may have unclaimed tasks
        self.backlog: set[Lane] = set()  # lanes that had any tasks at the last poll
        self._running: dict[int, tuple[Attempt, asyncio.Task]] = {}  # by task id, as is `_acks`
        self._acks: dict[int, Ack | Nack] = {}
        self._has_acks = asyncio.Event()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for loop in (self._consume, self._renew_leases, self._write_acks):
                    group.create_task(loop())
        finally:
            for _, task in self._running.values():
                task.cancel()

    async def _consume(self) -> None:
        changed = self._queue.changed
        while True:
            changed.clear()
            until = time.monotonic() + _POLL_SECONDS
            with suppress(Unavailable):
                await self._poll()
                while self._lanes and time.monotonic() < until and not changed.is_set():
                    if grant := self._next_grant():
                        await self._claim(grant)
                    else:
                        await asyncio.sleep(_CAPACITY_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), until - time.monotonic())

    async def _poll(self) -> None:
        found = await self._queue.snapshot()
        self._threshold = found.controls.busy_threshold
        served = (lane for lane in found.backlogs if lane[0] in self._models)
        self.backlog = set() if found.controls.paused else set(served)
        self._lanes = self.backlog.copy()
        for task_id, holder in found.expired:
            if holder != self._name:
                self._acknowledge(Nack(task_id, holder, EXPIRED_LEASE))
            elif task_id not in self._running:  # the claim raised an error, but had committed
                self._acknowledge(Nack(task_id, holder))

    def _next_grant(self) -> Grant | None:
        if len(self._acks) >= _MAX_ACKS:
            return None
        attempts = [attempt for attempt, _ in self._running.values()]
        running = Counter((a.model.spec.name, a.task.caller.account) for a in attempts)
        unplaced = [attempt for attempt in attempts if not attempt.placed.is_set()]

        @cache
        def free(model: Model, groups: frozenset[str]) -> int:
            room = sum(free_slots(worker, self._threshold) for worker in model.workers(groups))
            own = (a.task.caller.account for a in unplaced if a.model is model)
            return room - sum(model.pools.decoders(account) == groups for account in own)

        def room(lane: Lane) -> int:
            model = self._models[lane[0]]
            return free(model, model.pools.decoders(lane[1]))

        rejected = Counter(
            (a.model.spec.name, a.task.caller.account) for a in attempts if a.is_rejected
        )
        lanes = (lane for lane in self._lanes if rejected[lane] < MAX_CLAIM)
        return self._fair_queue.next(lanes, running, room)

    async def _claim(self, grant: Grant) -> None:
        (name, account), model = grant.lane, self._models[grant.lane[0]]
        shares_workers = partial(model.pools.are_alike, account)
        wanted = Claim(self._name, name, account, grant.items, grant.prefix, shares_workers)
        tasks = await self._queue.write(claim, wanted, self._settings.queue, durable=False)
        if not tasks:
            self._lanes.discard(grant.lane)
            return
        self._fair_queue.record(grant, [task.prefix for task in tasks])
        # After its lease expired, a task may still be running here, or have an unwritten result.
        new = (t for t in tasks if t.id not in self._running and not self._has_result(t.id))
        attempts = [
            Attempt(task, model, self._parsers[task.api], self._name, self._threshold)
            for task in new
        ]
        for attempt in attempts:
            self._running[attempt.task.id] = attempt, asyncio.create_task(self._serve(attempt))
        with suppress(TimeoutError):
            async with asyncio.timeout(_PLACING_SECONDS):
                for attempt in attempts:
                    await attempt.placed.wait()

    async def _serve(self, attempt: Attempt) -> None:
        ack = await attempt.run()
        del self._running[ack.task_id]
        self._acknowledge(ack)

    def _has_result(self, task_id: int) -> bool:
        return isinstance(self._acks.get(task_id), Ack)

    def _acknowledge(self, ack: Ack | Nack) -> None:
        if not self._has_result(ack.task_id):
            self._acks[ack.task_id] = ack
            self._has_acks.set()

    async def _renew_leases(self) -> None:
        seconds = self._settings.queue.lease_seconds
        while True:
            await asyncio.sleep(min(seconds / 4, 2))
            if self._running or self._acks:
                with suppress(Unavailable):
                    held = await self._queue.write(renew, self._name, seconds, durable=False)
                    self._reconcile(held)

    def _reconcile(self, held: set[int]) -> None:
        """Cancels tasks whose lease was lost, and nacks held tasks that are not running here."""
        for task_id in self._running.keys() - held:
            self._running.pop(task_id)[1].cancel()
        for task_id in held - self._running.keys() - self._acks.keys():
            self._acknowledge(Nack(task_id, self._name))

    async def _gather_acks(self) -> None:
        """Batches acks, since a write has a high fixed cost and may use the workers' cores."""
        until = time.monotonic() + _GATHER_SECONDS
        while self._running and len(self._acks) < MAX_CLAIM and time.monotonic() < until:
            self._has_acks.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_acks.wait(), until - time.monotonic())
        self._has_acks.set()

    async def _write_acks(self) -> None:
        while await self._has_acks.wait():
            await self._gather_acks()
            acks = list(self._acks.values())[:_MAX_ACKS]
            try:
                await self._queue.write(settle, acks, self._settings)
            except Unavailable:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            for ack in acks:
                if self._acks[ack.task_id] is ack:
                    del self._acks[ack.task_id]
            if not self._acks:
                self._has_acks.clear()
            if not self._running:  # a task on its last try may be waiting to run alone
                self._queue.changed.set()
