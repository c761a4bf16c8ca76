"""Whole models in each quantized format, against transformers on the rounded weights."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from baton.errors import SetupError
from baton.hub.model_dir import weight_files
from baton.models.layout import Layout
from bench.quantize import FORMATS, quantize
from cluster.config import Model
from cluster.planning.models import resolve_model
from tests.support import kimi
from tests.support.models import DEEPSEEK, GRANITE, write_tiny_model
from tests.support.ranks import load_ranks, logits_of
from tests.support.submits import prompt

TOKENS = prompt(24)
# No size is a multiple of 128, so blocks are partial, and two ranks cut inside them.
SIZES = {"hidden_size": 160, "intermediate_size": 192, "head_dim": 48}
MODELS = {
    "llama": SIZES | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": GRANITE | SIZES | {"head_dim": 40},  # attention's shards cannot stay packed
    "deepseek_v3": SIZES
    | DEEPSEEK
    | {"moe_intermediate_size": 96, "q_lora_rank": 160, "kv_lora_rank": 32, "v_head_dim": 16},
}
QUICK = {
    "llama": ("fp8-block", "awq", "modelopt-mixed"),
    "granitemoe": ("w4a16-asymmetric", "mxfp4"),
    "deepseek_v3": ("fp8-block",),
}


def spec_of(folder, dtype="float32"):
    return resolve_model(Model(source=str(folder), dtype=dtype))


@torch.no_grad()
def their_logits(folder, tokens=TOKENS):
    return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {
        family: write_tiny_model(tmp_path_factory.mktemp(family), family, **settings)
        for family, settings in MODELS.items()
    }


@pytest.mark.parametrize(
    ("family", "format"),
    [
        pytest.param(family, format, marks=() if format in QUICK[family] else pytest.mark.slow)
        for family in MODELS
        for format in FORMATS
    ],
)
def test_a_quantized_model_matches_transformers_in_every_layout(sources, tmp_path, family, format):
    spec = spec_of(quantize(sources[family], tmp_path / "ours", format, tmp_path / "oracle"))
    expected = their_logits(tmp_path / "oracle")
    assert (expected - their_logits(sources[family])).abs().max() > 1e-2
    layouts = [Layout(), Layout(tp=2), *([Layout(ep=2)] if spec.architecture.experts else [])]
    for layout in layouts:
        assert (logits_of(spec, TOKENS, layout=layout) - expected).abs().max() < 2e-4


def test_kimi_in_nvfp4_matches_transformers(tmp_path):
    plain, folder = tmp_path / "plain", tmp_path / "int4"
    oracle = kimi.write_tiny_kimi(folder)
    oracle.save_pretrained(tmp_path / "saved")
    saved, names = load_file(tmp_path / "saved" / "model.safetensors"), {}
    for name in saved:
        old = next((old for old in kimi.RENAMED if name.startswith(old)), None)
        names[name] = kimi.RENAMED[old] + name.removeprefix(old) if old else name
    shutil.copytree(folder, plain, ignore=shutil.ignore_patterns("model*"))
    save_file({names[name]: t for name, t in saved.items()}, plain / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    del config["text_config"]["quantization_config"]
    (plain / "config.json").write_text(json.dumps(config))

    spec = spec_of(quantize(plain, tmp_path / "ours", "modelopt-nvfp4", tmp_path / "oracle"))
    rounded = load_file(tmp_path / "oracle" / "model-00001.safetensors")
    tensors = {name: rounded[real] for name, real in names.items()}
    save_file(tensors, tmp_path / "saved" / "model.safetensors", {"format": "pt"})
    expected = kimi.oracle_logits(type(oracle).from_pretrained(tmp_path / "saved"), TOKENS)
    for layout in (Layout(), Layout(tp=2), Layout(tp=2, ep=2)):
        assert (logits_of(spec, TOKENS, layout=layout) - expected).abs().max() < 2e-4


def test_experts_may_be_stacked_in_a_family_that_publishes_them_one_by_one(sources, tmp_path):
    source = sources["deepseek_v3"]
    AutoModelForCausalLM.from_pretrained(source).save_pretrained(
        tmp_path, save_original_format=False
    )
    assert "model.layers.1.mlp.experts.down_proj" in load_file(tmp_path / "model.safetensors")
    spec = spec_of(source)
    assert torch.equal(
        logits_of(replace(spec, folder=str(tmp_path)), TOKENS), logits_of(spec, TOKENS)
    )


def test_experts_of_one_layer_in_two_formats_are_refused(sources, tmp_path):
    spec = spec_of(quantize(sources["deepseek_v3"], tmp_path, "fp8-block"))
    path, name = tmp_path / "model-00001.safetensors", "model.layers.1.mlp.experts.5.up_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {name: tensors[name].float()}, path)
    with pytest.raises(SetupError, match=f"{name} .* must share one format"):
        load_ranks(spec, Layout())


def held_formats(spec, layout):
    layer = load_ranks(spec, layout)[-1]._model.layers[-1]
    matrices = layer.mlp.experts[:2] if spec.architecture.experts else [layer.mlp.down]
    return {matrix.format for matrix in matrices}


@pytest.mark.parametrize(("family", "format"), [("llama", "fp8-block"), ("granitemoe", "nvfp4")])
def test_shards_stay_packed_and_int8_leaves_them_alone(sources, tmp_path, family, format):
    spec = spec_of(quantize(sources[family], tmp_path, format))
    assert held_formats(replace(spec, int8=True), Layout(tp=2)) == {format.split("-")[0]}


def test_each_module_is_read_by_its_own_tensors_whatever_the_config_lists(sources, tmp_path):
    """The config says block FP8 for all. One module is NVFP4, one is plain, and the head is FP8."""
    ours, oracle = {}, {}
    for format in ("fp8-block", "modelopt-nvfp4"):
        quantize(sources["llama"], tmp_path / format, format, tmp_path / f"{format}-oracle")
        ours[format] = load_file(tmp_path / format / "model-00001.safetensors")
        oracle[format] = load_file(tmp_path / f"{format}-oracle" / "model-00001.safetensors")
    other, plain = "model.layers.0.self_attn.k_proj.", "model.layers.1.mlp.up_proj."
    tensors = {n: t for n, t in ours["fp8-block"].items() if not n.startswith((other, plain))}
    tensors |= {n: t for n, t in ours["modelopt-nvfp4"].items() if n.startswith(other)}
    tensors |= {n: t.clone() for n, t in oracle["fp8-block"].items() if n.startswith(plain)}
    head = (tensors["lm_head.weight"] * 64).to(torch.float8_e4m3fn)
    tensors |= {"lm_head.weight": head, "lm_head.weight_scale": torch.tensor(1 / 64)}
    tensors["model.layers.0.self_attn.k_scale"] = torch.ones(())
    rounded = oracle["fp8-block"] | {"lm_head.weight": head.float() / 64}
    rounded[f"{other}weight"] = oracle["modelopt-nvfp4"][f"{other}weight"]
    for name, own in (("fp8-block", tensors), ("fp8-block-oracle", rounded)):
        own = {key: tensor.clone() for key, tensor in own.items()}
        (tmp_path / name / "model-00001.safetensors").unlink()
        save_file(own, tmp_path / name / "model-00001.safetensors", {"format": "pt"})
    logits = logits_of(spec_of(tmp_path / "fp8-block"), TOKENS, layout=Layout(tp=2))
    assert (logits - their_logits(tmp_path / "fp8-block-oracle")).abs().max() < 2e-4


@pytest.mark.parametrize(
    ("format", "held"),
    [
        ("fp8-block", "fp8"),
        ("awq", "int4"),
        ("modelopt-nvfp4", "nvfp4"),
        ("modelopt-mxfp8", "mxfp8"),
        ("mxfp4", "mxfp4"),
    ],
)
def test_random_weights_have_the_configs_format_in_every_layout(sources, tmp_path, format, held):
    spec = replace(spec_of(quantize(sources["granitemoe"], tmp_path, format)), random_weights=True)
    assert held_formats(spec, Layout()) == {held}
    alone = logits_of(spec, TOKENS)
    assert (logits_of(spec, TOKENS, layout=Layout(tp=2)) - alone).abs().max() < 2e-4


def check_real_weights(folder, format, tmp_path):
    spec = spec_of(quantize(Path(folder), tmp_path / "ours", format, tmp_path / "oracle"))
    tokens = list(range(1000, 1024))
    expected = their_logits(tmp_path / "oracle", tokens)
    assert (logits_of(spec, tokens) - expected).abs().max() < 5e-3
    shutil.rmtree(tmp_path)  # Granite's oracle takes 5 GB


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8-block", "awq"])
def test_smollm2_matches_transformers(smol, tmp_path, format):
    check_real_weights(smol.folder, format, tmp_path)


@pytest.mark.slow
def test_granites_first_two_layers_match_transformers(granite, tmp_path):
    """All of its layers take over a minute."""
    short = tmp_path / "short"
    shutil.copytree(granite.folder, short, ignore=shutil.ignore_patterns("model*"))
    tensors = {
        n: t for path in weight_files(Path(granite.folder)) for n, t in load_file(path).items()
    }
    kept = {n: t for n, t in tensors.items() if not re.match(r"model\.layers\.(?![01]\.)", n)}
    save_file(kept, short / "model.safetensors")
    config = json.loads((short / "config.json").read_text()) | {"num_hidden_layers": 2}
    (short / "config.json").write_text(json.dumps(config))
    check_real_weights(short, "modelopt-nvfp4", tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("model", ["smol", "granite"])
def test_real_weights_match_transformers_in_every_format(request, tmp_path, model, format):
    check_real_weights(request.getfixturevalue(model).folder, format, tmp_path)
