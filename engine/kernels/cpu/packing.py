"""Rearranges matrices into the panels that `csrc/panel.h` and `csrc/linear.h` describe."""

import torch
from torch import Tensor
from torch.nn.functional import pad

PANEL = 16
GROUP_COLUMNS = 4 * PANEL


def pad_rows(rows: Tensor, multiple: int = GROUP_COLUMNS) -> Tensor:
    missing = -len(rows) % multiple
    return torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])]) if missing else rows


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Alternates runs of gate rows and up rows, so that one group of panels holds both."""
    run = GROUP_COLUMNS // 2
    runs = [pad_rows(rows, run).unflatten(0, (-1, run)) for rows in (gate, up)]
    return torch.stack(runs, dim=1).flatten(0, 2)


def to_panels(weight: Tensor) -> Tensor:
    """Packs an [outputs, inputs] matrix."""
    weight = pad_rows(weight)
    if weight.shape[1] % 2:
        weight = pad(weight, (0, 1))
    if weight.dtype == torch.bfloat16:
        weight = weight.contiguous().view(torch.int32)  # two depths travel together
    return weight.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()
