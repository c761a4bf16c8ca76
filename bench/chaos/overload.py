"""Measures throughput at full concurrency, and then at ten times that request rate."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from bench.chaos.requests import draw_request
from bench.chaos.resources import mean, watching
from bench.chaos.subject import DECODE, MAX_RUNNING, Subject
from bench.common.load import Sample, Target, send_all, send_at

FACTOR = 10
_RAMP = 1 / 3  # this share of a run is excluded, since prefill is still filling the queue


@dataclass
class Round:
    peak: float  # output tokens a second, of requests that completed
    overloaded: float
    refused: float  # the share that got a 429
    failed: list[str]  # in any other way
    mebibytes: float  # at the end of the overload


async def run_overload(subject: Subject, seconds: float, seed: str) -> Round:
    target, draw = Target(subject.url, "chat", keep_alive=True), random.Random(seed)
    full = await send_all(target, requests_for(seconds, f"{seed}/full"), DECODE * MAX_RUNNING)
    peak, done = _throughput(full, seconds), [sample for sample in full if not sample.error]
    rate = peak * len(done) / sum(len(sample.arrivals) for sample in done)
    times = sorted(draw.uniform(0, seconds) for _ in range(round(FACTOR * rate * seconds)))
    async with watching(subject) as series:
        flood = await send_at(target, [(at, draw_request(f"{seed}/{at}")) for at in times])
    await subject.idle()
    return Round(
        peak=peak,
        overloaded=_throughput(flood, seconds),
        refused=sum(sample.status == 429 for sample in flood) / len(flood),
        failed=[s.error for s in full + flood if s.error and s.status != 429],
        mebibytes=mean(series[len(series) // 2 :]).mebibytes,
    )


def requests_for(seconds: float, seed: str) -> Iterator[dict]:
    end = time.monotonic() + seconds
    for number in count():
        if time.monotonic() > end:
            return
        yield draw_request(f"{seed}/{number}")


def _throughput(samples: list[Sample], seconds: float) -> float:
    began = samples[0].sent
    first, last = began + _RAMP * seconds, began + seconds
    arrivals = (at for sample in samples if not sample.error for at in sample.arrivals)
    return sum(first <= at < last for at in arrivals) / (last - first)
