"""Scales for an FP8 KV cache, derived from the weights, so that there is nothing to calibrate.

The output of an RMSNorm has a known length, which bounds every key and value that it can give.
Each scale maps that bound to the top of E4M3's range. Nothing can then saturate, and small values,
such as Kimi's latents, are lifted out of the subnormals. A scale depends only on its own head's
weights, so it is the same in every layout, and it is a power of two, so applying it is exact.
"""

import torch
from torch import Tensor

from engine.kernels.interface.base import Norm

_MARGIN = 1.02  # for the rounding of 16-bit activations


def projection_bound(norm: Norm, weight: Tensor, bias: Tensor | None, heads: int) -> Tensor:
    """For each head, the largest magnitude in `weight @ norm(x) + bias`, over all x."""
    lengths = (weight.double() * norm.weight).norm(dim=1) * weight.shape[1] ** 0.5
    return (lengths if bias is None else lengths + bias.abs()).view(heads, -1).amax(1)


def norm_bound(norm: Norm, heads: int) -> Tensor:
    """The largest magnitude in `norm(x)`, over all x, repeated for each head."""
    return (norm.weight.double().abs().max() * len(norm.weight) ** 0.5).expand(heads)


def after_rope(bound: Tensor, rope_scale: float) -> Tensor:
    """RoPE can rotate a pair's whole length into one of its elements."""
    return bound * 2**0.5 * rope_scale


def scales_for(*bounds: Tensor) -> Tensor:
    """Returns `Heads.kv_scales`."""
    ratios = torch.stack(bounds, dim=1) * _MARGIN / torch.finfo(torch.float8_e4m3fn).max
    return ratios.log2().ceil().clamp(min=-40).exp2().float()
