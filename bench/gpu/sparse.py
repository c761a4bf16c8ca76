"""Sparse MLA and its indexer: cases that compare them with the reference, and their timings."""

from functools import partial

from engine.kernels.comparison import Case
from engine.kernels.interface.attention import Heads
from engine.kernels.sparse_comparison import SparseAttention


def _heads(queries: int, width: int = 48, latent: int = 32, **more: int) -> Heads:
    return Heads(queries, 1, width, 2 * width**-0.5, latent=latent)._replace(**more)  # type: ignore[arg-type]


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
    "sparse MLA with a long context": SparseAttention(_heads(2), [(3,), (1,)], prefix=304, top_k=3),
    "sparse MLA with many chosen": SparseAttention(_heads(2), _FEW, prefix=320, top_k=275),
    "sparse MLA in FP8": SparseAttention(_heads(2), _FEW, prefix=32, fp8=True),
    "a draft's sparse MLA": SparseAttention(_heads(2, hides_first=True), [(13, 1)], top_k=6),
    "sparse MLA with dcp 2": SparseAttention(_heads(2, dcp=2), [(2, 1), (17, 1)], top_k=6),
    "a draft's sparse MLA with dcp 4": SparseAttention(
        _heads(1, dcp=4, hides_first=True, replicated=True), _FEW, prefix=80, top_k=40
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
