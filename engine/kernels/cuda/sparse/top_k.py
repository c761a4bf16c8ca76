"""The exact top-k of the indexer's scores, with no sort and no atomics.

Candidates (see the kernel interface) are distinct integers. A radix select finds the bound between
the best and the others among as many as fit in registers, and a prefix sum then packs the best in
the order of their positions. A long context is first thinned by a cheap lower bound.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from engine.kernels.cuda.attention.paged import local_keys
from engine.kernels.cuda.launch import Gpu, padded, pdl_wait
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.interface.sparse import POSITION_BITS, Indexer

_BLOCK, _POSITION_BITS = tl.constexpr(BLOCK_TOKENS), tl.constexpr(POSITION_BITS)
_LAST_POSITION = tl.constexpr(2**POSITION_BITS - 1)
_MAX_HELD = 16_384  # candidates that one program's registers hold


def parts_for(gpu: Gpu, indexer: Indexer, rows: int) -> int:
    """Few queries would leave the GPU idle, so their contexts are cut, unless `dcp` does so."""
    if indexer.heads.dcp > 1 or 4 * rows > gpu.multiprocessors:
        return 1
    return min(_MAX_HELD // padded(indexer.top_k), 8)


def buffer_size(indexer: Indexer) -> int:
    """How many candidates `find_candidates` needs room for, for each part of a context."""
    return 4 * padded(indexer.top_k, 8)


def find_candidates(
    gpu: Gpu,
    scores: Tensor,
    indexer: Indexer,
    batch: DeviceBatch,
    rows: range,
    buffers: Tensor,
    out: Tensor,
) -> None:
    """Writes these `rows` of `out`, which is [parts, the step's rows, top_k]."""
    heads, size = indexer.heads, buffer_size(indexer)
    gpu.launch(
        _find_candidates, (len(rows), len(out)), scores, buffers, out, batch.sequences,
        batch.positions, rows.start, out.shape[1], scores.shape[1], heads.dcp_rank,
        TOP_K=indexer.top_k, TILE=size // 2, DCP=heads.dcp, HIDES_FIRST=heads.hides_first,
        num_warps=_warps(size),
    )  # fmt: skip


def keep_best(gpu: Gpu, candidates: Tensor, indexer: Indexer, batch: DeviceBatch) -> Tensor:
    heads, (parts, rows, top_k) = indexer.heads, candidates.shape
    chosen = candidates.new_empty(rows, top_k, dtype=torch.int32)
    gpu.launch(
        _keep_best, (rows,), candidates, chosen, batch.table_starts, batch.block_tables,
        heads.dcp_rank, PARTS=parts, TOP_K=top_k, ALL_PARTS=padded(parts), ALL_K=padded(top_k),
        DCP=heads.dcp, num_warps=_warps(padded(parts) * padded(top_k)),
    )  # fmt: skip
    return chosen


def _warps(candidates: int) -> int:
    return min(max(candidates // 512, 1), 16)


@triton.jit(do_not_specialize=["first_row", "all_rows", "dcp_rank"])
def _find_candidates(
    scores, buffers, out, sequences, positions, first_row, all_rows, stride, dcp_rank,
    TOP_K: tl.constexpr, TILE: tl.constexpr, DCP: tl.constexpr, HIDES_FIRST: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = first_row + index
    position = tl.load(positions + row)
    length = tl.minimum(local_keys(position + 1, dcp_rank, DCP), stride)
    length = tl.where(tl.load(sequences + row) < 0, 0, length)
    piece = tl.cdiv(length, tl.num_programs(1) * _BLOCK) * _BLOCK
    begin, end = part * piece, tl.minimum(part * piece + piece, length)
    scores += index * stride
    buffer = buffers + (index * tl.num_programs(1) + part) * 2 * TILE
    source = scores, end, position, dcp_rank
    pdl_wait(PDL)

    bound = tl.full([], 1, tl.int64)
    if end - begin > 2 * TILE:
        # The bound of any subset is at most the whole's. The subset of each lane's best gives one
        # that typically only 1.4 x TOP_K pass.
        best = tl.zeros([TILE], tl.int64)
        for start in range(begin, end, TILE):
            best = tl.maximum(best, _candidates(source, start, TOP_K, TILE, DCP, HIDES_FIRST))
        bound = _bound(best, TOP_K)
    count = 0
    for start in range(begin, end, TILE):
        if count > TILE:  # the next tile might not fit
            bound, count = _cut_back(buffer, count, buffer, TOP_K, TILE)
        found = _candidates(source, start, TOP_K, TILE, DCP, HIDES_FIRST)
        count += _pack(buffer + count, found, found >= bound)
    out += (part * all_rows + row) * TOP_K
    _, count = _cut_back(buffer, count, out, TOP_K, TILE)
    rest = tl.arange(0, TILE // 2)
    tl.store(out + rest, 0, (rest >= count) & (rest < TOP_K))


@triton.jit(do_not_specialize=["dcp_rank"])
def _keep_best(
    candidates, chosen, table_starts, block_tables, dcp_rank,
    PARTS: tl.constexpr, TOP_K: tl.constexpr, ALL_PARTS: tl.constexpr, ALL_K: tl.constexpr,
    DCP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, ALL_PARTS * ALL_K)
    table = block_tables + tl.load(table_starts + row)
    pdl_wait(PDL)
    part, column = lanes // ALL_K, lanes % ALL_K
    given = candidates + (part * tl.num_programs(0) + row) * TOP_K + column
    held = tl.load(given, (part < PARTS) & (column < TOP_K), 0)
    bound = _bound(held, TOP_K) if PARTS > 1 else 1
    position = _LAST_POSITION - (held & _LAST_POSITION).to(tl.int32)
    is_own = (held >= bound) & (position // _BLOCK % DCP == dcp_rank)
    block = tl.load(table + position // _BLOCK, is_own, 0) // DCP
    chosen += row * TOP_K
    count = _pack(chosen, block * _BLOCK + position % _BLOCK, is_own)
    rest = tl.arange(0, ALL_K)
    tl.store(chosen + rest, -1, (rest >= count) & (rest < TOP_K))


@triton.jit
def _candidates(
    source, start, TOP_K: tl.constexpr, TILE: tl.constexpr, DCP: tl.constexpr,
    HIDES_FIRST: tl.constexpr,
):  # fmt: skip
    """A query that sees no more than TOP_K tokens takes them all, and has no scores."""
    scores, end, asking, dcp_rank = source
    local = start + tl.arange(0, TILE)
    exists = local < end
    bits = tl.load(scores + local, exists & (asking >= TOP_K), 0).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) + 2**31  # -0 equals 0
    position = (local // _BLOCK * DCP + dcp_rank) * _BLOCK + local % _BLOCK
    if HIDES_FIRST:
        exists &= (position > 0) | (asking == 0)
    return tl.where(exists, ordered << _POSITION_BITS | (_LAST_POSITION - position), 0)


@triton.jit
def _bound(held, TOP_K: tl.constexpr):
    """Returns a positive value that exactly the best reach. It is found one bit at a time."""
    bound, bit = tl.full([], 0, tl.int64), tl.full([], 1 << 62, tl.int64)
    passing = tl.sum((held > 0).to(tl.int32))
    while (passing > TOP_K) & (bit > 0):
        above = tl.sum((held >= bound + bit).to(tl.int32))
        bound = tl.where(above >= TOP_K, bound + bit, bound)
        passing = tl.where(above >= TOP_K, above, passing)
        bit >>= 1
    return tl.maximum(bound, 1)


@triton.jit
def _pack(target, values, keeps):
    """Writes the values that are kept next to each other, and returns how many they are."""
    ones = keeps.to(tl.int32)
    tl.store(target + tl.cumsum(ones, 0) - 1, values, keeps)
    return tl.sum(ones)


@triton.jit
def _cut_back(buffer, count, target, TOP_K: tl.constexpr, TILE: tl.constexpr):
    """Moves the buffer's best to `target`, which may be the buffer. Returns the bound and count."""
    tl.debug_barrier()  # other threads wrote what this one reads
    lanes = tl.arange(0, 2 * TILE)
    held = tl.load(buffer + lanes, lanes < count, 0)
    bound = _bound(held, TOP_K)
    tl.debug_barrier()  # other threads may still have to load what this overwrites
    return bound, _pack(target, held, held >= bound)
