"""Qwen3.5's log-probabilities against transformers in float32."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from baton.models.layout import Layout
from bench.quantize import quantize
from cluster.config import Model
from cluster.planning.models import resolve_model
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.reference import ReferenceKernels
from engine.runner.model_runner import ModelRunner
from engine.runner.pool import allocate_pools
from tests.support.draft_oracles import _chain
from tests.support.guessing import GUESSES, Pair
from tests.support.models import write_tokenizer
from tests.support.qwen3_5 import TEXT, log_probs, run_span, write_qwen3_5
from tests.support.ranks import load_ranks, logits_of
from tests.support.submits import prompt

TOKENS = prompt(130)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
TINY = {
    "dense": {},
    "experts": {"moe": True},
    "tied, with YaRN": {"tied": True, "rope_parameters": TEXT["rope_parameters"] | YARN},
    "odd heads": {"linear_key_head_dim": 12, "linear_value_head_dim": 21},
    "text": {"whole": False, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3},
}


def spec_of(folder, **options):
    return resolve_model(Model(source=str(folder), **options))


def load(spec, kernels):
    runner = ModelRunner(spec, kernels)
    runner.reserve(20, len(TOKENS), state_slots=2)
    return runner


def distance(logits, expected):
    return (logits.log_softmax(1) - expected).abs().max()


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @cache
    def make(name):
        folder = write_qwen3_5(tmp_path_factory.mktemp("qwen"), **TINY[name])
        return folder, log_probs(folder, TOKENS)

    return make


@pytest.mark.parametrize("name", TINY)
def test_tiny_models_match_transformers(case, name):
    folder, expected = case(name)
    for kernels in (CpuKernels(2), ReferenceKernels()):
        runner = load(spec_of(folder), kernels)
        parts = [run_span(runner, TOKENS, *ends) for ends in ((0, 100), (100, 101), (101, 130))]
        assert distance(torch.cat(parts), expected) < 5e-4


@pytest.mark.parametrize(
    ("name", "layout"),
    [("dense", Layout(tp=2)), ("text", Layout(tp=2)), ("experts", Layout(tp=2, ep=2)),
     ("experts", Layout(dp=2, ep=2))],
    ids=str,
)  # fmt: skip
def test_ranks_match_transformers(case, name, layout):
    folder, expected = case(name)
    assert distance(logits_of(spec_of(folder), TOKENS, layout=layout), expected) < 5e-4


def test_ranks_that_divide_the_context_match_transformers(tmp_path):
    write_qwen3_5(tmp_path, num_key_value_heads=1)
    found = logits_of(spec_of(tmp_path), TOKENS, layout=Layout(tp=2, dcp=2))
    assert distance(found, log_probs(tmp_path, TOKENS)) < 5e-4


def test_the_ranks_checksums_add_up_to_one_ranks(case):
    def total(layout):
        ranks = load_ranks(spec_of(case("dense")[0]), layout)
        regions = {key: value for rank in ranks for key, value in rank.weight_checksums.items()}
        return sum(regions.values()) % 2**64

    assert total(Layout(tp=2)) == total(Layout())


def test_block_fp8_matches_its_rounded_weights(case, tmp_path):
    folder = quantize(case("experts")[0], tmp_path / "fp8", "fp8-block", tmp_path / "oracle")
    expected = log_probs(tmp_path / "oracle", TOKENS)
    for layout in (Layout(), Layout(tp=2)):
        assert distance(logits_of(spec_of(folder), TOKENS, layout=layout), expected) < 5e-4


def test_bits_do_not_depend_on_chunks_on_rejected_drafts_or_on_skipped_logits(case):
    runner = load(spec_of(case("dense")[0], dtype="bfloat16"), CpuKernels(2))
    expected = run_span(runner, TOKENS, 0, 130)
    run_span(runner, TOKENS, 0, 37, logits=False)  # the last layer only updates its state
    found = [run_span(runner, TOKENS[:45] + [7] * 8, 37, 53, settled=37)[:8]]
    found += [run_span(runner, TOKENS, *ends) for ends in ((45, 46), (46, 47), (47, 130))]
    assert torch.equal(torch.cat(found), expected[37:])


@torch.no_grad()
@pytest.mark.parametrize("name", ["dense", "experts"])
def test_what_transformers_saves_loads(case, name, tmp_path):
    """The whole model gives text the three positions of M-RoPE, which must equal plain RoPE."""
    folder, expected = case(name)
    whole = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([TOKENS])
    logits = whole(ids, mm_token_type_ids=torch.zeros_like(ids)).logits[0]
    assert distance(logits, expected) < 1e-4
    for model in (whole, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)):
        model.save_pretrained(saved := tmp_path / model.config.model_type)
        write_tokenizer(saved)
        assert distance(logits_of(spec_of(saved), TOKENS), expected) < 5e-4


class HybridPair(Pair):
    def pools(self, blocks):
        self.held = allocate_pools(self.spec, Layout(), blocks, 0, self.kernels.device)
        return self.held.target, self.held.draft


@torch.no_grad()
def mtp_guesses(folder, tokens):
    """transformers leaves this MTP layer unread, so it is assembled from a model of one layer."""
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    one_layer = text | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    body = AutoModel.from_config(AutoConfig.for_model(**one_layer)).eval()
    tensors = load_file(folder / "model.safetensors")
    del body.embed_tokens
    body.load_state_dict({name: tensors[f"mtp.{name}"] for name in body.state_dict()})

    def norm(x, name):
        return torch.rms_norm(x, x.shape[-1:], 1 + tensors[f"mtp.pre_fc_norm_{name}.weight"], 1e-6)

    def forward(states, ids):
        both = [norm(target.model.embed_tokens(ids), "embedding"), norm(states, "hidden")]
        inputs = torch.cat(both, dim=2) @ tensors["mtp.fc.weight"].T
        return body(inputs_embeds=inputs, use_cache=False).last_hidden_state

    states = target.model(torch.tensor([tokens[:-GUESSES]])).last_hidden_state
    return target.lm_head(_chain(forward, states, tokens))


@pytest.mark.parametrize("name", ["dense", "experts"])
def test_the_mtp_layer_guesses_as_its_definition_says(case, name):
    folder, tokens = case(name)[0], TOKENS[:50]
    found = HybridPair(spec_of(folder, draft="mtp")).guess(tokens)
    assert (found - mtp_guesses(folder, tokens)).abs().max() < 5e-4
