"""Rearranges matrices for the GPU kernels. `panels.py` describes the layout of `Scaled` weights."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.errors import SetupError
from baton.models.quantization import FOUR_BIT
from engine.kernels.cuda.launch import cdiv
from engine.kernels.cuda.panels import BF16_EXTRA_BIAS, INT4_BASE, PANEL, SHORTFALL
from engine.kernels.interface.weights import Matrix, Scaled, Weight

_PANEL = PANEL.value
_EXPONENT = 0x7F800000  # of a float32
_TOP_SCALE = 2.0**14  # the largest power of two that leaves any element finite in float16


def pack(
    weight: Weight, bias: Tensor | None, dtype: torch.dtype, *, gated: bool, count: int = 1
) -> Matrix:
    """Packs `count` matrices of one shape, whose rows follow one another in `weight`."""
    matrix = Matrix.of(weight, None if bias is None else bias.to(dtype))
    matrix = matrix._replace(outputs=matrix.outputs // count, stacked=count)
    if isinstance(weight, Scaled):
        fields, row_scales = _fields(weight, dtype)
        matrix = matrix._replace(dtype=dtype, zeros=None, row_scales=row_scales)
        scales = _by_panel(fields, matrix, _PANEL // weight.group * fields.shape[2])
        matrix = matrix._replace(data=_words(matrix), scales=scales.contiguous().flatten(0, 1))
    else:
        matrix = matrix._replace(data=matrix.data.contiguous())
    return matrix._replace(outputs=matrix.outputs // 2) if gated else matrix


def _by_panel(values: Tensor, matrix: Matrix, width: int) -> Tensor:
    """Pads each row to whole panels of `width` values. Returns [matrix, panel, output, value]."""
    values, panels = values.flatten(1), cdiv(matrix.inputs, _PANEL)
    values = pad(values, (0, panels * width - values.shape[1]))
    return values.reshape(matrix.stacked, matrix.outputs, panels, width).transpose(1, 2)


def _words(matrix: Matrix) -> Tensor:
    """Returns [matrix x panel, output, column]. Working on bytes keeps the temporaries small."""
    if matrix.format in FOUR_BIT:
        # A stored byte holds two columns of one slice, and a packed byte one column of two slices.
        stored = _by_panel(matrix.data, matrix, _PANEL // 2).unflatten(3, (2, 2, -1))
        lower, upper = stored.unbind(4)  # slices 0 and 2; 1 and 3
        packed = stored.new_empty(*stored.shape[:3], stored.shape[5], 2, 2)
        packed[..., 0, :] = ((lower & 0x0F) | (upper << 4)).mT
        packed[..., 1, :] = ((lower >> 4) | (upper & 0xF0)).mT
    else:
        stored = _by_panel(matrix.data, matrix, _PANEL).unflatten(3, (2, -1)).mT
        packed = stored.new_empty(stored.shape).copy_(stored)
    return packed.view(torch.int16).flatten(3).flatten(0, 1)


def _fields(weight: Scaled, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Returns [output, group, field], and the row scales."""
    if weight.format == "int4":
        scales, zeros = weight.scales.to(dtype), weight.zeros
        if zeros is None and weight.group < _PANEL:
            return scales[:, :, None], None
        # A panel's only scale would be too small to load, so it gets an offset in any case.
        points = torch.full_like(scales, 8) if zeros is None else zeros.to(dtype)
        return torch.stack([scales, -INT4_BASE[dtype] - points], dim=2), None
    scales, shortfall = weight.float_scales(), SHORTFALL[weight.format]
    if weight.format == "fp8":
        whole = scales * shortfall * 2.0 ** (BF16_EXTRA_BIAS.value * (dtype == torch.bfloat16))
        high = whole.to(dtype)
        if not high.is_meta and high.isinf().any():
            raise SetupError(
                f"An FP8 matrix has a scale of {scales.abs().max():g}. GPUs need under 255."
            )
        return torch.stack([high, (whole - high).to(dtype)], dim=2), None
    # Only powers of two move into the row scales, so nothing is rounded. A scale that is 2^-28 of
    # its row's largest, or less, is only known to be that small.
    largest = pad(scales, (0, 1), value=2.0**-100).amax(1)
    unit = (largest.view(torch.int32) & _EXPONENT).view(torch.float32) / _TOP_SCALE
    fields = (scales / unit[:, None]).half().view(torch.int16) >> 7
    own = 1 if weight.row_scales is None else weight.row_scales
    return fields.to(torch.uint8)[:, :, None], unit * shortfall * own
