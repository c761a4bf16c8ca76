"""Copies one round's keys and values out of the KV pool, and expands them if they are latents."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from engine.kernels.cuda.launch import Gpu, padded, pdl_wait
from engine.kernels.cuda.stage import DeviceRound
from engine.kernels.interface.attention import ContextGroup, Heads, LayerKV, UpProjections

_BLOCK = tl.constexpr(BLOCK_TOKENS)


def gather_keys(
    gpu: Gpu,
    group: ContextGroup,
    up: UpProjections | None,
    heads: Heads,
    kv: LayerKV,
    own: DeviceRound,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Returns keys and values, [tokens, heads, width]. A slot that holds no token gives zeros."""
    blocks, tokens = own.blocks, len(own.blocks) * BLOCK_TOKENS
    if group.size > 1:  # the ranks' blocks, one after another, stand in for the pool
        local = kv.view(torch.uint8)[blocks[heads.dcp_rank :: heads.dcp] // heads.dcp]
        kv = group.all_gather(local).view(kv.dtype)
        order = torch.arange(len(blocks), dtype=torch.int32, device=gpu.device)
        blocks = order.view(heads.dcp, -1).T.flatten()
    main, tail = heads.latent or heads.width, heads.width - heads.latent
    first = blocks.new_empty(tokens, heads.keys, main, dtype=dtype)
    if up is None:
        second = target = torch.empty_like(first)
    else:  # every head's key ends with the same tail
        second = first.new_empty(tokens, heads.queries, up.w_uk.inputs + tail)
        target = second[..., up.w_uk.inputs :]
    gpu.launch(
        _gather, (len(blocks), heads.keys), kv, heads.kv_scales, blocks, own.filled, first, target,
        *kv.stride()[:2], *target.stride()[:2], PAGE=kv.shape[4], MAIN=main, ALL_MAIN=padded(main),
        SECOND=tail, OFFSET=heads.latent or BLOCK_TOKENS * kv.shape[4],
        COPIES=heads.queries if up else 1,
    )  # fmt: skip
    if up is None:
        return first, second
    latents, w_uk = first[:, 0], up.w_uk.data.view(heads.queries, heads.latent, -1)
    mains = second[..., : up.w_uk.inputs].transpose(0, 1)
    torch.bmm(latents.expand(heads.queries, -1, -1), w_uk, out=mains)
    return second, (latents @ up.w_uv.data.T).unflatten(1, (heads.queries, -1))


@triton.jit
def _gather(
    kv, kv_scales, blocks, filled, first, second,
    block_stride, head_stride, second_stride, second_head_stride,
    PAGE: tl.constexpr, MAIN: tl.constexpr, ALL_MAIN: tl.constexpr,
    SECOND: tl.constexpr, OFFSET: tl.constexpr, COPIES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Copies one head of one block: its keys and values, or its latents and their tails."""
    pdl_wait(PDL)
    index, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    slots = tl.arange(0, _BLOCK)[:, None]
    exists, tokens = slots < tl.load(filled + index), index * _BLOCK + slots
    kv += tl.load(blocks + index).to(tl.int64) * block_stride + head * head_stride + slots * PAGE
    columns, others = tl.arange(0, ALL_MAIN)[None, :], tl.arange(0, SECOND)[None, :]
    mains = tl.load(kv + columns, exists & (columns < MAIN), 0.0).to(tl.float32)
    rest = tl.load(kv + OFFSET + others, exists, 0.0).to(tl.float32)
    if kv_scales is not None:
        mains *= tl.load(kv_scales + 2 * head)
        rest *= tl.load(kv_scales + 2 * head + 1)
    first += (tokens * tl.num_programs(1) + head) * MAIN
    tl.store(first + columns, mains, columns < MAIN)
    for copy in range(COPIES):
        tl.store(
            second + tokens * second_stride + (head + copy) * second_head_stride + others, rest
        )
