"""The router's links: one to each worker that the directory lists."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeAlias

from baton.directory import Directory
from baton.link import ROUTER_PURPOSE, Link, dial
from baton.messages import Accepted, Crowded, Frame, Load, Refused, Resync, WorkerInfo
from router.batch.headroom import crowded
from router.lifecycle import Lifecycle
from router.placement.affinity import Sessions
from router.placement.decisions import Decisions
from router.placement.view import WorkerView
from router.request import Delta, Usage

logger = logging.getLogger(__name__)

_POLL_SECONDS, _EAGER_POLL_SECONDS = 5, 0.25

OnEnd: TypeAlias = Callable[[Lifecycle], None]


class Generation:
    """A request that workers are serving. Its holder must `close` it, however things end."""

    def __init__(self, fleet: "Fleet", lifecycle: Lifecycle, on_end: OnEnd) -> None:
        self._fleet, self._on_end = fleet, on_end
        self.lifecycle = lifecycle
        self.changed = asyncio.Event()

    async def admitted(self) -> bool:
        while not (self.lifecycle.accepted or self.lifecycle.ended):
            await self.changed.wait()
            self.changed.clear()
        return self.lifecycle.accepted

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Yields what is new each time `changed` is set, which may be nothing."""
        while True:
            self.changed.clear()
            ended = self.lifecycle.ended
            yield self.lifecycle.take_deltas()
            if ended:
                break
            await self.changed.wait()
        if self.lifecycle.error:
            raise self.lifecycle.error

    @property
    def worker_headers(self) -> dict[str, str]:
        lifecycle = self.lifecycle
        return {"x-baton-decode": lifecycle.decode, "x-baton-prefill": lifecycle.prefill or "local"}

    def final_usage(self, deltas: list[Delta]) -> Usage | None:
        """The usage, if `deltas` are the last of a reply that did not fail."""
        lifecycle = self.lifecycle
        return lifecycle.usage if deltas and lifecycle.ended and not lifecycle.error else None

    async def collect(self) -> list[Delta]:
        """Each choice whole."""
        choices = [Delta(index) for index in range(self.lifecycle.submit.choices)]
        async for deltas in self.deltas():
            for delta in deltas:
                choices[delta.choice].extend(delta)
        return choices

    def close(self) -> None:
        self.lifecycle.abort()
        self._fleet.forget(self)
        if self.lifecycle.accepted:
            self._on_end(self.lifecycle)


class Fleet:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.workers: dict[str, WorkerView] = {}  # those whose snapshot has arrived
        self.generations: dict[str, Generation] = {}
        self.sessions, self.decisions = Sessions(), Decisions()
        self._links: dict[str, Link] = {}
        self._crowded: set[str] = set()  # as the workers were last told
        self._followers: dict[str, asyncio.Task] = {}

    def serving(self, model: str) -> list[WorkerView]:
        return [worker for worker in self.workers.values() if worker.info.model == model]

    def begin(self, lifecycle: Lifecycle, on_end: OnEnd) -> Generation:
        """`on_end` is called only if a worker has accepted the request."""
        generation = Generation(self, lifecycle, on_end)
        self.generations[lifecycle.submit.request] = generation
        self._update(generation)
        return generation

    def forget(self, generation: Generation) -> None:
        self._update(generation)
        self.generations.pop(generation.lifecycle.submit.request, None)

    async def watch(self, expected: int) -> None:
        """Follows the directory until cancelled, closely while workers are missing."""
        try:
            while True:
                await self._discover()
                is_complete = len(self.workers) >= expected
                await asyncio.sleep(_POLL_SECONDS if is_complete else _EAGER_POLL_SECONDS)
        finally:
            for follower in self._followers.values():
                follower.cancel()

    async def _discover(self) -> None:
        try:
            for name, follower in list(self._followers.items()):
                if follower.done():
                    await asyncio.to_thread(self._directory.withdraw, name)
                    del self._followers[name]
            listings = await asyncio.to_thread(self._directory.listings, set(self._followers))
        except Exception as error:  # the head may be restarting; links carry on without it
            logger.warning("The directory cannot be reached: %r", error)
            return
        for listing in listings:
            if listing.info:
                self._followers[listing.id] = asyncio.create_task(self._follow(listing.info))

    async def _follow(self, info: WorkerInfo) -> None:
        worker = WorkerView(info)
        try:
            async with dial(info.peer, ROUTER_PURPOSE) as link:
                self._links[worker.id] = link
                async for frame in link.read(Frame):
                    self.workers[worker.id] = worker
                    self._receive(worker, frame)
            logger.warning("The link to %s has closed.", worker.id)
        finally:
            self._links.pop(worker.id, None)
            self.workers.pop(worker.id, None)
            self._tell_crowded()
            for generation in self.generations.values():
                generation.lifecycle.worker_lost(worker.id)
                self._update(generation)

    def _receive(self, worker: WorkerView, frame: Frame) -> None:
        has_changed = _kinds_of_work(frame.load) != _kinds_of_work(worker.load)
        worker.report(frame.load, time.monotonic())
        if has_changed and worker.info.hardware:
            self._tell_crowded()
        if frame.events:
            self.sessions.settle(frame.events.sessions, worker.id)
            if not worker.follow(frame.events):
                self._links[worker.id].send(Resync())
        for notice in frame.notices:
            if isinstance(notice, Accepted | Refused):
                worker.answered(notice.request)
            if generation := self.generations.get(notice.request):
                generation.lifecycle.receive(worker.id, notice)
                self._update(generation)

    def _tell_crowded(self) -> None:
        told, self._crowded = self._crowded, crowded(self.workers.values())
        for worker in told ^ self._crowded:
            if link := self._links.get(worker):
                link.send(Crowded(worker in self._crowded))

    def _update(self, generation: Generation) -> None:
        commands = generation.lifecycle.commands
        for worker, command in commands:
            if link := self._links.get(worker):
                link.send(command)
        commands.clear()
        generation.changed.set()


def _kinds_of_work(load: Load) -> tuple[bool, bool]:
    return bool(load.running or load.waiting), bool(load.background)
