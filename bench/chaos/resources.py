"""Samples the memory, threads and file descriptors of all of a cluster's processes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import psutil

from bench.chaos.subject import Subject

_PERIOD_SECONDS = 2


class ResourceUse(NamedTuple):
    mebibytes: float  # resident and not file-backed
    threads: float
    descriptors: float


@asynccontextmanager
async def watching(subject: Subject) -> AsyncIterator[list[ResourceUse]]:
    series: list[ResourceUse] = []

    async def watch() -> None:
        while True:
            series.append(await asyncio.to_thread(_measure, subject))
            await asyncio.sleep(_PERIOD_SECONDS)

    task = asyncio.create_task(watch())
    try:
        yield series
    finally:
        task.cancel()


def mean(series: list[ResourceUse]) -> ResourceUse:
    return ResourceUse(*(sum(values) / len(values) for values in zip(*series, strict=True)))


def _measure(subject: Subject) -> ResourceUse:
    memory = threads = descriptors = 0
    for process in subject.processes():
        with suppress(psutil.Error):
            use = process.memory_info()
            memory += use.rss - use.shared
            threads += process.num_threads()
            descriptors += process.num_fds()
    return ResourceUse(memory / 2**20, threads, descriptors)
