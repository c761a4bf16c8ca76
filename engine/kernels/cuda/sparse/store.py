"""The indexer's LayerNorm, RoPE and key write, fused into one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.launch import Gpu, padded, pdl_wait
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.cuda.store import inverse_scales, saturated, token_slot
from engine.kernels.interface.attention import LayerKV
from engine.kernels.interface.sparse import Indexer


def store_index(
    gpu: Gpu,
    queries: Tensor,
    keys: Tensor,
    cos_sin: Tensor,
    indexer: Indexer,
    pool: LayerKV,
    batch: DeviceBatch,
) -> Tensor:
    heads, norm = indexer.heads, indexer.heads.key_norm
    assert norm
    # FP8 keys widen to float16 in one instruction, so the queries take that type too.
    is_narrow = pool.itemsize == 1 and queries.itemsize == 2
    out = torch.empty_like(queries, dtype=torch.float16 if is_narrow else queries.dtype)
    gpu.launch(
        _store_index, (len(keys),), queries, keys, cos_sin, norm.weight, indexer.key_bias, out,
        pool, heads.kv_scales, batch.positions, batch.blocks, pool.stride(0), heads.dcp_rank,
        norm.epsilon, LIMIT=torch.finfo(pool.dtype).max, QUERY_LIMIT=torch.finfo(out.dtype).max,
        PAGE=pool.shape[4], DCP=heads.dcp, HEADS=heads.queries, WIDTH=heads.width,
        HALF=cos_sin.shape[1] // 2, ALL_HEADS=padded(heads.queries), ALL_WIDTH=padded(heads.width),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["dcp_rank"])
def _store_index(
    queries, keys, cos_sin, norm, bias, out, pool, kv_scales, positions, blocks,
    block_stride, dcp_rank, epsilon, LIMIT: tl.constexpr, QUERY_LIMIT: tl.constexpr,
    PAGE: tl.constexpr, DCP: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    HALF: tl.constexpr, ALL_HEADS: tl.constexpr, ALL_WIDTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """RoPE makes each column `own * cos + partner * sin`. Past its part, cos is 1 and sin is 0."""
    pdl_wait(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, ALL_WIDTH)[None, :]
    inside, is_turned = columns < WIDTH, columns < 2 * HALF
    partners = tl.where(columns < HALF, columns + HALF, columns - HALF)
    angles = cos_sin + row * 2 * HALF + columns % HALF
    cos, sin = tl.load(angles, is_turned, 1), tl.load(angles + HALF, is_turned, 0)
    sin = tl.where(columns < HALF, -sin, sin)

    heads = tl.arange(0, ALL_HEADS)[:, None]
    starts, exists = (row * HEADS + heads) * WIDTH, heads < HEADS
    query = tl.load(queries + starts + columns, exists & inside, 0).to(tl.float32) * cos
    query += tl.load(queries + starts + partners, exists & is_turned, 0).to(tl.float32) * sin

    keys += row * WIDTH
    raw = tl.load(keys + columns, inside, 0).to(tl.float32)
    mean = tl.sum(raw) / WIDTH
    centered = tl.where(inside, raw - mean, 0)
    scale = tl.rsqrt(tl.sum(centered * centered) / WIDTH + epsilon)
    key = _normalized(keys, norm, bias, columns, inside, mean, scale) * cos
    key += _normalized(keys, norm, bias, partners, is_turned, mean, scale) * sin

    slot = token_slot(pool, positions, blocks, row, block_stride, dcp_rank, PAGE, DCP)
    tl.store(slot + columns, saturated(key * inverse_scales(kv_scales, 0)[0], LIMIT), inside)
    tl.store(out + starts + columns, saturated(query, QUERY_LIMIT), exists & inside)


@triton.jit
def _normalized(keys, norm, bias, columns, inside, mean, scale):
    centered = tl.load(keys + columns, inside, 0).to(tl.float32) - mean
    return centered * scale * tl.load(norm + columns, inside, 0) + tl.load(
        bias + columns, inside, 0
    )
