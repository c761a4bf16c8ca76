"""QK norm, RoPE and the KV write, fused into one kernel for GQA and one for MLA."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from engine.kernels.cuda.launch import Gpu, cdiv, padded, pdl_wait
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.interface.attention import Heads, LayerKV, LayerRing, MLAInputs

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_HEADS = tl.constexpr(8)


def store_kv(
    gpu: Gpu, qkv: Tensor, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: DeviceBatch
) -> Tensor:
    return _launch_store_kv(gpu, qkv, cos_sin, heads, kv, batch.positions, batch.blocks)


def prepare_kv(
    gpu: Gpu, qkv: Tensor, cos_sin: Tensor, heads: Heads, ring: LayerRing
) -> tuple[Tensor, Tensor]:
    """Returns the queries, and [tokens, KV head, K|V, width] as the ring would hold them."""
    fresh = ring.new_empty(len(qkv), heads.keys, 2, 1, ring.shape[4])  # blocks of one token
    return _launch_store_kv(gpu, qkv, cos_sin, heads, fresh, None, None), fresh[:, :, :, 0]


def _launch_store_kv(
    gpu: Gpu,
    qkv: Tensor,
    cos_sin: Tensor,
    heads: Heads,
    kv: LayerKV,
    positions: Tensor | None,
    blocks: Tensor | None,
) -> Tensor:
    """Without `blocks`, token i goes to block i."""
    out = qkv.new_empty(len(qkv), heads.queries * heads.width)
    norms = [norm.weight if norm else None for norm in (heads.query_norm, heads.key_norm)]
    gpu.launch(
        _store_kv, (len(qkv),), qkv, cos_sin, *norms, out,
        kv, heads.kv_scales, positions, blocks, *kv.stride()[:2], heads.dcp_rank,
        heads.key_norm.epsilon if heads.key_norm else 0.0,
        LIMIT=torch.finfo(kv.dtype).max, PAGE=kv.shape[4], VALUES=kv.stride(2), DCP=heads.dcp,
        QUERIES=heads.queries, KEYS=heads.keys, HALF=heads.width // 2, PAIRS=heads.turned // 2,
        ALL_QUERIES=padded(heads.queries), ALL_KEYS=padded(heads.keys),
        PADDED=padded(heads.width // 2),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["dcp_rank"])
def _store_kv(
    qkv, cos_sin, query_norm, key_norm, out, kv, kv_scales, positions, blocks,
    block_stride, head_stride, dcp_rank, epsilon,
    LIMIT: tl.constexpr, PAGE: tl.constexpr, VALUES: tl.constexpr, DCP: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr,
    ALL_QUERIES: tl.constexpr, ALL_KEYS: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row, width = tl.program_id(0).to(tl.int64), 2 * HALF
    qkv += row * (QUERIES + 2 * KEYS) * width
    cos_sin += row * 2 * PAIRS
    columns = tl.arange(0, PADDED)[None, :]
    queries, keys = tl.arange(0, ALL_QUERIES)[:, None], tl.arange(0, ALL_KEYS)[:, None]
    is_query, is_key = (queries < QUERIES) & (columns < HALF), (keys < KEYS) & (columns < HALF)

    # All loads come before the first store, so that they are in flight together.
    if blocks is None:
        slot = kv + row * block_stride
    else:
        slot = token_slot(kv, positions, blocks, row, block_stride, dcp_rank, PAGE, DCP)
    slot += keys.to(tl.int64) * head_stride
    key_scale, value_scale = inverse_scales(kv_scales, tl.minimum(keys, KEYS - 1))
    sources = qkv + queries * width
    query = _norm_rope(sources, columns, is_query, cos_sin, query_norm, epsilon, HALF, PAIRS)
    sources = qkv + (QUERIES + keys) * width
    key = _norm_rope(sources, columns, is_key, cos_sin, key_norm, epsilon, HALF, PAIRS)
    offsets = _partners(columns, HALF, PAIRS)
    value = _pairs(sources + KEYS * width, offsets, is_key)

    for half in tl.static_range(2):
        offset = offsets[half]
        tl.store(out + (row * QUERIES + queries) * width + offset, query[half], is_query)
        tl.store(slot + offset, saturated(key[half] * key_scale, LIMIT), is_key)
        tl.store(slot + VALUES + offset, saturated(value[half] * value_scale, LIMIT), is_key)


def store_mla(
    gpu: Gpu, parts: MLAInputs, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: DeviceBatch
) -> Tensor:
    """The queries need not be absorbed: their main part is copied, whatever its width."""
    assert heads.key_norm
    rows, half = len(parts.keys), (heads.width - heads.latent) // 2
    main = parts.queries.shape[1] // heads.queries
    out = parts.keys.new_empty(rows, heads.queries * (main + 2 * half))
    gpu.launch(
        _store_mla, (rows, cdiv(heads.queries, _HEADS.value) + 1),
        *parts, cos_sin, heads.key_norm.weight, out, kv, heads.kv_scales,
        batch.positions, batch.blocks, kv.stride(0), heads.dcp_rank, heads.key_norm.epsilon,
        LIMIT=torch.finfo(kv.dtype).max, PAGE=kv.shape[4], DCP=heads.dcp, QUERIES=heads.queries,
        MAIN=main, LATENT=heads.latent, HALF=half,
        ALL_MAIN=padded(main), ALL_LATENT=padded(heads.latent), PADDED=padded(half),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["dcp_rank"])
def _store_mla(
    queries, query_tails, keys, cos_sin, key_norm, out, kv, kv_scales, positions, blocks,
    block_stride, dcp_rank, epsilon,
    LIMIT: tl.constexpr, PAGE: tl.constexpr, DCP: tl.constexpr, QUERIES: tl.constexpr,
    MAIN: tl.constexpr, LATENT: tl.constexpr, HALF: tl.constexpr,
    ALL_MAIN: tl.constexpr, ALL_LATENT: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each token has one program for every `_HEADS` query heads, and one more for the key."""
    pdl_wait(PDL)
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _HEADS
    cos_sin += row * 2 * HALF
    columns = tl.arange(0, PADDED)[None, :]
    in_tail = columns < HALF
    if first < QUERIES:
        heads = first + tl.arange(0, _HEADS)[:, None]
        index, exists = row * QUERIES + heads, heads < QUERIES
        is_tail = exists & in_tail
        sources = query_tails + index * 2 * HALF
        tails = _norm_rope(sources, columns, is_tail, cos_sin, None, 0, HALF, HALF)
        main, target = tl.arange(0, ALL_MAIN)[None, :], out + index * (MAIN + 2 * HALF)
        query = tl.load(queries + index * MAIN + main, exists & (main < MAIN))
        tl.store(target + main, query, exists & (main < MAIN))
        for half in tl.static_range(2):
            tl.store(target + MAIN + half * HALF + columns, tails[half], is_tail)
    else:
        slot = token_slot(kv, positions, blocks, row, block_stride, dcp_rank, PAGE, DCP)
        latent_scale, tail_scale = inverse_scales(kv_scales, 0)
        latent, source = tl.arange(0, ALL_LATENT)[None, :], keys + row * (LATENT + 2 * HALF)
        tail = _norm_rope(source + LATENT, columns, in_tail, cos_sin, None, 0, HALF, HALF)
        key = tl.load(source + latent, latent < LATENT, 0).to(tl.float32)
        key *= tl.rsqrt(tl.sum(key * key) / LATENT + epsilon)
        key *= tl.load(key_norm + latent, latent < LATENT, 0)
        tl.store(slot + latent, saturated(key * latent_scale, LIMIT), latent < LATENT)
        for half in tl.static_range(2):
            own = saturated(tail[half] * tail_scale, LIMIT)
            tl.store(slot + LATENT + half * HALF + columns, own, in_tail)


@triton.jit
def token_slot(
    kv, positions, blocks, row, block_stride, dcp_rank, PAGE: tl.constexpr, DCP: tl.constexpr
):
    """A token whose block is on another rank goes to the padding block."""
    block, position = tl.load(blocks + row).to(tl.int64), tl.load(positions + row)
    if DCP > 1:
        block = tl.where(position // _BLOCK % DCP == dcp_rank, block // DCP, 0)
    return kv + block * block_stride + position % _BLOCK * PAGE


@triton.jit
def inverse_scales(kv_scales, head):
    first, second = 1.0, 1.0
    if kv_scales is not None:
        first, second = 1 / tl.load(kv_scales + 2 * head), 1 / tl.load(kv_scales + 2 * head + 1)
    return first, second


@triton.jit
def _partners(columns, HALF: tl.constexpr, PAIRS: tl.constexpr):
    """Divides a head into HALF pairs of dimensions. The first PAIRS are those that RoPE turns."""
    first, second = columns, HALF + columns
    if PAIRS > 0 and PAIRS < HALF:
        first += tl.where(columns < PAIRS, 0, PAIRS)
        second -= tl.where(columns < PAIRS, HALF - PAIRS, 0)
    return first, second


@triton.jit
def _pairs(starts, offsets, inside):
    first, second = tl.load(starts + offsets[0], inside, 0), tl.load(starts + offsets[1], inside, 0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _norm_rope(
    heads, columns, inside, cos_sin, norm, epsilon, HALF: tl.constexpr, PAIRS: tl.constexpr
):
    offsets = _partners(columns, HALF, PAIRS)
    first, second = _pairs(heads, offsets, inside)
    if norm is not None:
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        scale = tl.rsqrt(squares / (2 * HALF) + epsilon)
        weights = _pairs(norm, offsets, columns < HALF)
        first, second = first * scale * weights[0], second * scale * weights[1]
    if PAIRS > 0:
        cos = tl.load(cos_sin + columns, columns < PAIRS, 1)
        sin = tl.load(cos_sin + PAIRS + columns, columns < PAIRS, 0)
        first, second = first * cos - second * sin, second * cos + first * sin
    return first, second


@triton.jit
def saturated(x, LIMIT: tl.constexpr):
    """Clamps to the KV type's range. An infinite key would corrupt every later token's output."""
    return tl.clamp(x, -LIMIT, LIMIT)
