"""Rearranges matrices into the panels that `panel.h`, `scaled.h` and `linear.h` describe."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.models.quantization import FOUR_BIT, INT8_GROUP
from engine.kernels.interface.weights import Int8, Scaled

PANEL = 16
GROUP_COLUMNS = 4 * PANEL
NIBBLE_SIGNS = 0x88888888 - (1 << 32)  # XOR with this turns offset-8 into two's complement
# As in `ops.h`.
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 4}
INT4, E2M1, E4M3, E8M0 = 3, 5, 6, 7
ELEMENT_TYPES = {"int4": INT4, "nvfp4": E2M1, "mxfp4": E2M1, "fp8": E4M3, "mxfp8": E4M3}
BYTE_SCALE_TYPES = {"nvfp4": E4M3, "mxfp4": E8M0, "mxfp8": E8M0}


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


def int4_panels(weight: Scaled) -> tuple[Tensor, Tensor]:
    """Returns the panels of the nibbles, and those of the scales."""
    rows, inputs = weight.shape
    words = (weight.values.flatten() ^ 0x88).view(torch.int32)  # offset-8 to two's complement
    return to_panels(words.view(rows, inputs // 8)), to_panels(weight.scales)


def scaled_lines(weight: Scaled) -> Tensor:
    """Returns the bytes of each group of 64 outputs."""
    inputs, group, is_nibbles = weight.shape[1], weight.group, weight.format in FOUR_BIT
    unit = 16 if group == 16 else 32
    if inputs % unit or group % unit:
        raise ValueError(f"{inputs} inputs, in groups of {group}, are not multiples of {unit}")
    weight = weight.map(pad_rows)
    if weight.scales.dtype == torch.uint8:
        headers = _lines(weight.scales, 2 if weight.format == "nvfp4" else 4)
    else:  # two bfloat16 scales share a lane, as two depths of a panel do
        panels = _lines(weight.scales, 1).unflatten(2, (2, 2, PANEL))
        panels = panels.transpose(3, 4) if panels.dtype == torch.bfloat16 else panels
        headers = _bytes(panels.flatten(2))
    if weight.zeros is not None:
        headers = torch.cat([headers, _lines(weight.zeros, 4)], dim=2)
    elements = _lines(weight.values, 4 if is_nibbles else 2).split(group // (1 + is_nibbles), 1)
    parts = [part for pair in zip(headers.split(1, 1), elements, strict=True) for part in pair]
    if weight.row_scales is not None:
        parts.insert(0, _bytes(_lines(weight.row_scales[:, None], 1)))
    return torch.cat([part.flatten(1) for part in parts], dim=1)


def _lines(rows: Tensor, ways: int) -> Tensor:
    """Returns [groups, columns, 64]: a group's rows cut into `ways` runs, which take turns."""
    runs = _runs(rows, GROUP_COLUMNS).unflatten(1, (ways, GROUP_COLUMNS // ways))
    return runs.permute(0, 3, 2, 1).flatten(2)


def _bytes(lines: Tensor) -> Tensor:
    return lines.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _transposed(rows: Tensor) -> Tensor:
    """Always copies, since a view would keep the checkpoint's file mapped."""
    return _runs(rows, PANEL).transpose(1, 2).clone(memory_format=torch.contiguous_format)


def _runs(rows: Tensor, length: int) -> Tensor:
    return rows.unflatten(0, (len(rows) // length, length))
