"""Times both halves of a whole K2.5 layer at one rank's share, without its collectives."""

from collections.abc import Iterator
from functools import partial

import torch

from baton.models.layout import Layout
from baton.specs import blocks_for
from bench.gpu.results import Result
from bench.gpu.shapes import KIMI_LAYERS, spec_of
from bench.gpu.timing import Limits, device_seconds, normal
from engine.distributed.groups import ParallelGroups, ProcessGroup
from engine.kernels.cuda.backend import CudaKernels
from engine.kernels.interface import Batch, Matrix
from engine.models.builder import LayerBuilder
from engine.models.layers.attention import MLAAttention
from engine.models.layers.mlp import MoE
from engine.models.loader.random_weights import RandomWeights
from engine.models.loader.weights import Weights

_SPEC = spec_of(KIMI_LAYERS)
_SHAPE, _STREAMS, _CONTEXT = _SPEC.architecture, 32, 16_384


def measure(limits: Limits) -> Iterator[Result]:
    for name, layout in (("tp 8", Layout(tp=8)), ("dp 8", Layout(dp=8, ep=8))):
        groups, ops = ParallelGroups(layout), CudaKernels(torch.bfloat16)
        groups.shards = groups.heads = groups.peers = ProcessGroup(range(1), 0)
        builder = LayerBuilder(
            _SHAPE, Weights(RandomWeights(ops.device), ops.dtype, ops.device), ops, groups
        )
        yield _attention(limits, builder, name)
        yield _experts(limits, builder, name, _STREAMS * layout.dp)


def _attention(limits: Limits, builder: LayerBuilder, name: str) -> Result:
    """Projections, absorption, the write to the pool, and attention."""
    assert _SHAPE.latent
    layer, blocks = MLAAttention(builder, _SHAPE.latent), blocks_for(_CONTEXT)
    pool = normal(_STREAMS * blocks, *_SPEC.kv.block_shape)
    tables = torch.randperm(len(pool)).view(-1, blocks).tolist()
    batch = Batch.of(([0], _CONTEXT - 1, table) for table in tables)
    x, residual = normal(2, _STREAMS, _SHAPE.hidden_size)
    rotations = normal(_STREAMS, _SHAPE.head_dim).float()
    forward = partial(layer.forward, x, residual, rotations, batch)
    seconds = device_seconds([partial(forward, kv) for kv in pool.unbind(2)])
    size = pool[:, :, 0].nbytes + _bytes(*vars(layer).values(), *layer.compress_query or ())
    return limits.judge(f"K2.5 MLA layer at {name}, {_STREAMS} x {_CONTEXT}", seconds, size=size)


def _experts(limits: Limits, builder: LayerBuilder, name: str, rows: int) -> Result:
    """The router, the shared expert, and the routed ones that the rank holds."""
    assert _SHAPE.experts
    layer, x = MoE(builder, _SHAPE.experts), normal(rows, _SHAPE.hidden_size)
    assert layer.shared
    seconds = device_seconds([partial(layer.forward, x, None)])
    chosen = builder.kernels.route(x, layer.router)[:, : _SHAPE.experts.chosen].unique()
    used = float((chosen < layer.down.stacked).sum()) / layer.down.stacked
    size = used * _bytes(layer.gate_up, layer.down)
    size += _bytes(layer.router.gate, layer.shared.gate_up, layer.shared.down)
    return limits.judge(f"K2.5 expert layer at {name}, {rows} rows", seconds, size=size)


def _bytes(*parts: object) -> int:
    matrices = [part for part in parts if isinstance(part, Matrix)]
    return sum(m.data.nbytes + (0 if m.scales is None else m.scales.nbytes) for m in matrices)
