"""Models with sliding windows, sinks or layers without RoPE, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from baton.models.architecture import RopeConfig
from baton.models.layout import Layout
from bench.quantize import quantize
from cluster.config import Model
from cluster.planning.models import resolve_model
from engine.distributed.groups import ParallelGroups
from engine.kernels.batch import Batch
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.reference import ReferenceKernels
from engine.models.layers.base import Step
from engine.runner.model_runner import ModelRunner
from tests.support.models import MOE, write_tiny_model
from tests.support.ranks import MemoryStore
from tests.support.submits import prompt
from tests.support.windows import WINDOW, logits_in_chunks, write_gpt_oss, write_windowed_qwen3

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
    "mistral": lambda folder: write_tiny_model(folder, "mistral", sliding_window=WINDOW),
    "gpt-oss": write_gpt_oss,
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
    [("qwen3", Layout(tp=2)), ("smollm3 with a window", Layout(tp=4, dcp=2)),
     ("gpt-oss", Layout(tp=2)), ("gpt-oss", Layout(tp=4, ep=4, dcp=2)),
     ("gpt-oss", Layout(dp=2, ep=2))],
    ids=str,
)  # fmt: skip
def test_tiny_models_match_transformers_across_ranks(name, layout, tmp_path):
    spec = spec_of(WRITERS[name](tmp_path))
    assert error_of(run_on_ranks(spec, layout), tmp_path) < 5e-4


@pytest.mark.parametrize("mxfp4", [False, True], ids=["bf16", "mxfp4"])
def test_gpt_oss_loads_from_its_published_formats(mxfp4, tmp_path):
    oracle = write_gpt_oss(tmp_path / "oracle", dtype=torch.bfloat16)
    spec = spec_of(write_gpt_oss(tmp_path / "model", mxfp4=mxfp4, dtype=torch.bfloat16))
    assert spec.dtype == "bfloat16"
    spec = replace(spec, dtype="float32")
    results = [run(spec, CpuKernels(2)), run(spec, ReferenceKernels())]
    assert error_of(torch.stack([*results, run_on_ranks(spec, Layout(tp=2))]), oracle) < 5e-4


@pytest.mark.parametrize("rope_scale", [0.25, 2.0])
@pytest.mark.parametrize(("rotary_dim", "nope"), [(None, ()), (4, ()), (None, (0,))])
def test_no_key_or_value_can_exceed_its_fp8_scale(rope_scale, rotary_dim, nope, tmp_path):
    """Each input is the one that makes a key's or a value's element the largest."""
    spec = spec_of(write_tiny_model(tmp_path, num_attention_heads=2))
    rope = RopeConfig(
        rope_type="yarn", attention_factor=rope_scale, original_max_position_embeddings=64
    )
    changes = {"rotary_dim": rotary_dim, "nope_layers": nope, "output_gate": True, "rope": rope}
    shape = replace(spec.architecture, **changes)
    ops = ReferenceKernels()
    runner = ModelRunner(replace(spec, architecture=shape, fp8_kv=True, random_weights=True), ops)
    layer = runner._model.layers[0]
    attention, norm = layer.attention, layer.attention_norm
    x = ops.rms_norm(attention.qkv_proj.data[32:] * norm.weight * 1e3, norm)
    batch, kv = Batch.of([([0] * 64, 0, range(4))]), torch.zeros(4, 2, 2, 16, 16)
    cos_sin = ops.rope_cos_sin(runner._model.rope, batch)
    attention.write_kv(x, Step(batch, cos_sin, {"kv": kv[:, :, None]}))
    largest = kv.abs().amax((0, 3, 4))
    assert largest.max() <= 448
    assert largest.min() > 448 / 8


def test_a_quantized_projection_has_the_fp8_scales_of_its_rounded_weights(tmp_path):
    source = write_tiny_model(tmp_path / "source", "qwen2", hidden_size=128, intermediate_size=128)
    quantize(source, tmp_path / "model", "fp8-block", oracle=tmp_path / "oracle")
    specs = (replace(spec_of(tmp_path / name), fp8_kv=True) for name in ("model", "oracle"))
    layers = (ModelRunner(spec, ReferenceKernels())._model.layers[0] for spec in specs)
    assert torch.equal(*(layer.attention.heads.kv_scales for layer in layers))
