"""DeepSeek-V3 and Kimi K2: MLA, and MoE with shared experts and a grouped sigmoid gate."""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture, MLAConfig, MtpNames, Positive
from baton.models.families.common import Config, Count, Size, convert
from baton.models.families.llama import read_llama
from baton.models.moe import MoEConfig


class _DeepSeek(Struct):
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    q_lora_rank: Size | None = None
    rope_interleave: bool = True
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    first_k_dense_replace: Count = 3
    moe_layer_freq: Size = 1
    num_nextn_predict_layers: Count = 1
    n_group: Size = 8
    topk_group: Size = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    attention_bias: bool = False


def read_deepseek(raw: Config) -> Architecture:
    shape = read_llama(raw | {"num_key_value_heads": 1})  # the latent is cached as one KV head
    # A null `q_lora_rank` means that queries are not compressed, unlike a missing key.
    config = convert({"q_lora_rank": 1536} | raw, _DeepSeek)
    if config.attention_bias:
        raise SetupError("attention_bias is not supported with MLA")
    latent = MLAConfig(
        rank=config.kv_lora_rank,
        query_rank=config.q_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        value_dim=config.v_head_dim,
        interleaved=config.rope_interleave,
    )
    sparse = range(config.first_k_dense_replace, shape.layers)
    experts = MoEConfig(
        layers=tuple(index for index in sparse if index % config.moe_layer_freq == 0),
        count=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        shared_size=config.n_shared_experts * config.moe_intermediate_size,
        scoring="sigmoid",
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        chosen_groups=config.topk_group,
    )
    # The scale follows the width of an expanded key, though keys are never expanded here.
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if shape.rope.rope_type != "default":
        scale *= (1 + 0.1 * shape.rope.mscale_all_dim * math.log(max(shape.rope.factor, 1))) ** 2
    shape = replace(shape, latent=latent, head_dim=config.qk_rope_head_dim, attention_scale=scale)
    mtp = f"model.layers.{shape.layers}"  # it follows the others
    names = MtpNames(
        layer=mtp,
        embedding_norm=f"{mtp}.enorm",
        state_norm=f"{mtp}.hnorm",
        projection=f"{mtp}.eh_proj",
        norm=f"{mtp}.shared_head.norm",
    )
    count = config.num_nextn_predict_layers
    return replace(shape, experts=experts, draft_layers=count, mtp_names=names)
