"""How batches affect interactive latency, and their speed: `python -m bench.background [FLAG...]`.

The flags go to `baton serve`. Batch items and interactive requests are cold and of equal length.
"""

import asyncio
import random
import sys
import time
from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from itertools import accumulate, pairwise
from statistics import median
from typing import Any

from bench.common.figures import cell, percentile, spread
from bench.common.launched import launched
from bench.common.load import Sample, Target, run_arrivals, run_load, succeeded
from bench.common.workload import Workload
from cluster.client import Client, account_path

_PAIRS, _TIMEOUT = 5, 600
_BULK = Workload(streams=64, requests=128, prompt_tokens=128, output_tokens=32)
_INTERACTIVE, _LOAD, _DEPTH = replace(_BULK, requests=100), 0.5, 5000
_QUIET_SECONDS = 11  # after this long without interactive requests, a worker counts as idle


class _Cluster:
    def __init__(self, url: str) -> None:
        self.target, self._client = Target(url), Client(url)
        self._base = account_path("default")
        self._model = self._client.call("/v1/models")["data"][0]["id"]

    def submit(self, workload: Workload, seed: str) -> str:
        fields = {"max_tokens": workload.output_tokens, "temperature": 0, "ignore_eos": True}
        items = [{"prompt": text, "raw": True} | fields for text in workload.prompts(seed)]
        path = f"{self._base}/run/{self._model}?queueRequest=true"
        return self._client.call(path, {"requests": items})["result"]["request_id"]

    def progress(self, batch: str) -> dict[str, Any]:
        return self._client.call(f"{self._base}/batches/{batch}")["result"]

    def cancel(self, batch: str) -> None:
        self._client.call(f"{self._base}/batches/{batch}/cancel", b"")
        self.await_items(running=False)

    def await_items(self, *, running: bool) -> None:
        def has_items() -> bool:
            workers = self._client.call("/admin/status")["workers"]
            return any(worker["background"]["running"] for worker in workers)

        while has_items() != running:
            time.sleep(0.01)


def _drain(cluster: _Cluster, seed: str) -> dict[str, float]:
    began = time.perf_counter()
    succeeded(asyncio.run(run_load(cluster.target, _BULK, f"{seed}/peak", _TIMEOUT)))
    peak = _BULK.requests / (time.perf_counter() - began)
    time.sleep(_QUIET_SECONDS)
    began = time.time()
    batch = cluster.submit(_BULK, f"{seed}/drain")
    cluster.await_items(running=True)
    start = time.time() - began
    while not (found := cluster.progress(batch))["ended_at"]:
        time.sleep(2)  # polling takes CPU from the workers
    ended = datetime.fromisoformat(found["ended_at"]).timestamp()
    drained = found["succeeded"] / (ended - began)
    return {"Peak, requests/s": peak, "Drain / peak": drained / peak, "Start, s": start}


def _latencies(samples: list[Sample]) -> dict[str, float]:
    ttfts = [s.arrivals[0] - s.sent for s in succeeded(samples)]
    gaps = [later - earlier for s in samples for earlier, later in pairwise(s.arrivals)]
    return {
        f"p{rank} {name}": 1e3 * (percentile(seconds, rank / 100) or 0)
        for name, seconds in (("TTFT", ttfts), ("inter-token", gaps))
        for rank in (50, 90)
    }


def _with_interactive_load(cluster: _Cluster, rate: float, seed: str) -> dict[str, float]:
    """Runs without, with, with and without a batch, so that a drift in speed cancels out.

    Both sides get the same arrival times.
    """

    def interactive(half: int, side: str) -> list[Sample]:
        draw, own = random.Random(f"{seed}/{half}"), f"{seed}/{half}/{side}"
        times = list(accumulate(draw.expovariate(rate) for _ in range(_INTERACTIVE.requests)))
        return asyncio.run(run_arrivals(cluster.target, _INTERACTIVE, times, own, _TIMEOUT))

    first = interactive(0, "alone")
    batch = cluster.submit(replace(_BULK, requests=_DEPTH), f"{seed}/queued")
    cluster.await_items(running=True)
    began = time.perf_counter()
    beside = _latencies(interactive(0, "beside") + interactive(1, "beside"))
    progress = cluster.progress(batch)["succeeded"] / (time.perf_counter() - began)
    cluster.cancel(batch)
    figures = {"Items that ended meanwhile, per s": progress}
    for name, alone in _latencies(first + interactive(1, "alone")).items():
        figures |= {f"{name} alone, ms": alone, f"{name}, beside / alone": beside[name] / alone}
    return figures


def main() -> None:
    figures: dict[str, list[Any]] = defaultdict(list)

    def note(run: dict[str, float]) -> None:
        print({name: round(value, 3) for name, value in run.items()}, file=sys.stderr, flush=True)
        for name, value in run.items():
            figures[name].append(value)

    with launched(["--kv-memory", "1GiB", *sys.argv[1:]]) as (_, url):
        cluster = _Cluster(url)
        asyncio.run(run_load(cluster.target, _BULK, "warm", _TIMEOUT))
        for pair in range(_PAIRS):
            note(_drain(cluster, str(pair)))
        rate = _LOAD * median(figures["Peak, requests/s"])
        for pair in range(_PAIRS):
            note(_with_interactive_load(cluster, rate, str(pair)))
    for name, values in figures.items():
        print(f"{name}: {cell(spread(values))}")


if __name__ == "__main__":
    main()
