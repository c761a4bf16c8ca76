"""The online softmax that all attention kernels share, and the merge of split-KV results.

A state is `(top, total, acc)`: a bound on the scores so far, in base 2, the sum of the weights
2^(score - top), and the weighted sum of the values. `top` is a whole number, so rescaling a state
is exact. The bits of a merge therefore depend only on the order of its parts.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.launch import Gpu, cdiv, padded, pdl_wait
from engine.kernels.cuda.planning import tiles

_LOWEST = tl.constexpr(-1e30)  # finite, so that a row which sees no key gives zeros and not NaN
LOG2_E = tl.constexpr(math.log2(math.e))
_ONE = tl.constexpr(0x3F800000)  # the bits of 1.0
_MERGE, _RESUMES, _CONTINUES = map(
    tl.constexpr, (tiles.MERGE_FIELDS, tiles.RESUMES, tiles.CONTINUES)
)
# One float32, padded so that all strides are multiples of 16, on which Triton specializes.
_LSE_COLUMNS = 32


class Partials(NamedTuple):
    """The states of tokens whose keys are split between programs, [slot, head, ...]."""

    sums: Tensor
    stats: Tensor  # `top` and `total`

    @classmethod
    def empty(cls, like: Tensor, slots: int, heads: int, width: int) -> "Partials":
        return cls(*(like.new_empty(slots, heads, n, dtype=torch.float32) for n in (width, 2)))


class Output(NamedTuple):
    values: Tensor  # [tokens, heads, width], with any strides
    lse: Tensor | None = None  # float32 [tokens, heads], in base 2
    sinks: Tensor | None = None  # only for a final result, so that each is counted once

    @classmethod
    def within(cls, buffer: Tensor) -> "Output":
        """Views a buffer of `partial_buffer`, which keeps each log-sum-exp after its values."""
        values, rest = buffer.transpose(0, 1).tensor_split([-_LSE_COLUMNS], dim=2)
        return cls(values, rest.view(torch.float32)[..., 0])

    @property
    def arguments(self) -> tuple:
        lse_strides = (0, 0) if self.lse is None else self.lse.stride()
        return self.values, self.lse, *self.values.stride()[:2], *lse_strides, self.sinks


def partial_buffer(like: Tensor, heads: int, width: int) -> Tensor:
    return like.new_empty(heads, len(like), width + _LSE_COLUMNS)


def merge(
    gpu: Gpu,
    partials: Partials,
    merges: Tensor,
    out: Output,
    kv_scales: Tensor | None,
    is_mla: bool,
    *,
    in_order: bool,
) -> None:
    rows, heads, width = out.values.shape
    if rows < 8 and not in_order:  # few tokens have many splits each, which are summed as a tree
        splits, own_heads, chunk = 128, 1, min(padded(width), 32)
    else:
        splits, chunk = 1, padded(width)
        own_heads = 1 if rows < 8 else min(padded(heads), max(1024 // chunk, 1))
    gpu.launch(
        _merge, (len(merges), cdiv(heads, own_heads), cdiv(width, chunk)),
        *partials, merges, out.arguments, kv_scales,
        QUERIES=heads, GROUP=heads if kv_scales is None else heads // len(kv_scales),
        VALUE_SCALE=int(not is_mla), WIDTH=width, SPLITS=splits, HEADS=own_heads, CHUNK=chunk,
        UNROLL=1 if splits > 1 else 16 if rows < 8 else 4,
    )  # fmt: skip


def merge_shards(gpu: Gpu, parts: Tensor, sinks: Tensor | None) -> Tensor:
    """Merges [shards, heads, tokens, n] buffers of `partial_buffer`, in the order of the shards."""
    shards, heads, rows, _ = parts.shape
    values, lse, _ = Output.within(parts.flatten(0, 1))
    width = values.shape[2]
    out = parts.new_empty(rows, heads * width)
    assert lse is not None
    gpu.launch(
        _merge_shards, (rows, heads), values, lse, sinks, out, *values.stride()[:2], *lse.stride(),
        SHARDS=shards, QUERIES=heads, WIDTH=width, PADDED=padded(width),
    )  # fmt: skip
    return out


@triton.jit
def empty_state(LANES: tl.constexpr, WIDTH: tl.constexpr):
    top = tl.full([LANES], _LOWEST, tl.float32)
    return top, tl.zeros([LANES], tl.float32), tl.zeros([LANES, WIDTH], tl.float32)


@triton.jit
def add_keys(state, scores, values, scale, EXACT_SUM: tl.constexpr):
    top, total, acc = state
    new_top = tl.maximum(top, tl.ceil(tl.max(scores, 1) * scale))
    weights, rescale = tl.exp2(tl.fma(scores, scale, -new_top[:, None])), tl.exp2(top - new_top)
    if EXACT_SUM:
        # The order of a sum depends on the tile's shape. In fixed point, the order has no effect.
        fixed = (weights + 1).to(tl.int32, bitcast=True) - _ONE
        added = tl.sum(fixed, 1).to(tl.float32) * 2.0**-23
    else:
        added = tl.sum(weights, 1)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return new_top, total * rescale + added, acc


@triton.jit
def add_state(state, other):
    top = tl.maximum(state[0], other[0])
    kept, added = tl.exp2(state[0] - top), tl.exp2(other[0] - top)
    total = state[1] * kept + other[1] * added
    return top, total, state[2] * kept[:, None] + other[2] * added[:, None]


@triton.jit
def load_state(sums, stats, index, is_live, columns, WIDTH: tl.constexpr):
    inside = is_live[:, None] & (columns < WIDTH)[None, :]
    return (
        tl.load(stats + 2 * index, is_live, _LOWEST),
        tl.load(stats + 2 * index + 1, is_live, 0),
        tl.load(sums + index[:, None] * WIDTH + columns[None, :], inside, 0),
    )


@triton.jit
def store_state(state, sums, stats, index, is_live, columns, WIDTH: tl.constexpr):
    inside = is_live[:, None] & (columns < WIDTH)[None, :]
    tl.store(stats + 2 * index, state[0], is_live)
    tl.store(stats + 2 * index + 1, state[1], is_live)
    tl.store(sums + index[:, None] * WIDTH + columns[None, :], state[2], inside)


@triton.jit
def _sink_weight(sink, top):
    """A sink far above every score must take all the weight, without overflowing."""
    return tl.exp2(tl.minimum(sink * LOG2_E - top, 120.0))


@triton.jit
def store_output(state, out, row, head, is_live, columns, value_scale, WIDTH: tl.constexpr):
    """`out` is `Output.arguments`."""
    row, head, total = row.to(tl.int64), head.to(tl.int64), tl.maximum(state[1], 1e-30)
    if out[6] is not None:
        total += _sink_weight(tl.load(out[6] + tl.where(is_live, head, 0)), state[0])
    starts, inside = out[0] + row * out[2] + head * out[3], (columns < WIDTH)[None, :]
    values = state[2] * (1 / total * value_scale)[:, None]
    tl.store(starts[:, None] + columns[None, :], values, is_live[:, None] & inside)
    if out[1] is not None:
        tl.store(out[1] + row * out[4] + head * out[5], state[0] + tl.log2(total), is_live)


@triton.jit
def _merge(
    sums, stats, merges, out, kv_scales,
    QUERIES: tl.constexpr, GROUP: tl.constexpr, VALUE_SCALE: tl.constexpr, WIDTH: tl.constexpr,
    SPLITS: tl.constexpr, HEADS: tl.constexpr, CHUNK: tl.constexpr, UNROLL: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program's lanes are either some heads of one token, or some splits of one head."""
    entry = merges + tl.program_id(0) * _MERGE
    row, slot = tl.load(entry), tl.load(entry + 1).to(tl.int64)
    splits, flags = tl.load(entry + 2), tl.load(entry + 3)
    pdl_wait(PDL)
    if row < 0:
        return
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    columns, is_live = tl.program_id(2) * CHUNK + tl.arange(0, CHUNK), head < QUERIES
    carried = row.to(tl.int64) * QUERIES + head
    state = empty_state(SPLITS * HEADS, CHUNK)
    for first in range(0, splits, SPLITS * UNROLL):
        parts = ()  # all loads come first, so that they are in flight together
        for step in tl.static_range(UNROLL):
            split = first + step * SPLITS + tl.arange(0, SPLITS)
            index, exists = (slot + split) * QUERIES + head, is_live & (split < splits)
            parts += (load_state(sums, stats, index, exists, columns, WIDTH),)
        for step in tl.static_range(UNROLL):
            state = add_state(state, parts[step])
    if SPLITS > 1:
        top = tl.max(state[0], 0, keep_dims=True)
        weights = tl.exp2(state[0] - top)
        total = tl.sum(state[1] * weights, 0, keep_dims=True)
        state = top, total, tl.sum(state[2] * weights[:, None], 0, keep_dims=True)
    if flags & _RESUMES:
        state = add_state(state, load_state(sums, stats, carried, is_live, columns, WIDTH))
    if flags & _CONTINUES:
        tl.debug_barrier()  # other threads may still have to load what this overwrites
        store_state(state, sums, stats, carried, is_live, columns, WIDTH)
    else:
        value_scale = 1.0
        if kv_scales is not None:
            value_scale = tl.load(kv_scales + head // GROUP * 2 + VALUE_SCALE, is_live, 1)
        store_output(state, out, row, head, is_live, columns, value_scale, WIDTH)


@triton.jit
def _merge_shards(
    values, lse, sinks, out, row_stride, head_stride, lse_row_stride, lse_head_stride,
    SHARDS: tl.constexpr, QUERIES: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns, state = tl.arange(0, PADDED)[None, :], empty_state(1, PADDED)
    for shard in tl.static_range(SHARDS):
        own = shard * QUERIES + head
        part = tl.load(values + row * row_stride + own * head_stride + columns, columns < WIDTH, 0)
        top = tl.load(lse + row * lse_row_stride + own * lse_head_stride + tl.arange(0, 1))
        state = add_state(state, (top, 1.0, part.to(tl.float32)))
    total = state[1]
    if sinks is not None:
        total += _sink_weight(tl.load(sinks + head), state[0])
    merged = state[2] / total[:, None]
    tl.store(out + (row * QUERIES + head) * WIDTH + columns, merged, columns < WIDTH)
