"""Kernels that treat each token independently. All compute in float32, whatever the dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.launch import Gpu, cdiv, padded, pdl_wait
from engine.kernels.interface.base import Norm, Rope
from engine.kernels.interface.weights import Matrix

_CHUNK = 1024


def embed(gpu: Gpu, vocab: Matrix, tokens: Tensor, features: Tensor | None, scale: float) -> Tensor:
    out = vocab.data.new_empty(len(tokens), vocab.inputs)
    grid = len(tokens), cdiv(vocab.inputs, _CHUNK)
    # Passing `out` as dummy features avoids compiling a second kernel at the first image.
    images = (out, 0) if features is None else (features, len(features))
    shard = vocab.first, vocab.outputs
    gpu.launch(
        _embed, grid, vocab.data, tokens, out, *images, *shard, float(scale), vocab.inputs, _CHUNK
    )
    return out


@triton.jit(do_not_specialize=["feature_rows"])
def _embed(
    vocab, tokens, out, features, feature_rows, first, count, scale,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = columns < WIDTH
    token = tl.load(tokens + row).to(tl.int64)
    is_text = (token >= first) & (token < first + count)
    is_image = (token < 0) & (-token <= feature_rows)
    text = tl.load(vocab + (token - first) * WIDTH + columns, inside & is_text, 0)
    image = tl.load(features + (-1 - token) * WIDTH + columns, inside & is_image, 0)
    tl.store(out + row * WIDTH + columns, text.to(tl.float32) * scale + image, inside)


def rope_cos_sin(gpu: Gpu, rope: Rope, positions: Tensor) -> Tensor:
    pairs = len(rope.frequencies)
    out = positions.new_empty(len(positions), 2 * pairs, dtype=torch.float32)
    arguments = rope.frequencies, positions, out, float(rope.scale), pairs, padded(pairs)
    gpu.launch(_rope_cos_sin, (len(positions),), *arguments, num_warps=1)
    return out


@triton.jit
def _rope_cos_sin(
    frequencies, positions, out, scale,
    PAIRS: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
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
    x, weight, out, epsilon, WIDTH: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr
):
    pdl_wait(PDL)
    columns = tl.arange(0, PADDED)
    offsets, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = tl.load(x + offsets, inside, 0).to(tl.float32)
    weights = tl.load(weight + columns, inside, 0)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    tl.store(out + offsets, values * scale * weights, inside)


def silu_and_mul(gpu: Gpu, gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    gpu.launch(_silu_and_mul, (rows, cdiv(width, _CHUNK)), gate_up, out, width, _CHUNK)
    return out


@triton.jit
def _silu_and_mul(gate_up, out, WIDTH: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    inside = columns < WIDTH
    gates = tl.load(gate_up + 2 * row * WIDTH + columns, inside, 0).to(tl.float32)
    ups = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gates * tl.sigmoid(gates) * ups, inside)
