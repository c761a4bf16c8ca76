"""Times a K2.5 layer's MLA and MoE at one rank's shard, without the collectives."""

from collections.abc import Iterator
from functools import partial

import torch

from baton.blocks import blocks_for
from baton.models.layout import Layout
from bench.gpu.results import Result
from bench.gpu.shapes import KIMI_LAYERS, spec_of
from bench.gpu.timing import Limits, bytes_of, device_seconds, normal
from engine.distributed.groups import ParallelGroups, ProcessGroup
from engine.kernels.batch import Batch
from engine.kernels.cuda.backend import CudaKernels
from engine.models.builder import LayerBuilder
from engine.models.layers.base import Step
from engine.models.layers.mla import MLAAttention
from engine.models.layers.mlp import MoE
from engine.models.loader.random_weights import RandomWeights
from engine.models.loader.weights import Weights

_SPEC = spec_of(KIMI_LAYERS)
_ARCH, _DECODES, _CONTEXT = _SPEC.architecture, 32, 16_384


def measure(limits: Limits) -> Iterator[Result]:
    for name, layout in (("tp 8", Layout(tp=8)), ("dp 8", Layout(dp=8, ep=8))):
        groups, ops = ParallelGroups(layout), CudaKernels(torch.bfloat16)
        groups.shards = groups.attention = groups.context = groups.peers = ProcessGroup(range(1), 0)
        weights = Weights(RandomWeights(ops.device), ops.dtype, ops.device)
        builder = LayerBuilder(_ARCH, weights, ops, groups)
        yield _attention(limits, builder, name)
        yield _experts(limits, builder, name, _DECODES * layout.dp)


def _attention(limits: Limits, builder: LayerBuilder, name: str) -> Result:
    """Times the projections, the absorption, the KV write and attention."""
    assert _ARCH.latent
    norm, blocks = builder.norm("norm", _ARCH.hidden_size), blocks_for(_CONTEXT)
    layer = MLAAttention(builder, norm, 0)
    pool = normal(_DECODES * blocks, *_SPEC.kv.parts[0].block_shape)
    block_tables = torch.randperm(len(pool)).view(-1, blocks).tolist()
    batch = Batch.of(([0], _CONTEXT - 1, table) for table in block_tables)
    x, residual = normal(2, _DECODES, _ARCH.hidden_size)
    cos_sin = normal(_DECODES, _ARCH.head_dim).float()
    steps = (Step(batch, cos_sin, {"kv": kv}) for kv in pool.split(1, dim=2))
    seconds = device_seconds([partial(layer.forward, x, residual, step) for step in steps])
    size = pool[:, :, 0].nbytes + bytes_of(*vars(layer).values(), *layer.up, *layer.q_lora or ())
    return limits.compare(f"K2.5 MLA layer at {name}, {_DECODES} x {_CONTEXT}", seconds, size=size)


def _experts(limits: Limits, builder: LayerBuilder, name: str, rows: int) -> Result:
    """Times the MoE gate, the shared expert and this rank's routed experts."""
    assert _ARCH.experts
    layer, x = MoE(builder, _ARCH.experts), normal(rows, _ARCH.hidden_size)
    assert layer.shared
    seconds = device_seconds([partial(layer.forward, x, None)])
    chosen = builder.kernels.select_experts(x, layer.gate)[:, : _ARCH.experts.chosen].unique()
    local = layer.experts.down.stacked
    size = float((chosen < local).sum()) / local * bytes_of(*layer.experts)
    size += bytes_of(layer.gate.matrix, layer.shared.gate_up, layer.shared.down)
    return limits.compare(f"K2.5 MoE layer at {name}, {rows} tokens", seconds, size=size)
