"""Test cases that compare every kernel with the reference, on a GPU or in Triton's interpreter."""

import random
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from baton.models.moe import MoEConfig
from engine.kernels.batch import Batch
from engine.kernels.comparison import Attention, Case, Side, experts, matmuls, routing
from engine.kernels.interface import SampleParams
from engine.kernels.interface.attention import Heads
from engine.kernels.interface.base import Norm, Rope


def _rowwise(side: Side) -> Iterator[Tensor]:
    ops, width = side.ops, 1100
    table = ops.pack(side.weight(20, width))._replace(first=100)
    for features in (side.rows(2, width).cpu().float(), None):
        batch = Batch.of([([99, 100, 119, 120, ~1], 200_000, [0] * 12_501)], features)
        yield ops.embed(table, batch, 2)
    yield ops.rope_cos_sin(Rope(side.vector(12, 0), 1.2), batch)
    yield ops.rms_norm(side.rows(5, width), Norm(side.vector(width), 1e-5))
    yield ops.concat([side.rows(20, width), side.rows(20, 3), side.rows(20, 70)])


def _sampling(side: Side, vocabulary: int) -> Iterator[Tensor]:
    # Temperature, top_k, top_p and min_p.
    filters = [
        (0, 0, 1, 0), (1, 0, 1, 0), (0.7, 5, 1, 0), (2, 0, 0.6, 0), (1.5, 0, 1, 0.2),
        (2, 30, 0.8, 0.01), (1, 0, 0, 0), (1, 10**6, 1, 1),
    ]  # fmt: skip
    source = random.Random(0)
    masks = [None, None, source.randbytes(4 * -(-vocabulary // 32))]
    params = [SampleParams(*own, source.getrandbits(64), mask) for own in filters for mask in masks]
    yield side.ops.sample(side.rows(len(params), vocabulary).float() * 3, params)


def _heads(queries: int, keys: int, width: int, latent: int = 0, dcp: int = 1) -> Heads:
    return Heads(queries, keys, width, 2 * width**-0.5, latent=latent, dcp=dcp)


def _shifted(heads: Heads, replicated: bool = False) -> Heads:
    """As in EAGLE-3 and MTP."""
    return heads._replace(hides_first=True, replicated=replicated)


# Mixed prefills and decodes, which end before, on and after the edges of blocks and tiles.
_RAGGED = (127, 15, 1, 0), (1, 1, 1, 33), (1, -1, 0, 1), (0, 48, 3, 1), (1, 0, 0, 0)
_SHORT = (63, 16), (1, 1), (1, 0)
_DRAFTS = (14, 3), (4, 1), (1, 30)  # which cross from one rank's block into another's
# Prompts that are expanded, between sequences that are not.
_PROMPTS = (5, 257, 1, 192), (200, 1, 30, 0), (1, 320, 0, 1)
_SHARING = (1, 1, 3, 1, 40), (1, 0, 1, 1, 1)
_LONG = (2047, 1, 700), (1, 1, 1), (300, 2, 1), (1, 0, 0)
_GQA, _MLA = _heads(6, 2, 64), _heads(4, 1, 48, 32)
_LLAMA, _KIMI_TP8, _KIMI_DP8 = _heads(32, 8, 128), _heads(8, 1, 576, 512), _heads(64, 1, 576, 512)
_MOE = partial(MoEConfig, layers=(), size=1)
_ROUTING = partial(routing, width=64, counts=(1, 12, 20))
_EXPERTS = partial(experts, width=160, counts=(1, 40, 301))

DRAFT_CASES: dict[str, Case] = {
    "a draft's GQA": Attention(_shifted(_GQA), _RAGGED),
    "a draft's long GQA prompt": Attention(_shifted(_heads(2, 1, 16)), [(2, 1030)]),
    "a draft's MLA": Attention(_shifted(_heads(2, 1, 48, 32)), _PROMPTS, 16),
    "a draft's shared prefix": Attention(_shifted(_MLA), _SHARING, 16, 1104),
    "a draft's MLA with dcp 4": Attention(_shifted(_heads(2, 1, 48, 32, dcp=4)), _DRAFTS, 16),
    "replicated heads with dcp 2": Attention(_shifted(_heads(6, 3, 16, dcp=2), True), _DRAFTS),
    "a long prompt for replicated heads": Attention(
        _heads(2, 1, 48, 32, dcp=2)._replace(replicated=True), [(1, 200)], 16
    ),
}
CASES: dict[str, Case] = DRAFT_CASES | {
    "embedding, RoPE, RMSNorm and concat": _rowwise,
    "dense matmuls": partial(matmuls, inputs=120, outputs=70, counts=(1, 7, 40)),
    "softmax routing": partial(_ROUTING, config=_MOE(count=24, chosen=5, normalize=False)),
    "Kimi's routing": partial(
        _ROUTING, config=_MOE(count=384, chosen=8, scoring="sigmoid", scale=2.827)
    ),
    "routing by groups": partial(
        _ROUTING, config=_MOE(count=24, chosen=5, scoring="sigmoid", groups=6, chosen_groups=2)
    ),
    "experts": partial(_EXPERTS, format=None, inner=72),
    "INT4 experts": partial(_EXPERTS, format="int4", inner=96),
    "few tokens among many experts": partial(
        _EXPERTS, format="int4", inner=96, counts=(5,), total=99
    ),
    "experts with no columns on this rank": partial(_EXPERTS, format="int4", inner=0, counts=(3,)),
    "GQA": Attention(_GQA, _RAGGED),
    "normed, odd heads": Attention(_heads(2, 2, 6), _SHORT, normed=True),
    "MLA": Attention(_MLA, _RAGGED, 16),
    "MLA, odd sizes": Attention(_heads(19, 1, 30, 22), _SHORT, 10),
    "FP8 KV": Attention(_GQA, _SHORT, fp8=True),
    "FP8 MLA": Attention(_MLA, _SHORT, 16, fp8=True),
    "expanded MLA": Attention(_heads(2, 1, 48, 32), _PROMPTS, 16),
    "expanded MLA in FP8": Attention(_heads(2, 1, 48, 32), [(3, 200)], 16, 528, fp8=True),
    "unpaged GQA in FP8": Attention(_heads(2, 1, 16), [(2, 1030)], prefix=48, fp8=True),
    "GQA with a shared prefix": Attention(_heads(2, 1, 16), _SHARING, prefix=1104),
    "MLA with a shared prefix": Attention(_MLA, _SHARING, 16, 1104),
    "GQA with dcp 2": Attention(_heads(2, 1, 16, dcp=2), _DRAFTS),
    "MLA with dcp 4": Attention(_heads(2, 1, 48, 32, dcp=4), _DRAFTS, 16),
    "expanded MLA with dcp 2": Attention(_heads(1, 1, 48, 32, dcp=2), [(1, 1, 200)], 16, 1104),
    "a pool past 2^31 elements": Attention(_GQA, _SHORT, first_element=2**31),
    "MLA past 2^31 elements": Attention(_MLA, [(192, 16), (1, 1)], 16, first_element=2**31),
    "sampling": partial(_sampling, vocabulary=1003),
}
# These would take the interpreter too long.
LARGE_CASES: dict[str, Case] = {
    "Llama-8B's attention": Attention(_LLAMA, _LONG),
    "Llama-8B's long context": Attention(_LLAMA, [(2100, 1, 1, 4), (1, 1, 1, 1)], prefix=60_000),
    "K2.5's attention, 8 heads": Attention(_KIMI_TP8, _LONG, 128),
    "K2.5's attention, 64 heads": Attention(_KIMI_DP8, _RAGGED, 128),
    "K2.5's long context, 8 heads": Attention(_KIMI_TP8, [(4300, 1, 1, 4)], 128, 160_000),
    "K2.5's long context, 64 heads": Attention(_KIMI_DP8, [(600, 1, 1)], 128, 40_000),
    "K2.5's attention in FP8, 8 heads": Attention(_KIMI_TP8, _LONG, 128, 2048, fp8=True),
    "K2.5's attention in FP8, 64 heads": Attention(_KIMI_DP8, _RAGGED, 128, fp8=True),
    "K2.5's attention with dcp 8": Attention(_KIMI_TP8._replace(dcp=8), _LONG, 128, 9008),
    "K2.5's draft, 64 heads": Attention(_shifted(_KIMI_DP8), _RAGGED, 128),
    "K2.5's draft in FP8": Attention(_shifted(_KIMI_TP8), _LONG, 128, fp8=True),
    "Llama-8B's draft": Attention(_shifted(_LLAMA), _LONG),
    "matmuls at K2.5's width": partial(matmuls, inputs=7168, outputs=1536, counts=(1, 9, 99, 999)),
    "INT4 experts, all tile sizes": partial(
        experts, width=7168, inner=2048, format="int4", counts=(1, 2, 50, 100, 400, 2000)
    ),
    "INT4 experts at tp 8, all tile sizes": partial(
        experts, width=7168, inner=256, format="int4", counts=(1, 2, 50, 100, 400, 2000)
    ),
    "sampling from K2.5's vocabulary": partial(_sampling, vocabulary=163_840),
}
