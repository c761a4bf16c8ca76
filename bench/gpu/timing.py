"""Times work on the GPU, and measures its roofline limits: memory bandwidth and FLOP/s."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple, Self

import torch

from bench.gpu.results import Result, figure
from engine.kernels.cuda.graphs import cuda_recorder
from engine.kernels.device import DeviceEvent
from engine.kernels.interface.weights import TENSORS, Matrix

Work = Callable[[], object]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def bytes_of(*parts: object) -> int:
    """The memory of those parts that are matrices."""
    matrices = [part for part in parts if isinstance(part, Matrix)]
    tensors = [getattr(matrix, field) for matrix in matrices for field in TENSORS]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


class Seconds(NamedTuple):
    median: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, times: Sequence[float]) -> Self:
        return cls(median(times), min(times), max(times))


def wall_seconds(work: Work, repeats: int = 5, parts: int = 1) -> Seconds:
    """Wall time for each of a call's equal `parts`, after two warm-up calls."""
    times = []
    for _ in range(2 + repeats):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / parts)
    return Seconds.of(times[2:])


def device_seconds(works: Sequence[Work]) -> Seconds:
    """Time per work when a CUDA graph runs them all. Together they should overflow the L2 cache."""
    torch.cuda.empty_cache()  # frees earlier graphs' memory, which a capture cannot do
    replay = cuda_recorder()(lambda: all(work() is not None for work in works))
    count = max(2, round(0.005 / wall_seconds(replay, 1).median))
    return wall_seconds(lambda: [replay() for _ in range(count)], parts=count * len(works))


def queued_seconds(work: Work, count: int) -> Seconds:
    """GPU time per call. The host is kept ahead of the GPU, so its time does not count."""
    times, blocker = [], torch.randn(8192, 8192, device="cuda")
    for _ in range(6):
        blocker @ blocker  # about 20 ms, during which the host gets ahead
        start = DeviceEvent(blocker.device)
        for _ in range(count):
            work()
        (end := DeviceEvent(blocker.device)).wait()
        times.append(end.seconds_since(start) / count)
    return Seconds.of(times[1:])


class Limits(NamedTuple):
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls) -> Self:
        """Bandwidth is the better of a large sum and copy. FLOP/s comes from a bfloat16 matmul."""
        source, target = torch.randn(2, 1 << 29, device="cuda")
        reading = device_seconds([source.sum]).median
        copying = device_seconds([partial(target.copy_, source)]).median
        left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
        multiplying = device_seconds([partial(torch.mm, left, right.T)]).median
        return cls(source.nbytes / min(reading, copying / 2), 2 * 8192**3 / multiplying)

    def figures(self) -> list[Result]:
        return [
            figure("memory limit", self.bytes_per_second / 1e9, "GB/s", "2 GiB, summed or copied"),
            figure("compute limit", self.flops / 1e12, "TFLOP/s", "a bfloat16 matmul, 8192 cubed"),
        ]

    def compare(
        self,
        name: str,
        seconds: Seconds,
        *,
        size: float = 0,
        flops: float = 0,
        peer: tuple[str, float] | None = None,
    ) -> Result:
        """Compares `seconds` with the roofline time for reading `size` bytes and doing `flops`."""
        reading, computing = size / self.bytes_per_second, flops / self.flops
        note = "bound by memory" if reading > computing else "bound by compute"
        note += f"; {peer[0]} takes {peer[1] * 1e3:.4g} ms" if peer else ""
        shares = [max(reading, computing) / time for time in seconds]
        speedup = peer[1] / seconds.median if peer else None
        return figure(name, seconds.median * 1e3, "ms", note, shares, speedup)
