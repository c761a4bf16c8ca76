"""Starts a replica's ranks, lists its workers in the directory, and stops all if a rank fails."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

from baton.directory import Directory, Listing
from baton.errors import SetupError
from baton.messages import WorkerInfo
from engine.executor.messages import RankHandle

logger = logging.getLogger(__name__)

_RELIST_SECONDS = 5

# Takes the replica's name, and a way to report how much of the weights is loaded.
StartRanks: TypeAlias = Callable[[str, Callable[[float], None]], Awaitable[list[RankHandle]]]


async def assemble(ranks: list[RankHandle]) -> list[WorkerInfo]:
    """Loads the ranks, introduces them to each other, and returns the workers that they make.

    Each stage waits for every rank to end the one before. Ranks may start minutes apart and load
    hours apart, so no collective, which has a time-out, may wait for either. They connect before
    they load, so that a faulty network shows at once.
    """
    await asyncio.gather(*(rank.prepare() for rank in ranks))
    await asyncio.gather(*(rank.connect() for rank in ranks))
    loaded = await asyncio.gather(*(rank.load() for rank in ranks))
    # A tensor that several ranks have read counts once.
    weights = sum({key: value for checksums in loaded for key, value in checksums.items()}.values())
    infos = await asyncio.gather(*(rank.reserve() for rank in ranks))
    started = await asyncio.gather(*(rank.start(infos, weights) for rank in ranks))
    return [info for info in started if info]


class Replica:
    _ranks: list[RankHandle] = []
    _workers: list[WorkerInfo] = []
    _failure: str | None = None
    _monitor_task: asyncio.Task | None = None

    async def start(self, group: str, start_ranks: StartRanks, directory: Directory) -> None:
        # Each start gets a new name, so that routers do not assume that it has the old one's cache.
        self._name = name = f"{group}-{secrets.token_hex(4)}"
        self._directory = directory
        try:
            await _if_reachable(_withdraw_loaders, directory)
            self._ranks = await start_ranks(name, partial(_show_progress, directory, name))
            self._workers = await assemble(self._ranks)
        except Exception as error:
            reason = str(error) if isinstance(error, SetupError) else f"{name} failed: {error!r}"
            await self._end()  # first, or a rank that still loads would list itself over the error
            await _if_reachable(directory.publish, Listing(name, error=reason))
            raise
        self._is_listed_as_loading = not await self._withdraw_progress()
        self._monitor_task = asyncio.create_task(self._monitor())

    async def check_health(self) -> None:
        if self._failure:
            raise RuntimeError(self._failure)

    async def stop(self) -> None:
        """Drains first. A rank that fails meanwhile ends the monitor task, and so the wait."""
        if self._monitor_task:
            drained = asyncio.gather(*(rank.drain() for rank in self._ranks))
            await asyncio.wait([drained, self._monitor_task], return_when=asyncio.FIRST_COMPLETED)
            drained.cancel()
            self._monitor_task.cancel()
        await self._end()

    async def _monitor(self) -> None:
        failures = [asyncio.create_task(rank.failure()) for rank in self._ranks]
        try:
            while not any(failure.done() for failure in failures):
                await self._list_workers()
                await asyncio.wait(failures, timeout=_RELIST_SECONDS, return_when="FIRST_COMPLETED")
            index, first = next((i, task) for i, task in enumerate(failures) if task.done())
        finally:
            for failure in failures:
                failure.cancel()
        self._failure = f"Rank {index} of {self._name}: {first.exception() or first.result()}."
        logger.error("%s The replica stops.", self._failure)
        # The other ranks may be stuck in a collective. Ending them closes the routers' links.
        await self._end()

    async def _list_workers(self) -> None:
        if self._is_listed_as_loading:
            self._is_listed_as_loading = not await self._withdraw_progress()
        for info in self._workers:
            if not await _if_reachable(self._directory.publish, Listing(info.peer.id, info=info)):
                return

    async def _withdraw_progress(self) -> bool:
        return await _if_reachable(self._directory.withdraw, self._name)

    async def _end(self) -> None:
        ranks, workers, self._ranks, self._workers = self._ranks, self._workers, [], []
        await asyncio.gather(*(rank.stop() for rank in ranks))
        for info in workers:  # routers withdraw a dead worker's listing too
            if not await _if_reachable(self._directory.withdraw, info.peer.id):
                return


async def _if_reachable(call: Callable[[Any], None], argument: object) -> bool:
    """The head may be restarting. Links carry on without it, and loaded weights must be kept."""
    try:
        await asyncio.to_thread(call, argument)
    except Exception as error:
        logger.warning("The directory cannot be reached: %r", error)
        return False
    return True


def _withdraw_loaders(directory: Directory) -> None:
    """Clears the listings of replicas that died while loading. Live ones list themselves again."""
    for listing in directory.listings():
        if not (listing.info or listing.error):
            directory.withdraw(listing.id)


def _show_progress(directory: Directory, name: str, fraction: float) -> None:
    directory.publish(Listing(name, fraction))
