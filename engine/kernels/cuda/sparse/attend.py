"""Absorbed MLA over each query's chosen tokens, which are gathered from the pool row by row.

No two queries share their tokens, so a program is one query's heads, in a prompt as in a decode.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from engine.kernels.cuda.attention import softmax
from engine.kernels.cuda.attention.paged import WIDE, geometry_for, load_rows
from engine.kernels.cuda.attention.softmax import (
    Output,
    Partials,
    add_keys,
    empty_state,
    store_output,
    store_state,
)
from engine.kernels.cuda.launch import Gpu, cdiv, padded, pdl_wait
from engine.kernels.device import upload
from engine.kernels.interface.attention import Heads, LayerKV

_BLOCK = tl.constexpr(BLOCK_TOKENS)


def attend(
    gpu: Gpu,
    queries: Tensor,
    chosen: Tensor,
    heads: Heads,
    kv: LayerKV,
    out: Output,
    *,
    deterministic: bool,
) -> None:
    """A small batch splits each query's tokens between programs, unless its bits must not vary."""
    (rows, top_k), main, tail = chosen.shape, heads.latent, heads.width - heads.latent
    shape = heads._replace(key_norm=None, kv_scales=None)
    tiling = geometry_for(gpu, shape, queries.itemsize, kv.itemsize, False).narrow
    splits = min(tiling.target // max(rows, 1), cdiv(top_k, tiling.keys * heads.dcp))
    splits = 1 if deterministic else max(splits, 1)
    partials = Partials.empty(queries, rows * splits, heads.queries, main) if splits > 1 else None
    # Queries that the kernel converted would stay in registers, where latents do not fit.
    if kv.itemsize == 1 and queries.itemsize == 2 and tiling.lanes >= WIDE.value:
        queries = queries.half()
    groups = cdiv(heads.queries, tiling.heads)
    gpu.launch(
        _attend_chosen, (rows * groups, splits), queries, chosen, kv, heads.kv_scales,
        *(partials or (None, None)), out.arguments, kv.stride(0), heads.scale * math.log2(math.e),
        QUERIES=heads.queries, TOP_K=top_k, ALL_K=padded(top_k), PAGE=kv.shape[4], MAIN=main,
        TAIL=tail, ALL_MAIN=padded(main, 16), ALL_TAIL=padded(tail, 16), LANES=tiling.lanes,
        HEADS=tiling.heads, KEYS=tiling.keys, PTX=gpu.capability > 0,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if partials:
        merges = _merges(rows, splits, gpu.device)
        softmax.merge(gpu, partials, merges, out, heads.kv_scales, True, in_order=False)


@cache
def _merges(rows: int, splits: int, device: torch.device) -> Tensor:
    """The table for `softmax.merge`. A graph's warm-up makes it, and it is kept for the replays."""
    merges = [(row, row * splits, splits, 0) for row in range(rows)]
    return upload(torch.tensor(merges, dtype=torch.int32), device)


@triton.jit
def _attend_chosen(
    queries, chosen, kv, kv_scales, sums, stats, out, block_stride, scale,
    QUERIES: tl.constexpr, TOP_K: tl.constexpr, ALL_K: tl.constexpr, PAGE: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, ALL_MAIN: tl.constexpr, ALL_TAIL: tl.constexpr,
    LANES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, PTX: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """`paged.py` gives the reasons for the forms of the conversion, the `fma` and the mask."""
    groups: tl.constexpr = (QUERIES + HEADS - 1) // HEADS
    row, lanes = (tl.program_id(0) // groups).to(tl.int64), tl.arange(0, LANES)
    head = tl.program_id(0) % groups * HEADS + lanes
    is_live = (lanes < HEADS) & (head < QUERIES)
    tail_scale, value_scale = 1.0, 1.0
    if kv_scales is not None:
        value_scale = tl.load(kv_scales)
        scale, tail_scale = scale * value_scale, tl.load(kv_scales + 1) / value_scale
    pdl_wait(PDL)

    chosen += row * TOP_K
    listed = tl.arange(0, ALL_K)
    count = tl.sum((tl.load(chosen + listed, listed < TOP_K, -1) >= 0).to(tl.int32))
    piece = tl.cdiv(count, tl.num_programs(1) * KEYS) * KEYS
    begin = tl.program_id(1) * piece
    end = tl.minimum(begin + piece, count)
    queries += (row * QUERIES + head) * (MAIN + TAIL)
    query = load_rows(queries, is_live, MAIN, ALL_MAIN)
    query_tail = load_rows(queries + MAIN, is_live, TAIL, ALL_TAIL)
    if kv.dtype.element_ty == tl.float8e4nv and query.dtype == tl.bfloat16:
        query, query_tail = query.to(tl.float16), query_tail.to(tl.float16)
    is_fp8: tl.constexpr = kv.dtype.element_ty == tl.float8e4nv and query.dtype == tl.float16

    state, steps = empty_state(LANES, ALL_MAIN), tl.arange(0, KEYS)
    tokens = tl.load(chosen + begin + steps, begin + steps < end, 0)  # always an iteration early
    for start in range(begin, end, KEYS):
        exists = start + steps < end
        slots = kv + (tokens // _BLOCK).to(tl.int64) * block_stride + tokens % _BLOCK * PAGE
        latents = load_rows(slots, exists, MAIN, ALL_MAIN).to(query.dtype)
        tails = load_rows(slots + MAIN, exists, TAIL, ALL_TAIL).to(query.dtype)
        if is_fp8 and PTX and LANES < WIDE:
            latents = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=r,r", [latents], tl.float16, False, 2
            )
        scores = tl.dot(query, tl.trans(latents), input_precision="ieee")
        tail_scores = tl.dot(query_tail, tl.trans(tails), input_precision="ieee")
        scores = tl.fma(tail_scores, tail_scale, scores)
        if LANES < WIDE or start + KEYS > end:
            scores = tl.where(exists[None, :], scores, -float("inf"))
        state = add_keys(state, scores, latents, scale, False)
        tokens = tl.load(chosen + start + KEYS + steps, start + KEYS + steps < end, 0)

    columns = tl.arange(0, ALL_MAIN)
    if sums is None:
        store_output(state, out, row, head, is_live, columns, value_scale, MAIN)
    else:
        slot = (row * tl.num_programs(1) + tl.program_id(1)) * QUERIES + head
        store_state(state, sums, stats, slot, is_live, columns, MAIN)
