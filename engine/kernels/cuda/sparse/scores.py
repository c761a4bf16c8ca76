"""The indexer's scores, for some consecutive queries and all the keys that they see.

The launch depends only on the number of queries. Each program finds its sequence and its range of
keys from the positions, so one CUDA graph serves contexts of any length.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from engine.kernels.cuda.attention.paged import block_offsets, load_blocks, load_rows, local_keys
from engine.kernels.cuda.launch import Gpu, cdiv, padded, pdl_wait
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.interface.attention import LayerKV
from engine.kernels.interface.sparse import Indexer

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_KEYS = tl.constexpr(64)  # per loop iteration
_MIN_KEYS = tl.constexpr(256)  # per program, which first has to load its queries
_MIN_SPLITS = 8  # so that one long context in a large batch is not left to one program


def score(
    gpu: Gpu,
    queries: Tensor,
    weights: Tensor,
    indexer: Indexer,
    pool: LayerKV,
    batch: DeviceBatch,
    rows: range,
    scores: Tensor,
) -> None:
    """Fills float32 `scores`, [rows, this rank's keys], for queries that have to choose."""
    heads, stride, units = indexer.heads, scores.shape[1], gpu.multiprocessors
    all_heads = padded(heads.queries)
    lanes = 128 if queries.itemsize == 2 else 32  # float32 uses no tensor cores
    splits = max(16 * units // len(rows), _MIN_SPLITS)
    gpu.launch(
        _score, (len(rows), min(splits, 2 * units, cdiv(stride, _MIN_KEYS.value))),
        queries, weights, pool, scores, batch.sequences, batch.starts, batch.positions,
        batch.table_starts, batch.block_tables, rows.start, stride, pool.stride(0), heads.dcp_rank,
        TOP_K=indexer.top_k, PAGE=pool.shape[4], DCP=heads.dcp, ROWS=max(lanes // all_heads, 1),
        HEADS=heads.queries, WIDTH=heads.width, ALL_HEADS=all_heads,
        ALL_WIDTH=padded(heads.width, 16), num_warps=4, num_stages=3,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_row", "dcp_rank"])
def _score(
    queries, weights, pool, scores, sequences, starts, positions, table_starts, block_tables,
    first_row, stride, block_stride, dcp_rank,
    TOP_K: tl.constexpr, PAGE: tl.constexpr, DCP: tl.constexpr, ROWS: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ALL_HEADS: tl.constexpr, ALL_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Every `ROWS`-th query of a sequence scores for those after it, whose own programs just end.

    Keys are the matmul's rows, so the sum over heads stays within four neighbouring threads.
    """
    row = first_row + tl.program_id(0)
    sequence, position = tl.load(sequences + row), tl.load(positions + row)
    table = block_tables + tl.load(table_starts + row) + dcp_rank
    own = starts + tl.maximum(sequence, 0)
    leads = (sequence >= 0) & ((row - tl.maximum(tl.load(own), first_row)) % ROWS == 0)
    count = tl.minimum(tl.minimum(tl.load(own + 1), first_row + tl.num_programs(0)) - row, ROWS)
    length = tl.minimum(local_keys(position + count, dcp_rank, DCP), stride)
    piece = tl.maximum(tl.cdiv(length, tl.num_programs(1) * _KEYS) * _KEYS, _MIN_KEYS)
    begin = tl.program_id(1) * piece
    end = tl.minimum(begin + piece, length)
    pdl_wait(PDL)
    if (not leads) | (position + count <= TOP_K) | (begin >= end):
        return

    lanes = tl.arange(0, ROWS * ALL_HEADS)
    is_live = (lanes // ALL_HEADS < count) & (lanes % ALL_HEADS < HEADS)
    index = (row + lanes // ALL_HEADS).to(tl.int64) * HEADS + lanes % ALL_HEADS
    query = load_rows(queries + index * WIDTH, is_live, WIDTH, ALL_WIDTH)
    weight = tl.load(weights + index, is_live, 0).to(tl.float32)
    members = tl.arange(0, ROWS)[None, :]
    scores += (tl.program_id(0) + members).to(tl.int64) * stride

    blocks = load_blocks(table, begin, end, _KEYS, DCP)
    for start in range(begin, end, _KEYS):
        seen = start + tl.arange(0, _KEYS)
        slots = (
            pool + block_offsets(blocks, block_stride, _KEYS) + tl.arange(0, _KEYS) % _BLOCK * PAGE
        )
        keys = load_rows(slots, seen < end, WIDTH, ALL_WIDTH).to(query.dtype)
        products = tl.dot(keys, tl.trans(query), input_precision="ieee")
        terms = tl.reshape(tl.maximum(products, 0) * weight[None, :], [_KEYS, ROWS, ALL_HEADS])
        tl.store(
            scores + seen[:, None], tl.sum(terms, 2), (seen < end)[:, None] & (members < count)
        )
        blocks = load_blocks(table, start + _KEYS, end, _KEYS, DCP)
