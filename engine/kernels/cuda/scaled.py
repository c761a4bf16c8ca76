"""Dense matmuls with `Scaled` weights.

For few tokens, weights are widened in registers, as in `moe.py`. A matrix has too few tiles to fill
the GPU, so K is split among programs, unless the bits must not depend on the batch. For many tokens
each weight would be widened again for every tile of them. It is faster to widen the whole matrix
once, into memory that torch's allocator reuses, and to multiply that as any other.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.launch import Gpu, cdiv, padded, pdl_wait
from engine.kernels.cuda.matmul import Product, finish, prefetch, tile_lines
from engine.kernels.cuda.panels import (
    PANEL,
    add_panel,
    fitting_stages,
    layout_of,
    load_panel,
    most_rows,
    slice_width,
    widen,
)
from engine.kernels.interface.weights import Matrix

MAX_FUSED_ROWS = 256  # about where widening first pays, by an H100's bandwidth and FLOP/s
_MAX_SPLITS = 16
_CHUNK = 256
_WIDENED_LINES = 64
_AHEAD = tl.constexpr(4)  # panels that are prefetched


class TileShape(NamedTuple):
    rows: int
    columns: int  # of a gated matrix, half are gates
    warps: int
    stages: int
    splits: int = 1


@cache
def shape_for(gpu: Gpu, rows: int, columns: int, inputs: int, deterministic: bool) -> TileShape:
    """Follows the tiles of INT4 experts, which hide the widening behind other programs' loads."""
    height = min(rows, most_rows(gpu))
    wanted = gpu.multiprocessors * (4 if height <= 32 else 2)
    # A split must read more bytes of weights than it writes of sums.
    most = 1 if deterministic else max(1, min(inputs // max(512, 8 * rows), _MAX_SPLITS))

    def tiles(width: int) -> int:
        return cdiv(rows, height) * max(cdiv(columns, width), 1)

    width = 128 if tiles(128) * most >= wanted else 64
    splits = min(cdiv(wanted, tiles(width)), most)
    is_alone = tiles(width) * splits <= gpu.multiprocessors  # so only its own loads hide latency
    stages = 3 if height > 32 else 6 if is_alone else 4
    return TileShape(height, width, 8 if height == width == 128 else 4, stages, splits)


def prefers_widened(gpu: Gpu, rows: int, product: Product) -> bool:
    size = product.lines * product.matrix.inputs * product.matrix.dtype.itemsize
    return rows > MAX_FUSED_ROWS and size <= gpu.workspace_bytes


def multiply(gpu: Gpu, x: Tensor, product: Product, scale: float, *, deterministic: bool) -> Tensor:
    matrix, rows, out = product.matrix, len(x), product.output_for(x)
    stacked, panels = matrix.stacked, cdiv(matrix.inputs, PANEL.value)
    bucket = min(padded(rows, 16), 1024)
    shape = shape_for(gpu, bucket, product.lines, matrix.inputs, deterministic)
    if x.itemsize == 4:  # no tensor cores, so large tiles only compile slowly
        shape = TileShape(16, 32, 4, 2, shape.splits)
    each = max(cdiv(panels, shape.splits), 1)
    splits, lines = cdiv(panels, each), product.lines // stacked
    partials = (
        x.new_empty(splits, rows * stacked, lines, dtype=torch.float32) if splits > 1 else None
    )
    operands = matrix.data, matrix.bias, product.residual, out, matrix.row_scales
    sizes = {"STACKED": stacked, "OUTPUTS": matrix.outputs, "GATED": product.is_gated}
    gpu.launch(
        _scaled_matmul,
        (cdiv(rows, shape.rows) * cdiv(lines, shape.columns), stacked, max(splits, 1)),
        x, operands, matrix.scales, partials, rows, float(scale),
        INPUTS=matrix.inputs, **sizes, **layout_of(gpu, matrix),
        ROWS=shape.rows, COLUMNS=shape.columns, PANELS_EACH=each,
        STAGES=min(shape.stages, fitting_stages(gpu, matrix, shape.rows, shape.columns)),
        num_warps=shape.warps,
    )  # fmt: skip
    if partials is not None:
        gpu.launch(
            _sum_splits, (rows, stacked, cdiv(lines, _CHUNK)),
            partials, operands, float(scale), **sizes, SPLITS=splits, CHUNK=_CHUNK,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _scaled_matmul(
    x, operands, scales, partials, rows, scale,
    INPUTS: tl.constexpr, STACKED: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, FIELDS: tl.constexpr, PTX: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PANELS_EACH: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Programs that share weights run together, so that all but one find them in the L2 cache."""
    stored: tl.constexpr = OUTPUTS * (1 + GATED)
    panels: tl.constexpr = (INPUTS + PANEL - 1) // PANEL
    row_tiles = tl.cdiv(rows, ROWS)
    tile, row = (
        tl.program_id(0) // row_tiles,
        tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS),
    )
    is_live, row = row < rows, row.to(tl.int64) * STACKED + tl.program_id(1)
    lines = tile_lines(tile, OUTPUTS, GATED, COLUMNS)
    base, first = tl.program_id(1).to(tl.int64) * panels, tl.program_id(2) * PANELS_EACH
    if PDL and panels:
        ahead = base + (first + tl.arange(0, _AHEAD)[None, :]) % panels
        prefetch(operands[0] + (ahead * stored + lines[:, None]) * slice_width(FORMAT))
    pdl_wait(PDL)
    x += row[None, :] * INPUTS
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for index in tl.range(first, tl.minimum(first + PANELS_EACH, panels), num_stages=STAGES):
        sums = add_panel(
            sums, x, is_live[None, :], operands[0], scales, (base + index) * stored, lines,
            index * PANEL, INPUTS, FORMAT, GROUP, FIELDS, PTX,
        )  # fmt: skip
    row, is_live = row[:, None], is_live[:, None]
    if partials is None:
        finish(sums.T, operands, row, is_live, tile, scale, OUTPUTS, GATED, STACKED)
    else:
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        partials += (tl.program_id(2) * rows * STACKED + row) * stored + columns
        tl.store(partials, sums.T, is_live & (columns < stored))


@triton.jit
def _sum_splits(
    partials, operands, scale, STACKED: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    SPLITS: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    stored: tl.constexpr = OUTPUTS * (1 + GATED)
    row, tile = tl.program_id(0).to(tl.int64) * STACKED + tl.program_id(1), tl.program_id(2)
    columns = tile * CHUNK + tl.arange(0, CHUNK)[None, :]
    sums = tl.zeros([1, CHUNK], tl.float32)
    for split in tl.static_range(SPLITS):
        own = (split * tl.num_programs(0) * STACKED + row) * stored
        sums += tl.load(partials + own + columns, columns < stored, 0)
    finish(sums, operands, row, True, tile, scale, OUTPUTS, GATED, STACKED)


def widened(gpu: Gpu, matrix: Matrix, *, keeps_row_scales: bool = False) -> Matrix:
    """With `keeps_row_scales`, the weights are those that `multiply` gives to the tensor cores."""
    lines, panels = matrix.data.shape[1], cdiv(matrix.inputs, PANEL.value)
    out = matrix.data.new_empty(matrix.stacked * lines, matrix.inputs, dtype=matrix.dtype)
    applied, kept = (None, matrix.row_scales) if keeps_row_scales else (matrix.row_scales, None)
    gpu.launch(
        _widen, (cdiv(lines, _WIDENED_LINES), panels, matrix.stacked),
        matrix.data, matrix.scales, applied, out,
        INPUTS=matrix.inputs, STORED=lines, LINES=_WIDENED_LINES, **layout_of(gpu, matrix),
    )  # fmt: skip
    return matrix._replace(data=out, scales=None, row_scales=kept, format=None, group=0)


@triton.jit
def _widen(
    weights, scales, row_scales, out, INPUTS: tl.constexpr, STORED: tl.constexpr,
    LINES: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, FIELDS: tl.constexpr,
    PTX: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    lines, matrix = tl.program_id(0) * LINES + tl.arange(0, LINES), tl.program_id(2).to(tl.int64)
    exists, lines = (lines < STORED)[:, None], lines % STORED
    panel = (matrix * tl.num_programs(1) + tl.program_id(1)) * STORED
    words, fields = load_panel(weights, scales, panel, lines, out.dtype.element_ty, FORMAT, FIELDS)
    pdl_wait(PDL)  # the previous kernel may still be using the memory of `out`
    lines = matrix * STORED + lines[:, None]
    width: tl.constexpr = words.shape[1]
    for index in tl.static_range(PANEL // width):
        values = widen(words, fields, index, FORMAT, GROUP, PTX)
        if row_scales is not None:
            values = values.to(tl.float32) * tl.load(row_scales + lines)
        columns = tl.program_id(1) * PANEL + index * width + tl.arange(0, width)[None, :]
        tl.store(out + lines * INPUTS + columns, values, exists & (columns < INPUTS))
