"""The queue's consumer: claims tasks when workers have room, runs them, and writes their acks."""

import asyncio
import logging
import time
import uuid
from collections import Counter
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import cache, partial

from router.batch.ack_buffer import AckBuffer
from router.batch.acks import Nack
from router.batch.attempt import Attempt, ItemParser
from router.batch.claims import EXPIRED_LEASE, Claim, Task, claim, held_by, release, renew
from router.batch.fairness import MAX_CLAIM, FairQueue, Grant, Lane, Shares
from router.batch.queue import Queue
from router.batch.revocation import enforce_revocations
from router.model import Model
from router.placement.headroom import background_slots
from router.store.database import Unavailable

logger = logging.getLogger(__name__)

BODY_BYTES = 320 << 20  # of all claimed items
_CLAIM_BYTES = 8 << 20  # in a claim of several items, since they are read under the queue's lock
_POLL_SECONDS, _CAPACITY_SECONDS = 0.5, 0.05  # between reads of the database; of worker loads
_PLACING_SECONDS = 1  # the longest wait for a claim's placement; an item may be fetching images
_LAST_WRITE_SECONDS = 5


class Consumer:
    def __init__(
        self, queue: Queue, models: list[Model], parsers: Mapping[str, ItemParser]
    ) -> None:
        """`parsers` has one for each endpoint of staged batches, and for each other API."""
        self._queue, self._settings, self._parsers = queue, queue.settings, parsers
        self._models = {model.spec.name: model for model in models}
        self._name = uuid.uuid4().hex
        self._fair_queue, self._threshold = FairQueue(), 0.0
        self._lanes: set[Lane] = set()  # lanes that may have unclaimed tasks
        self.backlog: set[Lane] = set()  # lanes that had any tasks at the last poll
        self._running: dict[int, tuple[Attempt, asyncio.Task]] = {}  # by task id
        self._bodies, self._acks = Shares(BODY_BYTES), AckBuffer(queue, lambda: bool(self._running))
        self._placed, self._claiming = asyncio.Event(), asyncio.Lock()
        self._has_claimed = self._is_draining = False

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for loop in (self._consume, self._renew_leases, self._acks.run):
                    group.create_task(loop())
                group.create_task(enforce_revocations(self._queue))
        finally:
            self._stop_all_but(())

    async def drain(self, seconds: float) -> None:
        """Stops claiming, and lets the items that are on a worker finish for up to `seconds`.

        Then it writes the results, and gives back the other items without using up a try. If the
        database does not take that within a few seconds more, their leases expire instead.
        """
        self._is_draining = True
        deadline = asyncio.get_running_loop().time() + seconds
        if not self._has_claimed:
            return
        self._stop_all_but({n for n, (each, _) in self._running.items() if each.is_generating})
        if tasks := [task for _, task in self._running.values()]:
            await asyncio.wait(tasks, timeout=seconds)
        self._stop_all_but(())
        try:
            deadline = max(deadline, asyncio.get_running_loop().time() + _LAST_WRITE_SECONDS)
            async with asyncio.timeout_at(deadline), self._claiming:
                await self._acks.flush()
                await self._queue.write(release, self._name, durable=False)
        except (TimeoutError, Unavailable):
            logger.warning("The database is unavailable, so this router's items will run again.")

    async def _consume(self) -> None:
        changed = self._queue.changed
        while True:
            changed.clear()
            until = time.monotonic() + _POLL_SECONDS
            with suppress(Unavailable):
                await self._poll()
                while self._lanes and time.monotonic() < until and not changed.is_set():
                    await self._claim_or_wait()
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), until - time.monotonic())

    async def _poll(self) -> None:
        found = await self._queue.snapshot()
        self._threshold = found.controls.busy_threshold
        for model in self._models.values():
            model.flex.busy_threshold = self._threshold
        served = (lane for lane in found.backlogs if lane[0] in self._models)
        self.backlog = set() if found.controls.paused else set(served)
        self._lanes = self.backlog.copy()
        for task_id, holder in found.expired:
            if holder != self._name:
                self._acks.add(Nack(task_id, holder, EXPIRED_LEASE))
            elif task_id not in self._running:  # the claim raised an error, but had committed
                self._acks.add(Nack(task_id, holder))
        if self._running:  # a cancelled batch's tasks are deleted
            self._stop_all_but(await self._queue.read(held_by, self._name))

    async def _claim_or_wait(self) -> None:
        self._placed.clear()
        if not self._is_draining and (grant := self._next_grant()):
            async with self._claiming:
                await self._claim(grant)
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CAPACITY_SECONDS):
                    await self._placed.wait()

    def _next_grant(self) -> Grant | None:
        """A lane waits for its last claim to show in the workers' loads. The others do not."""
        attempts = [attempt for attempt, _ in self._running.values()]
        unplaced = [attempt for attempt in attempts if not attempt.is_placed]
        recently = time.monotonic() - _PLACING_SECONDS
        placing = Counter(attempt.lane for attempt in unplaced if attempt.began > recently)
        stalled = Counter(attempt.lane for attempt in unplaced if attempt.began <= recently)
        rejected = Counter(attempt.lane for attempt in attempts if attempt.is_rejected)

        @cache
        def free(model: Model, groups: frozenset[str]) -> tuple[int, list[int]]:
            """The free slots, and how many items each lane is about to put in them."""
            slots = background_slots(model.workers(groups), self._threshold)
            own = (lane for lane in placing if lane[0] == model.spec.name)
            return slots, [placing[lane] for lane in own if model.pools.decoders(lane[1]) == groups]

        def room(lane: Lane) -> int:
            if lane in placing or rejected[lane] >= MAX_CLAIM or not self._acks.has_room(lane[1]):
                return 0
            model = self._models[lane[0]]
            slots, promised = free(model, model.pools.decoders(lane[1]))
            slots -= stalled[lane]
            # Another lane's items may be slow to prepare, so they never take this one's last slot.
            return max(slots - sum(promised), slots > 0 and len(promised) < MAX_CLAIM)

        return self._fair_queue.next(self._lanes, Counter(a.lane for a in attempts), room)

    async def _claim(self, grant: Grant) -> None:
        (name, account), model = grant.lane, self._models[grant.lane[0]]
        wanted = Claim(
            *(self._name, name, account, grant.items, grant.prefix),
            shares_workers=partial(model.pools.are_alike, account),
            max_bytes=min(self._bodies.room(account), _CLAIM_BYTES),
            max_first_bytes=self._bodies.room_for_one(account),
        )
        self._has_claimed = True
        tasks = await self._queue.write(claim, wanted, self._settings.queue, durable=False)
        if not tasks or self._is_draining:
            self._lanes.discard(grant.lane)
            return
        self._fair_queue.record(grant, [task.prefix for task in tasks])
        for task in tasks:
            # After its lease expired, a task may still run here, or have an unwritten result.
            if task.id not in self._running and not self._acks.has_result(task.id):
                self._start(task, model)

    def _start(self, task: Task, model: Model) -> None:
        account, size = task.caller.account, len(task.body)
        attempt = Attempt(
            *(task, model, self._parsers[task.endpoint or task.api], self._name, self._threshold),
            acks=self._acks,
            on_placed=self._placed.set,
        )
        serving = asyncio.create_task(self._serve(attempt))
        self._running[task.id] = attempt, serving
        self._bodies.add(account, size)
        serving.add_done_callback(lambda _: self._bodies.add(account, -size))

    async def _serve(self, attempt: Attempt) -> None:
        ack = await attempt.run()
        del self._running[ack.task_id]
        caller = attempt.task.caller
        self._acks.add(ack, caller.account, is_urgent=attempt.model.budgets.covers(caller))

    def _stop_all_but(self, kept: Container[int]) -> None:
        """An attempt that is stopped has no result, and is not billed."""
        for task_id in [task_id for task_id in self._running if task_id not in kept]:
            self._running.pop(task_id)[1].cancel()

    async def _renew_leases(self) -> None:
        """Also stops tasks whose lease was lost, and nacks held tasks that are not running here."""
        seconds = self._settings.queue.lease_seconds
        while True:
            await asyncio.sleep(min(seconds / 4, 2))
            if self._running or self._acks.pending:
                with suppress(Unavailable):
                    held = await self._queue.write(renew, self._name, seconds, durable=False)
                    self._stop_all_but(held)
                    for task_id in held - self._running.keys() - self._acks.pending.keys():
                        self._acks.add(Nack(task_id, self._name))
