"""An additive checksum: the regions of a tensor sum to the same value however it is sharded.

Ranks can therefore fingerprint a checkpoint that none of them reads whole. The sum of each row's
bits, and of each column's, is weighted by a pseudo-random number for that row or column. The disk
tier's fingerprint includes the result, so it must never change.

The arithmetic is modulo 2**64. It uses int64, which wraps, since torch has few uint64 kernels.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from engine.models.loader.weights import Part

_Array = TypeVar("_Array", np.ndarray, Tensor)
_GPU_VALUES = 8 << 20  # how many values are widened to 64 bits at once
_FACTORS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def checksums(parts: Sequence[Part], values: Tensor) -> list[int]:
    """Returns the checksum of each `values[i]`, computed on the device that holds it."""
    if any(shared := parts[0].region.shared):
        values = values[:, shared[0] :, shared[1] :].contiguous()
    if not values.numel():
        return [0] * len(parts)
    matrices = values.view(*values.shape[:2], -1)
    add_up = _in_numpy if values.is_cpu else _in_torch  # on CPUs, numpy is the faster
    return [total % 2**64 for total in add_up(matrices, [_seeds(part) for part in parts])]


def _in_numpy(matrices: Tensor, seeds: list[list[int]]) -> list[int]:
    bits = matrices.view(
        {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}[matrices.itemsize]
    ).numpy()
    totals = np.zeros(len(bits), np.int64)
    for firsts, axis in zip(np.array(seeds).T, (2, 1), strict=True):
        fits = bits.itemsize <= 2 and bits.shape[axis] <= 2**16  # 32-bit sums are faster
        sums = bits.sum(axis, dtype=np.uint32 if fits else np.int64)
        totals += (_hash64(firsts[:, None] + np.arange(sums.shape[1])) * sums).sum(1)
    return totals.tolist()


def _in_torch(matrices: Tensor, seeds: list[list[int]]) -> list[int]:
    bits = matrices.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[matrices.itemsize])
    firsts, (count, height, width) = torch.tensor(seeds, device=bits.device), bits.shape
    row_sums, column_sums = [], bits.new_zeros(count, width, dtype=torch.int64)
    for rows in bits.split(max(1, _GPU_VALUES // (count * width)), dim=1):
        unsigned = rows.long().bitwise_and_(256**bits.itemsize - 1)
        row_sums.append(unsigned.sum(2))
        column_sums += unsigned.sum(1)
    steps = torch.arange(max(height, width), device=bits.device)
    lines = torch.cat([firsts[:, :1] + steps[:height], firsts[:, 1:] + steps[:width]], dim=1)
    return (_hash64(lines) * torch.cat([*row_sums, column_sums], dim=1)).sum(1).tolist()


def _seeds(part: Part) -> list[int]:
    """The numbers that are hashed for the region's first row, and for its first column."""
    name, region = part
    return [
        (xxhash.xxh3_64_intdigest(f"{name} {region.matrix} {axis}".encode()) >> 1)
        + (lines.start if lines else 0)
        + region.shared[axis]
        for axis, lines in enumerate(region[:2])
    ]


def _hash64(x: _Array) -> _Array:
    low_bits = 2**33 - 1  # masks the copies of the sign that a signed shift brings in
    for factor in _FACTORS:
        x = (x ^ (x >> 31 & low_bits)) * factor
    return x ^ (x >> 31 & low_bits)
