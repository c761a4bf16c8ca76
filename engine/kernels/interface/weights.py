"""Weight matrices: as a checkpoint has them, and as a back end has packed them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.models.quantization import FOUR_BIT, INT8_GROUP, Format

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class Scaled(NamedTuple):
    """An [outputs, inputs] matrix of small elements, with a scale for each group of a row.

        weight[n, k] = (element[n, k] - zero[n, k // group]) * scale[n, k // group] * row_scale[n]

    | format | element | scales                       | group       | also          |
    |--------|---------|------------------------------|-------------|---------------|
    | int4   | 0 to 15 | float16, bfloat16 or float32 | 32, 64, 128 | maybe `zeros` |
    | fp8    | E4M3    | float32                      | 32, 64, 128 |               |
    | mxfp8  | E4M3    | uint8: 2 ** (byte - 127)     | 32          |               |
    | mxfp4  | E2M1    | uint8: 2 ** (byte - 127)     | 32          |               |
    | nvfp4  | E2M1    | uint8: the bits of an E4M3   | 16          | `row_scales`  |

    There are no other combinations. The loader repeats a scale that covers a block, a whole row or
    a whole tensor, so rows can be cut, fused and permuted freely. `inputs` is a multiple of 32 (of
    16 in nvfp4), and may be 0. The last group may be short. Tensors need not be contiguous.
    """

    format: Format
    group: int
    values: Tensor  # uint8 [outputs, inputs]; for 4 bits [outputs, inputs / 2], even columns low
    scales: Tensor  # [outputs, ceil(inputs / group)]
    zeros: Tensor | None = None  # uint8, 0 to 15, shaped as `scales`. Without it, int4's zero is 8.
    row_scales: Tensor | None = None  # float32 [outputs]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1] * (2 if self.format in FOUR_BIT else 1)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Scaled":
        """Applies a function that rearranges rows to each tensor."""
        zeros, row_scales = (t if t is None else change(t) for t in (self.zeros, self.row_scales))
        values, scales = change(self.values), change(self.scales)
        return Scaled(self.format, self.group, values, scales, zeros, row_scales)

    def float_scales(self) -> Tensor:
        """Returns `scales` in float32, without `row_scales`."""
        if self.format == "nvfp4":
            return self.scales.view(torch.float8_e4m3fn).float()
        if self.scales.dtype == torch.uint8:
            return self.scales.view(torch.float8_e8m0fnu).float()
        return self.scales.float()

    def dequantized(self) -> Tensor:
        def by_column(groups: Tensor) -> Tensor:
            return groups.repeat_interleave(self.group, dim=1)[:, : self.shape[1]]

        if self.format not in FOUR_BIT:
            elements = self.values.view(torch.float8_e4m3fn).float()
        else:
            nibbles = torch.stack([self.values & 15, self.values >> 4], dim=2).flatten(1)
            if self.format == "int4":
                elements = nibbles.float() - (8 if self.zeros is None else by_column(self.zeros))
            else:
                elements = torch.tensor(E2M1, device=nibbles.device)[nibbles.int()]
        weight = elements * by_column(self.float_scales())
        return weight if self.row_scales is None else weight * self.row_scales[:, None]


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

    def map(self, change: Callable[[Tensor], Tensor]) -> "Int8":
        return Int8(change(self.values), change(self.scales))

    def dequantized(self) -> Tensor:
        scales = self.scales.repeat_interleave(INT8_GROUP, dim=1)
        return self.values * scales[:, : self.values.shape[1]]


Weight: TypeAlias = Tensor | Scaled | Int8


def dense(weight: Weight) -> Tensor:
    """Dequantizes to float32. A plain tensor is returned as it is."""
    return weight if isinstance(weight, Tensor) else weight.dequantized()


def take_rows(weight: Weight, index: Tensor | slice) -> Weight:
    return weight[index] if isinstance(weight, Tensor) else weight.map(lambda rows: rows[index])


def join_rows(weights: Sequence[Weight]) -> Weight:
    """Concatenates rows. If the weights' formats differ, the result is dense."""
    if len(weights) == 1:
        return weights[0]
    scaled = [weight for weight in weights if isinstance(weight, Scaled)]
    kinds = {(w.format, w.group, w.scales.dtype, w.zeros is None) for w in scaled}
    if len(scaled) < len(weights) or len(kinds) > 1:
        return torch.cat([dense(weight) for weight in weights])
    return scaled[0]._replace(**_joined(scaled, ("values", "scales", "zeros", "row_scales")))


class Matrix(NamedTuple):
    """A weight matrix, packed into the layout that its back end multiplies fastest.

    Whatever the layout, a stack's `TENSORS` are its matrices' concatenated along dimension 0.
    """

    data: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    dtype: torch.dtype  # for a `Scaled`, the type of `scales`
    scales: Tensor | None = None
    stacked: int = 1  # how many matrices of this shape are concatenated: one per head or expert
    first: int = 0  # the id of this rank's first token (in an embedding) or expert
    total_experts: int = 0  # the number of experts on all ranks together
    # The rest are as in `Scaled`.
    format: Format | None = None
    group: int = 0
    zeros: Tensor | None = None
    row_scales: Tensor | None = None

    @classmethod
    def of(cls, weight: Weight, bias: Tensor | None = None) -> Self:
        """Wraps the weights unchanged, for a back end to rearrange."""
        if isinstance(weight, Scaled):
            outputs, inputs = weight.shape
            fields = weight._asdict()
            return cls(fields.pop("values"), bias, inputs, outputs, weight.scales.dtype, **fields)
        if isinstance(weight, Int8):
            return cls.of(weight.values, bias)._replace(scales=weight.scales)
        return cls(weight, bias, weight.shape[1], weight.shape[0], weight.dtype)


TENSORS = ("data", "bias", "scales", "zeros", "row_scales")


def stack(matrices: Sequence[Matrix], first: int = 0, total_experts: int = 0) -> Matrix:
    """Concatenates packed matrices that have the same shape and format."""
    return matrices[0]._replace(
        stacked=len(matrices),
        first=first,
        total_experts=total_experts,
        **_joined(matrices, TENSORS),
    )


def _joined(parts: Sequence[Scaled | Matrix], fields: Sequence[str]) -> dict[str, Any]:
    present = [field for field in fields if getattr(parts[0], field) is not None]
    return {field: torch.cat([getattr(part, field) for part in parts]) for field in present}
