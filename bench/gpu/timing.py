"""Times work on the GPU, and measures the two limits that no kernel can pass."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple, Self

import torch

from bench.gpu.results import Result, figure
from engine.device import Mark
from engine.kernels.cuda.graphs import cuda_recorder

Work = Callable[[], object]


def wall_seconds(work: Work, repeats: int = 5) -> float:
    """The median of whole calls, the host's part included, after two that do not count."""
    times = []
    for _ in range(2 + repeats):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return median(times[2:])


def device_seconds(works: Sequence[Work]) -> float:
    """For each, when a graph runs them in turn. Together they should overflow the GPU's cache."""
    torch.cuda.empty_cache()  # of earlier graphs, since a capture cannot free it
    replay = cuda_recorder()(lambda: all(work() is not None for work in works))
    count = max(2, round(0.005 / wall_seconds(replay, 1)))
    return wall_seconds(lambda: [replay() for _ in range(count)]) / count / len(works)


def queued_seconds(work: Work, count: int) -> float:
    """For each call, with none of the host's time: the host is kept ahead of the GPU."""
    times, blocker = [], torch.randn(8192, 8192, device="cuda")
    for _ in range(4):
        blocker @ blocker  # some 20 ms, for which the host gets ahead
        start = Mark(blocker.device)
        for _ in range(count):
            work()
        (end := Mark(blocker.device)).wait()
        times.append(end.seconds_since(start) / count)
    return median(times[1:])


class Limits(NamedTuple):
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls) -> Self:
        """A large copy, counting what it reads and writes, and a large bfloat16 product."""
        source, target = torch.randn(2, 1 << 29, device="cuda")
        copying = wall_seconds(lambda: [target.copy_(source) for _ in range(10)]) / 10
        left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
        multiplying = device_seconds([partial(torch.mm, left, right.T)])
        return cls(2 * source.nbytes / copying, 2 * 8192**3 / multiplying)

    def figures(self) -> list[Result]:
        return [
            figure("memory limit", self.bytes_per_second / 1e9, "GB/s", "a copy of 2 GiB"),
            figure("compute limit", self.flops / 1e12, "TFLOP/s", "a bfloat16 product, 8192 cubed"),
        ]

    def judge(
        self,
        name: str,
        seconds: float,
        *,
        size: float = 0,
        flops: float = 0,
        target: float | None = None,
        peer: tuple[str, float] | None = None,
    ) -> Result:
        """Work that must read `size` bytes and do `flops` is held to the slower of the two."""
        reading, computing = size / self.bytes_per_second, flops / self.flops
        note = "bound by memory" if reading > computing else "bound by compute"
        note += f"; {peer[0]} takes {peer[1] * 1e3:.4g} ms" if peer else ""
        share, speedup = max(reading, computing) / seconds, peer[1] / seconds if peer else None
        return figure(name, seconds * 1e3, "ms", note, share=share, target=target, speedup=speedup)
