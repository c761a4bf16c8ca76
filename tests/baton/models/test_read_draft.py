"""A draft's config is read in each published spelling, or refused with the reason."""

import pytest
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.families import parse_architecture
from baton.models.families.drafts import mtp_of, parse_draft

STATES = "eagle_aux_hidden_state_layer_ids"
LAYER = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
TARGET_CONFIG = LAYER | {"num_hidden_layers": 61, "max_position_embeddings": 8192}
TARGET = parse_architecture(TARGET_CONFIG)
EAGLE = LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 300}


def speculators(layer=None, **keys):
    own = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
    return own | {"transformer_layer_config": LAYER | (layer or {}), "draft_vocab_size": 300} | keys


@pytest.mark.parametrize(
    "config",
    [
        EAGLE,
        EAGLE | {"architectures": ["Eagle3LlamaForCausalLM"]},
        EAGLE | {"architectures": ["LlamaForCausalLM"]},
        EAGLE | {"model_type": "qwen3", "tie_word_embeddings": True},
        EAGLE | {"eagle_config": {"use_aux_hidden_state": True, STATES: []}, "fc_norm": None},
        EAGLE | {"use_sliding_window": False, "sliding_window": 128},
        speculators(),
        speculators({"layer_types": ["sliding_attention"], "sliding_window": 8192}),
    ],
)
def test_every_spelling_gives_the_same_draft(config):
    draft = parse_draft(config, TARGET)
    assert (draft.kind, draft.head_size, draft.state_layers) == ("eagle3", 300, (2, 30, 58))
    assert replace(draft.shape, max_positions=512) == parse_architecture(LAYER)
    assert not any((draft.fc_norm, draft.norm_output, draft.norm_before_residual))


def test_speculators_layers_may_be_several_and_qwens():
    layer = {"model_type": "qwen3", "num_hidden_layers": 2}
    shape = parse_draft(speculators(layer), TARGET).shape
    assert (shape.qk_norm, shape.layers) == (True, 2)


@pytest.mark.parametrize("name", ["Eagle3DeepseekV2ForCausalLM", "Eagle3DeepseekV3ForCausalLM"])
def test_an_mla_draft_is_dense_and_has_its_own_rope(name):
    rope = {"type": "yarn", "factor": 64, "beta_fast": 1, "original_max_position_embeddings": 4096}
    config = LAYER | {"architectures": [name], "model_type": "deepseek_v2", "rope_scaling": rope}
    draft = parse_draft(config | {"kv_lora_rank": 32, "first_k_dense_replace": 0}, TARGET)
    shape = draft.shape
    assert (shape.experts, shape.latent.rank, shape.kv_heads) == (None, 32, 1)
    assert (shape.rope.beta_fast, shape.rope.factor, draft.head_size) == (1, 64, 1000)


@pytest.mark.parametrize(
    ("keys", "layers"),
    [
        ({STATES: [1, 29, 61]}, (1, 29, 61)),
        ({"eagle_config": {STATES: [1, 29, 57]}}, (2, 30, 58)),
        ({"eagle_config": {STATES: [3, 20, 40, 60]}}, (4, 21, 41, 61)),
        ({"eagle_config": {STATES: [2, 30, 58]}}, (2, 30, 58)),
        ({"eagle_config": {STATES: [24, 30, 61]}}, (24, 30, 61)),
        ({STATES: [5, 6, 7], "eagle_config": {STATES: [1, 29, 57]}}, (5, 6, 7)),
    ],
)
def test_state_layers_count_inputs_however_the_config_counts(keys, layers):
    assert parse_draft(EAGLE | keys, TARGET).state_layers == layers


@pytest.mark.parametrize(
    "key", ["fc_norm", "norm_output", "norm_before_fc", "norm_before_residual"]
)
def test_a_variant_is_found_in_any_section(key):
    on = {key: True}
    for config in (EAGLE | on, EAGLE | {"eagle_config": on}, speculators(**on), speculators(on)):
        assert getattr(parse_draft(config, TARGET), key)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (EAGLE | {"hidden_size": 128}, "^hidden_size is 128, and the model's is 64"),
        (speculators(target_hidden_size=32), "target_hidden_size is 32"),
        (EAGLE | {"vocab_size": 999}, "vocab_size is 999, and the model's is 1000"),
        (EAGLE | {"draft_vocab_size": 1001}, "draft_vocab_size is 1001, above"),
        (EAGLE | {STATES: [2, 30, 62]}, r"is \[2, 30, 62\], but the model has 61 layers"),
        (EAGLE | {STATES: [-1]}, r"is \[-1\], but"),
        (EAGLE | {STATES: "2,30,58"}, f"Expected `array`.*{STATES}"),
        (EAGLE | {"num_aux_hidden_states": 5}, "should name that many layers, not 3"),
        (EAGLE | {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state is not"),
        (EAGLE | {"eagle_config": {"parallel_draft_step": 4}}, "parallel_draft_step .* is 1"),
        (EAGLE | {"eagle_config": []}, "eagle_config is no mapping"),
        (EAGLE | {"use_moe": True}, "use_moe is not supported"),
        (EAGLE | {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (EAGLE | {"fc_norm": True, "norm_before_fc": True}, "cannot both be true"),
        (EAGLE | {"use_sliding_window": True, "sliding_window": 128}, "sliding_window of 128"),
        (speculators({"layer_types": ["sliding_attention"], "sliding_window": 64}), "of 64 tokens"),
        (speculators({"layer_types": ["linear_attention"]}), "has 'linear_attention'"),
        (speculators({"model_type": "gemma3"}), "'gemma3'; Baton runs EAGLE-3 with llama or qwen3"),
        (speculators(speculators_model_type="eagle"), "EAGLE-1 or EAGLE-2"),
        (speculators(speculators_model_type="peagle"), "a parallel draft is not"),
        (speculators(speculators_model_type="mtp"), r"\(mtp\) is not supported.*`draft: mtp`"),
        (LAYER | {"architectures": ["LlamaForCausalLMEagle"]}, "EAGLE-1 or EAGLE-2"),
        (LAYER | {"architectures": ["Eagle3GemmaForCausalLM"]}, r"this draft \(Eagle3Gemma"),
        (LAYER | {"architectures": ["DFlashDraftModel"]}, "a DFlash draft is not supported"),
        (LAYER | {"dflash_config": {}, "architectures": ["Qwen3DSparkModel"]}, "a DSpark draft"),
        ({"medusa_num_heads": 4}, "a Medusa draft is not supported"),
        ({"model_type": "mlp_speculator"}, "an MLP speculator is not supported"),
        (LAYER | {"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        (EAGLE | {"use_sliding_window": True, "sliding_window": 128}, "sliding_window of 128"),
    ],
)
def test_a_draft_that_would_not_work_is_refused_with_the_reason(config, complaint):
    with pytest.raises(SetupError, match=complaint):
        parse_draft(config, TARGET)


def test_the_default_state_layers_must_exist():
    with pytest.raises(SetupError, match=r"missing, which means \[2, 1, -1\], but .* 2 layers"):
        parse_draft(EAGLE, replace(TARGET, layers=2))


@pytest.mark.parametrize(("own", "head_size"), [(990, 990), (1024, 1000)])
def test_a_whole_model_guesses_only_the_tokens_that_both_have(own, head_size):
    draft = parse_draft(LAYER | {"vocab_size": own, "hidden_size": 32}, TARGET)
    assert (draft.kind, draft.head_size, draft.state_layers) == ("model", head_size, ())


def test_a_whole_model_loses_its_vision_tower():
    config = {"model_type": "idefics3", "text_config": LAYER, "vision_config": {"patch_size": 16}}
    shape = parse_draft(config, TARGET).shape
    assert (shape.vision, shape.prefix) == (None, "model.text_model")


@pytest.mark.parametrize(
    ("keys", "moe_layers"),
    [({}, (0,)), ({"first_k_dense_replace": 62}, None)],
)
def test_mtp_is_one_more_layer_of_the_target(keys, moe_layers):
    target = parse_architecture(TARGET_CONFIG | {"model_type": "deepseek_v3"} | keys)
    draft = mtp_of(target)
    assert (draft.kind, draft.state_layers, draft.head_size) == ("mtp", (61,), 1000)
    assert (draft.shape.layers, draft.shape.latent) == (1, target.latent)
    assert (draft.shape.experts and draft.shape.experts.layers) == moe_layers


def test_mtp_needs_a_model_that_has_the_layer():
    with pytest.raises(SetupError, match="no MTP layer"):
        mtp_of(TARGET)
