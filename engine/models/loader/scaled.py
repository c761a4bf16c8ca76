"""Turns a shard of a quantized matrix, as any producer stores it, into a `Scaled`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.models.quantization import FOUR_BIT
from engine.kernels.interface.weights import Scaled
from engine.models.loader.storage import Field, Storage

# Which of a word's nibbles, from the lowest, holds each of its eight rows.
_IN_ORDER, _AWQ_ORDER = list(range(8)), [0, 4, 1, 5, 2, 6, 3, 7]
_LOW_NIBBLES = 0x0F0F0F0F
# The root mean square of a random element times a random scale.
_SPREADS = {"int4": 4.6 / 3**0.5, "fp8": 0.7, "mxfp8": 0.9, "mxfp4": 2.3, "nvfp4": 3.4}


def read_scaled(
    read: Callable[[Field], Tensor], storage: Storage, rows: range, columns: range, inputs: int
) -> Scaled | Tensor:
    """Returns the same shard of several matrices, one after another.

    `read` gives the cells of a field that the shard touches, as [matrices, rows, columns]. A shard
    that no kernel takes packed is returned in float32.
    """
    scheme, group = storage.scheme, storage.scheme.group(columns)
    values = _bytes_by_row(read(storage.values), storage.values, rows)
    # The words at the edges may hold columns of other shards.
    first = columns.start - columns.start % storage.values.cell[1]
    width = values.shape[2] * (2 if scheme.format in FOUR_BIT else 1)
    starts = range(first, first + width, group or 1)

    def for_each_group(cells: Tensor, cell: tuple[int, int]) -> Tensor:
        by_group = _spread(cells, 2, starts, cell[1] or inputs, columns.start)
        return _spread(by_group, 1, rows, cell[0] or rows.stop + 1, rows.start).flatten(0, 1)

    scales = read(storage.scales)
    if scheme.format == "fp8":
        is_exponent = storage.scales.words is not None
        scales = (scales.view(torch.float8_e8m0fnu) if is_exponent else scales).float()
    elif storage.scales.words:
        scales = scales.view(torch.uint8)
    weight = Scaled(
        scheme.format, group or 1, values.flatten(0, 1), for_each_group(scales, scheme.block)
    )
    if field := storage.zeros:
        nibbles = _unpacked_rows(read(field), rows, _AWQ_ORDER if field.transposed else _IN_ORDER)
        weight = weight._replace(zeros=for_each_group(nibbles, (1, scheme.block[1])))
    if field := storage.global_scale:
        whole = read(field).float().flatten()
        if not (rows and columns):  # an empty shard touches no cell
            whole = whole.new_ones(len(values))
        elif field.suffix == "_global_scale":  # compressed-tensors divides; ModelOpt multiplies
            whole = 1 / whole
        weight = weight._replace(row_scales=whole.repeat_interleave(len(rows)))
    if group:
        return weight
    return weight.dequantized()[:, columns.start - first : columns.stop - first]


def normalized(cells: Tensor, field: Field, storage: Storage, inputs: int) -> Tensor:
    """Adjusts random scales of about 1, so that the matrix keeps the size of its input."""
    format = storage.scheme.format
    if field != (storage.global_scale or storage.scales):
        return cells
    factor = 1 / (_SPREADS[format] * inputs**0.5)
    if field.words:
        return cells.view(torch.uint8) - round(-math.log2(factor))
    if format == "nvfp4":
        return cells / factor
    return (cells * factor).bfloat16()


def _bytes_by_row(cells: Tensor, field: Field, rows: range) -> Tensor:
    if field.transposed:
        return _awq_values(cells, rows)
    # Flattening first lets an empty shard change its type too.
    shape = *cells.shape[:2], cells.shape[2] * cells.itemsize
    return cells.flatten().view(torch.uint8).view(shape)


def _spread(cells: Tensor, axis: int, lines: range, size: int, first_line: int) -> Tensor:
    """Gives each line the cell that it lies in. `cells` begins with the cell of `first_line`."""
    if lines.step == size and len(lines) == cells.shape[axis]:
        return cells
    index = torch.arange(len(lines), device=cells.device) * lines.step + lines.start
    index = (index // size - first_line // size).clamp(0, max(cells.shape[axis] - 1, 0))
    return cells.index_select(axis, index)


def _unpacked_rows(words: Tensor, rows: range, order: list[int]) -> Tensor:
    shifts = 4 * torch.tensor(order, dtype=torch.int32, device=words.device)
    nibbles = (words[:, :, None] >> shifts[:, None] & 15).byte().flatten(1, 2)
    return nibbles[:, rows.start % 8 :][:, : len(rows)]


def _awq_values(words: Tensor, rows: range) -> Tensor:
    """AWQ packs eight rows of one column in a word. No temporary here is wider than the result."""
    words = pad(words, (0, words.shape[2] % 2))
    even, odd = words[:, :, 0::2].contiguous(), words[:, :, 1::2].contiguous()
    # Byte j of `pairs[i]` holds both columns of the row in nibble 2j + i.
    pairs = [
        ((even >> shift & _LOW_NIBBLES) | (odd >> shift & _LOW_NIBBLES) << 4)
        .flatten()
        .view(torch.uint8)
        .view(*even.shape, 4)
        for shift in (0, 4)
    ]
    values = torch.stack([pairs[at % 2][..., at // 2] for at in _AWQ_ORDER], dim=2).flatten(1, 2)
    return values[:, rows.start % 8 :][:, : len(rows)]
