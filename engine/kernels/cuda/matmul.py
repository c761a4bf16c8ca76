"""Dense matmuls, with the bias, residual or SiLU gate fused in, and two matrices in one launch.

K is never split, so each output is one chain of sums on the tensor cores, and its bits do not
depend on the batch or the tile. The exception is `rows == 1`, a tile for a single token that uses
no tensor cores. A program asks for its first weights before it waits for the previous kernel.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engine.kernels.cuda.launch import Gpu, cdiv, padded, pdl_wait
from engine.kernels.interface.weights import Matrix

_BAND = tl.constexpr(16)  # row tiles that run together, so that their inputs stay in the L2 cache


class Product(NamedTuple):
    """One matrix, and what to do with its result."""

    matrix: Matrix
    residual: Tensor | None = None
    dtype: torch.dtype | None = None  # of the result, if it is not the input's

    @property
    def lines(self) -> int:
        """The rows of weights, in all matrices of a stack."""
        matrix = self.matrix
        return matrix.stacked * matrix.data.shape[1] if matrix.format else len(matrix.data)

    @property
    def is_gated(self) -> bool:
        return self.lines > self.matrix.stacked * self.matrix.outputs

    def output_for(self, x: Tensor) -> Tensor:
        if self.residual is not None:
            return self.residual
        return x.new_empty(len(x), self.matrix.stacked * self.matrix.outputs, dtype=self.dtype)


class TileShape(NamedTuple):
    rows: int
    columns: int  # of a gated matrix, half are gates
    inputs: int  # per loop iteration
    warps: int
    stages: int
    ahead: int = 0  # how many inputs' weights are prefetched
    tma: bool = False


@cache
def shape_for(gpu: Gpu, rows: int, columns: int, inputs: int, deterministic: bool) -> TileShape:
    """Tuned on Hopper. `columns` counts those of all matrices in the launch."""
    if rows == 1 and not deterministic:
        step = min(padded(inputs), 8192)
        return TileShape(1, min(max(16_384 // step, 2), 64), step, 4, 1)
    if rows <= 16:
        shape = (
            TileShape(16, 16, 512, 4, 4, 1024)
            if columns < 6000
            else TileShape(16, 64, 128, 4, 4, 1024)
        )
    elif rows <= 128:
        shape = (
            TileShape(64, 32, 128, 4, 6, 1024)
            if columns < 6000
            else TileShape(64, 64, 128, 4, 4, 1024)
        )
    elif rows <= 512 or gpu.capability < 90:
        shape = TileShape(128, 128, 64, 8, 3)
    else:
        shape = TileShape(128, 256, 64, 8, 4, tma=True)
    step = min(shape.inputs, padded(inputs, 16))
    fitting = gpu.shared_bytes // (2 * step * (shape.rows + shape.columns))
    return shape._replace(inputs=step, stages=min(shape.stages, fitting))


def multiply(
    gpu: Gpu, x: Tensor, products: Sequence[Product], scale: float, *, deterministic: bool
) -> list[Tensor]:
    """Takes one product, or two that are not stacked."""
    rows, inputs, stacked = len(x), products[0].matrix.inputs, products[0].matrix.stacked
    columns = sum(product.lines for product in products)
    shape = shape_for(gpu, min(padded(rows), 1024), columns, inputs, deterministic)
    if x.itemsize == 4 and shape.rows > 1:  # no tensor cores, so large tiles only compile slowly
        shape = TileShape(16, 32, 32, 4, 2)
    has_tma = shape.tma and stacked == 1 and inputs % 64 == 0 and inputs * columns > 0
    if has_tma and len(products) > 1:  # matmuls this large gain nothing from sharing a launch
        return [multiply(gpu, x, [own], scale, deterministic=deterministic)[0] for own in products]
    outs, operands, sizes = [], [], []
    for product in products:
        matrix, out = product.matrix, product.output_for(x)
        outs.append(out)
        weights = _descriptor(product, shape) if has_tma else matrix.data
        operands.append((weights, matrix.bias, product.residual, out, matrix.row_scales))
        sizes.append((matrix.outputs, product.is_gated))
    tiles = sum(cdiv(outputs << gated, shape.columns) for outputs, gated in sizes)
    (outputs, gated), (other_outputs, other_gated) = sizes[0], sizes[-1]
    gpu.launch(
        _matmul, (cdiv(rows, shape.rows) * tiles, stacked),
        TensorDescriptor.from_tensor(x, [shape.rows, shape.inputs]) if has_tma else x,
        operands[0], operands[-1], rows, float(scale),
        INPUTS=inputs, STACKED=stacked, TILES=tiles, OUTPUTS=outputs, GATED=gated,
        OTHER_OUTPUTS=other_outputs, OTHER_GATED=other_gated,
        ROWS=shape.rows, COLUMNS=shape.columns, STEP=shape.inputs, AHEAD=shape.ahead,
        TMA=has_tma, num_warps=shape.warps, num_stages=shape.stages,
    )  # fmt: skip
    return outs


def _descriptor(product: Product, shape: TileShape) -> TensorDescriptor:
    """[outputs, gate|up, inputs], so that a tile has each gate beside its up row."""
    matrix, halves = product.matrix, 1 + product.is_gated
    weights = matrix.data.view(halves, matrix.outputs, matrix.inputs).transpose(0, 1)
    return TensorDescriptor.from_tensor(weights, [shape.columns // halves, halves, shape.inputs])


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x, operands, other_operands, rows, scale,
    INPUTS: tl.constexpr, STACKED: tl.constexpr, TILES: tl.constexpr,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    OTHER_OUTPUTS: tl.constexpr, OTHER_GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, AHEAD: tl.constexpr,
    TMA: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`operands` are as in `finish`. The other matrix has the last tiles."""
    band, within = tl.program_id(0) // (_BAND * TILES), tl.program_id(0) % (_BAND * TILES)
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * _BAND, _BAND)
    first_row, tile = (band * _BAND + within % height) * ROWS, within // height
    row = first_row + tl.arange(0, ROWS)[:, None]
    is_live, row = row < rows, row.to(tl.int64) * STACKED + tl.program_id(1)
    first_tiles: tl.constexpr = (OUTPUTS * (1 + GATED) + COLUMNS - 1) // COLUMNS
    other_tile = tile - first_tiles
    if TMA:
        pdl_wait(PDL)
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, STEP):
            right = operands[0].load([tile * (COLUMNS // (1 + GATED)), 0, start])
            sums = tl.dot(x.load([first_row, start]), right.reshape(COLUMNS, STEP).T, sums)
    else:
        weights, lines = operands[0], tile_lines(tile, OUTPUTS, GATED, COLUMNS)
        if first_tiles < TILES and other_tile >= 0:
            weights = other_operands[0]
            lines = tile_lines(other_tile, OTHER_OUTPUTS, OTHER_GATED, COLUMNS)
        weights += (tl.program_id(1) * OUTPUTS + lines).to(tl.int64)[:, None] * INPUTS
        if ROWS == 1:
            sums = _vector_product(x + row * INPUTS, weights, INPUTS, STEP, PDL)
        else:
            sums = _tile_product(x + row * INPUTS, weights, is_live, INPUTS, STEP, AHEAD, PDL)
    if first_tiles < TILES and other_tile >= 0:
        finish(sums, other_operands, row, is_live, other_tile, scale, OTHER_OUTPUTS, OTHER_GATED, 1)
    else:
        finish(sums, operands, row, is_live, tile, scale, OUTPUTS, GATED, STACKED)


@triton.jit
def tile_lines(tile, OUTPUTS: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile's rows of weights. Each gate is followed by its up row. Past the edge they wrap."""
    lines = tile * COLUMNS + tl.arange(0, COLUMNS)
    return lines // 2 % OUTPUTS + lines % 2 * OUTPUTS if GATED else lines % OUTPUTS


@triton.jit
def finish(
    sums, operands, row, is_live, tile, scale,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr, STACKED: tl.constexpr,
):  # fmt: skip
    """Stores a tile's results. `operands` are weights, bias, residual, output and row scales."""
    lines = tile_lines(tile, OUTPUTS, GATED, sums.shape[1])
    if STACKED > 1:
        lines += tl.program_id(1) * OUTPUTS
    sums = with_bias(sums, operands[4], operands[1], lines[None, :])
    if GATED:
        gates, ups = tl.split(tl.reshape(sums, [sums.shape[0], sums.shape[1] // 2, 2]))
        sums = gates * tl.sigmoid(gates) * ups
    columns = tile * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    offsets, inside = row * OUTPUTS + columns, is_live & (columns < OUTPUTS)
    if operands[2] is not None:
        sums = tl.fma(sums, scale, tl.load(operands[2] + offsets, inside, 0).to(tl.float32))
    else:
        sums *= scale
    tl.store(operands[3] + offsets, sums, inside)


@triton.jit
def with_bias(sums, row_scales, bias, lines):
    """An explicit FMA rounds alike in every kernel, whichever operations the compiler fuses."""
    if row_scales is not None:
        addend = 0.0 if bias is None else tl.load(bias + lines).to(tl.float32)
        sums = tl.fma(sums, tl.load(row_scales + lines), addend)
    elif bias is not None:
        sums += tl.load(bias + lines)
    return sums


@triton.jit
def _tile_product(
    x, weights, is_live,
    INPUTS: tl.constexpr, STEP: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    if PDL and AHEAD and INPUTS:
        prefetch(weights + tl.arange(0, AHEAD // 64)[None, :] * 64 % INPUTS)
    pdl_wait(PDL)
    sums = tl.zeros([x.shape[0], weights.shape[0]], tl.float32)
    for start in range(0, INPUTS, STEP):
        steps = start + tl.arange(0, STEP)[None, :]
        exists = exist(steps, INPUTS, STEP)
        left, right = tl.load(x + steps, is_live & exists, 0), tl.load(weights + steps, exists, 0)
        sums = tl.dot(left, right.T, sums, input_precision="ieee")
    return sums


@triton.jit
def _vector_product(x, weights, INPUTS: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr):
    steps = tl.arange(0, STEP)[None, :]
    right = tl.load(weights + steps, steps < INPUTS, 0)
    pdl_wait(PDL)
    sums = tl.sum(right.to(tl.float32) * tl.load(x + steps, steps < INPUTS, 0).to(tl.float32), 1)
    for start in tl.static_range(STEP, INPUTS, STEP):
        left = tl.load(x + start + steps, start + steps < INPUTS, 0)
        right = tl.load(weights + start + steps, start + steps < INPUTS, 0)
        sums += tl.sum(right.to(tl.float32) * left.to(tl.float32), 1)
    return sums[None, :]


@triton.jit
def prefetch(pointers):
    code: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def exist(columns, INPUTS: tl.constexpr, STEP: tl.constexpr):
    """A mask that costs nothing if the steps divide the inputs."""
    return columns < INPUTS if INPUTS % STEP else tl.full(columns.shape, True, tl.int1)
