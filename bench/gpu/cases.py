"""Test cases that compare every kernel with the reference, on a GPU or in Triton's interpreter."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from baton.models.architecture import INT4_GROUP, MoEConfig
from baton.specs import BLOCK_TOKENS, blocks_for
from engine.kernels.interface import (
    Batch,
    Experts,
    Heads,
    Int4,
    Kernels,
    MLAInputs,
    MoEGate,
    Norm,
    Rope,
    SampleParams,
    Weight,
    stack,
)
from engine.kernels.reference import ReferenceKernels

# Relative to a row's norm: about eight rounding errors. A wrong index or mask gives 0.1 or more.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Side:
    """One side of a comparison: a back end, and seeded random inputs rounded to `dtype`."""

    def __init__(self, ops: Kernels, dtype: torch.dtype) -> None:
        self.ops, self.dtype, self.generator = ops, dtype, torch.Generator().manual_seed(0)

    def rows(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self.generator).to(self.dtype)
        return values.to(self.ops.device, self.ops.dtype)

    def vector(self, size: int, low: float = 0.5) -> Tensor:
        return (torch.rand(size, generator=self.generator) + low).to(self.ops.device)

    def weight(self, outputs: int, inputs: int, packed: bool = False) -> Weight:
        if not packed:
            return (self.rows(outputs, inputs).float() / max(inputs, 1) ** 0.5).to(self.dtype)
        words = torch.randint(-(2**31), 2**31, (outputs, inputs // 8), generator=self.generator)
        scales = self.rows(outputs, inputs // INT4_GROUP).float() / 5 / max(inputs, 1) ** 0.5
        return Int4(words.int().to(self.ops.device), scales.to(self.dtype))


Case = Callable[[Side], Iterator[Tensor]]


def error_of(case: Case, kernels: Kernels) -> float:
    """The relative error of the worst row. Any wrong integer, or NaN, makes it infinite."""
    worst, sides = 0.0, (Side(ops, kernels.dtype) for ops in (kernels, ReferenceKernels()))
    for ours, theirs in zip(*map(case, sides), strict=True):
        if theirs.is_floating_point():
            errors = (ours.cpu().float() - theirs).norm(dim=-1) / (theirs.norm(dim=-1) + 1e-6)
            worst = max(worst, float(errors.nan_to_num(torch.inf, torch.inf).max()))
        elif not torch.equal(ours.cpu(), theirs):
            return torch.inf
    return worst


def _rowwise(side: Side) -> Iterator[Tensor]:
    ops, width = side.ops, 1100
    table = ops.pack(side.weight(20, width))._replace(first=100)
    for features in (side.rows(2, width).cpu().float(), None):
        batch = Batch.of([([99, 100, 119, 120, ~1], 200_000, [0] * 12_501)], features)
        yield ops.embed(table, batch, 2)
    yield ops.rope_cos_sin(Rope(side.vector(12, 0), 1.2), batch)
    yield ops.rms_norm(side.rows(5, width), Norm(side.vector(width), 1e-5))
    yield ops.gated_linear(side.rows(5, 40), ops.pack_gated(side.weight(2 * width, 40)))


def _matmuls(side: Side) -> Iterator[Tensor]:
    ops, x = side.ops, side.rows(7, 120)
    for bias in (None, side.rows(70).float()):
        matrix = ops.pack(side.weight(70, 120), bias)
        yield ops.linear(x, matrix, side.rows(7, 70), 0.5)
        yield ops.linear(x, matrix, None, 0.5)
    yield ops.linear(x, stack([ops.pack(side.weight(24, 40)) for _ in range(3)]))


def _routing(side: Side, config: MoEConfig) -> Iterator[Tensor]:
    bias = side.vector(config.count, -0.5) / 5 if config.scoring == "sigmoid" else None
    gate = MoEGate(config, side.ops.pack(side.weight(config.count, 64)), bias)
    experts, weights = side.ops.select_experts(side.rows(12, 64), gate).chunk(2, dim=1)
    yield from (experts.int(), weights)


def _experts(side: Side, packed: bool, inner: int, counts: tuple[int, ...]) -> Iterator[Tensor]:
    """The rank holds experts 2 to 5 of 8."""
    ops, width = side.ops, 160
    gate_ups = [ops.pack_gated(side.weight(2 * inner, width, packed)) for _ in range(4)]
    downs = [ops.pack(side.weight(width, inner, packed)) for _ in range(4)]
    experts = Experts(stack(gate_ups, 2, 8), stack(downs, 2, 8))
    for rows in counts:
        scores = torch.rand(rows, 8, generator=side.generator) + torch.linspace(0, 0.5, 8)
        chosen = scores.topk(3).indices.sort().values.float().to(ops.device)
        routes = torch.cat([chosen, side.vector(3 * rows).view(rows, 3)], dim=1)
        x, residual = side.rows(rows, width), side.rows(rows, width) if rows % 2 else None
        yield ops.fused_moe(x, routes, experts, residual, 0.7)


def _attention(
    side: Side,
    heads: Heads,
    steps: tuple[tuple[int, ...], ...],
    normed: bool = False,
    kv_dtype: torch.dtype | None = None,
    first_element: int = 0,
) -> Iterator[Tensor]:
    """Each step lists every sequence's number of new tokens. The blocks are scattered."""
    ops = side.ops
    if heads.latent:
        heads = heads._replace(key_norm=Norm(side.vector(heads.latent), 1e-6))
    elif normed:
        norms = [Norm(side.vector(heads.width), 1e-6) for _ in range(2)]
        heads = heads._replace(query_norm=norms[0], key_norm=norms[1])
    lengths = [sum(counts) for counts in zip(*steps, strict=True)]
    kv, block_tables = _pool(ops.device, heads, kv_dtype or side.dtype, lengths, first_element)
    rope = Rope(side.vector((heads.width - heads.latent) // 2, 0) ** 4, 1)
    done = [0] * len(lengths)
    for counts in steps:
        batch = Batch.of(([0] * n, done[i], block_tables[i]) for i, n in enumerate(counts) if n)
        done = [before + count for before, count in zip(done, counts, strict=True)]
        cos_sin, rows = ops.rope_cos_sin(rope, batch), batch.num_tokens
        if heads.latent:
            tail = heads.width - heads.latent
            widths = heads.queries * heads.latent, heads.queries * tail, heads.width
            parts = MLAInputs(*(side.rows(rows, width) for width in widths))
            queries = ops.store_mla(parts, cos_sin, heads, kv, batch)
        else:
            qkv = side.rows(rows, (heads.queries + 2 * heads.keys) * heads.width)
            queries = ops.store_kv(qkv, cos_sin, heads, kv, batch)
        yield queries
        yield ops.attend(queries, heads, kv, batch).unflatten(1, (heads.queries, -1))


def _pool(
    device: torch.device, heads: Heads, dtype: torch.dtype, lengths: list[int], first_element: int
) -> tuple[Tensor, list[list[int]]]:
    """Returns one layer of three, and block tables. NaN exposes reads of unwritten slots."""
    block = heads.keys, 3, 1 if heads.latent else 2, BLOCK_TOKENS, -(-heads.width // 16) * 16
    first, count = first_element // torch.Size(block).numel() + 1, sum(map(blocks_for, lengths))
    pool = torch.empty(first + count, *block, dtype=dtype, device=device)
    pool[0] = pool[first:] = torch.nan
    free = iter(random.Random(0).sample(range(first, first + count), count))
    return pool[:, :, 1], [[next(free) for _ in range(blocks_for(n))] for n in lengths]


def _sampling(side: Side, vocabulary: int) -> Iterator[Tensor]:
    # Temperature, top_k, top_p and min_p.
    filters = [
        (0, 0, 1, 0), (1, 0, 1, 0), (0.7, 5, 1, 0), (2, 0, 0.6, 0), (1.5, 0, 1, 0.2),
        (2, 30, 0.8, 0.01), (1, 0, 0, 0), (1, 10**6, 1, 1),
    ]  # fmt: skip
    source = random.Random(0)
    masks = [None, None, source.randbytes(4 * -(-vocabulary // 32))]
    params = [SampleParams(*own, source.getrandbits(64), mask) for own in filters for mask in masks]
    yield side.ops.sample(side.rows(len(params), vocabulary).float() * 3, params)


def _heads(queries: int, keys: int, width: int, latent: int = 0) -> Heads:
    return Heads(queries, keys, width, 2 * width**-0.5, latent=latent)


# Mixed prefills and decodes, which end before, on and after the edges of blocks and tiles.
_RAGGED = (127, 15, 1, 0), (1, 1, 1, 33), (1, 1, 0, 1), (0, 48, 3, 1), (1, 0, 0, 0)
_SHORT = (63, 16), (1, 1), (1, 0)
_LONG = (2047, 1, 700), (1, 1, 1), (300, 2, 1), (1, 0, 0)
_FP8 = torch.float8_e4m3fn
_MOE = partial(MoEConfig, layers=(), size=1)

CASES: dict[str, Case] = {
    "embedding, RoPE, RMSNorm and SiLU gate": _rowwise,
    "dense matmuls": _matmuls,
    "softmax routing": partial(_routing, config=_MOE(count=24, chosen=5, normalize=False)),
    "Kimi's routing": partial(
        _routing, config=_MOE(count=384, chosen=8, scoring="sigmoid", scale=2.827)
    ),
    "routing by groups": partial(
        _routing, config=_MOE(count=24, chosen=5, scoring="sigmoid", groups=6, chosen_groups=2)
    ),
    "experts": partial(_experts, packed=False, inner=72, counts=(1, 40, 301)),
    "INT4 experts": partial(_experts, packed=True, inner=96, counts=(1, 40, 301)),
    "experts with no columns on this rank": partial(_experts, packed=True, inner=0, counts=(3,)),
    "GQA": partial(_attention, heads=_heads(6, 2, 64), steps=_RAGGED),
    "normed, odd heads": partial(_attention, heads=_heads(2, 2, 6), steps=_SHORT, normed=True),
    "MLA": partial(_attention, heads=_heads(4, 1, 48, 32), steps=_RAGGED),
    "MLA, odd sizes": partial(_attention, heads=_heads(19, 1, 30, 22), steps=_SHORT),
    "FP8 KV": partial(_attention, heads=_heads(4, 1, 64), steps=_SHORT, kv_dtype=_FP8),
    "FP8 MLA": partial(_attention, heads=_heads(4, 1, 48, 32), steps=_SHORT, kv_dtype=_FP8),
    "a pool past 2^31 elements": partial(
        _attention, heads=_heads(6, 2, 64), steps=_SHORT, first_element=2**31
    ),
    "MLA past 2^31 elements": partial(
        _attention, heads=_heads(4, 1, 48, 32), steps=_SHORT, first_element=2**31
    ),
    "sampling": partial(_sampling, vocabulary=1003),
}
# These would take the interpreter too long.
LARGE_CASES: dict[str, Case] = {
    "Llama-8B's attention": partial(_attention, heads=_heads(32, 8, 128), steps=_LONG),
    "K2.5's attention, 8 heads": partial(_attention, heads=_heads(8, 1, 576, 512), steps=_LONG),
    "K2.5's attention, 64 heads": partial(_attention, heads=_heads(64, 1, 576, 512), steps=_RAGGED),
    "K2.5's attention in FP8": partial(
        _attention, heads=_heads(64, 1, 576, 512), steps=_RAGGED, kv_dtype=_FP8
    ),
    "INT4 experts, all tile sizes": partial(
        _experts, packed=True, inner=2048, counts=(2, 50, 100, 2000)
    ),
    "sampling from K2.5's vocabulary": partial(_sampling, vocabulary=163_840),
}
