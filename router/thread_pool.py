"""Runs parsing, tokenizing and image decoding off the event loop, with a bounded backlog."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from router.errors import busy

_Result = TypeVar("_Result")

_CAPACITY = 1024  # a job counts as one, and as one more for each 256 KiB of its input


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "baton-offload")
        self._backlog = 0

    async def run(self, job: Callable[[], _Result], account: str, size: int = 0) -> _Result:
        """Raises the 429 error if too much is waiting already."""
        weight = 1 + (size >> 18)
        if self._backlog + weight > _CAPACITY:
            raise busy()
        self._backlog += weight
        try:
            return await asyncio.wrap_future(self._threads.submit(job))
        finally:
            self._backlog -= weight


class ThreadPools(NamedTuple):
    """Separate pools, so that interactive requests never queue behind batch items."""

    interactive: ThreadPool
    background: ThreadPool
