"""Teacher-forced log-probabilities against transformers in float32."""

import json
import shutil
from array import array
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from baton.errors import SetupError
from baton.models.layout import Layout
from baton.vocabulary.hub import Tokenizer
from cluster.config import Model
from cluster.planning.models import resolve_model
from cluster.planning.weight_size import rank_bytes
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.reference import ReferenceKernels
from engine.runner.model_runner import ModelRunner
from engine.scheduler.plan import Span
from router.chat.prompt_encoder import PromptEncoder
from router.request import Chat, ImagePart
from tests.support.images import data_url, noise, saved
from tests.support.models import DEEPSEEK, GRANITE, MOE, write_tiny_model
from tests.support.paths import ROOT
from tests.support.ranks import logits_of
from tests.support.submits import prompt

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TINY = {
    "llama": ("llama", {}),
    "llama biased and tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama odd sizes": ("llama", {"intermediate_size": 37, "head_dim": 8, "shard": "50KB"}),
    "llama linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "llama dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500_000.0}}),
    "qwen2": ("qwen2", {}),
    "qwen2 yarn": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e6}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3 yarn": ("qwen3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
    "qwen3 moe": ("qwen3_moe", MOE | {"num_experts": 6, "norm_topk_prob": True}),
    "qwen3 moe with a dense layer": ("qwen3_moe", MOE | {"num_experts": 6, "mlp_only_layers": [0]}),
    "granite": ("granitemoe", GRANITE),
    "deepseek": ("deepseek_v3", DEEPSEEK | {"rope_parameters": YARN | {"mscale_all_dim": 0.7}}),
    "deepseek with plain queries": (
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
}


def load(spec, kernels=None):
    runner = ModelRunner(spec, kernels or CpuKernels(2))
    runner.reserve(40, 100)
    return runner


def ours(runner, tokens):
    table = array("i", range(40, 0, -1))
    spans = [
        Span(array("i", tokens[i : i + 100]), i, table, None) for i in range(0, len(tokens), 100)
    ]
    return torch.cat([runner.logits(span) for span in spans]).log_softmax(1)


@torch.no_grad()
def theirs(folder, tokens):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([tokens])).logits[0].log_softmax(1)


@pytest.mark.parametrize("name", TINY)
def test_tiny_models_match_transformers(name, tmp_path):
    family, changes = TINY[name]
    spec = resolve_model(Model(source=str(write_tiny_model(tmp_path, family, **changes))))
    assert spec.dtype == "float32"
    tokens = prompt(300)
    expected = theirs(tmp_path, tokens)
    for kernels in (CpuKernels(2), ReferenceKernels()):
        assert (ours(load(spec, kernels), tokens) - expected).abs().max() < 5e-4


@pytest.fixture(scope="module")
def real_text(smol):
    tokens = licence_tokens(smol, 600)
    return tokens, theirs(smol.folder, tokens)


@pytest.mark.slow
def test_smollm_in_float32_matches_transformers(smol, real_text):
    tokens, expected = real_text
    runner = load(msgspec.structs.replace(smol, dtype="float32"))
    assert (ours(runner, tokens) - expected).abs().max() < 2e-3


@pytest.mark.slow
def test_smollm_as_served_matches_transformers(smol, real_text):
    """Keys and values are rounded to bfloat16, and with AVX-512 BF16 activations are too."""
    tokens, expected = real_text
    errors = errors_of_next_tokens(ours(load(smol), tokens), expected, tokens)
    assert errors.mean() < 0.02
    assert errors.max() < 0.3


@pytest.mark.parametrize(
    ("name", "layout"),
    [("llama biased and tied", Layout(tp=2)), ("llama odd sizes", Layout(tp=4)),
     ("qwen3", Layout(tp=4)), ("qwen3 moe with a dense layer", Layout(dp=2, ep=2)),
     ("granite", Layout(tp=4, ep=2)), ("granite", Layout(dp=2, ep=4)),
     ("deepseek with plain queries", Layout(tp=2, ep=6))],
    ids=str,
)  # fmt: skip
def test_tiny_models_match_transformers_across_ranks(name, layout, tmp_path):
    family, changes = TINY[name]
    spec = resolve_model(Model(source=str(write_tiny_model(tmp_path, family, **changes))))
    layout.check(spec.architecture)
    found = logits_of(spec, prompt(150), layout=layout).log_softmax(1)
    assert (found - theirs(tmp_path, prompt(150))).abs().max() < 5e-4


@pytest.mark.parametrize(
    ("name", "layout"),
    [("llama biased and tied", Layout()), ("llama odd sizes", Layout(tp=4)),
     ("granite", Layout(tp=2, ep=2)), ("deepseek", Layout())],
    ids=str,
)  # fmt: skip
def test_int8_weights_change_a_model_only_a_little(name, layout, tmp_path):
    family, changes = TINY[name]
    source, tokens = str(write_tiny_model(tmp_path, family, **changes)), prompt(150)
    spec = resolve_model(Model(source=source, quantize="int8"))
    found, expected = logits_of(spec, tokens, layout=layout), theirs(tmp_path, tokens)
    error = (found.log_softmax(1) - expected).abs().median() / expected.std()
    assert 1e-4 < error < 0.05


@pytest.mark.slow
def test_smollm_in_int8_keeps_its_perplexity_in_half_the_memory(smol, real_text):
    (tokens, expected), spec = real_text, msgspec.structs.replace(smol, int8=True)
    losses = (expected - ours(load(spec), tokens))[range(len(tokens) - 1), tokens[1:]]
    assert losses.mean().abs() < 0.02
    assert 0.52 < rank_bytes(spec, Layout(), 0) / rank_bytes(smol, Layout(), 0) < 0.54


def licence_tokens(spec, count):
    text = (ROOT / "LICENSE").read_text()
    return Tokenizer(Path(spec.folder)).encode(" ".join(text.split()))[:count]


def errors_of_next_tokens(found, expected, tokens):
    return (found - expected)[range(len(tokens) - 1), tokens[1:]].abs()


def routed(spec, tokens, given=()):
    """Returns log-probabilities and each layer's own routes, but follows any `given` routes."""
    kernels, own = CpuKernels(2), []
    select_experts = kernels.select_experts

    def follow(x, gate):
        own.append(select_experts(x, gate))
        return (given or own)[len(own) - 1]

    kernels.select_experts = follow
    runner = ModelRunner(spec, kernels)
    runner.attach_pool(40)
    return ours(runner, tokens), own


@pytest.mark.slow
def test_granite_matches_transformers(granite):
    tokens = licence_tokens(granite, 200)
    expected = theirs(granite.folder, tokens)
    exact, routes = routed(msgspec.structs.replace(granite, dtype="float32"), tokens)
    assert (exact - expected).abs().max() < 2e-3
    # Where rounding changes a token's eighth expert the error is large, and which tokens those are
    # differs between CPUs. So expert selection and the arithmetic are checked separately.
    found, own = routed(granite, tokens, routes)
    errors = errors_of_next_tokens(found, expected, tokens)
    assert errors.mean() < 0.02
    assert errors.max() < 0.3
    ours_chosen, exact_chosen = (torch.cat(calls)[:, :8] for calls in (own, routes))
    assert (ours_chosen[:, :, None] == exact_chosen[:, None]).any(2).float().mean() > 0.99


@pytest.mark.slow
@torch.no_grad()
def test_smolvlm_matches_transformers(smolvlm):
    question = [ImagePart(data_url(saved(noise(90, 60))), low_detail=True), "What is this?"]
    answer = "A picture of nothing but noise, in every colour."
    chat = Chat([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
    encoded = PromptEncoder(smolvlm).encode(chat, "messages")
    tokens, (image,) = encoded.tokens, encoded.images
    pixels = torch.tensor(list(image.pixels)).view(1, 1, 512, 512, 3).movedim(4, 2) / 127.5 - 1
    oracle = AutoModelForImageTextToText.from_pretrained(smolvlm.folder, dtype=torch.float32)
    expected = oracle(torch.tensor([tokens]), pixel_values=pixels).logits[0].log_softmax(1)

    exact = logits_of(msgspec.structs.replace(smolvlm, dtype="float32"), tokens, [image])
    assert (exact.log_softmax(1) - expected).abs().max() < 2e-3
    served = logits_of(smolvlm, tokens, [image]).log_softmax(1)
    errors = errors_of_next_tokens(served, expected, tokens)[image.start + image.length :]
    assert errors.mean() < 0.05
    assert errors.max() < 0.3


def test_the_older_spelling_of_rope_settings_means_the_same(tmp_path):
    write_tiny_model(tmp_path, "qwen2", rope_parameters=YARN | {"rope_theta": 1e6})
    modern = resolve_model(Model(source=str(tmp_path))).architecture
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
    config |= {"rope_theta": 1000000, "rope_scaling": scaling, "max_position_embeddings": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert resolve_model(Model(source=str(tmp_path))).architecture == modern


def fingerprint(runner):
    return runner.fingerprint(sum(runner.weight_checksums.values()))


def test_the_fingerprint_follows_weights_and_format(tiny, tmp_path):
    other = write_tiny_model(tmp_path, seed=1)
    changes = [{}, {"folder": str(other)}, {"dtype": "float16"}, {"random_weights": True}]
    changes += [{"int8": True}]
    specs = [msgspec.structs.replace(tiny, **change) for change in changes]
    first, again = ([fingerprint(load(spec)) for spec in specs] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(specs)


def test_a_damaged_checkpoint_is_named(tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True)
    spec, path = msgspec.structs.replace(tiny, folder=str(tmp_path)), tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"model.norm.weight": torch.ones(3)}, path)
    with pytest.raises(SetupError, match=r"model.norm.weight in .*model.safetensors is .*\[3\]"):
        load(spec)
    save_file({name: t for name, t in tensors.items() if name != "lm_head.weight"}, path)
    with pytest.raises(SetupError, match=r"no tensor lm_head\.weight"):
        load(spec)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SetupError, match=r"model\.safetensors is damaged"):
        load(spec)
