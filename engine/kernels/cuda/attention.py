"""Paged attention. One kernel serves prompts and streams, grouped heads and latents.

The query heads that share a key go through it together, so each key is read once. A latent is a
key whose first part is the value too, and the rest is a tail that only the scores see.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.specs import BLOCK_TOKENS
from engine.kernels.cuda.launch import Gpu, count_of, padded, take_turn
from engine.kernels.cuda.stage import Staged, Tilings
from engine.kernels.cuda.tiles import ITEM_FIELDS, MERGE_FIELDS, Tiling, slots_for
from engine.kernels.interface import Heads, LayerKV

_BLOCK, _ITEM, _MERGE = map(tl.constexpr, (BLOCK_TOKENS, ITEM_FIELDS, MERGE_FIELDS))
_WIDE = tl.constexpr(64)  # lanes, from which Hopper's largest products are used
_LOWEST = tl.constexpr(-1e30)  # finite, so that a row which sees no key gives zeros and not NaN


def attend(gpu: Gpu, queries: Tensor, heads: Heads, kv: LayerKV, batch: Staged) -> Tensor:
    main, group = heads.latent or heads.width, heads.queries // heads.keys
    tilings = tilings_for(gpu, heads.keys, group, heads.width, heads.latent, queries.itemsize)
    work = batch.plan(tilings)
    out = queries.new_empty(len(queries), heads.queries * main)
    slots = sum(map(slots_for, tilings)) * heads.queries
    partials, masses = (queries.new_empty(slots, n, dtype=torch.float32) for n in (main, 1))
    tail = heads.width - main
    for tiling, items in zip(tilings, work.items, strict=True):
        gpu.launch(
            _attend, (heads.keys * count_of(group, tiling.heads), len(items)),
            queries, kv, batch.tables, items, out, partials, masses,
            *kv.stride()[:2], heads.scale * math.log2(math.e),
            QUERIES=heads.queries, GROUP=group, PAGE=kv.shape[4], MAIN=main, TAIL=tail,
            ALL_MAIN=padded(main, 16), ALL_TAIL=padded(tail, 16),
            LANES=tiling.lanes, HEADS=tiling.heads, KEYS=tiling.keys,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    # The more rows there are, the fewer splits each has.
    splits, stretch = (32, 64) if len(queries) < 8 else (4, 1024)
    grid = len(work.merges), count_of(out.shape[1], stretch)
    sizes = heads.queries, main, splits, stretch
    gpu.launch(_merge, grid, partials, masses, work.merges, out, *sizes)
    return out


@cache
def tilings_for(gpu: Gpu, keys: int, group: int, width: int, latent: int, size: int) -> Tilings:
    """Tuned on Hopper. Wider heads, wider numbers and other GPUs get what fits of the same."""

    def tiling(lanes: int, step: int, warps: int, stages: int, waves: int) -> Tiling:
        main = padded(latent or width, 16)
        query, key = (main + padded(width - latent, 16),) * 2 if latent else (main, 2 * main)
        room = gpu.shared_bytes // size
        while lanes * (query + (step if latent else 0)) + stages * step * key > room:
            if stages > 2:
                stages -= 1
            elif step > max(lanes // 2, 16):
                step //= 2
            else:
                lanes //= 2
        heads = min(group, lanes)
        target = max(waves * gpu.multiprocessors // (keys * count_of(group, heads)), 1)
        return Tiling(lanes, heads, step, target, warps, stages)

    if size == 4:  # with no matrix units to use, large tiles only take long to compile
        return Tilings(tiling(16, 32, 4, 2, 2), tiling(32, 32, 4, 2, 1))
    few = min(padded(group, 16), 64)
    if not latent:
        return Tilings(tiling(few, 64, 4, 3, 3), tiling(128, 128, 8, 3, 1))
    wide = tiling(64, 64, 8, 2, 1)
    return Tilings(wide if few == 64 else tiling(few, 64, 4, 3, 2), wide)


@triton.jit
def _attend(
    queries, kv, tables, items, out, partials, masses, block_stride, head_stride, scale,
    QUERIES: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, ALL_MAIN: tl.constexpr, ALL_TAIL: tl.constexpr,
    LANES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    take_turn(EARLY)
    item = items + tl.program_id(1) * _ITEM
    first_row, rows, position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    table, begin, end = tables + tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    slot, splits = tl.load(item + 6), tl.load(item + 7)
    if rows == 0:
        return
    parts: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    key_head, lanes = tl.program_id(0) // parts, tl.arange(0, LANES)
    row, member = lanes // HEADS, tl.program_id(0) % parts * HEADS + lanes % HEADS
    head, is_live = key_head * GROUP + member, (row < rows) & (member < GROUP)
    index = (first_row + row).to(tl.int64) * QUERIES + head

    queries += index * (MAIN + TAIL)
    query = _load(queries, is_live, MAIN, ALL_MAIN)
    query_tail = _load(queries + MAIN, is_live, TAIL, ALL_TAIL)
    # FP8 widens to float16 in one instruction.
    if kv.dtype.element_ty == tl.float8e4nv and query.dtype == tl.bfloat16:
        query, query_tail = query.to(tl.float16), query_tail.to(tl.float16)

    peak, mass = tl.full([LANES], _LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
    mixed = tl.zeros(query.shape, tl.float32)
    pool, last = kv + key_head.to(tl.int64) * head_stride, position + row
    blocks = _blocks(table, begin, end, KEYS)
    # Up to `edge` every row sees every key, and nothing needs a mask.
    edge = tl.maximum(begin, tl.minimum(end, position + 1) // KEYS * KEYS)
    if LANES < _WIDE:  # the masks cost less here than starting a second loop
        edge = begin
    else:
        for start in range(begin, edge, KEYS):
            peak, mass, mixed, blocks = _take_keys(
                peak, mass, mixed, blocks, query, query_tail, pool, table, start, edge, end, last,
                block_stride, scale, PAGE, MAIN, TAIL, KEYS, False,
            )  # fmt: skip
    for start in range(edge, end, KEYS):
        peak, mass, mixed, blocks = _take_keys(
            peak, mass, mixed, blocks, query, query_tail, pool, table, start, edge, end, last,
            block_stride, scale, PAGE, MAIN, TAIL, KEYS, True,
        )  # fmt: skip

    mass = tl.maximum(mass, 1e-30)
    mixed *= (1 / mass)[:, None]
    if splits == 1:
        _store(out + index * MAIN, mixed, is_live, MAIN)
    else:
        index = (slot + row * splits).to(tl.int64) * QUERIES + head
        _store(partials + index * MAIN, mixed, is_live, MAIN)
        tl.store(masses + index, peak + tl.log2(mass), is_live)


@triton.jit
def _take_keys(
    peak, mass, mixed, blocks, query, query_tail, pool, table, start, edge, end, last,
    block_stride, scale, PAGE: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """One turn of the running softmax. Slots past `end` may hold anything, so none is read."""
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
    # Where Triton sees one product feed another, it divides only the lanes between warps, so with
    # 64 lanes half of them would repeat the others' work. The `fma` and this branch hide the link.
    if query.shape[0] < _WIDE or start >= edge:
        scores = tl.where(seen[None, :] <= last[:, None], scores, -float("inf"))

    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
    mass = mass * fade + tl.sum(weights, 1)
    mixed = tl.dot(weights.to(query.dtype), values, mixed * fade[:, None], input_precision="ieee")
    return higher, mass, mixed, _blocks(table, start + KEYS, end, KEYS)


@triton.jit
def _blocks(table, start, end, KEYS: tl.constexpr):
    """Read a turn ahead. Triton would otherwise spend half of its stages on this small load."""
    blocks = ()
    for index in tl.static_range(KEYS // _BLOCK):
        blocks += (tl.load(table + start // _BLOCK + index, start + index * _BLOCK < end, 0),)
    return blocks


@triton.jit
def _offsets(blocks, block_stride, KEYS: tl.constexpr):
    """Each key's block. From scalars, that is one product for a block and not one for each key."""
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
    partials, masses, merges, out, QUERIES: tl.constexpr, MAIN: tl.constexpr,
    SPLITS: tl.constexpr, STRETCH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Weighs a row's partial results by their masses, which come as logarithms."""
    take_turn(EARLY)
    entry, width = merges + tl.program_id(0) * _MERGE, QUERIES * MAIN
    row, slot, splits = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if row < 0:
        return
    columns = tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    peak, mass = tl.full([STRETCH], _LOWEST, tl.float32), tl.zeros([STRETCH], tl.float32)
    mixed = tl.zeros([STRETCH], tl.float32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        slots, inside = (slot + split).to(tl.int64), (split < splits) & (columns < width)[None, :]
        logs = tl.load(masses + slots * QUERIES + (columns // MAIN)[None, :], inside, -float("inf"))
        parts = tl.load(partials + slots * width + columns[None, :], inside, 0)
        higher = tl.maximum(peak, tl.max(logs, 0))
        weights, fade = tl.exp2(logs - higher[None, :]), tl.exp2(peak - higher)
        mixed = mixed * fade + tl.sum(parts * weights, 0)
        peak, mass = higher, mass * fade + tl.sum(weights, 0)
    tl.store(
        out + row.to(tl.int64) * width + columns, mixed / tl.maximum(mass, 1e-30), columns < width
    )
