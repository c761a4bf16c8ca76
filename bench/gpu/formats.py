"""Cases for `Scaled` weights and for gpt-oss's experts, as in `cases.py`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from baton.models.moe import ClampedSwiglu, MoEConfig
from engine.kernels.comparison import FORMATS, Case, Side, WeightFormat, experts, matmuls, routing
from engine.kernels.interface import Kernels

AWQ: WeightFormat = "int4", 128, True
GPT_OSS = ClampedSwiglu(alpha=1.702, limit=7)
_TIGHT = ClampedSwiglu(alpha=1.702, limit=1)  # which random inputs often reach


def _mixed(side: Side, inputs: int, counts: tuple[int, ...]) -> Iterator[Tensor]:
    """Pairs in different formats, and a stack."""
    ops = side.ops
    fp8, nvfp4, plain = (ops.pack(side.weight(24, inputs, own)) for own in ("fp8", "nvfp4", None))
    weights, bias = side.weight(2 * 24, inputs, "mxfp4"), side.rows(2 * 24).float()
    by_head = ops.pack_stack(weights, 2, gated=False, bias=bias)
    for rows in counts:
        yield from ops.linear_pair(side.rows(rows, inputs), fp8, nvfp4)
        yield from ops.linear_pair(side.rows(rows, inputs), plain, fp8)
        yield ops.linear(side.rows(rows, 2 * inputs), by_head, side.rows(rows, 2 * 24), 0.5)


CASES: dict[str, Case] = {
    **{
        f"{name} matmuls": partial(matmuls, inputs=160, outputs=22, counts=(3, 257), format=name)
        for name in FORMATS
    },
    **{
        f"{name} experts": partial(experts, width=160, inner=32, format=name, counts=(2,))
        for name in ("int4-zeros", "fp8", "nvfp4")
    },
    "nvfp4 matmuls with a short last slice": partial(
        matmuls, inputs=48, outputs=70, counts=(40,), format="nvfp4"
    ),
    "mxfp8 matmuls that split K": partial(
        matmuls, inputs=1056, outputs=22, counts=(2,), format="mxfp8"
    ),
    "matmuls with no inputs on this rank": partial(
        matmuls, inputs=0, outputs=6, counts=(2, 257), format="nvfp4"
    ),
    "pairs and stacks of several formats": partial(_mixed, inputs=160, counts=(2, 257)),
    "a stack that splits K": partial(_mixed, inputs=1024, counts=(2,)),
    "mxfp4 experts with biases and a clamp": partial(
        experts, width=160, inner=96, format="mxfp4", counts=(1, 40), biased=True, swiglu=_TIGHT
    ),
    "plain experts with biases and a clamp": partial(
        experts, width=40, inner=24, format=None, counts=(9,), biased=True, swiglu=_TIGHT
    ),
    "routing with a bias on the logits": partial(
        routing,
        config=MoEConfig(layers=(), size=1, count=32, chosen=4, gate_bias=True),
        width=64,
        counts=(1, 20),
    ),
}
_ALL_TILES = partial(experts, counts=(1, 2, 50, 100, 400, 2000))
LARGE_CASES: dict[str, Case] = {
    **{
        f"{name} matmuls, all tile sizes": partial(
            matmuls, inputs=4096, outputs=6144, counts=(1, 30, 60, 200, 999), format=format
        )
        for name, format in {"AWQ": AWQ, "fp8": "fp8", "nvfp4": "nvfp4"}.items()
    },
    "matmuls at gpt-oss's width": partial(
        matmuls, inputs=2880, outputs=2880, counts=(1, 999), format="mxfp4"
    ),
    # Checks with "FP8" in their names are skipped before sm_89, and these run there too.
    "DeepSeek-V3's fp8 experts": partial(_ALL_TILES, width=7168, inner=2048, format="fp8"),
    "GLM-5's fp8 experts at tp 8": partial(_ALL_TILES, width=6144, inner=256, format="fp8"),
    "K2.5's nvfp4 experts": partial(_ALL_TILES, width=7168, inner=2048, format="nvfp4"),
    "gpt-oss's mxfp4 experts": partial(
        _ALL_TILES, width=2880, inner=2880, format="mxfp4", biased=True, swiglu=GPT_OSS
    ),
}


def has_same_bits(
    format: WeightFormat, kernels: Kernels, inputs: int = 4096, outputs: int = 20_480
) -> bool:
    """Whether a token's results are the same in tiles of every size and with widened weights.

    That must hold for deterministic kernels.
    """
    side = Side(kernels, kernels.dtype, kernels.device)
    weight, bias = side.weight(outputs, inputs, format), side.rows(outputs).float()
    plain, gated, x = kernels.pack(weight, bias), kernels.pack_gated(weight), side.rows(300, inputs)

    def first_rows(count: int) -> Tensor:
        results = kernels.linear(x[:count], plain), kernels.gated_linear(x[:count], gated)
        return torch.cat(results, dim=1)

    whole = first_rows(len(x))
    return all(torch.equal(first_rows(count), whole[:count]) for count in (1, 30, 60, 200))
