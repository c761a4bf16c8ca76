"""Sparse MLA and its indexer: cases that compare them with the reference, and their timings."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from baton.blocks import BLOCK_TOKENS, blocks_for
from bench.gpu.results import Result
from engine.distributed.groups import ProcessGroup
from engine.kernels.batch import Batch
from engine.kernels.comparison import Case
from engine.kernels.interface.attention import Heads
from engine.kernels.interface.sparse import Indexer
from engine.kernels.sparse_comparison import SparseAttention

if TYPE_CHECKING:
    from bench.gpu.timing import Limits


def _heads(queries: int, width: int = 48, latent: int = 32, **more: Any) -> Heads:
    return Heads(queries, 1, width, 2 * width**-0.5, latent=latent)._replace(**more)


# Prompts and decodes that end before, on and after `top_k` and the edges of blocks.
_RAGGED = (7, 17, 1, 0), (1, 1, 1, 9), (1, -1, 0, 1)
_FEW = (3, 1), (1, 0)
_LONG = (2100, 1, 40), (1, 1, 4), (1, 0, 0)
_GLM = partial(SparseAttention, index_heads=32, index_width=128, top_k=2048)
_TP8, _DP8 = _heads(8, 576, 512), _heads(64, 576, 512)

CASES: dict[str, Case] = {
    "sparse MLA": SparseAttention(_heads(4), _RAGGED),
    "sparse MLA, odd sizes": SparseAttention(
        _heads(19, 30, 22), _FEW, prefix=32, index_heads=7, index_width=20, top_k=21
    ),
    "sparse MLA with a long context": SparseAttention(_heads(2), [(1,)], prefix=304, top_k=3),
    "sparse MLA with many chosen": SparseAttention(_heads(2), [(1,)], prefix=320, top_k=275),
    "sparse MLA in FP8": SparseAttention(_heads(2), _FEW, prefix=32, fp8=True),
    "a draft's sparse MLA": SparseAttention(_heads(2, hides_first=True), [(13, 1)], top_k=6),
    "sparse MLA with dcp 2": SparseAttention(_heads(2, dcp=2), [(2, 1), (17, 1)], top_k=6),
    "a draft's sparse MLA with dcp 4": SparseAttention(
        _heads(1, dcp=4, hides_first=True, replicated=True), [(2,)], prefix=80, top_k=40
    ),
    "sparse MLA past 2^31 elements": SparseAttention(
        _heads(2), [(11,)], first_element=2**31, index_width=48
    ),
}
# These would take the interpreter too long.
LARGE_CASES: dict[str, Case] = {
    "GLM-5's attention, 8 heads": _GLM(_TP8, _LONG),
    "GLM-5's attention, 64 heads": _GLM(_DP8, _LONG, prefix=4096),
    "GLM-5's long context": _GLM(_TP8, [(900, 1, 4), (1, 1, 4)], prefix=200_000),
    "GLM-5's attention in FP8, 8 heads": _GLM(_TP8, _LONG, prefix=4096, fp8=True),
    "GLM-5's attention in FP8, 64 heads": _GLM(_DP8, _FEW, prefix=40_000, fp8=True),
    "GLM-5's attention with dcp 8": _GLM(_TP8._replace(dcp=8), [(300, 1), (1, 1)], prefix=90_000),
    "GLM-5's MTP layer": _GLM(_TP8._replace(hides_first=True), _LONG),
    "DeepSeek-V3.2's attention": _GLM(_heads(128, 576, 512), _LONG, prefix=9008, index_heads=64),
}


class Load(NamedTuple):
    sequences: int
    context: int  # including the new tokens
    new: int = 1
    dtype: torch.dtype = torch.bfloat16


LOADS = [
    Load(1, 200_000),
    Load(32, 32_768),
    Load(32, 32_768, dtype=torch.float8_e4m3fn),
    Load(256, 4096),
    Load(1, 16_384, 8192),
    Load(1, 200_000, 8192),
]
_LAYERS = 4  # layers run round-robin, so that no key is still in the GPU's L2 cache
_INDEXER, _TOP_K = Heads(32, 1, 128, 1), 2048


def measure(limits: "Limits") -> Iterator[Result]:
    """Times GLM-5's choice of tokens, and its attention to them with 8 heads and with 64."""
    for load in LOADS:
        yield from _measure(limits, load)


def _measure(limits: "Limits", load: Load) -> Iterator[Result]:
    # Tests import the cases before they turn on Triton's interpreter, so Triton is imported late.
    from bench.gpu.timing import device_seconds, normal
    from engine.kernels.cuda.backend import CudaKernels

    ops, blocks, size = CudaKernels(torch.bfloat16), blocks_for(load.context), load.dtype.itemsize
    keys, latents = (
        normal(load.sequences * blocks, 1, _LAYERS, 1, BLOCK_TOKENS, width).to(load.dtype).unbind(2)
        for width in (_INDEXER.width, _TP8.width)
    )
    tables = torch.randperm(load.sequences * blocks).view(-1, blocks).tolist()
    batch = Batch.of(([0] * load.new, load.context - load.new, table) for table in tables)
    rows, is_fp8 = batch.num_tokens, size == 1
    name = f"{load.sequences} x {load.new} new tokens of {load.context}" + ", FP8" * is_fp8

    queries = normal(rows, _INDEXER.queries * _INDEXER.width)
    queries, weights = queries.half() if is_fp8 else queries, normal(rows, _INDEXER.queries)
    indexer = Indexer(_INDEXER, torch.zeros(_INDEXER.width), _TOP_K, load.context)
    choose = partial(ops.choose_tokens, ProcessGroup(range(1), 0), queries, weights, indexer)
    yield limits.compare(
        f"GLM-5's indexer: {name}",
        device_seconds([partial(choose, pool, batch) for pool in keys]),
        size=load.sequences * load.context * _INDEXER.width * size,
        flops=2 * queries.numel() * (load.context - (load.new - 1) / 2),
    )
    chosen = choose(keys[0], batch)
    for heads in (_TP8, _DP8):
        own = heads._replace(kv_scales=torch.ones(1, 2, device=ops.device) if is_fp8 else None)
        attend = partial(ops.attend_chosen, normal(rows, own.queries * own.width), chosen, own)
        yield limits.compare(
            f"GLM-5's sparse attention, {own.queries} heads: {name}",
            device_seconds([partial(attend, pool) for pool in latents]),
            size=load.sequences * min(load.new * _TOP_K, load.context) * own.width * size,
            flops=2 * chosen.numel() * own.queries * (own.width + own.latent),
        )
