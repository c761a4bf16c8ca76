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
            LANES=tiling.lanes, HEADS=tiling.heads, KEYS=tiling.keys, ONE_LOOP=tiling.one_loop,
            AXIS=int(not tiling.transposed), num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    stretch = min(padded(main), 128)
    grid = len(work.merges), heads.queries, count_of(main, stretch)
    gpu.launch(_merge, grid, partials, masses, work.merges, out, heads.queries, main, stretch)
    return out


@cache
def tilings_for(gpu: Gpu, keys: int, group: int, width: int, latent: int, size: int) -> Tilings:
    """Tuned on an H100. Wider heads, wider numbers and other GPUs get what fits of the same."""

    def tiling(lanes: int, step: int, warps: int, stages: int, waves: int, turn: bool) -> Tiling:
        main = padded(latent or width, 16)
        query, key = (main + padded(width - latent, 16),) * 2 if latent else (main, 2 * main)
        while size * (lanes * (query + step) + stages * step * key) > gpu.shared_bytes:
            if stages > 2:
                stages -= 1
            elif step > max(lanes // 2, 16):
                step //= 2
            else:
                lanes //= 2
        heads = min(group, lanes)
        target = max(waves * gpu.multiprocessors // (keys * count_of(group, heads)), 1)
        return Tiling(lanes, heads, step, target, warps, stages, turn, lanes // heads <= 4)

    if size == 4:  # with no matrix units to use, large tiles only take long to compile
        return Tilings(tiling(16, 32, 4, 2, 2, False), tiling(32, 32, 4, 2, 1, False))
    if latent:
        few = min(padded(group, 16), 32)
        return Tilings(tiling(few, 64, 4, 2, 1, True), tiling(64, 64, 8, 2, 1, False))
    few = min(padded(group, 16), 64)
    return Tilings(tiling(few, 64, 4, 3, 3, False), tiling(128, 64, 8, 3, 1, False))


@triton.jit
def _attend(
    queries, kv, tables, items, out, partials, masses, block_stride, head_stride, scale,
    QUERIES: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, ALL_MAIN: tl.constexpr, ALL_TAIL: tl.constexpr,
    LANES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, AXIS: tl.constexpr,
    ONE_LOOP: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Keys, and a head's dimensions, lie along `AXIS`. Lanes lie along the other."""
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
    query = _load(queries, is_live, MAIN, ALL_MAIN, AXIS)
    query_tail = _load(queries + MAIN, is_live, TAIL, ALL_TAIL, AXIS)
    if kv.dtype.element_ty == tl.float8e4nv:  # which widens to float16 in one instruction
        query, query_tail = query.to(tl.float16), query_tail.to(tl.float16)

    peak, mass = tl.full([LANES], _LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
    mixed = tl.zeros(query.shape, tl.float32)
    pool, last = kv + key_head.to(tl.int64) * head_stride, position + row
    blocks = _blocks(table, begin, end, KEYS)
    # Up to `edge` every row sees every key, and nothing needs a mask.
    edge = tl.maximum(begin, tl.minimum(end, position + 1) // KEYS * KEYS)
    if ONE_LOOP:  # the masks cost less here than starting a second loop
        edge = begin
    else:
        for start in range(begin, edge, KEYS):
            peak, mass, mixed, blocks = _take_keys(
                peak, mass, mixed, blocks, query, query_tail, pool, table, start, end, last,
                block_stride, scale, PAGE, MAIN, TAIL, ALL_MAIN, ALL_TAIL, KEYS, AXIS, False,
            )  # fmt: skip
    for start in range(edge, end, KEYS):
        peak, mass, mixed, blocks = _take_keys(
            peak, mass, mixed, blocks, query, query_tail, pool, table, start, end, last,
            block_stride, scale, PAGE, MAIN, TAIL, ALL_MAIN, ALL_TAIL, KEYS, AXIS, True,
        )  # fmt: skip

    mass = tl.maximum(mass, 1e-30)
    mixed *= tl.expand_dims(1 / mass, AXIS)
    if splits == 1:
        _store(out + index * MAIN, mixed, is_live, MAIN, AXIS)
    else:
        index = (slot + row * splits).to(tl.int64) * QUERIES + head
        _store(partials + index * MAIN, mixed, is_live, MAIN, AXIS)
        tl.store(masses + index, peak + tl.log2(mass), is_live)


@triton.jit
def _take_keys(
    peak, mass, mixed, blocks, query, query_tail, pool, table, start, end, last,
    block_stride, scale, PAGE: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    ALL_MAIN: tl.constexpr, ALL_TAIL: tl.constexpr,
    KEYS: tl.constexpr, AXIS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """One turn of the running softmax. Slots past `end` may hold anything, so none is read."""
    seen = start + tl.arange(0, KEYS)
    exists = seen < end if MASKED else tl.full([KEYS], True, tl.int1)
    slots = pool + _offsets(blocks, block_stride, KEYS) + tl.arange(0, KEYS) % _BLOCK * PAGE
    keys = _load(slots, exists, MAIN, ALL_MAIN, 1).to(query.dtype)
    scores = _scores(query, keys, None, AXIS)
    if TAIL:
        values = keys
        tails = _load(slots + MAIN, exists, TAIL, ALL_TAIL, 1).to(query.dtype)
        scores = _scores(query_tail, tails, scores, AXIS)
    else:
        values = _load(slots + _BLOCK * PAGE, exists, MAIN, ALL_MAIN, 1).to(query.dtype)
    if MASKED:
        is_visible = tl.expand_dims(seen, 1 - AXIS) <= tl.expand_dims(last, AXIS)
        scores = tl.where(is_visible, scores, -float("inf"))

    higher = tl.maximum(peak, tl.max(scores, AXIS) * scale)
    weights, fade = tl.exp2(scores * scale - tl.expand_dims(higher, AXIS)), tl.exp2(peak - higher)
    mass = mass * fade + tl.sum(weights, AXIS)
    mixed *= tl.expand_dims(fade, AXIS)
    if AXIS:
        mixed = tl.dot(weights.to(query.dtype), values, mixed, input_precision="ieee")
    else:
        mixed = tl.dot(tl.trans(values), weights.to(query.dtype), mixed, input_precision="ieee")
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
def _scores(query, keys, before, AXIS: tl.constexpr):
    if AXIS:
        return tl.dot(query, tl.trans(keys), before, input_precision="ieee")
    else:
        return tl.dot(keys, query, before, input_precision="ieee")


@triton.jit
def _load(starts, is_live, WIDTH: tl.constexpr, PADDED: tl.constexpr, AXIS: tl.constexpr):
    places, inside = _spread(starts, is_live, WIDTH, PADDED, AXIS)
    return tl.load(places, inside, 0.0)


@triton.jit
def _store(starts, values, is_live, WIDTH: tl.constexpr, AXIS: tl.constexpr):
    places, inside = _spread(starts, is_live, WIDTH, values.shape[AXIS], AXIS)
    tl.store(places, values, inside)


@triton.jit
def _spread(starts, is_live, WIDTH: tl.constexpr, PADDED: tl.constexpr, AXIS: tl.constexpr):
    """The `WIDTH` places that follow each start, along `AXIS`, and a mask of the real ones."""
    columns = tl.expand_dims(tl.arange(0, PADDED), 1 - AXIS)
    return tl.expand_dims(starts, AXIS) + columns, tl.expand_dims(is_live, AXIS) & (columns < WIDTH)


@triton.jit
def _merge(
    partials, masses, merges, out,
    QUERIES: tl.constexpr, MAIN: tl.constexpr, STRETCH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Weighs a row's partial results by their masses, which come as logarithms."""
    take_turn(EARLY)
    entry, head = merges + tl.program_id(0) * _MERGE, tl.program_id(1)
    row, slot, splits = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if row < 0:
        return
    columns = tl.program_id(2) * STRETCH + tl.arange(0, STRETCH)
    peak, mass = tl.full([], _LOWEST, tl.float32), tl.zeros([], tl.float32)
    mixed = tl.zeros([STRETCH], tl.float32)
    for first in range(0, splits, 64):
        split = first + tl.arange(0, 64)
        index, exists = (slot + split).to(tl.int64) * QUERIES + head, split < splits
        logs = tl.load(masses + index, exists, -float("inf"))
        inside = exists[:, None] & (columns < MAIN)[None, :]
        parts = tl.load(partials + index[:, None] * MAIN + columns[None, :], inside, 0)
        higher = tl.maximum(peak, tl.max(logs))
        weights, fade = tl.exp2(logs - higher), tl.exp2(peak - higher)
        mixed = mixed * fade + tl.sum(parts * weights[:, None], 0)
        peak, mass = higher, mass * fade + tl.sum(weights)
    places = (row.to(tl.int64) * QUERIES + head) * MAIN + columns
    tl.store(out + places, mixed / tl.maximum(mass, 1e-30), columns < MAIN)
