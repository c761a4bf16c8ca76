"""Claims queued items as workers have room for them, and holds their leases until they end."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial

from router.batch.attempt import Attempt, Reader
from router.batch.claims import LAPSED_LEASE, Ask, claim, renew
from router.batch.endings import Done, GivenBack, end_leases
from router.batch.fairness import ROUND, FairQueue, Lane, Turn
from router.batch.queue import Queue
from router.batch.records import Api
from router.model import Model
from router.placement.headroom import seats
from router.store.database import Unavailable

_SURVEY_SECONDS, _LOOK_SECONDS = 0.5, 0.05  # at the database, and at the workers' loads
_PLACING_SECONDS = 1  # that a round waits for its items; one may be fetching images
_GATHER_SECONDS = 0.5
_ENDINGS_AT_ONCE = 256  # and no more is claimed while so many wait for the database


class Puller:
    def __init__(self, queue: Queue, models: list[Model], readers: Mapping[Api, Reader]) -> None:
        self._queue, self._settings, self._readers = queue, queue.settings, readers
        self._models = {model.spec.name: model for model in models}
        self._name = uuid.uuid4().hex
        self._turns, self._threshold = FairQueue(), 0.0
        self._lanes: set[Lane] = set()  # that may have items to claim
        self.backlog: set[Lane] = set()  # that had items, claimed or not, at the last survey
        self._running: dict[int, tuple[Attempt, asyncio.Task]] = {}  # by turn, as is the next
        self._endings: dict[int, Done | GivenBack] = {}
        self._has_endings = asyncio.Event()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for loop in (self._pull, self._keep_leases, self._write_endings):
                    group.create_task(loop())
        finally:
            for _, task in self._running.values():
                task.cancel()

    async def _pull(self) -> None:
        changed = self._queue.changed
        while True:
            changed.clear()
            until = time.monotonic() + _SURVEY_SECONDS
            with suppress(Unavailable):
                await self._survey()
                while self._lanes and time.monotonic() < until and not changed.is_set():
                    if turn := self._next_turn():
                        await self._take(turn)
                    else:
                        await asyncio.sleep(_LOOK_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), until - time.monotonic())

    async def _survey(self) -> None:
        found = await self._queue.survey()
        self._threshold = found.controls.busy_threshold
        served = (lane for lane in found.backlogs if lane[0] in self._models)
        self.backlog = set() if found.controls.paused else set(served)
        self._lanes = self.backlog.copy()
        for turn, holder in found.lapsed:
            if holder != self._name:
                self._end(GivenBack(turn, holder, LAPSED_LEASE))
            elif turn not in self._running:  # a claim that failed here, and yet was made
                self._end(GivenBack(turn, holder))

    def _next_turn(self) -> Turn | None:
        if len(self._endings) >= _ENDINGS_AT_ONCE:
            return None
        attempts = [attempt for attempt, _ in self._running.values()]
        running = Counter((a.model.spec.name, a.task.caller.account) for a in attempts)
        unplaced = [attempt for attempt in attempts if not attempt.placed.is_set()]

        @cache
        def free(model: Model, groups: frozenset[str]) -> int:
            room = sum(seats(worker, self._threshold) for worker in model.workers(groups))
            own = (a.task.caller.account for a in unplaced if a.model is model)
            return room - sum(model.pools.decoders(account) == groups for account in own)

        def room(lane: Lane) -> int:
            model = self._models[lane[0]]
            return free(model, model.pools.decoders(lane[1]))

        refused = Counter(
            (a.model.spec.name, a.task.caller.account) for a in attempts if a.is_refused
        )
        lanes = (lane for lane in self._lanes if refused[lane] < ROUND)
        return self._turns.next(lanes, running, room)

    async def _take(self, turn: Turn) -> None:
        (name, account), model = turn.lane, self._models[turn.lane[0]]
        is_neighbour = partial(model.pools.are_alike, account)
        ask = Ask(self._name, name, account, turn.items, turn.prefix, is_neighbour)
        tasks = await self._queue.write(claim, ask, self._settings.queue, durable=False)
        if not tasks:
            self._lanes.discard(turn.lane)
            return
        self._turns.took(turn, [task.prefix for task in tasks])
        # One whose lease lapsed may still be running here, or its result be waiting to be written.
        new = (t for t in tasks if t.turn not in self._running and not self._is_done(t.turn))
        attempts = [
            Attempt(task, model, self._readers[task.api], self._name, self._threshold)
            for task in new
        ]
        for attempt in attempts:
            self._running[attempt.task.turn] = attempt, asyncio.create_task(self._serve(attempt))
        with suppress(TimeoutError):
            async with asyncio.timeout(_PLACING_SECONDS):
                for attempt in attempts:
                    await attempt.placed.wait()

    async def _serve(self, attempt: Attempt) -> None:
        ending = await attempt.run()
        del self._running[ending.turn]
        self._end(ending)

    def _is_done(self, turn: int) -> bool:
        return isinstance(self._endings.get(turn), Done)

    def _end(self, ending: Done | GivenBack) -> None:
        if not self._is_done(ending.turn):
            self._endings[ending.turn] = ending
            self._has_endings.set()

    async def _keep_leases(self) -> None:
        seconds = self._settings.queue.lease_seconds
        while True:
            await asyncio.sleep(min(seconds / 4, 2))
            if self._running or self._endings:
                with suppress(Unavailable):
                    self._match(await self._queue.write(renew, self._name, seconds, durable=False))

    def _match(self, held: set[int]) -> None:
        """Stops what was cancelled or went to another router, and returns a claim in doubt."""
        for turn in self._running.keys() - held:
            self._running.pop(turn)[1].cancel()
        for turn in held - self._running.keys() - self._endings.keys():
            self._end(GivenBack(turn, self._name))

    async def _gather_endings(self) -> None:
        """A write costs about as much for one as for many, and may be on the workers' cores."""
        until = time.monotonic() + _GATHER_SECONDS
        while self._running and len(self._endings) < ROUND and time.monotonic() < until:
            self._has_endings.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_endings.wait(), until - time.monotonic())
        self._has_endings.set()

    async def _write_endings(self) -> None:
        while await self._has_endings.wait():
            await self._gather_endings()
            endings = list(self._endings.values())[:_ENDINGS_AT_ONCE]
            try:
                await self._queue.write(end_leases, endings, self._settings)
            except Unavailable:
                await asyncio.sleep(_SURVEY_SECONDS)
                continue
            for ending in endings:
                if self._endings[ending.turn] is ending:
                    del self._endings[ending.turn]
            if not self._endings:
                self._has_endings.clear()
            if not self._running:  # an item may have been waiting to run alone
                self._queue.changed.set()
