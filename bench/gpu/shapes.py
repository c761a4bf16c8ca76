"""The models whose shapes are checked and timed. Their weights are random."""

from typing import Any

from msgspec.structs import replace

from baton.blocks import DType
from baton.models.families import parse_architecture
from baton.models.families.drafts import mtp_of, parse_draft
from baton.specs import DraftSpec, ModelSpec, SamplingOptions

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
}
TINY_LLAMA = LLAMA_8B | {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}

_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "group_size": 32}
# K2.5's first layer, which is dense, and one of its sixty MoE layers.
KIMI_LAYERS = {
    "model_type": "kimi_k2",
    "vocab_size": 163_840,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 2,
    "num_attention_heads": 64,
    "max_position_embeddings": 262_144,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "quantization_config": {"format": "pack-quantized", "config_groups": {"": {"weights": _INT4}}},
}
# What one rank computes of those layers at `tp` 8, with fewer experts.
KIMI_RANK = KIMI_LAYERS | {
    "vocab_size": 20_480,
    "intermediate_size": 2304,
    "num_attention_heads": 8,
    "moe_intermediate_size": 256,
    "n_routed_experts": 48,
}
TINY_KIMI = KIMI_LAYERS | {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
}
TINY_GLM = TINY_KIMI | {
    "model_type": "glm_moe_dsa",
    "quantization_config": None,
    "indexer_types": ["full", "shared"],
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 8,
}
TINY_QWEN3_5 = TINY_LLAMA | {
    "model_type": "qwen3_5_text",
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "mtp_num_hidden_layers": 1,
}
TINY_GPT_OSS = TINY_LLAMA | {
    "model_type": "gpt_oss",
    "head_dim": 16,
    "sliding_window": 24,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "quantization_config": {"quant_method": "mxfp4"},
}
WITH_STATE = {"Qwen3.5": TINY_QWEN3_5, "gpt-oss": TINY_GPT_OSS}


def spec_of(config: dict[str, Any], dtype: DType = "bfloat16", fp8_kv: bool = False) -> ModelSpec:
    arch = parse_architecture(config)
    return ModelSpec(
        name=arch.family,
        folder="",
        architecture=arch,
        dtype=dtype,
        fp8_kv=fp8_kv,
        max_context=arch.max_positions,
        defaults=SamplingOptions(),
        random_weights=True,
    )


def eagle_for(config: dict[str, Any], head_size: int) -> dict[str, Any]:
    """The config of an EAGLE-3 draft whose one layer is shaped like the target's."""
    is_mla, last = config["model_type"] != "llama", config["num_hidden_layers"] - 1
    return {key: value for key, value in config.items() if key != "quantization_config"} | {
        "architectures": ["Eagle3DeepseekV2ForCausalLM" if is_mla else "LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": head_size,
        "eagle_aux_hidden_state_layer_ids": [0, last // 2, last],
    }


def with_draft(spec: ModelSpec, config: dict[str, Any] | None, tokens: int) -> ModelSpec:
    """Each stream drafts `tokens` in every step. With no `config`, the draft is the MTP layer."""
    shape = parse_draft(config, spec.architecture) if config else mtp_of(spec.architecture)
    draft = DraftSpec(name=shape.kind, folder="", architecture=shape, fixed_tokens=tokens)
    return replace(spec, draft=draft)


# Tiny targets, each with its draft's config.
DRAFTED: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "EAGLE-3": (TINY_LLAMA, eagle_for(TINY_LLAMA, 280)),
    "EAGLE-3 with MLA": (TINY_KIMI, eagle_for(TINY_KIMI, 300)),
    "MTP": (TINY_KIMI, None),
    "a whole model": (TINY_LLAMA, TINY_LLAMA | {"hidden_size": 32, "num_attention_heads": 2}),
}
