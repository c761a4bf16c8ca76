"""A local cluster's overhead: `python -m bench.footprint`.

It starts the default cluster, and prints the time to ready, the memory, and the CPU that
everything but the engine's threads spends for each streamed token.
"""

import asyncio
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from bench.common.launched import launched
from bench.common.load import Target, run_load
from bench.common.workload import Workload
from cluster.client import fetch_status

_ENGINE_THREADS = ("baton-engine", "baton-kernels")
_WORKLOAD = Workload(streams=32, requests=32, prompt_tokens=16, output_tokens=256)
_IDLE_SECONDS = 15
_RUNS = 5


def _processes(launcher: int) -> list[psutil.Process]:
    return [psutil.Process(launcher), *psutil.Process(launcher).children(recursive=True)]


def _outside_engine(launcher: int) -> Counter[str]:
    """Nanoseconds of CPU so far, for each process."""
    spent: Counter[str] = Counter()
    for process in _processes(launcher):
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            try:
                if (thread / "comm").read_text().strip() not in _ENGINE_THREADS:
                    used = int((thread / "schedstat").read_text().split()[0])
                    spent[f"{process.name()} ({process.pid})"] += used
            except OSError:
                continue  # the thread has exited
    return spent


def _memory_beside_pools(launcher: int, url: str) -> float:
    """In GiB. Only blocks that were written take memory, and those are cached afterwards."""
    workers = fetch_status(url)["workers"]
    pools = sum(worker["blocks_cached"] * worker["block_bytes"] for worker in workers)
    return (sum(p.memory_full_info().pss for p in _processes(launcher)) - pools) / 2**30


def _measure(launcher: int, url: str) -> None:
    time.sleep(5)  # start-up work trails off
    before = _outside_engine(launcher)
    time.sleep(_IDLE_SECONDS)
    idle = (_outside_engine(launcher) - before).total() / 1e9 / _IDLE_SECONDS
    print(f"Idle: {idle:.3f} of a core")
    for run in range(_RUNS):
        before = _outside_engine(launcher)
        samples = asyncio.run(run_load(Target(url), _WORKLOAD, f"footprint/{run}", 600))
        spent = _outside_engine(launcher) - before
        per_token = 1000 * sum(sample.usage["completion_tokens"] for sample in samples)
        parts = ", ".join(f"{name} {used / per_token:.0f}" for name, used in spent.most_common(6))
        print(f"Outside the engine: {spent.total() / per_token:.0f} µs a token ({parts})")
    print(f"Memory (PSS) beside the KV pools: {_memory_beside_pools(launcher, url):.2f} GiB")


def main() -> None:
    began = time.monotonic()
    with launched(sys.argv[1:]) as (launcher, url):
        print(f"Ready: {time.monotonic() - began:.1f} s")
        _measure(launcher, url)


if __name__ == "__main__":
    main()
