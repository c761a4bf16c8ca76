"""Kernels that treat each row by itself. All compute in float32, whatever they read and write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.launch import Gpu, count_of, padded, take_turn
from engine.kernels.interface import Matrix, Norm, Rope

_STRETCH = 1024


def embed(gpu: Gpu, table: Matrix, tokens: Tensor, features: Tensor | None, scale: float) -> Tensor:
    out = table.data.new_empty(len(tokens), table.inputs)
    grid = len(tokens), count_of(table.inputs, _STRETCH)
    # With a stand-in for the features, the first image does not wait for a compiler.
    images = (out, 0) if features is None else (features, len(features))
    own = table.first, table.outputs
    gpu.launch(
        _embed, grid, table.data, tokens, out, *images, *own, float(scale), table.inputs, _STRETCH
    )
    return out


@triton.jit(do_not_specialize=["feature_rows"])
def _embed(
    table, tokens, out, features, feature_rows, first, count, scale,
    WIDTH: tl.constexpr, STRETCH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    take_turn(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    inside = columns < WIDTH
    token = tl.load(tokens + row).to(tl.int64)
    is_text = (token >= first) & (token < first + count)
    is_image = (token < 0) & (-token <= feature_rows)
    text = tl.load(table + (token - first) * WIDTH + columns, inside & is_text, 0)
    image = tl.load(features + (-1 - token) * WIDTH + columns, inside & is_image, 0)
    tl.store(out + row * WIDTH + columns, text.to(tl.float32) * scale + image, inside)


def rotations(gpu: Gpu, rope: Rope, positions: Tensor) -> Tensor:
    pairs = len(rope.frequencies)
    out = positions.new_empty(len(positions), 2 * pairs, dtype=torch.float32)
    arguments = rope.frequencies, positions, out, float(rope.scale), pairs, padded(pairs)
    gpu.launch(_rotations, (len(positions),), *arguments, num_warps=1)
    return out


@triton.jit
def _rotations(
    frequencies, positions, out, scale,
    PAIRS: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    take_turn(EARLY)
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = pairs < PAIRS
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pairs, inside, 0)
    tl.store(out + 2 * row * PAIRS + pairs, tl.cos(angles) * scale, inside)
    tl.store(out + (2 * row + 1) * PAIRS + pairs, tl.sin(angles) * scale, inside)


def rms_norm(gpu: Gpu, x: Tensor, norm: Norm) -> Tensor:
    out, (rows, width) = torch.empty_like(x), x.shape
    warps = min(max(padded(width) // 512, 1), 16)
    arguments = x, norm.weight, out, norm.epsilon, width, padded(width)
    gpu.launch(_rms_norm, (rows,), *arguments, num_warps=warps)
    return out


@triton.jit
def _rms_norm(
    x, weight, out, epsilon, WIDTH: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr
):
    take_turn(EARLY)
    columns = tl.arange(0, PADDED)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = tl.load(x + places, inside, 0).to(tl.float32)
    weights = tl.load(weight + columns, inside, 0)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    tl.store(out + places, values * scale * weights, inside)


def gate(gpu: Gpu, gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    gpu.launch(_gate, (rows, count_of(width, _STRETCH)), gate_up, out, width, _STRETCH)
    return out


@triton.jit
def _gate(gate_up, out, WIDTH: tl.constexpr, STRETCH: tl.constexpr, EARLY: tl.constexpr):
    take_turn(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    inside = columns < WIDTH
    gates = tl.load(gate_up + 2 * row * WIDTH + columns, inside, 0).to(tl.float32)
    ups = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gates * tl.sigmoid(gates) * ups, inside)
