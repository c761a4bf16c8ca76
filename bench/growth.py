"""How time and memory grow with the job: `python -m bench.growth [FLAG...]`.

It runs three jobs at two sizes on the default cluster. The KV pools are filled beforehand, so any
growth in memory is the cluster's own. Memory is the peak of all its processes' resident sizes.
"""

import asyncio
import random
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import psutil

from bench.common.agents import Script, run_scripts
from bench.common.launched import launched
from bench.common.limits import prompt_flops
from bench.common.load import GREEDY, SAMPLED, Target, checked, succeeded
from bench.common.workload import words
from cluster.config import DEFAULT_MODEL, Model
from cluster.planning.models import resolve_model

_FACTOR, _SESSIONS_AT_ONCE = 10, 8
_Job = Callable[[Target, int], Coroutine[Any, Any, None]]


async def _streams(target: Target, count: int) -> None:
    draw = random.Random(f"streams/{count}")
    bodies = [SAMPLED | {"prompt": words(draw, 32), "max_tokens": 128} for _ in range(count)]
    await checked(target, bodies, count)


async def _context(target: Target, tokens: int) -> None:
    prompt = words(random.Random(f"context/{tokens}"), tokens)
    await checked(target, [GREEDY | {"prompt": prompt, "max_tokens": 1}], 1)


async def _sessions(target: Target, count: int) -> None:
    """Runs named sessions of two turns, all of which the router and the workers remember."""

    def script(name: str) -> Script:
        draw, fields = random.Random(name), SAMPLED | {"max_tokens": 8, "prompt_cache_key": name}
        return Script("", [(0, words(draw, 32), fields) for _ in range(2)])

    scripts = [script(f"{count}/{number}") for number in range(count)]
    succeeded(await run_scripts(target, scripts, concurrency=_SESSIONS_AT_ONCE))


async def _measure(launcher: int, job: Coroutine[Any, Any, None]) -> tuple[float, float]:
    """Seconds, and MiB."""
    processes, peak = psutil.Process(launcher).children(recursive=True), 0
    began, running = time.perf_counter(), asyncio.create_task(job)
    while not running.done():
        await asyncio.wait([running], timeout=0.2)
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(process.memory_info().rss for process in processes))
    await running
    return time.perf_counter() - began, peak / 2**20


def main() -> None:
    spec = resolve_model(Model(source=DEFAULT_MODEL))
    arithmetic = prompt_flops(spec, 800 * _FACTOR) / prompt_flops(spec, 800)
    jobs: dict[str, tuple[_Job, int, float]] = {
        "streams": (_streams, 6, _FACTOR),
        "tokens of context": (_context, 800, arithmetic),
        "sessions": (_sessions, 16, _FACTOR),
    }
    with launched(["--kv-memory", "256MiB", *sys.argv[1:]], speculate=True) as (launcher, url):
        target = Target(url)
        for tokens in range(2000, 2006):
            asyncio.run(_context(target, tokens))
        for name, (job, size, work) in jobs.items():
            sizes = size, size * _FACTOR
            small, large = (asyncio.run(_measure(launcher, job(target, n))) for n in sizes)
            print(
                f"{sizes[0]} to {sizes[1]} {name}: {work:.1f}x the work, {small[0]:.2f} to "
                f"{large[0]:.2f} s ({large[0] / small[0]:.1f}x), "
                f"{small[1]:.0f} to {large[1]:.0f} MiB"
            )


if __name__ == "__main__":
    main()
