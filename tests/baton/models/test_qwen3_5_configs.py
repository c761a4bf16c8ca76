"""What Baton reads from Qwen3.5's configs, and what it refuses."""

import pytest

from baton.errors import SetupError
from baton.models.cache import state_parts
from baton.models.families import parse_architecture
from baton.models.families.drafts import mtp_of
from baton.models.layout import Layout

TEXT_27B = {
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "vocab_size": 248_320,
    "linear_num_value_heads": 48,
    "mtp_num_hidden_layers": 1,
    "output_gate_type": "swish",
    "rope_parameters": {"rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}


def parse(family="qwen3_5", **changes):
    text = TEXT_27B | changes
    return parse_architecture({"model_type": family, "text_config": text, "vision_config": {}})


def test_the_defaults_are_those_of_transformers():
    shape = parse()
    assert shape.full_layers == list(range(3, 64, 4))
    assert (shape.head_dim, shape.rotary_dim, shape.rope.rope_theta) == (256, 64, 1e7)
    assert (shape.delta.key_heads, shape.delta.group, shape.delta.conv_width) == (16, 3, 4)
    assert (shape.vision, mtp_of(shape).shape.delta) == (None, None)


def test_the_ring_adds_little_to_a_state():
    (part,) = state_parts(parse(), "bfloat16")
    assert 1 < part.block_bytes / (48 * 48 * 128 * 128 * 4) < 1.13


def test_the_rope_parameters_rotary_factor_wins_over_the_old_key():
    assert parse(partial_rotary_factor=0.5).rotary_dim == 128
    rope = {"partial_rotary_factor": 0.125}
    assert parse(partial_rotary_factor=0.5, rope_parameters=rope).rotary_dim == 32


def test_an_mtp_layer_with_its_own_embedding_cannot_be_the_draft():
    with pytest.raises(SetupError, match="no MTP layer"):
        mtp_of(parse(mtp_use_dedicated_embeddings=True))


def test_ranks_must_divide_the_key_heads():
    with pytest.raises(SetupError, match="16 recurrent key heads"):
        Layout(tp=12).check(parse())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("layer_types", ["linear_attention"]),
        ("layer_types", ["sliding_attention"] * 64),
        ("linear_num_value_heads", 40),
        ("linear_key_head_dim", 0),
        ("linear_value_head_dim", 257),
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("partial_rotary_factor", 0.001),
        ("partial_rotary_factor", 2),
        ("mlp_only_layers", [0]),
        ("decoder_sparse_step", 2),
        ("norm_topk_prob", False),
    ],
)
def test_a_value_that_is_not_implemented_is_refused_by_name(key, value):
    with pytest.raises(SetupError, match=key):
        parse("qwen3_5_moe", **{key: value})
