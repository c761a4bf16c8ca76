"""Sliding windows, sinks and partial RoPE in the C kernels."""

import random

import pytest
import torch

from baton.blocks import UNSETTLED_TOKENS
from bench.gpu.windows import CASES
from engine.kernels.batch import Batch
from engine.kernels.comparison import TOLERANCES, Side, error_of
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.cpu.library import runnable_variants
from engine.kernels.interface.attention import Heads
from engine.kernels.interface.base import Rope
from engine.kernels.reference import ReferenceKernels
from engine.kernels.window_cases import ring_shape

VARIANTS = pytest.mark.parametrize("variant", runnable_variants(), ids=lambda path: path.stem)
# The CPU has no FP8, and orders a page otherwise than a case's cached prefix is written.
NAMES = [name for name, case in CASES.items() if not getattr(case, "prefix", 0)]
ROPE = Rope(torch.linspace(1, 0.01, 8), 1)


@VARIANTS
@pytest.mark.parametrize("name", NAMES)
def test_kernels_match_the_reference(variant, name):
    assert error_of(CASES[name], CpuKernels(2, variant)) <= TOLERANCES[torch.float32]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_ring_of_16_bits_matches_the_reference(dtype):
    sides = (Side(ops, dtype, torch.device("cpu")) for ops in (CpuKernels(2), ReferenceKernels()))
    for ours, theirs in zip(*map(CASES["a window"], sides), strict=True):
        assert ((ours - theirs).norm(dim=2) / theirs.norm(dim=2)).max() <= TOLERANCES[dtype]


def step(ops, heads, rings, spans):
    """`spans` has each sequence's slot, start and rows of QKV."""
    batch = Batch.of(([0] * len(qkv), start, [0] * 64) for _, start, qkv in spans)
    for index, (slot, *_) in enumerate(spans):
        batch.slots[index] = slot
    qkv = torch.cat([qkv for *_, qkv in spans])
    out = ops.attend_window(qkv, ops.rope_cos_sin(ROPE, batch), heads, rings, batch)
    return out.split([len(qkv) for *_, qkv in spans])


@VARIANTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("window", [5, 32, 300])
def test_bits_do_not_depend_on_chunks_neighbours_or_rejected_tokens(variant, dtype, window):
    torch.manual_seed(0)
    draw, heads = random.Random(window), Heads(6, 2, 16, 0.4, window=window, sinks=torch.randn(6))
    rings = torch.full((4, 2, *ring_shape(heads)), torch.nan, dtype=dtype)
    qkv = torch.randn(700, 160)
    (straight,) = step(CpuKernels(1, variant), heads, rings, [(1, 0, qkv)])
    ops, start = CpuKernels(3, variant), 0
    while start < len(qkv):
        kept = qkv[start : start + draw.choice([1, 1, 2, 16, 17, 18, 33, 90])]
        rejected = torch.randn(draw.choice([0, 0, 3, UNSETTLED_TOKENS]), 160)
        neighbour = 3, 0, torch.randn(draw.randint(1, 40), 160)
        _, out = step(ops, heads, rings, [neighbour, (2, start, torch.cat([kept, rejected]))])
        assert torch.equal(out[: len(kept)], straight[start : start + len(kept)])
        start += len(kept)


def test_dummy_steps_may_share_slot_0_at_any_position():
    heads = Heads(6, 2, 16, 0.4, window=32)
    rings = torch.zeros(2, 2, *ring_shape(heads))
    spans = [(0, start, torch.randn(count, 160)) for start, count in ((900, 70), (5, 1), (333, 18))]
    assert torch.cat(step(CpuKernels(3), heads, rings, spans)).isfinite().all()
    assert not rings[1].any()


@pytest.mark.parametrize(("sink", "expected"), [(-1e4, 1.0), (0.0, 0.5), (1e4, 0.0)])
def test_a_sink_takes_its_share_of_the_weight_however_large(sink, expected):
    heads = Heads(1, 1, 16, 1.0, window=4, sinks=torch.tensor([sink]))
    qkv = torch.cat([torch.zeros(1, 32), torch.ones(1, 16)], dim=1)
    for ops in (CpuKernels(1), ReferenceKernels()):
        (out,) = step(ops, heads, torch.zeros(1, 1, *ring_shape(heads)), [(0, 0, qkv)])
        assert torch.allclose(out, torch.tensor(expected))
