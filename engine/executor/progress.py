"""How far a replica's ranks are with their weights, repeated until they have started."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from engine.distributed.rendezvous import RendezvousStore

logger = logging.getLogger(__name__)

_REPEAT_SECONDS = 0.5
_FETCH_SHARE = 0.5  # of the whole, if there is a download


class Progress:
    """Each rank leaves its own on the board, and the first reports the mean."""

    def __init__(
        self, rank: int, ranks: int, board: RendezvousStore, report: Callable[[float], None]
    ) -> None:
        self._rank, self._ranks, self._board, self._report = rank, ranks, board, report
        self._fraction = self._fetched = 0.0
        self._ended = asyncio.Event()

    def fetched(self, done: int, total: int) -> None:
        self._fraction = self._fetched = _FETCH_SHARE * done / max(total, 1)

    def loaded(self, fraction: float) -> None:
        self._fraction = self._fetched + (1 - self._fetched) * fraction

    def begin(self) -> None:
        self._repeater = asyncio.create_task(self._repeat())

    async def end(self) -> None:
        """No report is made after this."""
        self._ended.set()
        await self._repeater

    async def _repeat(self) -> None:
        while not self._ended.is_set():
            try:
                await asyncio.to_thread(self._share)
            except Exception as error:  # a restart of the head must not cost a long load
                logger.warning("Progress cannot be reported: %r", error)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _REPEAT_SECONDS)

    def _share(self) -> None:
        if self._rank:
            self._board.put(f"progress {self._rank}", repr(self._fraction).encode())
        else:
            others = (self._board.get(f"progress {rank}") for rank in range(1, self._ranks))
            self._report((self._fraction + sum(float(own or 0) for own in others)) / self._ranks)
