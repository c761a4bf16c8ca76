"""Steady load on a cluster whose workers are killed and frozen, and whose transfers are damaged."""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise, takewhile
from statistics import fmean

import psutil

from baton.blocks import BLOCK_TOKENS
from bench.chaos.requests import draw_request
from bench.chaos.serve import FLIP_SWITCH
from bench.chaos.subject import Subject, Worker
from bench.common.load import Sample, Target, send_all

_STREAMS = 8
_FLUSHES = 4
_FROZEN_SECONDS = 6  # longer than a router's timeout, and shorter than Ray Serve's


@dataclass
class Survival:
    requests: int
    failed: list[str]
    different: int  # outputs that differ from the undisturbed run's
    faults: dict[str, int]
    damaged_transfers: int
    resume_seconds: list[float]  # the longest pause of each stream whose worker was killed


async def run_faults(subject: Subject, requests: int, seed: str, pause: float = 0) -> Survival:
    """Runs until `requests` are sent and a round of faults ends, and then checks for leaks."""
    target, injector = Target(subject.url, "chat"), _FaultInjector(subject, random.Random(seed))
    distinct = await _enough_to_flush(subject, target, seed)
    bodies = [draw_request(f"{seed}/{number}") for number in range(distinct)]
    undisturbed = await send_all(target, bodies, _STREAMS)
    (subject.folder / FLIP_SWITCH).touch()
    sent = 0
    injecting = asyncio.create_task(injector.run(lambda: sent >= requests))

    def again() -> Iterator[dict]:
        nonlocal sent
        for sent in takewhile(lambda _: not injecting.done(), count()):
            yield bodies[sent % distinct]

    samples = await send_all(target, again(), _STREAMS, pause=pause)
    (subject.folder / FLIP_SWITCH).unlink()
    await injecting
    await subject.idle()
    pairs = ((sample, undisturbed[number % distinct]) for number, sample in enumerate(samples))
    return Survival(
        requests=len(samples),
        failed=[sample.error for sample in undisturbed + samples if sample.error],
        different=sum(_output(ours) != _output(theirs) for ours, theirs in pairs),
        faults=dict(injector.counts),
        damaged_transfers=subject.logged("a checksum did not match"),
        resume_seconds=sorted(_pauses(samples, injector.kills)),
    )


async def _enough_to_flush(subject: Subject, target: Target, seed: str) -> int:
    """The number of distinct requests that evicts each from every cache before it is resent."""
    probes = await send_all(target, [draw_request(f"{seed}/probe {n}") for n in range(8)], _STREAMS)
    tokens = fmean(probe.usage.get("total_tokens", BLOCK_TOKENS) for probe in probes)
    blocks = sum(worker["blocks_total"] for worker in await subject.workers())
    return math.ceil(_FLUSHES * blocks * BLOCK_TOKENS / tokens)


class _FaultInjector:
    """Injects one fault at a time, and waits for the cluster to recover after each."""

    def __init__(self, subject: Subject, draw: random.Random) -> None:
        self._subject, self._draw = subject, draw
        self.counts: Counter[str] = Counter()
        self.kills: dict[str, float] = {}  # when each decode worker was killed

    async def run(self, is_enough: Callable[[], bool]) -> None:
        faults: dict[str, Callable[[], Awaitable[list[Worker]]]] = {
            "lost node": self._lose_node,
            "killed decode": partial(self._kill, "decode"),
            "killed prefill": partial(self._kill, "prefill"),
            "frozen decode": partial(self._freeze, "decode"),
            "frozen prefill": partial(self._freeze, "prefill"),
        }
        while not (self.counts and is_enough()):
            for name, fault in faults.items():
                await asyncio.sleep(self._draw.uniform(0.5, 2))
                lost = frozenset(worker["id"] for worker in await fault())
                await self._subject.recovered(without=lost)
                self.counts[name] += 1

    async def _busy(self, role: str) -> Worker:
        def busy(workers: list[Worker]) -> list[Worker]:
            return [worker for worker in workers if worker["role"] == role and worker["running"]]

        return self._draw.choice(busy(await self._subject.until(busy, f"used a {role} worker")))

    async def _kill(self, role: str) -> list[Worker]:
        victim = await self._busy(role)
        self.kills[victim["id"]] = time.perf_counter()
        psutil.Process(victim["pid"]).kill()
        return [victim]

    async def _freeze(self, role: str) -> list[Worker]:
        process = psutil.Process((await self._busy(role))["pid"])
        process.suspend()
        try:
            await asyncio.sleep(_FROZEN_SECONDS)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        return []

    async def _lose_node(self) -> list[Worker]:
        workers, node = await self._subject.workers(), self._subject.second_node()
        for process in node:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        lost = [worker for worker in workers if worker["pid"] in {p.pid for p in node}]
        self.counts["workers lost with a node"] += len(lost)
        return lost


def _output(sample: Sample) -> tuple:
    tokens = (sample.usage.get(name) for name in ("prompt_tokens", "completion_tokens"))
    return sample.choices, sample.finishes, *tokens


def _pauses(samples: Iterable[Sample], kills: dict[str, float]) -> Iterator[float]:
    for sample in samples:
        killed = kills.get(sample.worker)
        if killed and sample.arrivals and sample.arrivals[0] < killed < sample.arrivals[-1]:
            yield max(b - a for a, b in pairwise(sample.arrivals) if b > killed)
