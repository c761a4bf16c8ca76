"""Sliding windows, sinks, partial RoPE and output gates in the Triton kernels."""

import pytest
import torch

from bench.gpu.shapes import TINY_LLAMA, spec_of
from bench.gpu.windows import CASES, GPT_OSS, MISTRAL
from engine.kernels.batch import Batch
from engine.kernels.comparison import TOLERANCES, error_of
from engine.kernels.interface.attention import Heads
from engine.kernels.interface.base import Norm, Rope
from engine.kernels.reference import ReferenceKernels
from engine.kernels.window_cases import ring_shape
from engine.runner.model_runner import ModelRunner
from tests.support.compiling import CAPABILITIES, compiled_kernels

pytestmark = pytest.mark.cuda
WINDOWED = TINY_LLAMA | {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 8}


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_reference(interpreted, name):
    assert error_of(CASES[name], interpreted(torch.float16)) <= TOLERANCES[torch.float16]


def test_deterministic_attention_counts_a_sink_once(interpreted):
    kernels = interpreted(torch.float32, deterministic=True)
    assert error_of(CASES["sinks with a shared prefix"], kernels) <= TOLERANCES[torch.float32]


def test_deterministic_bits_do_not_depend_on_the_chunks(interpreted):
    torch.manual_seed(0)
    ops, rope = interpreted(torch.float16, deterministic=True), Rope(torch.rand(8), 1)
    heads, qkv = Heads(2, 1, 16, 0.4, window=20, sinks=torch.randn(2)), torch.randn(90, 64).half()

    def run(*counts):
        rings, start = torch.full((1, 1, *ring_shape(heads)), torch.nan).half(), 0
        for count in counts:
            batch = Batch.of([([0] * count, start, [0] * 6)])
            own, start = qkv[start : start + count], start + count
            yield ops.attend_window(own, ops.rope_cos_sin(rope, batch), heads, rings, batch)

    assert torch.equal(*run(90), torch.cat([*run(60, 9, 1, 20)]))


@pytest.mark.parametrize("full_layers", [0, 1])
def test_graphs_serve_a_model_with_windows(interpreted, full_layers):
    config = WINDOWED | {"num_hidden_layers": full_layers + 1, "max_window_layers": full_layers}
    runners = [
        ModelRunner(spec_of(config, "float32"), kernels)
        for kernels in (interpreted(torch.float32), ReferenceKernels())
    ]
    for runner in runners:
        runner.reserve(6, 24, state_slots=2)
        runner.pools.target["window"][1:] = torch.nan
    for spans in ([(18, 0), (2, 0)], [(1, 18), (2, 1)], [(1, 19)]):
        batch = Batch.of((range(n), start, [1 + i, 3 + i]) for i, (n, start) in enumerate(spans))
        for index in range(len(spans)):
            batch.slots[index] = 2 - index
        ours, theirs = (runner.compute(batch, [*range(batch.num_tokens)]) for runner in runners)
        assert torch.allclose(ours, theirs, atol=1e-4)


def launch_at_real_shapes(gpu):
    from engine.kernels.cuda.backend import CudaKernels

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    ops, norm = CudaKernels(torch.bfloat16, gpu), Norm(empty(256, dtype=torch.float32), 1e-6)
    sunk = GPT_OSS._replace(sinks=empty(64, dtype=torch.float32))
    qwen3_5 = Heads(24, 4, 256, 1.0, norm, norm, rotary_dim=64)
    batch = Batch.of(([0] * count, 9999, [0] * 627) for count in (31, 1))
    for heads in (sunk, MISTRAL, sunk._replace(window=0), qwen3_5):
        qkv = empty(32, (heads.queries + 2 * heads.keys) * heads.width)
        cos_sin = empty(32, heads.turned, dtype=torch.float32)
        if heads.window:
            ops.attend_window(qkv, cos_sin, heads, empty(1, heads.keys, *ring_shape(heads)), batch)
        else:
            kv = empty(1, heads.keys, 2, 16, heads.width)
            ops.attend(ops.store_kv(qkv, cos_sin, heads, kv, batch), heads, kv, batch)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_kernels_compile_at_real_shapes_within_shared_memory(capability):
    names = compiled_kernels(capability, f"{__name__}:launch_at_real_shapes")
    assert names == {"_store_kv", "_attend_window", "_merge_window", "_keep", "_attend", "_merge"}
