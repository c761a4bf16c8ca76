"""Models with sliding windows, sinks or layers without RoPE, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from baton.models.layout import Layout
from cluster.config import Model
from cluster.planning.models import resolve_model
from engine.distributed.groups import ParallelGroups
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.reference import ReferenceKernels
from engine.runner.model_runner import ModelRunner
from tests.support.models import MOE, write_tiny_model
from tests.support.ranks import MemoryStore
from tests.support.submits import prompt
from tests.support.windows import WINDOW, logits_in_chunks, write_windowed_qwen3

TOKENS, CHUNKS = list(prompt(150)), (100, 1, 17, 32)
SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW}
SMOL = {"pad_token_id": None, "no_rope_layer_interval": 2}
WRITERS = {
    "qwen3": write_windowed_qwen3,
    "qwen3 with no full layer": lambda folder: write_windowed_qwen3(folder, full_layers=0),
    "qwen2": lambda folder: write_tiny_model(
        folder, "qwen2", **SLIDING, layer_types=["sliding_attention", "full_attention"]
    ),
    "qwen3 moe": lambda folder: write_tiny_model(
        folder, "qwen3_moe", **SLIDING, **MOE, num_experts=6
    ),
    "smollm3": lambda folder: write_tiny_model(folder, "smollm3", **SMOL, mlp_bias=True),
    "smollm3 with a window": lambda folder: write_tiny_model(folder, "smollm3", **SMOL, **SLIDING),
}


def spec_of(folder, **options):
    return resolve_model(Model(source=str(folder), **options))


def run(spec, kernels, chunks=CHUNKS):
    runner = ModelRunner(spec, kernels)
    runner.reserve(10, len(TOKENS), state_slots=1)
    return logits_in_chunks(runner, TOKENS, chunks)


def run_on_ranks(spec, layout):
    store = MemoryStore()

    def on_rank(rank):
        groups = ParallelGroups(layout, rank)
        runner = ModelRunner(spec, CpuKernels(1), groups=groups)
        groups.connect(store, "127.0.0.1", 60, runner.kernels.device)
        runner.reserve(10, len(TOKENS), state_slots=1)
        return logits_in_chunks(runner, TOKENS, CHUNKS, layout.dcp)

    layout.check(spec.architecture)
    with ThreadPoolExecutor(layout.ranks) as threads:
        return list(threads.map(on_rank, range(layout.ranks)))[-1]


@torch.no_grad()
def error_of(logits, folder):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    expected = model(torch.tensor([TOKENS])).logits[0]
    return (logits.log_softmax(-1) - expected.log_softmax(1)).abs().max()


@pytest.mark.parametrize("name", WRITERS)
def test_tiny_models_match_transformers_however_they_are_chunked(name, tmp_path):
    spec = spec_of(WRITERS[name](tmp_path))
    assert spec.max_context == 4096
    logits = run(spec, CpuKernels(2))
    assert error_of(torch.stack([logits, run(spec, ReferenceKernels())]), tmp_path) < 5e-4
    assert torch.equal(logits, run(spec, CpuKernels(1), (1, 1, 40, 18, 90)))


@pytest.mark.parametrize(
    ("name", "layout"),
    [("qwen3", Layout(tp=2)), ("smollm3 with a window", Layout(tp=4, dcp=2))],
    ids=str,
)
def test_tiny_models_match_transformers_across_ranks(name, layout, tmp_path):
    spec = spec_of(WRITERS[name](tmp_path))
    assert error_of(run_on_ranks(spec, layout), tmp_path) < 5e-4
