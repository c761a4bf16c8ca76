"""Claims background responses, runs them, and stores the steps of all in shared transactions."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from typing import Any

from router.errors import Problem, RequestError, crashed
from router.responses import endings, runs
from router.responses.runs import Claim, Lane, Progress
from router.responses.storage import Storage
from router.store.database import Unavailable

logger = logging.getLogger(__name__)

STEP_SECONDS, POLL_SECONDS = 0.1, 0.5
TRANSIENT = {Problem.BUSY, Problem.LIMITED, Problem.UNAVAILABLE}
TRANSIENT |= {Problem.STOPPING, Problem.NO_DATABASE}
# The leases of a lane that may wait for their first token, or to be billed. Its other responses
# stay in the database, where they fill no worker's queue and any router can take them.
_WAITING = 8
_RETRY_SECONDS, _RETRY_BYTES = 1, 4 << 20  # a larger request waits longer, as it is parsed again
_RELEASE_SECONDS = 5


class Lease:
    """A response that this router runs. Its task is cancelled if the lease is lost."""

    def __init__(self, claim: Claim, lane: Lane, has_steps: asyncio.Event) -> None:
        self.claim, self.lane, self._has_steps = claim, lane, has_steps
        self.is_generating = False  # from an attempt's first stored token to its end
        self.size = 0  # of its request
        self.losses = 0  # of workers, in all its attempts here
        self.unwritten: Progress | None = None
        self.written = asyncio.Event()

    async def store(self, progress: Progress) -> None:
        """Returns once the step is on disk, however long that takes."""
        self.unwritten = progress
        self.written.clear()
        self._has_steps.set()
        await self.written.wait()


class Runner:
    def __init__(
        self,
        storage: Storage,
        models: Container[str],
        lease_seconds: float,
        attempt: Callable[[Lease], Awaitable[endings.Ending]],
    ) -> None:
        """`attempt` runs a response from its stored steps to its end, or raises `RequestError`."""
        self._storage, self._models, self._attempt = storage, models, attempt
        self._seconds = lease_seconds
        self._tasks: dict[Lease, asyncio.Task] = {}
        self._has_steps, self._claiming = asyncio.Event(), asyncio.Lock()
        self._is_draining = False

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for loop in (self._claim_waiting, self._write_steps, self._give_up):
                    group.create_task(loop())
        finally:
            self._stop_all()

    async def drain(self, seconds: float) -> None:
        """Gives every response back at once, since another router can resume it."""
        self._is_draining = True
        try:
            async with asyncio.timeout(_RELEASE_SECONDS), self._claiming:
                if claims := self._stop_all():
                    await self._storage.write_now(runs.release, claims)
        except (TimeoutError, Unavailable):
            logger.warning("The database is unavailable, so responses' leases have to expire.")

    def _stop_all(self) -> list[Claim]:
        stopped, self._tasks = self._tasks, {}
        for task in stopped.values():
            task.cancel()
        return [lease.claim for lease in stopped]

    async def _claim_waiting(self) -> None:
        storage = self._storage
        while not self._is_draining:
            storage.changed.clear()
            with suppress(Unavailable):
                for lane in await storage.database.read(runs.waiting_lanes, time.time()):
                    async with self._claiming:
                        await self._claim(lane)
            await _wait(storage.changed)

    async def _claim(self, lane: Lane) -> None:
        """Suspects start one at a time, so that only the one that crashes routers is given up."""
        waiting = Counter(lease.lane for lease in self._tasks if not lease.is_generating)
        room = _WAITING - waiting[lane]
        if lane.is_suspect:
            room = int(not any(each.is_suspect for each in waiting))
        if room > 0 and lane.model in self._models and not self._is_draining:
            for claim in await self._storage.write_now(runs.claim, lane, room, self._seconds):
                lease = Lease(claim, lane, self._has_steps)
                self._tasks[lease] = asyncio.create_task(self._serve(lease))

    async def _serve(self, lease: Lease) -> None:
        claim, outcome = lease.claim, await self._outcome(lease)
        job: Any = endings.fail if isinstance(outcome, RequestError) else endings.finish
        try:
            while True:
                with suppress(Unavailable):
                    return await self._storage.write(claim.caller.account, job, claim, outcome)
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._tasks.pop(lease, None)
            self._storage.changed.set()

    async def _outcome(self, lease: Lease) -> endings.Ending | RequestError:
        while True:
            try:
                return await self._attempt(lease)
            except RequestError as error:
                if error.problem not in TRANSIENT:
                    return error
            except Exception:
                logger.exception("A background response failed.")
                return crashed()
            finally:
                lease.is_generating = False
            pause = _RETRY_SECONDS * (1 + lease.size / _RETRY_BYTES)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _write_steps(self) -> None:
        """Also renews the leases, and stops the responses that were cancelled or taken over."""
        while True:
            await _wait(self._has_steps, min(POLL_SECONDS, self._seconds / 4))
            self._has_steps.clear()
            if not (taken := {lease: lease.unwritten for lease in self._tasks}):
                continue
            claims = {lease.claim: progress for lease, progress in taken.items()}
            try:
                held = await self._storage.write_now(runs.advance, claims, self._seconds)
            except Unavailable:
                await asyncio.sleep(POLL_SECONDS)
                continue
            for lease, progress in taken.items():
                if lease.claim not in held and lease in self._tasks:
                    self._tasks.pop(lease).cancel()
                elif progress and progress.has_tokens and not lease.is_generating:
                    lease.is_generating = True
                    self._storage.changed.set()
            await asyncio.sleep(STEP_SECONDS)  # meanwhile, the tokens of the next steps gather
            for lease in filter(taken.get, taken):
                lease.unwritten = None
                lease.written.set()

    async def _give_up(self) -> None:
        storage = self._storage
        while True:
            with suppress(Unavailable):
                while account := await storage.database.read(endings.lost_cause, time.time()):
                    await storage.write(account, endings.give_up, account)
                    await asyncio.sleep(STEP_SECONDS)
            await asyncio.sleep(POLL_SECONDS)


async def _wait(event: asyncio.Event, seconds: float = POLL_SECONDS) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
