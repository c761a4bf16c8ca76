"""Reports the progress of a replica's download and weight loading, until it has started."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from engine.distributed.rendezvous import RendezvousStore

logger = logging.getLogger(__name__)

_REPEAT_SECONDS = 0.5
_DOWNLOAD_SHARE = 0.5  # of the whole, if there is a download


class LoadProgress:
    """Each rank writes its progress to the rendezvous store, and rank 0 reports the mean."""

    def __init__(
        self, rank: int, ranks: int, store: RendezvousStore, report: Callable[[float], None]
    ) -> None:
        self._rank, self._ranks, self._store, self._report = rank, ranks, store, report
        self._fraction = self._downloaded = 0.0
        self._ended = asyncio.Event()

    def fetched(self, done: int, total: int) -> None:
        self._fraction = self._downloaded = _DOWNLOAD_SHARE * done / max(total, 1)

    def loaded(self, fraction: float) -> None:
        self._fraction = self._downloaded + (1 - self._downloaded) * fraction

    def begin(self) -> None:
        self._repeater = asyncio.create_task(self._repeat())

    async def end(self) -> None:
        """No report is made after this."""
        self._ended.set()
        await self._repeater

    async def _repeat(self) -> None:
        while not self._ended.is_set():
            try:
                await asyncio.to_thread(self._publish)
            except Exception as error:  # a restart of the head must not abort a long load
                logger.warning("Progress cannot be reported: %r", error)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _REPEAT_SECONDS)

    def _publish(self) -> None:
        if self._rank:
            self._store.put(f"progress {self._rank}", repr(self._fraction).encode())
        else:
            others = (self._store.get(f"progress {rank}") for rank in range(1, self._ranks))
            self._report((self._fraction + sum(float(own or 0) for own in others)) / self._ranks)
