"""CUDA graphs for steps of few rows, where starting the kernels would take longer than they do."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

from engine.kernels.cuda.stage import FixedBuffers, Staged, Tilings
from engine.kernels.interface import Batch, Extent

# Padding is nearly free while a step is bound by reading weights, and costs little after that.
BUCKETS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 769, 32))

# Takes work, and returns what repeats it on the same memory.
Recorder: TypeAlias = Callable[[Callable[[], object]], Callable[[], object]]


def cuda_recorder() -> Recorder:
    memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(work: Callable[[], object]) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # kernels compile, and cuBLAS and NCCL set up, which a capture forbids
            stream.synchronize()
            graph.capture_begin(memory, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    return record


class Graphs:
    """Two for each bucket: one for streams alone, and one with room for prompts' wide tiles too.

    The choice depends on a batch's extent alone, as NCCL needs all ranks to replay the same one.
    """

    def __init__(
        self,
        forward: Callable[[Staged], Tensor],
        max_rows: int,
        device: torch.device,
        record: Recorder,
    ) -> None:
        self._forward, self._device = forward, device
        self._buckets = BUCKETS[: bisect_left(BUCKETS, max_rows) + 1]
        self._fixed = FixedBuffers(device)
        self._graphs: dict[tuple[int, bool], Callable[[], object]] = {}
        largest = self._stage(_made_up([self._buckets[-1]]))
        self._out = torch.empty_like(forward(largest))
        assert largest.work
        self._tilings: Tilings = largest.work.tilings
        for rows in reversed(self._buckets):  # so that each finds room in what the last has freed
            for counts in ([1] * rows, [rows]):
                self._capture(_made_up(counts), record)

    def __call__(self, batch: Batch) -> Tensor:
        extent = batch.extent
        batch, rows = replace(batch, agreed=extent), self._rows(extent)
        if rows not in self._buckets or not self._fixed.can_hold(extent):
            return self._forward(Staged(batch, rows, self._device))[: batch.rows]
        self._graphs[self._key(self._stage(batch))]()
        return self._out[: batch.rows]

    def _rows(self, extent: Extent) -> int:
        return next((bucket for bucket in self._buckets if bucket >= extent.rows), extent.rows)

    def _stage(self, batch: Batch) -> Staged:
        return Staged(batch, self._rows(batch.extent), self._device, self._fixed)

    def _key(self, staged: Staged) -> tuple[int, bool]:
        return staged.rows, len(staged.plan(self._tilings).items[1]) > 0

    def _capture(self, batch: Batch, record: Recorder) -> None:
        staged = self._stage(batch)
        if (key := self._key(staged)) not in self._graphs:
            self._graphs[key] = record(
                lambda: self._out[: staged.rows].copy_(self._forward(staged))
            )


def _made_up(counts: list[int]) -> Batch:
    """It writes only to the padding block."""
    return Batch.of(([0] * count, 0, [0] * count) for count in counts)
