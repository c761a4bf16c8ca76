"""The dispatcher's I/O: one link (a long-lived gRPC stream) to each worker in the directory."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from baton.directory import Directory
from baton.link import ROUTER_PURPOSE, Link, dial
from baton.messages import Frame, Submit, WorkerInfo
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import ModelRouting, RequestState
from router.dispatch.warm_ups import WarmUps
from router.fleet.generation import Generation
from router.fleet.loading import Loading
from router.placement.traffic import TICK_SECONDS
from router.placement.view import WorkerView

logger = logging.getLogger(__name__)

_POLL_SECONDS, _EAGER_POLL_SECONDS = 1, 0.25


class Fleet:
    """Feeds workers' frames and clock ticks to the dispatcher, and sends out its commands."""

    def __init__(self, directory: Directory, dispatcher: Dispatcher) -> None:
        self._directory, self.dispatcher = directory, dispatcher
        self.workers, self.sessions = dispatcher.workers, dispatcher.sessions
        self.decisions = dispatcher.decisions
        self.generations: dict[str, Generation] = {}
        self.loading, self.warm_ups = Loading(), WarmUps(dispatcher)
        self._links: dict[str, Link] = {}
        self._link_tasks: dict[str, asyncio.Task] = {}
        self._infos: dict[str, WorkerInfo] = {}
        self._has_polled = self._is_headless = False

    def begin(self, state: RequestState, on_close: Callable[[], None]) -> Generation:
        self.generations[state.id] = Generation(state, partial(self._close, state.id, on_close))
        self.warm_ups.yield_to(state)
        self.dispatcher.start(state, time.monotonic())
        self._flush()
        return self.generations[state.id]

    def warm_up(self, routing: ModelRouting, worker: WorkerView, submit: Submit) -> None:
        self.warm_ups.start(routing, worker, submit, time.monotonic())
        self._flush()

    def _close(self, request: str, on_close: Callable[[], None]) -> None:
        self.dispatcher.close(request)
        self._flush()
        self.generations.pop(request, None)
        on_close()

    async def await_links(self, seconds: float) -> None:
        """Waits for links to the listed workers, so that a new router starts with all of them."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._has_polled or self._link_tasks.keys() - self.workers.keys():  # noqa: ASYNC110
                    await asyncio.sleep(0.02)

    async def watch(self, expected: int) -> None:
        """Polls the directory until cancelled, faster at start-up and while a worker is needed."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick())
                while True:
                    await self._discover()
                    expected = 0 if len(self.workers) >= expected else expected
                    is_eager = expected or self.dispatcher.needs_worker
                    await asyncio.sleep(_EAGER_POLL_SECONDS if is_eager else _POLL_SECONDS)
        finally:
            self.dispatcher.stop()
            self._flush()
            for task in self._link_tasks.values():
                task.cancel()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for worker in self.dispatcher.tick(time.monotonic()):
                logger.warning("%s has fallen silent.", worker)
                self._link_tasks[worker].cancel()
            self.warm_ups.tick(time.monotonic())
            self._flush()

    async def _discover(self) -> None:
        closed = [name for name, task in self._link_tasks.items() if task.done()]
        try:
            for name in closed:
                await asyncio.to_thread(self._directory.withdraw, name)
                del self._link_tasks[name], self._infos[name]
            listings = await asyncio.to_thread(self._directory.listings, set(self._link_tasks))
            for name in self.loading.update(listings, time.monotonic()):
                await asyncio.to_thread(self._directory.withdraw, name)
        except Exception as error:  # the head may be restarting; links carry on without it
            if not self._is_headless:
                logger.warning("The directory cannot be reached, so no new worker is: %r", error)
            self._is_headless = True
            # A worker that had only frozen cannot list itself again, so it is tried where it was.
            for name in self._infos.keys() & closed:
                self._open_link(self._infos[name])
            return
        if self._is_headless:
            logger.warning("The directory can be reached again.")
        for listing in listings:
            if listing.info:
                self._open_link(listing.info)
        self._has_polled, self._is_headless = True, False

    def _open_link(self, info: WorkerInfo) -> None:
        self._infos[info.peer.id] = info
        self._link_tasks[info.peer.id] = asyncio.create_task(self._run_link(info))

    async def _run_link(self, info: WorkerInfo) -> None:
        worker = WorkerView(info)
        async with dial(info.peer, ROUTER_PURPOSE) as link:
            self._links[worker.id] = link
            try:
                async for frame in link.read(Frame):
                    self.dispatcher.receive(worker, frame, time.monotonic())
                    self.warm_ups.receive(frame, time.monotonic())
                    self._flush()
                level = logging.INFO if worker.load.is_draining else logging.WARNING
                if worker.id in self.workers or not self._is_headless:
                    logger.log(level, "The link to %s has closed.", worker.id)
            finally:
                del self._links[worker.id]
                self.dispatcher.lose(worker, time.monotonic())
                self._flush()

    def _flush(self) -> None:
        commands, changed = self.dispatcher.take()
        for worker, command in commands:
            if link := self._links.get(worker):
                link.send(command)
        for request in changed:
            self.generations[request].changed.set()
