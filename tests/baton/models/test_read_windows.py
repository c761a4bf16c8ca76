"""Windows and layers without RoPE are read as transformers reads them, or refused."""

import pytest

from baton.errors import SetupError
from baton.models.architecture import WindowConfig
from baton.models.families import parse_architecture
from baton.models.families.drafts import parse_draft
from baton.models.families.llama import read_mistral

FULL, SLIDING = "full_attention", "sliding_attention"
BASE = {
    "model_type": "qwen3",
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "max_position_embeddings": 8192,
}
ON = {"use_sliding_window": True, "max_window_layers": 3}


def window(tokens, *layers):
    return WindowConfig(layers=layers, tokens=tokens)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (ON, window(4096, 3)),
        (ON | {"sliding_window": None}, None),
        (ON | {"sliding_window": 8192}, None),
        (ON | {"max_window_layers": 4}, None),
        (ON | {"use_sliding_window": False, "sliding_window": 64}, None),
        (ON | {"layer_types": [FULL, SLIDING, FULL, FULL]}, window(4096, 1)),
        (ON | {"model_type": "qwen2", "sliding_window": 64}, window(64, 3)),
        (ON | {"model_type": "qwen3_moe"}, window(4096, 0, 1, 2, 3)),
        (ON | {"model_type": "llama", "sliding_window": 64}, None),
        (ON | {"model_type": "smollm3"}, None),
        (ON | {"model_type": "smollm3", "sliding_window": 64}, window(64, 3)),
        ({"model_type": "gpt_oss"}, window(128, 0, 2)),
    ],
)
def test_a_window_is_on_the_layers_that_the_family_gives_it(changes, expected):
    shape = parse_architecture(BASE | changes)
    assert shape.window == expected
    assert shape.max_positions >= 8192


def test_mistral_has_a_window_unless_it_is_null():
    raw = BASE | {"model_type": "mistral"}
    assert read_mistral(raw).window == window(4096, 0, 1, 2, 3)
    assert read_mistral(raw | {"layer_types": [SLIDING, FULL] * 2}).window == window(4096, 0, 2)
    assert read_mistral(raw | {"sliding_window": None}).window is None


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (ON | {"layer_types": ["chunked_attention"] * 4}, "'chunked_attention', which is not"),
        (ON | {"layer_types": [SLIDING]}, "layer_types has 1 entries for 4 layers"),
        ({"layer_types": [SLIDING] * 4}, "use_sliding_window is not set"),
        (ON | {"sliding_window": -1}, "sliding_window"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "has 2 entries for 4 layers"),
    ],
)
def test_a_config_that_contradicts_itself_is_refused(changes, complaint):
    with pytest.raises(SetupError, match=complaint):
        parse_architecture(BASE | changes)


def test_smollm3_marks_the_layers_that_have_rope():
    raw = BASE | {"model_type": "smollm3"}
    assert parse_architecture(raw).nope_layers == (3,)
    assert parse_architecture(raw | {"no_rope_layers": [0, 1, 0, 1]}).nope_layers == (0, 2)


def test_gpt_oss_has_yarn_in_its_published_spelling_and_by_default():
    raw = BASE | {"model_type": "gpt_oss"}
    scaling = {"rope_type": "yarn", "factor": 32, "truncate": False, "beta_fast": 32}
    scaling |= {"original_max_position_embeddings": 4096}
    published = parse_architecture(raw | {"rope_scaling": scaling, "rope_theta": 150_000})
    assert published == parse_architecture(raw)
    assert published.max_positions == 131_072


def test_an_eagle_draft_with_a_long_enough_window_has_full_attention():
    target = parse_architecture(BASE | {"max_position_embeddings": 4096})
    layer = BASE | ON | {"max_window_layers": 0, "sliding_window": 4096}
    raw = {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
    assert parse_draft(raw | {"draft_vocab_size": 100}, target).shape.window is None
