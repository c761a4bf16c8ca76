"""Attention that reads the KV pool through block tables, with split-KV, for GQA and absorbed MLA.

The query heads that share a KV head are processed together, so each key is read once. In MLA, a
key's first MAIN elements are also the value, and its TAIL (the RoPE part) only affects the scores.
"""

import math
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from engine.kernels.cuda.attention import softmax
from engine.kernels.cuda.attention.softmax import (
    Output,
    Partials,
    add_keys,
    add_state,
    empty_state,
    load_state,
    store_output,
    store_state,
)
from engine.kernels.cuda.launch import Gpu, cdiv, padded, pdl_wait
from engine.kernels.cuda.planning import tiles
from engine.kernels.cuda.planning.paged import RANGE, Geometry
from engine.kernels.cuda.planning.tiles import Tiling
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.interface.attention import Heads, LayerKV

_BLOCK, _ITEM, _WHOLE = map(tl.constexpr, (BLOCK_TOKENS, tiles.ITEM_FIELDS, tiles.WHOLE))
WIDE = tl.constexpr(64)  # from this many lanes, Hopper's widest matmul instructions are used
_PARTIALS_BYTES = 256 << 20  # deterministic mode needs a slot for each range of a split context


def attend(
    gpu: Gpu,
    queries: Tensor,
    heads: Heads,
    kv: LayerKV,
    batch: DeviceBatch,
    out: Output,
    *,
    deterministic: bool,
) -> None:
    main, group = heads.latent or heads.width, heads.queries // heads.keys
    shape = heads._replace(query_norm=None, key_norm=None, kv_scales=None, sinks=None)
    geometry = geometry_for(gpu, shape, queries.itemsize, kv.itemsize, deterministic)
    plan = batch.plan(geometry)
    partials, tail = Partials.empty(queries, plan.slots, heads.queries, main), heads.width - main
    for tiling, items in ((geometry.narrow, plan.narrow), (geometry.wide, plan.wide)):
        # Queries that the kernel converted would stay in registers, where latents do not fit.
        converts = kv.itemsize == 1 and queries.itemsize == 2 and heads.latent and len(items)
        if converts and tiling.lanes >= WIDE.value:
            queries = queries.half()
        gpu.launch(
            _attend, (heads.keys * cdiv(group, tiling.heads), len(items)),
            queries, kv, heads.kv_scales, batch.positions, batch.table_starts, batch.block_tables,
            items, plan.members, plan.row_slots, *partials, out.arguments,
            *kv.stride()[:2], heads.scale * math.log2(math.e), heads.dcp_rank,
            QUERIES=heads.queries, GROUP=group, PAGE=kv.shape[4], MAIN=main, TAIL=tail,
            ALL_MAIN=padded(main, 16), ALL_TAIL=padded(tail, 16), DCP=heads.dcp,
            LANES=tiling.lanes, HEADS=tiling.heads, KEYS=tiling.keys, RANGE=RANGE * deterministic,
            HIDES_FIRST=heads.hides_first, PTX=gpu.capability > 0,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    is_mla = bool(heads.latent)
    softmax.merge(gpu, partials, plan.merges, out, heads.kv_scales, is_mla, in_order=deterministic)


@cache
def geometry_for(
    gpu: Gpu, heads: Heads, itemsize: int, kv_itemsize: int, deterministic: bool
) -> Geometry:
    """Tuned on Hopper. Tiles shrink until they fit the GPU's shared memory."""
    width, latent, group = heads.width, heads.latent, heads.queries // heads.keys

    def tiling(lanes: int, step: int, warps: int, stages: int, waves: int) -> Tiling:
        main = padded(latent or width, 16)
        query, key = (main + padded(width - latent, 16),) * 2 if latent else (main, 2 * main)

        def size() -> int:
            # Wide tiles multiply straight from their buffers. Others need a buffer less.
            is_direct = lanes >= WIDE.value and kv_itemsize == itemsize
            count = stages + (is_direct and gpu.capability >= 100)  # Blackwell's keep one more
            buffers = count * itemsize if is_direct else (count - 1) * kv_itemsize + itemsize
            return lanes * (query + (step if latent else 0)) * itemsize + step * key * buffers

        while size() > gpu.shared_bytes:
            if stages > 2:
                stages -= 1
            elif step > max(lanes // 2, 16):
                step //= 2
            else:
                lanes //= 2
        own = min(group, lanes)
        target = max(waves * gpu.multiprocessors // (heads.keys * cdiv(group, own)), 1)
        return Tiling(lanes, own, step, target, warps, stages)

    lanes = min(padded(group, 16), 64)
    if itemsize == 4:  # float32 uses no tensor cores, so large tiles only compile slowly
        narrow, wide = tiling(16, 32, 4, 2, 2), tiling(32, 32, 4, 2, 1)
    elif not latent:
        narrow, wide = tiling(lanes, 64, 4, 3, 3), tiling(128, 128, 8, 3, 1)
    else:
        wide = tiling(64, 64, 8, 3, 1)
        narrow = wide if lanes == 64 else tiling(lanes, 64, 4, 3, 2)
    slots = 2 * sum(own.target * own.rows for own in (narrow, wide))
    if deterministic:  # the softmax rounds differently if keys come in tiles of another size
        keys = min(narrow.keys, wide.keys)
        narrow, wide = narrow._replace(keys=keys), wide._replace(keys=keys)
        slots = _PARTIALS_BYTES // (4 * heads.queries * (latent or width))
    return Geometry(narrow, wide, slots, deterministic, heads.dcp, heads.dcp_rank, bool(latent))


@triton.jit(do_not_specialize=["dcp_rank"])
def _attend(
    queries, kv, kv_scales, positions, table_starts, block_tables, items, members, row_slots,
    sums, stats, out, block_stride, head_stride, scale, dcp_rank,
    QUERIES: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, ALL_MAIN: tl.constexpr, ALL_TAIL: tl.constexpr,
    DCP: tl.constexpr, LANES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
    RANGE: tl.constexpr, HIDES_FIRST: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Keys are numbered among those that this rank holds."""
    # The plan comes from the host, so it can be read while the previous kernel still runs.
    item = items + tl.program_id(1) * _ITEM
    members, rows = members + tl.load(item), tl.load(item + 1)
    begin, end, split = tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)
    if rows == 0:
        pdl_wait(PDL)
        return
    parts: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    key_head = tl.program_id(0) // parts
    row, head, is_live = _lanes(members, rows, GROUP, LANES, HEADS)
    first_row, last_row = tl.load(members), tl.load(members + rows - 1)
    visible = local_keys(tl.load(positions + row) + 1, dcp_rank, DCP)
    end = tl.minimum(end, local_keys(tl.load(positions + last_row) + 1, dcp_rank, DCP))
    # Before `edge`, every query sees every key, so no mask is needed.
    edge = local_keys(tl.load(positions + first_row) + 1, dcp_rank, DCP) // KEYS * KEYS
    block_table = block_tables + tl.load(table_starts + first_row) + dcp_rank
    tail_scale, value_scale = 1.0, 1.0
    if kv_scales is not None:
        first, second = tl.load(kv_scales + 2 * key_head), tl.load(kv_scales + 2 * key_head + 1)
        scale, tail_scale, value_scale = scale * first, second / first, first if TAIL else second
    pdl_wait(PDL)

    queries += (row.to(tl.int64) * QUERIES + head) * (MAIN + TAIL)
    query = load_rows(queries, is_live, MAIN, ALL_MAIN)
    query_tail = load_rows(queries + MAIN, is_live, TAIL, ALL_TAIL)
    # FP8 widens to float16 in one instruction.
    if kv.dtype.element_ty == tl.float8e4nv and query.dtype == tl.bfloat16:
        query, query_tail = query.to(tl.float16), query_tail.to(tl.float16)
    pool, columns = kv + key_head.to(tl.int64) * head_stride, tl.arange(0, ALL_MAIN)
    fixed = query, query_tail, visible, pool, block_table, block_stride, scale, tail_scale, edge

    if RANGE:
        # An item that begins at key 0 adds its ranges up itself. Others leave that to the merge.
        state = empty_state(LANES, ALL_MAIN)
        for start in range(begin, tl.maximum(end, begin + 1), RANGE):
            own = _attend_range(
                fixed, start, tl.minimum(start + RANGE, end), dcp_rank,
                PAGE, MAIN, TAIL, KEYS, DCP, True, HIDES_FIRST, PTX,
            )  # fmt: skip
            if TAIL or split != _WHOLE:  # two states of a latent's width do not fit in registers
                slot = tl.load(row_slots + row) + split + (start - begin) // RANGE * (begin > 0)
                slot = slot.to(tl.int64) * QUERIES + head
                if (begin == 0) & (start > 0):
                    own = add_state(load_state(sums, stats, slot, is_live, columns, MAIN), own)
                    tl.debug_barrier()  # other threads may still have to load what this overwrites
                store_state(own, sums, stats, slot, is_live, columns, MAIN)
                tl.debug_barrier()
            else:
                state = add_state(state, own)
        if not TAIL and split == _WHOLE:
            store_output(state, out, row, head, is_live, columns, value_scale, MAIN)
    else:
        state = _attend_range(
            fixed, begin, end, dcp_rank, PAGE, MAIN, TAIL, KEYS, DCP, False, HIDES_FIRST, PTX
        )
        row, head, is_live = _lanes(members, rows, GROUP, LANES, HEADS)  # again, to free registers
        if split == _WHOLE:
            store_output(state, out, row, head, is_live, columns, value_scale, MAIN)
        else:
            slot = (tl.load(row_slots + row) + split).to(tl.int64) * QUERIES + head
            store_state(state, sums, stats, slot, is_live, columns, MAIN)


@triton.jit
def _lanes(members, rows, GROUP: tl.constexpr, LANES: tl.constexpr, HEADS: tl.constexpr):
    """Returns each lane's row and query head, and whether it has any."""
    parts: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    lanes = tl.arange(0, LANES)
    in_group = tl.program_id(0) % parts * HEADS + lanes % HEADS
    row = tl.load(members + tl.minimum(lanes // HEADS, rows - 1))
    is_live = (lanes // HEADS < rows) & (in_group < GROUP)
    return row, tl.program_id(0) // parts * GROUP + in_group, is_live


@triton.jit
def _attend_range(
    fixed, begin, end, dcp_rank, PAGE: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    KEYS: tl.constexpr, DCP: tl.constexpr, EXACT_SUM: tl.constexpr, HIDES_FIRST: tl.constexpr,
    PTX: tl.constexpr,
):  # fmt: skip
    query, query_tail, visible, pool, block_table, block_stride, scale, tail_scale, edge = fixed
    # In narrow tiles, masking costs less than a second loop.
    is_narrow: tl.constexpr = query.shape[0] < WIDE
    edge = begin if is_narrow else tl.maximum(begin, tl.minimum(edge, end // KEYS * KEYS))
    state = empty_state(query.shape[0], query.shape[1])
    blocks = load_blocks(block_table, begin, end, KEYS, DCP)
    for masked in tl.static_range(is_narrow, 2):
        for start in range(edge if masked else begin, end if masked else edge, KEYS):
            scores, values = _score_keys(
                query, query_tail, pool, blocks, start, edge, end, visible, block_stride,
                tail_scale, PAGE, MAIN, TAIL, KEYS, masked, PTX,
            )  # fmt: skip
            if HIDES_FIRST:  # position 0 is the first rank's first key
                is_first = (start + tl.arange(0, KEYS) == 0) & (dcp_rank == 0)
                scores = tl.where(is_first[None, :] & (visible > 1)[:, None], -float("inf"), scores)
            state = add_keys(state, scores, values, scale, EXACT_SUM)
            blocks = load_blocks(block_table, start + KEYS, end, KEYS, DCP)
    return state


@triton.jit
def _score_keys(
    query, query_tail, pool, blocks, start, edge, end, visible, block_stride, tail_scale,
    PAGE: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr, KEYS: tl.constexpr,
    MASKED: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Returns scores and values. Slots past `end` may hold garbage, and are not read."""
    seen = start + tl.arange(0, KEYS)
    exists = seen < end if MASKED else tl.full([KEYS], True, tl.int1)
    slots = pool + block_offsets(blocks, block_stride, KEYS) + tl.arange(0, KEYS) % _BLOCK * PAGE
    keys = load_rows(slots, exists, MAIN, query.shape[1]).to(query.dtype)
    is_fp8: tl.constexpr = pool.dtype.element_ty == tl.float8e4nv and query.dtype == tl.float16
    if is_fp8 and TAIL and PTX and query.shape[0] < WIDE:
        # Triton would move the conversion behind both matmuls' loads from shared memory, where
        # transposing single bytes is slow. It cannot move it past an operation with side effects.
        keys = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [keys], tl.float16, False, 2)
    scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
    if TAIL:
        values = keys
        tails = load_rows(slots + MAIN, exists, TAIL, query_tail.shape[1]).to(query.dtype)
        tail_scores = tl.dot(query_tail, tl.trans(tails), input_precision="ieee")
        scores = tl.fma(tail_scores, tail_scale, scores)
    else:
        values = load_rows(slots + _BLOCK * PAGE, exists, MAIN, query.shape[1]).to(query.dtype)
    # When Triton sees one matmul feed another, it divides only the lanes between warps, so with 64
    # lanes half of the warps would do duplicate work. The `fma` and this branch hide the chain.
    if query.shape[0] < WIDE or start >= edge:
        scores = tl.where(seen[None, :] < visible[:, None], scores, -float("inf"))
    return scores, values


@triton.jit
def local_keys(tokens, dcp_rank, DCP: tl.constexpr):
    """As `Geometry.local_keys`."""
    if DCP > 1:
        own = tl.minimum(tl.maximum(tokens % (DCP * _BLOCK) - dcp_rank * _BLOCK, 0), _BLOCK)
        tokens = tokens // (DCP * _BLOCK) * _BLOCK + own
    return tokens


@triton.jit
def load_blocks(block_table, start, end, KEYS: tl.constexpr, DCP: tl.constexpr):
    """Loads block ids an iteration early, or Triton would spend half of its stages on them."""
    blocks = ()
    for index in tl.static_range(KEYS // _BLOCK):
        entry = block_table + (start // _BLOCK + index) * DCP
        blocks += (tl.load(entry, start + index * _BLOCK < end, 0) // DCP,)
    return blocks


@triton.jit
def block_offsets(blocks, block_stride, KEYS: tl.constexpr):
    """Returns each key's block offset, with one multiplication per block instead of per key."""
    offsets = tl.zeros([KEYS], tl.int64)
    for index in tl.static_range(KEYS // _BLOCK):
        is_own = tl.arange(0, KEYS) // _BLOCK == index
        offsets = tl.where(is_own, blocks[index].to(tl.int64) * block_stride, offsets)
    return offsets


@triton.jit
def load_rows(starts, is_live, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + columns, is_live[:, None] & (columns < WIDTH), 0.0)
