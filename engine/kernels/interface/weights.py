"""Weight matrices: as a checkpoint has them, and as a back end has packed them."""

from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.models.quantization import INT8_GROUP


class Int4(NamedTuple):
    """An [outputs, inputs] INT4 matrix, as compressed-tensors stores it."""

    words: Tensor  # int32: eight columns each, lowest nibble first, offset by 8
    scales: Tensor  # one for each 32 columns


class Int8(NamedTuple):
    """An [outputs, inputs] matrix that was quantized at load time. Only the CPU kernels take it."""

    values: Tensor
    scales: Tensor  # float32, one for each group of 64 columns; the last group may be shorter

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Quantizes 1,024 rows at a time, to bound the temporary float32 copies."""
        parts = [cls._quantize(rows) for rows in weight.split(1024)]
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    @classmethod
    def _quantize(cls, weight: Tensor) -> Self:
        inputs = weight.shape[1]
        padded = pad(weight.float(), (0, -inputs % INT8_GROUP))
        groups = padded.unflatten(1, (padded.shape[1] // INT8_GROUP, INT8_GROUP))
        scales = (groups.abs().amax(2) / 127).clamp(min=1e-30)
        values = (groups / scales[:, :, None]).round_().to(torch.int8)
        return cls(values.flatten(1)[:, :inputs], scales)

    def dequantized(self) -> Tensor:
        scales = self.scales.repeat_interleave(INT8_GROUP, dim=1)
        return self.values * scales[:, : self.values.shape[1]]


Weight: TypeAlias = Tensor | Int4 | Int8


class Matrix(NamedTuple):
    """A weight matrix, packed into the layout that its back end multiplies fastest."""

    data: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    dtype: torch.dtype  # for INT4, the type of `scales`
    scales: Tensor | None = None
    stacked: int = 1  # how many matrices of this shape are concatenated: one per head or expert
    first: int = 0  # the id of this rank's first token (in an embedding) or expert
    total_experts: int = 0  # the number of experts on all ranks together

    @classmethod
    def of(cls, weight: Weight, bias: Tensor | None = None) -> Self:
        """Wraps the weights unchanged, for a back end to rearrange."""
        if isinstance(weight, Int4):
            outputs, words = weight.words.shape
            return cls(weight.words, bias, 8 * words, outputs, weight.scales.dtype, weight.scales)
        if isinstance(weight, Int8):
            return cls.of(weight.values, bias)._replace(scales=weight.scales)
        return cls(weight, bias, weight.shape[1], weight.shape[0], weight.dtype)


def stack(matrices: Sequence[Matrix], first: int = 0, total_experts: int = 0) -> Matrix:
    """Concatenates packed matrices that have the same shape and no bias."""
    scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
    return matrices[0]._replace(
        data=torch.cat([matrix.data for matrix in matrices]),
        scales=torch.cat(scales) if scales else None,
        stacked=len(matrices),
        first=first,
        total_experts=total_experts,
    )
