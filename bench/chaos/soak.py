"""A long steady load, with damaged transfers and clients that hang up."""

import asyncio
from dataclasses import dataclass

from bench.chaos.overload import requests_for
from bench.chaos.resources import ResourceUse, mean, watching
from bench.chaos.serve import FLIP_SWITCH
from bench.chaos.subject import Subject
from bench.common.load import Target, send_all

_STREAMS = 8
_HANG_UP_SECONDS = 1


@dataclass
class Soak:
    requests: int
    hang_ups: int
    failed: list[str]
    quarters: list[ResourceUse]  # the mean of each


async def run_soak(subject: Subject, seconds: float, seed: str) -> Soak:
    target = Target(subject.url, "chat")
    (subject.folder / FLIP_SWITCH).touch()
    async with watching(subject) as series:
        patient, impatient = await asyncio.gather(
            send_all(target, requests_for(seconds, f"{seed}/soak"), _STREAMS),
            send_all(target, requests_for(seconds, f"{seed}/leave"), 1, _HANG_UP_SECONDS),
        )
    (subject.folder / FLIP_SWITCH).unlink()
    await subject.idle()
    size = len(series) // 4
    return Soak(
        requests=len(patient) + len(impatient),
        hang_ups=sum(bool(sample.error) for sample in impatient),
        failed=[sample.error for sample in patient if sample.error],
        quarters=[mean(series[number * size :][:size]) for number in range(4)],
    )
