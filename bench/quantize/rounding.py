"""Rounds a float32 matrix to small elements with scales, and packs them.

Each function also returns the matrix that its results stand for. Tests compare the engine with
that, so nothing here is shared with the engine's loader.
"""

from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

Block: TypeAlias = tuple[int, int]  # the rows and columns that share a scale; 0 stands for all

_E4M3_MAX = 448.0
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_TINY = 2.0**-24  # the least scale, which float16 still holds


def to_fp8(weight: Tensor, block: Block, *, power_of_two: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns E4M3 values and float32 scales."""
    scales = (_block_max(weight.abs(), block) / _E4M3_MAX).clamp(min=_TINY)
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    each = _for_each(scales, block, weight)
    values = (weight / each).clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)
    return values, scales, values.float() * each


def to_int4(
    weight: Tensor, group: int, dtype: torch.dtype, *, symmetric: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns levels from 0 to 15, scales of `dtype`, and zero points."""
    block = 1, group
    high, low = _block_max(weight, block).clamp(min=0), _block_max(-weight, block).clamp(min=0)
    span = 2 * torch.maximum(high, low) if symmetric else high + low
    scales = (span / 15).clamp(min=_TINY).to(dtype)
    zeros = torch.full_like(low, 8) if symmetric else (low / scales).round().clamp(0, 15)
    each, zero = _for_each(scales.float(), block, weight), _for_each(zeros, block, weight)
    levels = ((weight / each).round() + zero).clamp(0, 15)
    return levels.byte(), scales, zeros.byte(), (levels - zero) * each


def to_nvfp4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns packed nibbles, E4M3 scales, and the global scale that multiplies those."""
    whole = (weight.abs().max() / 6 / _E4M3_MAX).clamp(min=_TINY)
    scales = _block_max(weight.abs(), (1, 16)) / 6 / whole
    scales = scales.clamp(2.0**-9, _E4M3_MAX).to(torch.float8_e4m3fn)
    nibbles, rounded = _to_e2m1(weight, _for_each(scales.float() * whole, (1, 16), weight))
    return nibbles, scales, whole, rounded


def to_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns packed nibbles and E8M0 scales. A group's largest value lands from 3.5 to 7."""
    scales = (_block_max(weight.abs(), (1, 32)) / 7).clamp(min=_TINY).log2().ceil().exp2()
    nibbles, rounded = _to_e2m1(weight, _for_each(scales, (1, 32), weight))
    return nibbles, exponents(scales), rounded


def exponents(powers_of_two: Tensor) -> Tensor:
    return (powers_of_two.log2().round() + 127).byte()


def to_words(levels: Tensor, order: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """Packs each eight columns into an int32, whose nibble i holds column `order[i]`."""
    eights = pad(levels, (0, -levels.shape[1] % 8)).unflatten(1, (-1, 8))[:, :, list(order)]
    return _paired(eights.flatten(1)).flatten().view(torch.int32).view(len(levels), -1)


def _to_e2m1(weight: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    index = torch.bucketize((weight / scales).abs().contiguous(), (_E2M1[1:] + _E2M1[:-1]) / 2)
    return _paired(index.byte() + 8 * (weight < 0).byte()), _E2M1[index] * weight.sign() * scales


def _paired(nibbles: Tensor) -> Tensor:
    return (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).contiguous()


def _block_max(values: Tensor, block: Block) -> Tensor:
    height, width = block[0] or len(values), block[1] or values.shape[1]
    padded = pad(values, (0, -values.shape[1] % width, 0, -len(values) % height))
    return padded.reshape(len(padded) // height, height, -1, width).amax((1, 3))


def _for_each(scales: Tensor, block: Block, weight: Tensor) -> Tensor:
    rows, columns = weight.shape
    tall = scales.repeat_interleave(block[0] or rows, 0)[:rows]
    return tall.repeat_interleave(block[1] or columns, 1)[:, :columns]
