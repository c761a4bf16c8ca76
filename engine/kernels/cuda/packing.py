"""Rearranges matrices for the GPU kernels. `int4.py` describes the layout of INT4 weights."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.models.quantization import INT4_GROUP
from engine.kernels.cuda.int4 import GROUPS, PANEL
from engine.kernels.interface.weights import Matrix, Weight


def pack(
    weight: Weight, bias: Tensor | None, dtype: torch.dtype, *, gated: bool, count: int = 1
) -> Matrix:
    """Packs `count` matrices of one shape, whose rows follow one another in `weight`."""
    matrix = Matrix.of(weight, None if bias is None else bias.to(dtype))
    matrix = matrix._replace(outputs=matrix.outputs // count, stacked=count)
    if matrix.scales is None:
        matrix = matrix._replace(data=matrix.data.contiguous())
    else:
        matrix = _to_panels(matrix, dtype)
    return matrix._replace(outputs=matrix.outputs // 2) if gated else matrix


def _to_panels(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    """Each matrix's words become [panel, output, column], and its scales [panel, output, group]."""
    assert matrix.scales is not None
    count, outputs, missing = matrix.stacked, matrix.outputs, -matrix.inputs % PANEL
    panels = (matrix.inputs + missing) // PANEL

    def by_panel(values: Tensor, *shape: int) -> Tensor:
        return values.reshape(count, outputs, panels, *shape).transpose(1, 2)

    # A stored byte holds two columns of one group, and a packed byte one column of two groups.
    # Working on bytes keeps each temporary tensor smaller than the weights.
    stored = pad(matrix.data, (0, missing // 8)).flatten().view(torch.uint8)
    lower, upper = by_panel(stored, 2, 2, INT4_GROUP // 2).unbind(4)  # groups 0 and 2; 1 and 3
    packed = stored.new_empty(count, panels, outputs, INT4_GROUP // 2, 2, 2)
    packed[..., 0, :] = ((lower & 0x0F) | (upper << 4)).mT
    packed[..., 1, :] = ((lower >> 4) | (upper & 0xF0)).mT
    words = packed.view(torch.int16).view(count * panels, outputs, INT4_GROUP)
    scales = by_panel(pad(matrix.scales.to(dtype), (0, missing // INT4_GROUP)), GROUPS.value)
    return matrix._replace(data=words, scales=scales.contiguous().flatten(0, 1), dtype=dtype)
