"""Checks and times the kernels for `Scaled` weights, and those for gpt-oss's experts."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from baton.models.moe import ClampedSwiglu, MoEConfig
from engine.kernels.comparison import FORMATS, Case, Side, experts, matmuls, routing

_GPT_OSS = ClampedSwiglu(alpha=1.702, limit=7)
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
