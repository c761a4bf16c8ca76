"""Sliding-window attention, over each sequence's ring and the step's own keys and values.

A span may be longer than its ring, so this step's tokens are read from a buffer of their own, and
are copied to the rings afterwards. In a head's ring, each token's key is followed by its value.

A window bounds every token's work, so there is nothing to balance and the host makes no plan. Each
program finds its rows from the batch: short spans go by sequence, and long ones by tile of rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.attention.paged import geometry_for
from engine.kernels.cuda.attention.softmax import (
    LOG2_E,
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
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.interface.attention import Heads, LayerRing

_SHORT = tl.constexpr(16)  # the most tokens in a short span: a decode, with its drafts
_MIN_SPLIT_KEYS = 256  # a shorter split costs more to merge than it saves
_SMALL_WINDOW, _SMALL_TILE = 1024, 64  # in a small window, larger tiles of keys are mostly masked
_MERGED_HEADS, _UNROLL = tl.constexpr(4), tl.constexpr(8)


def attend(
    gpu: Gpu,
    queries: Tensor,
    fresh: Tensor,
    heads: Heads,
    ring: LayerRing,
    batch: DeviceBatch,
    *,
    deterministic: bool,
) -> Tensor:
    """`fresh` has the step's [tokens, KV head, K|V, width]. Returns [tokens, heads x width]."""
    rows, group, page = len(queries), heads.queries // heads.keys, ring.shape[4]
    shape = Heads(heads.queries, heads.keys, heads.width, heads.scale)
    narrow, wide, *_ = geometry_for(gpu, shape, queries.itemsize, ring.itemsize, deterministic)
    # A graph must serve any batch of its size.
    sequences = rows if batch.fixed else len(batch.batch.slots)
    tiles = cdiv(rows, wide.rows) if rows > _SHORT.value else 0
    # Keys are split only to fill the GPU. The rows then bound the memory of the partial results.
    most = 1 if deterministic else heads.window // _MIN_SPLIT_KEYS
    most = min(most, _SHORT.value * narrow.target // max(rows, 1))
    short_splits, long_splits = (
        max(min(own.target // count, most), 1) if count else 1
        for own, count in ((narrow, sequences), (wide, tiles))
    )
    stride = max(short_splits, long_splits)
    partials = Partials.empty(queries, rows * stride * (stride > 1), heads.queries, heads.width)
    out = Output(queries.new_empty(rows, heads.queries, heads.width), sinks=heads.sinks)
    spans = batch.sequences, batch.starts
    rings = ring, *ring.stride()[:2], batch.slots, batch.positions
    for is_long, tiling, count, splits in (
        (False, narrow, sequences, short_splits),
        (True, wide, tiles, long_splits),
    ):
        keys = min(tiling.keys, _SMALL_TILE) if heads.window < _SMALL_WINDOW else tiling.keys
        gpu.launch(
            _attend_window, (count, heads.keys * cdiv(group, tiling.heads), splits),
            queries, fresh, *rings, *spans, *partials, out.arguments,
            heads.scale * LOG2_E.value, rows, stride,
            QUERIES=heads.queries, GROUP=group, WIDTH=heads.width, PAGE=page,
            PADDED=padded(heads.width, 16), WINDOW=heads.window, RING=ring.shape[3],
            LANES=tiling.lanes, HEADS=tiling.heads, KEYS=keys, LONG=is_long, EXACT=deterministic,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    if stride > 1:
        gpu.launch(
            _merge_window, (rows, cdiv(heads.queries, _MERGED_HEADS.value)),
            *partials, out.arguments, *spans, short_splits, long_splits,
            QUERIES=heads.queries, WIDTH=heads.width, PADDED=padded(heads.width),
        )  # fmt: skip
    size = heads.queries * heads.width
    gpu.launch(
        _keep, (rows,), fresh, *rings, *spans, out.values,
        KV_HEADS=heads.keys, WIDTH=heads.width, PAGE=page, RING=ring.shape[3], OUTPUTS=size,
        ALL_HEADS=padded(heads.keys), ALL_PAGE=padded(page), ALL_OUTPUTS=padded(size),
    )  # fmt: skip
    return out.values.flatten(1)


@triton.jit(do_not_specialize=["rows", "stride"])
def _attend_window(
    queries, fresh, ring, slot_stride, head_stride, slots, positions, sequences, starts,
    sums, stats, out, scale, rows, stride,
    QUERIES: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
    PADDED: tl.constexpr, WINDOW: tl.constexpr, RING: tl.constexpr, LANES: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr, LONG: tl.constexpr, EXACT: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program takes each piece, of one sequence and at most ROWS rows, that falls to it."""
    ROWS: tl.constexpr = LANES // HEADS
    PARTS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    TOKEN: tl.constexpr = QUERIES // GROUP * 2 * PAGE  # the elements in a row of `fresh`
    lanes, columns = tl.arange(0, LANES), tl.arange(0, PADDED)
    if LONG:  # the pieces are the long spans that meet this tile
        tile = tl.program_id(0) * ROWS
        owners = tl.load(sequences + tile + lanes // HEADS, tile + lanes // HEADS < rows, -1)
        is_long = _span_length(starts, owners) > _SHORT
        first_piece = tl.min(tl.where(is_long, owners, rows))
        end_piece = tl.max(tl.where(is_long, owners + 1, 0))
    else:  # they are the tiles of one short span
        length = _span_length(starts, tl.program_id(0))
        first_piece, end_piece = 0, tl.where(length > _SHORT, 0, tl.cdiv(length, ROWS))
    key_head = tl.program_id(1) // PARTS
    in_group = tl.program_id(1) % PARTS * HEADS + lanes % HEADS
    head = key_head * GROUP + in_group
    pdl_wait(PDL)

    for piece in range(first_piece, end_piece):
        sequence = piece if LONG else tl.program_id(0)
        span, span_end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
        top = tile if LONG else span + piece * ROWS
        first, last = tl.maximum(top, span), tl.minimum(top + ROWS, span_end) - 1
        if (span_end - span > _SHORT) == LONG:
            start, row = tl.load(positions + span), first + lanes // HEADS
            is_live = (row <= last) & (in_group < GROUP)
            inside = (columns < WIDTH)[None, :]
            own = queries + (row.to(tl.int64) * QUERIES + head) * WIDTH
            query = tl.load(own[:, None] + columns[None, :], is_live[:, None] & inside, 0.0)
            asking, lowest, highest = row - span + start, first - span + start, last - span + start
            begin, end = _keys_of_split(lowest, highest, WINDOW, KEYS, EXACT)
            slot = tl.load(slots + sequence).to(tl.int64)
            old = ring + slot * slot_stride + key_head.to(tl.int64) * head_stride
            new = fresh + (span - start).to(tl.int64) * TOKEN + key_head * (2 * PAGE)

            state = empty_state(LANES, PADDED)
            for base in range(begin, end, KEYS):
                seen = base + tl.arange(0, KEYS)
                tokens = tl.where(
                    seen < start, old + seen % RING * (2 * PAGE), new + seen.to(tl.int64) * TOKEN
                )
                tokens, exists = tokens[:, None] + columns[None, :], (seen < end)[:, None] & inside
                keys, values = tl.load(tokens, exists, 0.0), tl.load(tokens + PAGE, exists, 0.0)
                scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
                # Between the two edges of the window, every query sees every key.
                if (base <= highest - WINDOW) | (base + KEYS - 1 > lowest):
                    back = asking[:, None] - seen[None, :]
                    scores = tl.where((back >= 0) & (back < WINDOW), scores, -float("inf"))
                state = add_keys(state, scores, values, scale, EXACT)
            if tl.num_programs(2) == 1:
                store_output(state, out, row, head, is_live, columns, 1.0, WIDTH)
            else:
                index = (row.to(tl.int64) * stride + tl.program_id(2)) * QUERIES + head
                store_state(state, sums, stats, index, is_live, columns, WIDTH)


@triton.jit
def _keys_of_split(lowest, highest, WINDOW: tl.constexpr, KEYS: tl.constexpr, EXACT: tl.constexpr):
    """Returns this program's range of the keys that the queries at these positions see."""
    begin = tl.maximum(lowest - WINDOW + 1, 0)
    if EXACT:  # a key is then in the same lane of the same tile, in every batch
        begin = begin // KEYS * KEYS
    size = tl.cdiv(tl.cdiv(highest + 1 - begin, KEYS), tl.num_programs(2)) * KEYS
    begin += tl.program_id(2) * size
    return begin, tl.minimum(begin + size, highest + 1)


@triton.jit
def _span_length(starts, sequence):
    """Is 0 for the padding's sequence, -1."""
    exists = sequence >= 0
    return tl.load(starts + sequence + 1, exists, 0) - tl.load(starts + sequence, exists, 0)


@triton.jit(do_not_specialize=["short_splits", "long_splits"])
def _merge_window(
    sums, stats, out, sequences, starts, short_splits, long_splits,
    QUERIES: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, stride = tl.program_id(0), tl.maximum(short_splits, long_splits)
    length = _span_length(starts, tl.load(sequences + row))
    splits = tl.where(length > _SHORT, long_splits, short_splits)
    pdl_wait(PDL)
    if (length == 0) | (splits == 1):
        return
    head, columns = (
        tl.program_id(1) * _MERGED_HEADS + tl.arange(0, _MERGED_HEADS),
        tl.arange(0, PADDED),
    )
    state, is_live = empty_state(_MERGED_HEADS, PADDED), head < QUERIES
    for first in range(0, splits, _UNROLL):
        for step in tl.static_range(_UNROLL):  # so that the loads are in flight together
            index = (row.to(tl.int64) * stride + first + step) * QUERIES + head
            exists = is_live & (first + step < splits)
            state = add_state(state, load_state(sums, stats, index, exists, columns, WIDTH))
    store_output(state, out, row, head, is_live, columns, 1.0, WIDTH)


@triton.jit
def _keep(
    fresh, ring, slot_stride, head_stride, slots, positions, sequences, starts, out,
    KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, RING: tl.constexpr,
    OUTPUTS: tl.constexpr, ALL_HEADS: tl.constexpr, ALL_PAGE: tl.constexpr,
    ALL_OUTPUTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Copies a span's last RING tokens to its ring, and gives padding tokens zeros as output."""
    row = tl.program_id(0).to(tl.int64)
    sequence = tl.load(sequences + row)
    pdl_wait(PDL)
    if sequence < 0:
        outputs = tl.arange(0, ALL_OUTPUTS)
        tl.store(out + row * OUTPUTS + outputs, 0.0, outputs < OUTPUTS)
    elif tl.load(starts + sequence + 1) - row <= RING:
        head, columns = tl.arange(0, ALL_HEADS)[:, None], tl.arange(0, ALL_PAGE)[None, :]
        inside = (head < KV_HEADS) & (columns < WIDTH)
        source = fresh + (row * KV_HEADS + head) * (2 * PAGE) + columns
        key, value = tl.load(source, inside), tl.load(source + PAGE, inside)
        target = ring + tl.load(slots + sequence).to(tl.int64) * slot_stride
        target += tl.load(positions + row) % RING * (2 * PAGE)
        targets = target + head.to(tl.int64) * head_stride + columns
        tl.store(targets, key, inside)
        tl.store(targets + PAGE, value, inside)
