"""Paged attention with split-KV. One kernel serves prefill and decode, GQA and MLA.

The query heads that share a KV head are processed together, so each key is read once. In MLA, a
key's first MAIN elements are also the value, and its TAIL (the RoPE part) only affects the scores.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.specs import BLOCK_TOKENS
from engine.kernels.cuda.launch import Gpu, cdiv, padded, pdl_wait
from engine.kernels.cuda.stage import DeviceBatch, Tilings
from engine.kernels.cuda.tiles import ITEM_FIELDS, MERGE_FIELDS, Tiling, slots_for
from engine.kernels.interface import Heads, LayerKV

_BLOCK, _ITEM, _MERGE = map(tl.constexpr, (BLOCK_TOKENS, ITEM_FIELDS, MERGE_FIELDS))
_WIDE = tl.constexpr(64)  # from this many lanes, Hopper's widest matmul instructions are used
_LOWEST = tl.constexpr(-1e30)  # finite, so that a row which sees no key gives zeros and not NaN


def attend(gpu: Gpu, queries: Tensor, heads: Heads, kv: LayerKV, batch: DeviceBatch) -> Tensor:
    main, group = heads.latent or heads.width, heads.queries // heads.keys
    tilings = tilings_for(gpu, heads.keys, group, heads.width, heads.latent, queries.itemsize)
    work = batch.plan(tilings)
    out = queries.new_empty(len(queries), heads.queries * main)
    slots = sum(map(slots_for, tilings)) * heads.queries
    partials, lse = (queries.new_empty(slots, n, dtype=torch.float32) for n in (main, 1))
    tail = heads.width - main
    for tiling, items in zip(tilings, work.items, strict=True):
        gpu.launch(
            _attend, (heads.keys * cdiv(group, tiling.heads), len(items)),
            queries, kv, batch.block_tables, items, out, partials, lse,
            *kv.stride()[:2], heads.scale * math.log2(math.e),
            QUERIES=heads.queries, GROUP=group, PAGE=kv.shape[4], MAIN=main, TAIL=tail,
            ALL_MAIN=padded(main, 16), ALL_TAIL=padded(tail, 16),
            LANES=tiling.lanes, HEADS=tiling.heads, KEYS=tiling.keys,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    # The more tokens a batch has, the fewer splits each token has.
    splits, chunk = (32, 64) if len(queries) < 8 else (4, 1024)
    grid = len(work.merges), cdiv(out.shape[1], chunk)
    sizes = heads.queries, main, splits, chunk
    gpu.launch(_merge, grid, partials, lse, work.merges, out, *sizes)
    return out


@cache
def tilings_for(gpu: Gpu, keys: int, group: int, width: int, latent: int, itemsize: int) -> Tilings:
    """Tuned on Hopper. Tiles shrink until they fit the GPU's shared memory."""

    def tiling(lanes: int, step: int, warps: int, stages: int, waves: int) -> Tiling:
        main = padded(latent or width, 16)
        query, key = (main + padded(width - latent, 16),) * 2 if latent else (main, 2 * main)
        room = gpu.shared_bytes // itemsize
        while lanes * (query + (step if latent else 0)) + stages * step * key > room:
            if stages > 2:
                stages -= 1
            elif step > max(lanes // 2, 16):
                step //= 2
            else:
                lanes //= 2
        heads = min(group, lanes)
        target = max(waves * gpu.multiprocessors // (keys * cdiv(group, heads)), 1)
        return Tiling(lanes, heads, step, target, warps, stages)

    if itemsize == 4:  # float32 uses no tensor cores, so large tiles only compile slowly
        return Tilings(tiling(16, 32, 4, 2, 2), tiling(32, 32, 4, 2, 1))
    narrow = min(padded(group, 16), 64)
    if not latent:
        return Tilings(tiling(narrow, 64, 4, 3, 3), tiling(128, 128, 8, 3, 1))
    wide = tiling(64, 64, 8, 2, 1)
    return Tilings(wide if narrow == 64 else tiling(narrow, 64, 4, 3, 2), wide)


@triton.jit
def _attend(
    queries, kv, block_tables, items, out, partials, lse, block_stride, head_stride, scale,
    QUERIES: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, ALL_MAIN: tl.constexpr, ALL_TAIL: tl.constexpr,
    LANES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    item = items + tl.program_id(1) * _ITEM
    first_row, rows, position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    block_table, begin, end = block_tables + tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    slot, splits = tl.load(item + 6), tl.load(item + 7)
    if rows == 0:
        return
    parts: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    key_head, lanes = tl.program_id(0) // parts, tl.arange(0, LANES)
    row, in_group = lanes // HEADS, tl.program_id(0) % parts * HEADS + lanes % HEADS
    head, is_live = key_head * GROUP + in_group, (row < rows) & (in_group < GROUP)
    index = (first_row + row).to(tl.int64) * QUERIES + head

    queries += index * (MAIN + TAIL)
    query = _load(queries, is_live, MAIN, ALL_MAIN)
    query_tail = _load(queries + MAIN, is_live, TAIL, ALL_TAIL)
    # FP8 widens to float16 in one instruction.
    if kv.dtype.element_ty == tl.float8e4nv and query.dtype == tl.bfloat16:
        query, query_tail = query.to(tl.float16), query_tail.to(tl.float16)

    top, total = tl.full([LANES], _LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
    acc = tl.zeros(query.shape, tl.float32)
    pool, last = kv + key_head.to(tl.int64) * head_stride, position + row
    blocks = _blocks(block_table, begin, end, KEYS)
    # Before `edge`, every query sees every key, so no mask is needed.
    edge = tl.maximum(begin, tl.minimum(end, position + 1) // KEYS * KEYS)
    if LANES < _WIDE:  # in narrow tiles, masking costs less than a second loop
        edge = begin
    else:
        for start in range(begin, edge, KEYS):
            top, total, acc, blocks = _attend_keys(
                top, total, acc, blocks, query, query_tail, pool, block_table, start, edge, end,
                last, block_stride, scale, PAGE, MAIN, TAIL, KEYS, False,
            )  # fmt: skip
    for start in range(edge, end, KEYS):
        top, total, acc, blocks = _attend_keys(
            top, total, acc, blocks, query, query_tail, pool, block_table, start, edge, end, last,
            block_stride, scale, PAGE, MAIN, TAIL, KEYS, True,
        )  # fmt: skip

    total = tl.maximum(total, 1e-30)
    acc *= (1 / total)[:, None]
    if splits == 1:
        _store(out + index * MAIN, acc, is_live, MAIN)
    else:
        index = (slot + row * splits).to(tl.int64) * QUERIES + head
        _store(partials + index * MAIN, acc, is_live, MAIN)
        tl.store(lse + index, top + tl.log2(total), is_live)


@triton.jit
def _attend_keys(
    top, total, acc, blocks, query, query_tail, pool, block_table, start, edge, end, last,
    block_stride, scale, PAGE: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """One iteration of the online softmax. Slots past `end` may hold garbage, and are not read."""
    seen = start + tl.arange(0, KEYS)
    exists = seen < end if MASKED else tl.full([KEYS], True, tl.int1)
    slots = pool + _offsets(blocks, block_stride, KEYS) + tl.arange(0, KEYS) % _BLOCK * PAGE
    keys = _load(slots, exists, MAIN, query.shape[1]).to(query.dtype)
    scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
    if TAIL:
        values = keys
        tails = _load(slots + MAIN, exists, TAIL, query_tail.shape[1]).to(query.dtype)
        scores = tl.fma(tl.dot(query_tail, tl.trans(tails), input_precision="ieee"), 1.0, scores)
    else:
        values = _load(slots + _BLOCK * PAGE, exists, MAIN, query.shape[1]).to(query.dtype)
    # When Triton sees one matmul feed another, it divides only the lanes between warps, so with 64
    # lanes half of the warps would do duplicate work. The `fma` and this branch hide the chain.
    if query.shape[0] < _WIDE or start >= edge:
        scores = tl.where(seen[None, :] <= last[:, None], scores, -float("inf"))

    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, rescale = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
    total = total * rescale + tl.sum(weights, 1)
    acc = tl.dot(weights.to(query.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return new_top, total, acc, _blocks(block_table, start + KEYS, end, KEYS)


@triton.jit
def _blocks(block_table, start, end, KEYS: tl.constexpr):
    """Loads block ids an iteration early, or Triton would spend half of its stages on them."""
    blocks = ()
    for index in tl.static_range(KEYS // _BLOCK):
        blocks += (tl.load(block_table + start // _BLOCK + index, start + index * _BLOCK < end, 0),)
    return blocks


@triton.jit
def _offsets(blocks, block_stride, KEYS: tl.constexpr):
    """Returns each key's block offset, with one multiplication per block instead of per key."""
    offsets = tl.zeros([KEYS], tl.int64)
    for index in tl.static_range(KEYS // _BLOCK):
        is_own = tl.arange(0, KEYS) // _BLOCK == index
        offsets = tl.where(is_own, blocks[index].to(tl.int64) * block_stride, offsets)
    return offsets


@triton.jit
def _load(starts, is_live, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + columns, is_live[:, None] & (columns < WIDTH), 0.0)


@triton.jit
def _store(starts, values, is_live, WIDTH: tl.constexpr):
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + columns, values, is_live[:, None] & (columns < WIDTH))


@triton.jit
def _merge(
    partials, lse, merges, out, QUERIES: tl.constexpr, MAIN: tl.constexpr,
    SPLITS: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Merges a token's split-KV partial results, weighting each by its log-sum-exp (base 2)."""
    pdl_wait(PDL)
    entry, width = merges + tl.program_id(0) * _MERGE, QUERIES * MAIN
    row, slot, splits = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if row < 0:
        return
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    top, total = tl.full([CHUNK], _LOWEST, tl.float32), tl.zeros([CHUNK], tl.float32)
    acc = tl.zeros([CHUNK], tl.float32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        slots, inside = (slot + split).to(tl.int64), (split < splits) & (columns < width)[None, :]
        lses = tl.load(lse + slots * QUERIES + (columns // MAIN)[None, :], inside, -float("inf"))
        parts = tl.load(partials + slots * width + columns[None, :], inside, 0)
        new_top = tl.maximum(top, tl.max(lses, 0))
        weights, rescale = tl.exp2(lses - new_top[None, :]), tl.exp2(top - new_top)
        acc = acc * rescale + tl.sum(parts * weights, 0)
        top, total = new_top, total * rescale + tl.sum(weights, 0)
    tl.store(
        out + row.to(tl.int64) * width + columns, acc / tl.maximum(total, 1e-30), columns < width
    )
