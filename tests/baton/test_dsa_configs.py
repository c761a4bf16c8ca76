"""The configs of DeepSeek-V3.2 and GLM-5, and of the models that they grew from."""

import pytest

from baton.errors import SetupError
from baton.models.cache import KVSpec, block_parts
from baton.models.families import parse_architecture
from tests.support.dsa_configs import DEEPSEEK_V3, DEEPSEEK_V32, GLM_5, GLM_5_2, KIMI_K2


@pytest.mark.parametrize(
    ("config", "token_bytes", "scale"),
    [
        (DEEPSEEK_V3, 61 * 1152, 0.135234),
        (KIMI_K2, 61 * 1152, 0.130861),
        (DEEPSEEK_V32, 61 * (1152 + 256), 0.135234),
        (GLM_5, 78 * (1152 + 256), 1 / 16),
        (GLM_5_2, 78 * 1152 + 21 * 256, 1 / 16),
    ],
)
def test_published_configs_give_their_cache_size_and_scale(config, token_bytes, scale):
    shape = parse_architecture(config)
    assert KVSpec(block_parts(shape, "bfloat16")).block_bytes == 16 * token_bytes
    assert shape.attention_scale == pytest.approx(scale, 1e-5)


def test_only_glm_interleaves_the_indexers_rope_unless_the_config_says_otherwise():
    configs = DEEPSEEK_V32, GLM_5 | {"indexer_rope_interleave": None}
    assert [parse_architecture(own).indexer.interleaved for own in configs] == [False, True]
    assert not parse_architecture(GLM_5 | {"indexer_rope_interleave": False}).indexer.interleaved


@pytest.mark.parametrize(
    ("keys", "layers"),
    [
        ({}, (0, 1, 2, 3, 4, 5)),
        ({"index_topk_freq": 2}, (0, 1, 3, 5)),
        ({"index_topk_freq": 3, "index_skip_topk_offset": 1}, (0, 3)),
        ({"index_topk_freq": 2, "index_topk_pattern": "FSSFFS"}, (0, 3, 4)),
        ({"index_topk_pattern": ["full", "shared"] * 3}, (0, 2, 4)),
        ({"index_topk_pattern": "FFFFFF", "indexer_types": ["full"] + ["shared"] * 6}, (0,)),
    ],
)
def test_each_way_to_name_the_layers_with_an_indexer(keys, layers):
    assert parse_architecture(GLM_5 | {"num_hidden_layers": 6} | keys).indexer.layers == layers


def test_mlp_layer_types_and_num_experts_win_over_the_older_keys():
    keys = {"num_hidden_layers": 3, "mlp_layer_types": ["sparse", "dense", "sparse"]}
    experts = parse_architecture(GLM_5 | keys | {"num_experts": 16}).experts
    assert (experts.layers, experts.count) == ((0, 2), 16)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"indexer_types": ["full"]}, "indexer_types has 1 entries"),
        ({"indexer_types": ["shared"] + ["full"] * 77}, "first layer's indexer"),
        ({"index_topk_pattern": "FX" * 39}, "index_topk_pattern"),
        ({"layer_types": ["linear_attention"] * 78}, "layer_types"),
        ({"index_kpool": 4}, "index_kpool"),
        ({"index_topk": 10**6}, "index_topk"),
        ({"index_head_dim": 32}, "index_head_dim"),
        ({"q_lora_rank": None}, "q_lora_rank"),
    ],
)
def test_what_is_not_implemented_is_refused(keys, complaint):
    with pytest.raises(SetupError, match=complaint):
        parse_architecture(GLM_5 | keys)
