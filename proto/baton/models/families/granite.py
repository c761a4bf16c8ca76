"""Granite MoE: Llama with experts in every layer, and constant multipliers."""

from msgspec import Struct
from msgspec.structs import replace

from baton.models.architecture import Architecture, Positive
from baton.models.families.common import Config, Size, convert
from baton.models.families.llama import read_llama
from baton.models.moe import MoEConfig, MoENames


class _Granite(Struct):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2
    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


def read_granite_moe(raw: Config) -> Architecture:
    shape, config = read_llama(raw), convert(raw, _Granite)
    experts = MoEConfig(
        layers=tuple(range(shape.layers)),
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        size=shape.mlp_size,
        names=MoENames(
            module="block_sparse_moe",
            gate="router.layer",
            stacked=("input_linear.weight", "output_linear.weight"),
        ),
    )
    return replace(
        shape,
        experts=experts,
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
