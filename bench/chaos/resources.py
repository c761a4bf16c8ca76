"""What all of a cluster's processes hold, over time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import psutil

from bench.chaos.subject import Subject

_PERIOD_SECONDS = 2


class Held(NamedTuple):
    mebibytes: float  # resident, and not from files
    threads: float
    descriptors: float


@asynccontextmanager
async def watching(subject: Subject) -> AsyncIterator[list[Held]]:
    series: list[Held] = []

    async def watch() -> None:
        while True:
            series.append(await asyncio.to_thread(_measure, subject))
            await asyncio.sleep(_PERIOD_SECONDS)

    task = asyncio.create_task(watch())
    try:
        yield series
    finally:
        task.cancel()


def mean(series: list[Held]) -> Held:
    return Held(*(sum(values) / len(values) for values in zip(*series, strict=True)))


def _measure(subject: Subject) -> Held:
    memory = threads = descriptors = 0
    for process in subject.processes():
        with suppress(psutil.Error):
            use = process.memory_info()
            memory += use.rss - use.shared
            threads += process.num_threads()
            descriptors += process.num_fds()
    return Held(memory / 2**20, threads, descriptors)
