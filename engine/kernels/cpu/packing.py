"""Rearranges matrices into the panels that `csrc/panel.h` and `csrc/linear.h` describe."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.models.quantization import INT8_GROUP
from engine.kernels.interface.weights import Int8

PANEL = 16
GROUP_COLUMNS = 4 * PANEL
NIBBLE_SIGNS = 0x88888888 - (1 << 32)  # XOR with this turns offset-8 into two's complement
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 4}  # as in `ops.h`


def pad_rows(rows: Tensor, multiple: int = GROUP_COLUMNS) -> Tensor:
    missing = -len(rows) % multiple
    return torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])]) if missing else rows


def interleave(gate_up: Tensor) -> Tensor:
    """Alternates runs of gate rows and up rows, so that one group of panels holds both."""
    run = GROUP_COLUMNS // 2
    runs = [_runs(pad_rows(rows, run), run) for rows in gate_up.tensor_split(2)]
    return torch.stack(runs, dim=1).flatten(0, 2)


def to_panels(weight: Tensor) -> Tensor:
    """Packs an [outputs, inputs] matrix."""
    weight = pad_rows(weight)
    if weight.shape[1] % 2:
        weight = pad(weight, (0, 1))
    if weight.dtype == torch.bfloat16 and weight.numel():
        weight = weight.contiguous().view(torch.int32)  # two inputs share a 32-bit lane
    return _transposed(weight)


def int8_panels(weight: Int8) -> Tensor:
    values, scales = pad_rows(weight.values), pad_rows(weight.scales)
    values = pad(values, (0, -values.shape[1] % INT8_GROUP))
    lanes = values.unflatten(1, (scales.shape[1], INT8_GROUP // 4, 2, 2)).transpose(3, 4)
    words = lanes.contiguous().flatten(3).view(torch.int32).flatten(2)
    lines = torch.cat([scales.view(torch.int32)[:, :, None], words], dim=2).flatten(1)
    return _transposed(lines)


def _transposed(rows: Tensor) -> Tensor:
    """Always copies, since a view would keep the checkpoint's file mapped."""
    return _runs(rows, PANEL).transpose(1, 2).clone(memory_format=torch.contiguous_format)


def _runs(rows: Tensor, length: int) -> Tensor:
    return rows.unflatten(0, (len(rows) // length, length))
