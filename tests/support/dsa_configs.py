"""Configs with the sizes and key spellings of the published DeepSeek, Kimi K2 and GLM-5 models."""

BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_COMMON = {
    "dtype": "bfloat16",
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
}
_YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1}
_INDEXER = {"index_head_dim": 128, "index_topk": 2048}

# These are the bfloat16 forms. `published` adds the quantization that the main checkpoints have.
DEEPSEEK_V3 = _COMMON | {
    "model_type": "deepseek_v3",
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_group": 8,
    "topk_group": 4,
    "max_position_embeddings": 163_840,
    "rope_theta": 10_000,
    "rope_scaling": _YARN | {"factor": 40, "beta_fast": 32, "beta_slow": 1},
    "eos_token_id": 1,
}
KIMI_K2 = DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "vocab_size": 163_840,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 131_072,
    "rope_theta": 50_000,
    "rope_scaling": _YARN | {"factor": 32, "beta_fast": 1, "beta_slow": 1},
    "eos_token_id": 163_585,
}
DEEPSEEK_V32 = DEEPSEEK_V3 | _INDEXER | {"model_type": "deepseek_v32", "index_n_heads": 64}
GLM_5 = {
    **_COMMON,
    **_INDEXER,
    "model_type": "glm_moe_dsa",
    "vocab_size": 154_880,
    "hidden_size": 6144,
    "intermediate_size": 12_288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "head_dim": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202_752,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000},
    "rope_interleave": True,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
    "eos_token_id": [154_820, 154_827, 154_829],
}
# GLM-5.3 has this shape too. After the first three layers, only every fourth has an indexer.
GLM_5_2 = GLM_5 | {
    "head_dim": 192,
    "max_position_embeddings": 1_048_576,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8_000_000},
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "index_topk_pattern": None,
    "index_share_for_mtp_iteration": True,
    "indexer_types": ["full" if i < 3 or i % 4 == 2 else "shared" for i in range(78)],
    "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 75,
}


def published(config):
    scales = {"scale_fmt": "ue8m0"} if config["model_type"] == "deepseek_v32" else {}
    return config | {"quantization_config": BLOCK_FP8 | scales}
