"""The MoE experts as a grouped GEMM: each tile of tokens is multiplied by its expert's matrix.

Weights are the matmul's left operand. A tile of few tokens then wastes little of the tensor cores,
and `Scaled` weights go to them straight from the registers in which they are widened.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.models.moe import ClampedSwiglu
from engine.kernels.cuda.launch import Gpu, cdiv, padded, pdl_wait
from engine.kernels.cuda.matmul import exist, with_bias
from engine.kernels.cuda.panels import PANEL, add_panel, fitting_stages, layout_of, most_rows
from engine.kernels.cuda.routing import TILE_FIELDS, Grouped, group_by_expert
from engine.kernels.interface.matmul import Experts
from engine.kernels.interface.weights import Matrix

_CHUNK = 1024


class TileShape(NamedTuple):
    rows: int
    outputs: int  # in the gate/up matmul, half of them are gates
    inputs: int  # per loop iteration
    warps: int
    stages: int


def shape_for(gpu: Gpu, rows_per_expert: float, matrix: Matrix, max_rows: int) -> TileShape:
    """Tuned on Hopper. Tiles hold more tokens than an average expert's, since routing is uneven."""
    rows, is_scaled = padded(int(1.5 * rows_per_expert), 16), matrix.format is not None
    if matrix.dtype.itemsize == 4:
        return TileShape(16, 32, PANEL.value if is_scaled else 32, 4, 2)
    if rows <= 32:
        return TileShape(rows, 128 if is_scaled else 64, PANEL.value, 4, 4)
    inputs, stages = PANEL.value if is_scaled else 64, 3 if gpu.shared_bytes > 160 << 10 else 2
    if rows_per_expert < 256 or max_rows < 128:
        return TileShape(64, 128, inputs, 4, stages)
    return TileShape(128, 256, inputs, 8, stages)


def fused_moe(
    gpu: Gpu, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None, scale: float
) -> Tensor:
    (rows, width), top_k, (gate_up, down, swiglu) = x.shape, routes.shape[1] // 2, experts
    total, choices = gate_up.total_experts or gate_up.stacked, rows * top_k
    # The two projections may differ in format, but they share the tiles of tokens.
    max_rows = most_rows(gpu) if gate_up.format or down.format else 128
    shape, second = (shape_for(gpu, choices / total, m, max_rows) for m in (gate_up, down))
    # So few tokens seldom share an expert, and grouping them would take two more launches.
    is_sparse = rows == 1 or 4 * choices <= total
    grouped = None if is_sparse else group_by_expert(gpu, routes, gate_up, shape.rows)
    # One token's experts are so few that tiles of the usual height would leave most SMs idle.
    first = shape._replace(outputs=32) if rows == 1 else shape
    inner, results = (x.new_empty(choices, m.outputs) for m in (gate_up, down))
    _multiply(gpu, x, gate_up, inner, routes, grouped, first, gated=True, swiglu=swiglu)
    _multiply(gpu, inner, down, results, routes, grouped, second, gated=False)
    out = x.new_empty(rows, width)
    gpu.launch(
        _sum_experts, (rows, cdiv(width, _CHUNK)), results, routes, residual, out,
        float(scale), down.first, down.stacked, top_k, width, _CHUNK,
    )  # fmt: skip
    return out


def _multiply(
    gpu: Gpu,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    routes: Tensor,
    grouped: Grouped | None,
    shape: TileShape,
    *,
    gated: bool,
    swiglu: ClampedSwiglu | None = None,
) -> None:
    """Choice i writes row i of `out`. It reads its token's row of `x` if gated, or else row i."""
    tiles, stages = len(grouped.tiles if grouped else out), shape.stages
    if matrix.format:
        stages = min(stages, fitting_stages(gpu, matrix, shape.rows, shape.outputs))
    gpu.launch(
        _grouped_gemm, (cdiv(matrix.outputs, shape.outputs >> gated) * tiles,),
        x, matrix.data, matrix.scales, matrix.row_scales, matrix.bias,
        routes, *grouped or (None, None), out, matrix.first, matrix.stacked,
        INPUTS=matrix.inputs, OUTPUTS=matrix.outputs, TOP_K=routes.shape[1] // 2, GATED=gated,
        ROWS=shape.rows, HEIGHT=shape.outputs, STEP=shape.inputs, STAGES=stages,
        ALPHA=swiglu and swiglu.alpha, LIMIT=swiglu and swiglu.limit,
        **layout_of(gpu, matrix), num_warps=shape.warps,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_expert"])
def _grouped_gemm(
    x, weights, scales, row_scales, bias, routes, order, tiles, out, first_expert, experts,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TOP_K: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, HEIGHT: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
    ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, FIELDS: tl.constexpr, PTX: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Without `tiles`, each choice is a tile of its own."""
    pdl_wait(PDL)
    span: tl.constexpr = HEIGHT // 2 if GATED else HEIGHT
    stored: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    n_tiles: tl.constexpr = (OUTPUTS + span - 1) // span
    tile = tl.program_id(0) // n_tiles
    if tiles is None:
        expert = tl.load(routes + tile // TOP_K * TOP_K + tile).to(tl.int64) - first_expert
        first, count = tile, ((expert >= 0) & (expert < experts)).to(tl.int32)
    else:
        entry = tiles + tile * TILE_FIELDS
        expert, first, count = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    if count == 0:
        return
    choices, is_live = first + tl.arange(0, ROWS)[None, :], (tl.arange(0, ROWS) < count)[None, :]
    if order is not None:
        choices = tl.load(order + choices, is_live, 0)
    choices = choices.to(tl.int64)
    x += (choices // TOP_K if GATED else choices) * INPUTS
    # A gated tile is gate rows, then the matching up rows. Rows past the edge wrap around.
    origin, lines = tl.program_id(0) % n_tiles * span, tl.arange(0, HEIGHT)
    lines = (origin + lines % span) % OUTPUTS + lines // span * OUTPUTS

    sums = tl.zeros([HEIGHT, ROWS], tl.float32)
    k_tiles: tl.constexpr = (INPUTS + STEP - 1) // STEP
    if scales is None:
        steps = tl.arange(0, STEP)
        weights += (expert * stored + lines[:, None]) * INPUTS + steps[None, :]
        for k_tile in tl.range(k_tiles, num_stages=STAGES):
            exists = exist(k_tile * STEP + steps, INPUTS, STEP)
            left = tl.load(weights + k_tile * STEP, exists[None, :], 0)
            right = tl.load(x + k_tile * STEP + steps[:, None], is_live & exists[:, None], 0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
    else:
        for k_tile in tl.range(k_tiles, num_stages=STAGES):
            sums = add_panel(
                sums, x, is_live, weights, scales, (expert * k_tiles + k_tile) * stored, lines,
                k_tile * STEP, INPUTS, FORMAT, GROUP, FIELDS, PTX,
            )  # fmt: skip

    sums = with_bias(sums, row_scales, bias, expert * stored + lines[:, None])
    if GATED:
        gates, ups = tl.split(tl.permute(tl.reshape(sums, [2, span, ROWS]), [1, 2, 0]))
        if LIMIT is None:
            sums = gates * tl.sigmoid(gates) * ups
        else:
            gates, ups = tl.minimum(gates, LIMIT), tl.clamp(ups, -LIMIT, LIMIT)
            sums = gates * tl.sigmoid(ALPHA * gates) * (ups + 1)
    outputs = origin + tl.arange(0, span)[:, None]
    tl.store(out + choices * OUTPUTS + outputs, sums, is_live & (outputs < OUTPUTS))


@triton.jit(do_not_specialize=["first"])
def _sum_experts(
    results, routes, residual, out, scale, first, count,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside, total = columns < WIDTH, tl.zeros([CHUNK], tl.float32)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + columns, inside, 0)
    for slot in tl.static_range(TOP_K):
        route = routes + row * 2 * TOP_K + slot
        expert, weight = tl.load(route).to(tl.int32), tl.load(route + TOP_K)
        is_local = (expert >= first) & (expert < first + count)
        result = tl.load(results + (row * TOP_K + slot) * WIDTH + columns, inside & is_local, 0)
        total += result.to(tl.float32) * (weight * scale)
    tl.store(out + row * WIDTH + columns, total, inside)
