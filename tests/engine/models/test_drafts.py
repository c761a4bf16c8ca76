"""Three chained guesses of each kind of draft model, against other implementations."""

import json
from functools import cache, partial

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from baton.errors import SetupError
from baton.models.layout import Layout
from cluster.config import Model
from cluster.planning.models import resolve_model
from engine.distributed.groups import ParallelGroups
from engine.kernels.batch import Batch
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.reference import ReferenceKernels
from engine.models.drafts.base import ABSENT_LOGIT
from tests.support import draft_oracles as oracles
from tests.support.drafts import (
    write_deepseek_with_mtp,
    write_eagle,
    write_mla_eagle,
    write_speculators_eagle,
    write_whole_draft,
)
from tests.support.guessing import Pair, guess_on_ranks
from tests.support.kimi import write_tiny_kimi
from tests.support.models import write_tiny_model
from tests.support.submits import prompt

TOKENS = prompt(50)


def write_without_head(folder, target):
    write_eagle(folder, target, draft_vocab_size=258)
    change_tensors(folder, {"lm_head.weight": None})


# Each draft of a Llama with four layers, and the layers whose inputs it reads.
EAGLES = {
    "SpecForge": (write_eagle, (1, 2, 4)),
    "SpecForge with a prefix": (partial(write_eagle, prefix="model.", fc_norm=True), (1, 2, 4)),
    "the target's head": (write_without_head, (1, 2, 4)),
    "speculators": (write_speculators_eagle, (0, 2, 3)),
    "3.1 with Qwen3's layer": (
        partial(write_speculators_eagle, family="qwen3", fc_norm=True, norm_output=True),
        (0, 2, 3),
    ),
    "two layers with biases, and two states": (
        partial(
            write_speculators_eagle,
            layer={"num_hidden_layers": 2, "attention_bias": True},
            norm_before_residual=False,
            norm_before_fc=True,
            eagle_aux_hidden_state_layer_ids=[3, 1],
        ),
        (3, 1),
    ),
    "three KV heads": (
        partial(
            write_speculators_eagle,
            family="qwen3",
            layer={"num_attention_heads": 6, "num_key_value_heads": 3, "attention_bias": True},
        ),
        (0, 2, 3),
    ),
}
KINDS = ["SpecForge", "MLA", "MTP", "whole"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def case(tmp_path_factory, target):
    """Returns a draft's spec, and the logits that it should give."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("draft")
        if name == "MTP":
            write_deepseek_with_mtp(folder)
            return spec_of(folder, "mtp"), oracles.mtp_guesses(folder, TOKENS)
        if name == "whole":
            write_whole_draft(folder)
            return spec_of(target, folder), oracles.whole_model_guesses(folder, TOKENS, 258)
        if name == "MLA":
            decoder = write_tiny_kimi(kimi := tmp_path_factory.mktemp("kimi")).get_decoder()
            expected = oracles.mla_eagle_guesses(
                decoder, write_mla_eagle(folder, kimi), TOKENS, (1, 2, 2)
            )
            return spec_of(kimi, folder), expected
        write, layers = EAGLES[name]
        write(folder, target)
        return spec_of(target, folder), oracles.speculators_guesses(target, folder, TOKENS, layers)

    return make


def spec_of(target, draft):
    spec = resolve_model(Model(source=str(target), draft=str(draft)))
    return replace(spec, draft=replace(spec.draft, int8=False))


def change_tensors(folder, changes):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    kept = {name: t for name, t in (tensors | changes).items() if t is not None}
    save_file(kept, folder / "model.safetensors")


def median_error(found, expected):
    present = expected != ABSENT_LOGIT
    return (found - expected)[present].abs().median() / expected[present].std()


@pytest.mark.parametrize("name", [*EAGLES, *KINDS[1:]])
def test_guesses_match_another_implementation(case, name):
    spec, expected = case(name)
    direct = Pair(spec, CpuKernels(2)).guess(TOKENS)
    assert (direct - expected).abs().max() < 5e-4
    assert torch.equal(Pair(spec, CpuKernels(2)).guess(TOKENS, compiled=True), direct)
    assert (Pair(spec, ReferenceKernels()).guess(TOKENS) - expected).abs().max() < 5e-4


@pytest.mark.parametrize(
    ("name", "layout", "splits_heads"),
    [("SpecForge", Layout(tp=2), True), ("speculators", Layout(tp=4, dcp=2), True),
     ("two layers with biases, and two states", Layout(tp=2), True),
     ("the target's head", Layout(tp=2), True),
     ("three KV heads", Layout(tp=2), False), ("three KV heads", Layout(tp=4, dcp=2), False),
     ("whole", Layout(tp=2), False), ("whole", Layout(tp=4, dcp=2), False),
     ("MLA", Layout(tp=2, dcp=2), True), ("MLA", Layout(dp=2, ep=2), True),
     ("MTP", Layout(tp=2, dcp=2), True), ("MTP", Layout(dp=2, ep=4), True)],
    ids=str,
)  # fmt: skip
def test_guesses_match_across_ranks(case, name, layout, splits_heads):
    spec, expected = case(name)
    layout.check(spec.architecture)
    assert spec.draft.architecture.splits_heads(layout) == splits_heads
    assert (guess_on_ranks(spec, TOKENS, layout) - expected).abs().max() < 5e-4


@pytest.mark.parametrize("name", KINDS)
def test_int8_changes_the_guesses_only_a_little(case, name):
    spec, expected = case(name)
    found = Pair(replace(spec, draft=replace(spec.draft, int8=True))).guess(TOKENS, compiled=True)
    assert 1e-4 < median_error(found, expected) < 0.05


@pytest.mark.parametrize("name", KINDS)
def test_fp8_kv_changes_the_guesses_only_a_little(case, name):
    spec, expected = case(name)
    found = Pair(replace(spec, fp8_kv=True), ReferenceKernels()).guess(TOKENS)
    assert 1e-4 < median_error(found, expected) < 0.15  # the MLA draft's attention is very sharp


def test_the_fp8_scales_allow_for_the_worst_embedding_and_the_worst_state(target, tmp_path):
    write_eagle(tmp_path, target)
    change_tensors(tmp_path, {"midlayer.hidden_norm.weight": torch.full((64,), 50.0)})
    kernels = ReferenceKernels()
    draft = Pair(replace(spec_of(target, tmp_path), fp8_kv=True), kernels).draft
    (layer,) = draft.layers
    values = load_file(tmp_path / "model.safetensors")["midlayer.self_attn.v_proj.weight"]
    halves = zip(values.chunk(2, dim=1), (layer.attention_norm, draft.state_norm), strict=True)
    worst = torch.cat([kernels.rms_norm(half * norm.weight, norm) for half, norm in halves], dim=1)
    reached = (worst * values).sum(1).view(2, -1).amax(1) / layer.attention.heads.kv_scales[:, 1]
    assert 448 / 3 < reached.min() <= reached.max() <= 448


@pytest.mark.parametrize("name", [*KINDS, "three KV heads"])
def test_checksums_and_random_weights_do_not_depend_on_the_layout(case, name):
    spec, _ = case(name)

    def checksum(layout):
        pairs = (Pair(spec, groups=ParallelGroups(layout, rank)) for rank in range(layout.ranks))
        regions = {k: v for pair in pairs for k, v in pair.source.weight_checksums.items()}
        return sum(regions.values()) % 2**64

    assert checksum(Layout()) == checksum(Layout(tp=2)) == checksum(Layout(tp=4))
    random = replace(spec, random_weights=True)
    alone, shared = Pair(random).guess(TOKENS), guess_on_ranks(random, TOKENS, Layout(tp=2))
    assert (alone - shared).abs().max() < 5e-4


@pytest.mark.parametrize("name", KINDS)
def test_the_targets_output_comes_before_the_state(case, name):
    pair, batch = Pair(case(name)[0]), Batch.of([(TOKENS[:9], 0, [1])])
    pool, _ = pair.pools(2)
    hidden, state = pair.draft.run_target(batch, pool).split([64, pair.draft.state_width], dim=1)
    assert torch.equal(hidden, pair.target.forward(batch, pool))
    assert state.shape[1] == (0 if name == "whole" else 64)
    assert pair.draft.has_experts == (name == "MTP")


def test_tokens_past_a_whole_models_vocabulary_are_absent(tmp_path):
    (tmp_path / "target").mkdir()
    target = write_tiny_model(tmp_path / "target", vocab_size=272, num_hidden_layers=4)
    draft = write_whole_draft(tmp_path / "draft")
    found = Pair(spec_of(target, draft)).guess(TOKENS)
    assert (found[:, :264] - oracles.whole_model_guesses(draft, TOKENS, 264)).abs().max() < 5e-4
    assert found[:, 264:].tolist() == [[ABSENT_LOGIT] * 8] * len(found)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [({}, {"fc_norm.0.weight": torch.ones(64)}, r"holds fc_norm\.0\.weight, which config.json"),
     ({}, {"input_norm.weight": torch.ones(192)}, r"holds input_norm\.weight, which config.json"),
     ({}, {"fc.bias": torch.ones(64)}, r"holds fc\.bias"),
     ({}, {"midlayer.self_attn.q_norm.weight": torch.ones(32)}, r"holds midlayer.*q_norm"),
     ({"fc_norm": True}, {}, r"no tensor fc_norm\.0\.weight, which config.json calls for"),
     ({"norm_before_fc": True}, {}, r"no tensor input_norm\.weight"),
     ({}, {"d2t": None}, "no tensor d2t"),
     ({"draft_vocab_size": 258}, {"lm_head.weight": None}, r"d2t in .* is I64 \[200\], but"),
     ({}, {"d2t": torch.full((200,), 59)}, "token id 258, but the target has 258 tokens"),
     ({}, {"d2t": torch.full((200,), -1)}, "token id -1"),
     ({}, {"d2t": -torch.arange(200)}, "two of its tokens to the same"),
     ({}, {"lm_head.weight": None}, r"no lm_head\.weight, and cannot share the target's")],
)  # fmt: skip
def test_a_checkpoint_at_odds_with_its_config_is_refused(
    target, tmp_path, config, tensors, message
):
    path = write_eagle(tmp_path, target) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    change_tensors(tmp_path, tensors)
    with pytest.raises(SetupError, match=message):
        Pair(spec_of(target, tmp_path))
