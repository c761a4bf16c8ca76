"""The router's links: one to each worker that the directory lists."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import TypeAlias
from urllib.parse import quote

from baton.directory import Directory
from baton.link import ROUTER_PURPOSE, Link, dial
from baton.messages import Frame, WorkerInfo
from router.dispatch.dispatcher import TICK_SECONDS, Dispatcher
from router.dispatch.request_state import RequestState
from router.dispatch.token_log import TokenLog
from router.fleet.loading import Loading
from router.placement.view import WorkerView
from router.request import Delta, Usage

logger = logging.getLogger(__name__)

_POLL_SECONDS, _EAGER_POLL_SECONDS = 1, 0.25
_MAX_HEADER_CHARACTERS = 2000

OnEnd: TypeAlias = Callable[[TokenLog], None]


class Generation:
    """A request that workers are serving. Its holder must `close` it, however things end."""

    def __init__(self, fleet: "Fleet", lifecycle: TokenLog, on_end: OnEnd) -> None:
        self._fleet, self._on_end = fleet, on_end
        self.lifecycle = lifecycle
        self.changed = asyncio.Event()
        self.unenforced: tuple[str, ...] = ()  # the schema keywords that its grammar lacks

    async def admitted(self) -> None:
        while not (self.lifecycle.accepted or self.lifecycle.ended):
            await self.changed.wait()
            self.changed.clear()
        if self.lifecycle.error and not self.lifecycle.accepted:
            raise self.lifecycle.error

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
    def headers(self) -> dict[str, str]:
        lifecycle = self.lifecycle
        return {
            "x-baton-decode": lifecycle.decode,
            "x-baton-prefill": lifecycle.prefill or "local",
        } | ({"x-baton-unenforced": _header_list(self.unenforced)} if self.unenforced else {})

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
        self._fleet.forget(self.lifecycle.submit.request)
        if self.lifecycle.accepted:
            self._on_end(self.lifecycle)


def _header_list(entries: tuple[str, ...]) -> str:
    """Percent-encodes the client's own text, and cuts the list to a size that proxies pass."""
    listed = ", ".join(quote(entry, safe="[]$", errors="replace") for entry in entries)
    if len(listed) <= _MAX_HEADER_CHARACTERS:
        return listed
    return listed[: listed.rfind(" ", 0, _MAX_HEADER_CHARACTERS) + 1] + "..."


class Fleet:
    """Carries the dispatcher's commands to workers, and their frames and the time to it."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.dispatcher = dispatcher = Dispatcher(uuid.uuid4().hex)
        self.workers, self.sessions = dispatcher.workers, dispatcher.sessions
        self.decisions = dispatcher.decisions
        self.generations: dict[str, Generation] = {}
        self.loading = Loading()
        self._links: dict[str, Link] = {}
        self._followers: dict[str, asyncio.Task] = {}
        self._has_looked = False

    def begin(self, ticket: RequestState, on_end: OnEnd) -> Generation:
        """`on_end` is called only if a worker has accepted the request."""
        generation = self.generations[ticket.id] = Generation(self, ticket.lifecycle, on_end)
        self.dispatcher.start(ticket, time.monotonic())
        self._flush()
        return generation

    def forget(self, request: str) -> None:
        self.dispatcher.close(request)
        self._flush()
        self.generations.pop(request, None)

    async def await_links(self, seconds: float) -> None:
        """To the workers that are there now, which a new router should know from the start."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._has_looked or self._followers.keys() - self.workers.keys():  # noqa: ASYNC110
                    await asyncio.sleep(0.02)

    async def watch(self, expected: int) -> None:
        """Follows the directory until cancelled, closely at first and while workers are missed."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick())
                while True:
                    await self._discover()
                    expected = 0 if len(self.workers) >= expected else expected
                    is_eager = expected or self.dispatcher.is_short
                    await asyncio.sleep(_EAGER_POLL_SECONDS if is_eager else _POLL_SECONDS)
        finally:
            self.dispatcher.stop()
            self._flush()
            for follower in self._followers.values():
                follower.cancel()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for worker in self.dispatcher.tick(time.monotonic()):
                logger.warning("%s has fallen silent.", worker)
                self._followers[worker].cancel()
            self._flush()

    async def _discover(self) -> None:
        try:
            for name, follower in list(self._followers.items()):
                if follower.done():
                    await asyncio.to_thread(self._directory.withdraw, name)
                    del self._followers[name]
            listings = await asyncio.to_thread(self._directory.listings, set(self._followers))
            for name in self.loading.update(listings, time.monotonic()):
                await asyncio.to_thread(self._directory.withdraw, name)
        except Exception as error:  # the head may be restarting; links carry on without it
            logger.warning("The directory cannot be reached: %r", error)
            return
        for listing in listings:
            if listing.info:
                self._followers[listing.id] = asyncio.create_task(self._follow(listing.info))
        self._has_looked = True

    async def _follow(self, info: WorkerInfo) -> None:
        worker = WorkerView(info)
        async with dial(info.peer, ROUTER_PURPOSE) as link:
            self._links[worker.id] = link
            try:
                async for frame in link.read(Frame):
                    self.dispatcher.receive(worker, frame, time.monotonic())
                    self._flush()
                level = logging.INFO if worker.load.is_draining else logging.WARNING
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
