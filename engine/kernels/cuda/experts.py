"""Grouped products: each tile of rows meets the matrix of the expert that they chose.

Weights are the products' left side. So a few rows waste little of the matrix units, and INT4
weights go from the registers in which they are widened straight into them.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda import int4
from engine.kernels.cuda.int4 import GROUP, GROUPS, panel_scales, widen
from engine.kernels.cuda.launch import Gpu, count_of, padded, take_turn
from engine.kernels.cuda.routing import TILE_FIELDS, Grouped, group
from engine.kernels.interface import Matrix

_STRETCH = 1024


class Shape(NamedTuple):
    rows: int
    outputs: int  # of a gated product, half are gates
    inputs: int  # in one turn of the loop
    warps: int
    stages: int


def shape_for(gpu: Gpu, rows_each: float, matrix: Matrix) -> Shape:
    """Tuned on Hopper. Tiles have room for more than the average, since choices are uneven."""
    rows, is_packed = padded(int(1.5 * rows_each), 16), matrix.scales is not None
    if matrix.dtype.itemsize == 4:
        return Shape(16, 32, int4.PANEL if is_packed else 32, 4, 2)
    if rows <= 32:
        return Shape(rows, 128, int4.PANEL, 4, 4) if is_packed else Shape(rows, 64, 128, 4, 4)
    inputs, stages = int4.PANEL if is_packed else 64, 3 if gpu.shared_bytes > 160 << 10 else 2
    if rows_each < 256:
        return Shape(64, 128, inputs, 4, stages)
    return Shape(128, 256, inputs, 8, stages)


def mix(
    gpu: Gpu,
    x: Tensor,
    routes: Tensor,
    gate_up: Matrix,
    down: Matrix,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    (rows, width), chosen = x.shape, routes.shape[1] // 2
    shape = shape_for(gpu, rows * chosen / (gate_up.among or gate_up.stacked), gate_up)
    grouped = group(gpu, routes, gate_up, shape.rows)
    inner, results = (x.new_empty(rows * chosen, m.outputs) for m in (gate_up, down))
    _multiply(gpu, x, gate_up, inner, grouped, shape, chosen, gated=True)
    _multiply(gpu, inner, down, results, grouped, shape, 1, gated=False)
    out = x.new_empty(rows, width)
    gpu.launch(
        _sum, (rows, count_of(width, _STRETCH)), results, routes, residual, out,
        float(scale), down.first, down.stacked, chosen, width, _STRETCH,
    )  # fmt: skip
    return out


def _multiply(
    gpu: Gpu,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    grouped: Grouped,
    shape: Shape,
    repeats: int,
    *,
    gated: bool,
) -> None:
    """Choice i reads row i // `repeats` of `x`, and writes row i of `out`."""
    gpu.launch(
        _products, (count_of(matrix.outputs, shape.outputs >> gated) * len(grouped.tiles),),
        x, matrix.data, matrix.scales, *grouped, out,
        INPUTS=matrix.inputs, OUTPUTS=matrix.outputs, REPEATS=repeats, GATED=gated,
        ROWS=shape.rows, HEIGHT=shape.outputs, STEP=shape.inputs, STAGES=shape.stages,
        PTX=gpu.capability > 0, num_warps=shape.warps,
    )  # fmt: skip


@triton.jit
def _products(
    x, weights, scales, order, tiles, out,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, REPEATS: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, HEIGHT: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
    PTX: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    take_turn(EARLY)
    own: tl.constexpr = HEIGHT // 2 if GATED else HEIGHT
    stored: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    stretches: tl.constexpr = (OUTPUTS + own - 1) // own
    tile = tiles + tl.program_id(0) // stretches * TILE_FIELDS
    expert, first, count = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    if count == 0:
        return
    is_live = (tl.arange(0, ROWS) < count)[None, :]
    choices = tl.load(order + first + tl.arange(0, ROWS)[None, :], is_live, 0).to(tl.int64)
    x += choices // REPEATS * INPUTS
    # A gated tile is some gates, then the rows that they gate. Past the edge it starts over.
    origin, lines = tl.program_id(0) % stretches * own, tl.arange(0, HEIGHT)
    lines = (origin + lines % own) % OUTPUTS + lines // own * OUTPUTS

    sums = tl.zeros([HEIGHT, ROWS], tl.float32)
    turns: tl.constexpr = (INPUTS + STEP - 1) // STEP
    if scales is None:
        steps = tl.arange(0, STEP)
        weights += (expert * stored + lines[:, None]) * INPUTS + steps[None, :]
        for turn in tl.range(turns, num_stages=STAGES):
            exists = _exist(turn * STEP + steps, INPUTS, STEP)
            left = tl.load(weights + turn * STEP, exists[None, :], 0)
            right = tl.load(x + turn * STEP + steps[:, None], is_live & exists[:, None], 0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
    else:
        steps = tl.arange(0, GROUP)
        for turn in tl.range(turns, num_stages=STAGES):
            panel = (expert * turns + turn) * stored
            words = tl.load(weights + (panel + lines[:, None]) * GROUP + steps[None, :])
            factors = panel_scales(scales, panel + lines)
            for index in tl.static_range(GROUPS):
                columns = turn * STEP + index * GROUP + steps[:, None]
                right = tl.load(x + columns, is_live & _exist(columns, INPUTS, STEP), 0)
                left = widen(words, factors[index], index, PTX)
                sums = tl.dot(left, right, sums, input_precision="ieee")

    if GATED:
        gates, ups = tl.split(tl.permute(tl.reshape(sums, [2, own, ROWS]), [1, 2, 0]))
        sums = gates * tl.sigmoid(gates) * ups
    outputs = origin + tl.arange(0, own)[:, None]
    tl.store(out + choices * OUTPUTS + outputs, sums, is_live & (outputs < OUTPUTS))


@triton.jit
def _exist(columns, INPUTS: tl.constexpr, STEP: tl.constexpr):
    return columns < INPUTS if INPUTS % STEP else tl.full(columns.shape, True, tl.int1)


@triton.jit(do_not_specialize=["first"])
def _sum(
    results, routes, residual, out, scale, first, count,
    CHOSEN: tl.constexpr, WIDTH: tl.constexpr, STRETCH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    take_turn(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    inside, total = columns < WIDTH, tl.zeros([STRETCH], tl.float32)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + columns, inside, 0)
    for slot in tl.static_range(CHOSEN):
        route = routes + row * 2 * CHOSEN + slot
        expert, weight = tl.load(route).to(tl.int32), tl.load(route + CHOSEN)
        is_held = (expert >= first) & (expert < first + count)
        result = tl.load(results + (row * CHOSEN + slot) * WIDTH + columns, inside & is_held, 0)
        total += result.to(tl.float32) * (weight * scale)
    tl.store(out + row * WIDTH + columns, total, inside)
