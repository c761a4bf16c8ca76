"""Loads a rank's routed experts, and packs each projection as one stack.

A layer has thousands of small tensors, so they are read, checksummed and packed in batches.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton.errors import SetupError
from baton.models.moe import MoEConfig
from baton.models.quantization import FOUR_BIT
from engine.kernels.interface import Kernels
from engine.kernels.interface.matmul import Experts
from engine.kernels.interface.weights import (
    TENSORS,
    Int8,
    Matrix,
    Weight,
    join_rows,
    take_rows,
)
from engine.models.loader.weights import WHOLE, Part, Region, Weights

# A batch's size bounds the temporary copies. On a GPU, it must also outweigh the kernel launches.
_CPU_BATCH_BYTES, _GPU_BATCH_BYTES = 4 << 20, 192 << 20


class ExpertShard(NamedTuple):
    """The part of one layer's routed experts that a rank holds."""

    config: MoEConfig
    hidden: int
    experts: range
    columns: range  # of each expert's intermediate size
    has_down_bias: bool  # of the ranks that divide an expert's columns, only one adds it


def load_experts(weights: Weights, kernels: Kernels, shard: ExpertShard, *, int8: bool) -> Experts:
    gate_up, down = (
        _load_stack(_Projection(weights, shard, gated=gated), kernels, int8=int8)
        for gated in (True, False)
    )
    return Experts(gate_up, down, shard.config.swiglu)


class _Projection:
    """Reads the experts' gate and up rows, or their down rows, in any of the stored forms."""

    def __init__(self, weights: Weights, shard: ExpertShard, *, gated: bool) -> None:
        self.weights, self.shard, self.gated = weights, shard, gated
        config, stacked = shard.config, shard.config.names.stacked
        if not stacked and not weights.has_matrix("experts.0.gate_proj.weight"):
            stacked = "experts.gate_up_proj", "experts.down_proj"  # as transformers holds them
        self._stack = stacked[not gated] if stacked and weights.has_matrix(stacked[0]) else ""
        self._kinds = ("gate_proj", "up_proj") if gated else ("down_proj",)
        self._shape: tuple[int, ...] = config.size, shard.hidden
        if not gated:
            self._shape = self._shape[::-1]
        if self._stack:
            self._shape = config.count, len(self._kinds) * self._shape[0], self._shape[1]
        # A stack has one format, so the first expert's stands for all.
        first = self._stack or f"experts.0.{self._kinds[0]}.weight"
        self._storage = weights.storage(first, self._shape)

    @property
    def expert_bytes(self) -> int:
        """About how much the shard of one expert's three matrices takes."""
        size = self._storage and (0.5 if self._storage.scheme.format in FOUR_BIT else 1)
        values = 3 * self.shard.hidden * len(self.shard.columns)
        return int(values * (size or self.weights.dtype.itemsize))

    def matrices(self, batch: range) -> Weight:
        """Returns the rows of each expert in turn, with all of its gate rows before its up rows."""
        columns, size = self.shard.columns, self.shard.config.size
        region = Region(columns) if self.gated else Region(columns=columns)
        if not self._stack:
            return self._from_modules(batch, region)
        if not self.gated:
            return self._from_stack(batch, region)
        rows = torch.arange(len(batch) * 2 * len(columns), device=self.weights.device)
        if self.shard.config.interleaved:
            pairs = self._from_stack(batch, Region(self._paired_rows))
            return take_rows(pairs, self._unpaired(rows, batch))
        if len(columns) == size:
            return self._from_stack(batch, WHOLE)
        halves = columns, range(size + columns.start, size + columns.stop)
        joined = join_rows([self._from_stack(batch, Region(half)) for half in halves])
        return take_rows(joined, rows.view(2, len(batch), len(columns)).transpose(0, 1).flatten())

    def biases(self, batch: range) -> Tensor | None:
        config = self.shard.config
        if not config.expert_bias or not (self.gated or self.shard.has_down_bias):
            return None
        assert config.interleaved, "only interleaved stacks have biases"
        rows = self._paired_rows if self.gated else None
        parts = [Part(f"{self._stack}_bias", Region(rows, matrix=index)) for index in batch]
        values = self.weights.concatenated(parts, *self._shape[:2]).float()
        return self._unpaired(values, batch) if self.gated else values

    @property
    def _paired_rows(self) -> range:
        return range(2 * self.shard.columns.start, 2 * self.shard.columns.stop)

    def _unpaired(self, values: Tensor, batch: range) -> Tensor:
        return values.view(len(batch), len(self.shard.columns), 2).mT.flatten()

    def _from_modules(self, batch: range, region: Region) -> Weight:
        weights, shape = self.weights, self._shape
        names = [f"experts.{index}.{kind}.weight" for index in batch for kind in self._kinds]
        try:
            return weights.matrices([Part(name, region) for name in names], shape, self._storage)
        except SetupError as error:
            for name in filter(weights.has_matrix, names):
                if weights.storage(name, shape) != self._storage:
                    raise SetupError(
                        f"{weights.prefix}{name} is not stored as the first expert's matrix is, "
                        f"but a layer's routed experts must share one format. {error}"
                    ) from None
            raise

    def _from_stack(self, batch: range, region: Region) -> Weight:
        if self._storage or not self.shard.config.interleaved:
            parts = [Part(self._stack, region._replace(matrix=index)) for index in batch]
            return self.weights.matrices(parts, self._shape, self._storage)
        count, outputs, inputs = self._shape
        parts = [Part(self._stack, Region(region.columns, region.rows, index)) for index in batch]
        values = self.weights.concatenated(parts, count, inputs, outputs)
        return values.unflatten(0, (len(batch), len(values) // len(batch))).mT.flatten(0, 1)


def _load_stack(projection: _Projection, kernels: Kernels, *, int8: bool) -> Matrix:
    shard, is_cpu = projection.shard, projection.weights.device.type == "cpu"
    limit = _CPU_BATCH_BYTES if is_cpu else _GPU_BATCH_BYTES
    step = max(1, limit // max(1, projection.expert_bytes))
    for start in range(0, len(shard.experts), step):
        batch = shard.experts[start : start + step]
        weight, bias = projection.matrices(batch), projection.biases(batch)
        if int8 and isinstance(weight, Tensor):
            weight = Int8.of(weight)
        packed = kernels.pack_stack(weight, len(batch), gated=projection.gated, bias=bias)
        if not start:
            stack = _empty_stack(packed, shard)
        _copy_into(stack, start, packed)
    return stack


def _empty_stack(batch: Matrix, shard: ExpertShard) -> Matrix:
    """Allocates room for all of the shard's experts, packed as those of `batch` are."""
    count = len(shard.experts)
    room: dict[str, Any] = {
        field: values.new_empty(len(values) // batch.stacked * count, *values.shape[1:])
        for field in TENSORS
        if (values := getattr(batch, field)) is not None
    }
    return batch._replace(
        stacked=count, first=shard.experts.start, total_experts=shard.config.count, **room
    )


def _copy_into(stack: Matrix, index: int, batch: Matrix) -> None:
    for field in TENSORS:
        whole, part = getattr(stack, field), getattr(batch, field)
        if whole is not None:
            start = len(whole) // stack.stacked * index
            whole[start : start + len(part)] = part
