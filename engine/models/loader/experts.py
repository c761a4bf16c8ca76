"""Loads a rank's routed experts, and packs each projection as one stack.

A layer has thousands of small tensors, so they are read, checksummed and packed in batches.
"""

from typing import NamedTuple

from torch import Tensor

from baton.models.moe import MoEConfig
from engine.kernels.interface import Kernels
from engine.kernels.interface.matmul import Experts
from engine.kernels.interface.weights import Int8, Matrix, Weight
from engine.models.loader.weights import Part, Region, Weights

# A batch's size bounds the temporary copies. On a GPU, it must also outweigh the kernel launches.
_CPU_BATCH_BYTES, _GPU_BATCH_BYTES = 4 << 20, 192 << 20


class ExpertShard(NamedTuple):
    """The part of one layer's routed experts that a rank holds."""

    config: MoEConfig
    hidden: int
    experts: range
    columns: range  # of each expert's intermediate size
    is_stacked: bool  # the checkpoint holds all of a layer's experts in two tensors


def load_experts(weights: Weights, kernels: Kernels, shard: ExpertShard, *, int8: bool) -> Experts:
    # The config does not say which layers were left unquantized.
    int4 = shard.config.int4 and weights.has("experts.0.gate_proj.weight_packed")
    expert_bytes = 3 * shard.hidden * len(shard.columns) * (0.5 if int4 else weights.dtype.itemsize)
    limit = _CPU_BATCH_BYTES if weights.device.type == "cpu" else _GPU_BATCH_BYTES
    step = max(1, int(limit / max(1, expert_bytes)))

    stacks: dict[bool, Matrix] = {}
    for start in range(0, len(shard.experts), step):
        batch = shard.experts[start : start + step]
        for gated in (True, False):
            if shard.is_stacked:
                weight: Weight = _read_stacked(weights, shard, batch, gated=gated)
            else:
                weight = _read_separate(weights, shard, batch, gated=gated, int4=int4)
            if int8 and isinstance(weight, Tensor):
                weight = Int8.of(weight)
            packed = kernels.pack_stack(weight, len(batch), gated=gated)
            if not start:
                stacks[gated] = _empty_stack(packed, shard)
            _copy_into(stacks[gated], start, packed)
    return Experts(gate_up=stacks[True], down=stacks[False])


def _read_separate(
    weights: Weights, shard: ExpertShard, batch: range, *, gated: bool, int4: bool
) -> Weight:
    """Returns the rows of each expert in turn: of gate_proj then up_proj, or of down_proj."""
    size, hidden = shard.config.size, shard.hidden
    kinds = ("gate_proj", "up_proj") if gated else ("down_proj",)
    names = [f"experts.{index}.{kind}" for index in batch for kind in kinds]
    shape = (size, hidden) if gated else (hidden, size)
    region = Region(shard.columns) if gated else Region(columns=shard.columns)
    if int4:
        return weights.int4(names, *shape, region)
    return weights.concatenated([Part(f"{name}.weight", region) for name in names], *shape)


def _read_stacked(weights: Weights, shard: ExpertShard, batch: range, *, gated: bool) -> Tensor:
    """Granite stacks a layer's experts in two tensors, with gate rows before up rows."""
    count, size, columns = shard.config.count, shard.config.size, shard.columns
    if not gated:
        parts = [Part("output_linear.weight", Region(None, columns, index)) for index in batch]
        return weights.concatenated(parts, count, shard.hidden, size)
    halves = columns, range(size + columns.start, size + columns.stop)
    regions = [Region(rows, matrix=index) for index in batch for rows in halves]
    parts = [Part("input_linear.weight", region) for region in regions]
    return weights.concatenated(parts, count, 2 * size, shard.hidden)


def _empty_stack(batch: Matrix, shard: ExpertShard) -> Matrix:
    """Allocates room for all of the shard's experts, packed as those of `batch` are."""
    count = len(shard.experts)

    def room(values: Tensor) -> Tensor:
        return values.new_empty(len(values) // batch.stacked * count, *values.shape[1:])

    return batch._replace(
        data=room(batch.data),
        scales=None if batch.scales is None else room(batch.scales),
        stacked=count,
        first=shard.experts.start,
        total_experts=shard.config.count,
    )


def _copy_into(stack: Matrix, index: int, batch: Matrix) -> None:
    for whole, part in ((stack.data, batch.data), (stack.scales, batch.scales)):
        if whole is not None and part is not None:
            start = len(whole) // stack.stacked * index
            whole[start : start + len(part)] = part
