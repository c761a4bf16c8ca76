"""Rearranges matrices into the panels that `panel.h`, `scaled.h` and `linear.h` describe."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.models.quantization import FOUR_BIT, INT8_GROUP
from engine.kernels.interface.weights import Int8, Scaled

PANEL = 16
GROUP_COLUMNS = 4 * PANEL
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
    words = _viewed(weight.values ^ 0x88, torch.int32)  # from offset-8 to two's complement
    return to_panels(words), to_panels(weight.scales)


def scaled_groups(weight: Scaled) -> Tensor:
    """Returns the bytes of each group of 64 outputs."""
    sizes = {"nvfp4": (16,), "mxfp4": (32,)}.get(weight.format, (32, 64, 128))
    if (inputs := weight.shape[1]) % sizes[0] or weight.group not in sizes:
        raise ValueError(f"{inputs} {weight.format} inputs cannot be in groups of {weight.group}")
    weight = weight.map(pad_rows)
    if weight.format == "nvfp4" or weight.scales.dtype == torch.bfloat16:
        headers = _header_panels(weight.scales, per_lane=2)
    else:
        headers = _header_panels(weight.scales, 4 if weight.scales.dtype == torch.uint8 else 1)
    if weight.zeros is not None:
        headers = torch.cat([headers, _header_panels(weight.zeros, per_lane=4)], dim=2)
    lane = torch.int32 if weight.format in FOUR_BIT else torch.int16
    parts = [headers, _transposed(_viewed(weight.values, lane))]
    if weight.row_scales is not None:
        parts.insert(0, weight.row_scales)
    groups = len(weight.values) // GROUP_COLUMNS
    rows = (part.reshape(groups, part.numel() // max(groups, 1)) for part in parts)
    return torch.cat([_viewed(part, torch.uint8) for part in rows], dim=1)


def _header_panels(values: Tensor, per_lane: int) -> Tensor:
    """Returns [groups of outputs, groups of inputs, bytes]."""
    lanes = _runs(values, GROUP_COLUMNS).unflatten(1, (4 // per_lane, per_lane, PANEL))
    return _viewed(lanes.permute(0, 4, 1, 3, 2).flatten(2), torch.uint8)


def _viewed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `view`, for a tensor that may be empty, unaligned or not contiguous."""
    shape = *values.shape[:-1], values.shape[-1] * values.itemsize // dtype.itemsize
    if not values.numel():
        return values.new_empty(shape, dtype=dtype)
    flat = values.contiguous().view(-1)
    is_aligned = flat.storage_offset() * flat.itemsize % dtype.itemsize == 0
    return (flat if is_aligned else flat.clone()).view(dtype).view(shape)


def _transposed(rows: Tensor) -> Tensor:
    """Always copies, since a view would keep the checkpoint's file mapped."""
    return _runs(rows, PANEL).transpose(1, 2).clone(memory_format=torch.contiguous_format)


def _runs(rows: Tensor, length: int) -> Tensor:
    return rows.unflatten(0, (len(rows) // length, length))
