"""Qwen3.5 to 3.8, dense or with experts: three Gated DeltaNet layers to one of gated attention.

Only text is served. A text token has the same position on all three axes of M-RoPE, which is then
plain RoPE, whatever `mrope_section` is.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture, MtpNames
from baton.models.delta import DeltaConfig
from baton.models.families.common import Config, Count, Size, convert
from baton.models.families.llama import read_llama
from baton.models.moe import MoEConfig, MoENames

_MTP = MtpNames(
    layer="mtp.layers.0",
    embedding_norm="mtp.pre_fc_norm_embedding",
    state_norm="mtp.pre_fc_norm_hidden",
    projection="mtp.fc",
    norm="mtp.norm",
)
_MOE = MoENames(shared="shared_expert", stacked=("experts.gate_up_proj", "experts.down_proj"))
_DeltaDim = Annotated[int, Meta(ge=1, le=256)]  # the GPU kernels keep a head's state in registers


class _Text(Struct):
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Size = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: _DeltaDim = 128
    linear_value_head_dim: _DeltaDim = 128
    linear_conv_kernel_dim: Size = 4
    mtp_num_hidden_layers: Count = 0
    mtp_use_dedicated_embeddings: bool = False
    attn_output_gate: bool = True
    output_gate_type: Literal["silu", "swish"] = "silu"  # of Gated DeltaNet's norm
    rope_parameters: dict[str, Any] = {}
    rope_scaling: dict[str, Any] = {}


class _Rotary(Struct):
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 0.25


class _Moe(Struct):
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True
    mlp_only_layers: list[int] = []
    decoder_sparse_step: Size = 1


def read_text(raw: Config) -> Architecture:
    shape, config = read_llama(raw, default_head_dim=256), convert(raw, _Text)
    if not config.attn_output_gate:
        raise SetupError("attn_output_gate: false is not supported")
    rotary = convert(raw | config.rope_parameters | config.rope_scaling, _Rotary)
    rotary_dim = int(shape.head_dim * rotary.partial_rotary_factor)
    if rotary_dim % 2 or not rotary_dim:
        raise SetupError("partial_rotary_factor must leave an even, positive part of head_dim")
    # An MTP layer with its own embedding is left unread, and the model is served without it.
    draft_layers = 0 if config.mtp_use_dedicated_embeddings else config.mtp_num_hidden_layers
    return replace(
        shape,
        delta=_read_delta(config, shape.layers),
        qk_norm=True,
        norm_offset=1.0,
        output_gate=True,
        rotary_dim=rotary_dim,
        draft_layers=draft_layers,
        mtp_names=_MTP,
    )


def read_moe_text(raw: Config) -> Architecture:
    config = convert(raw, _Moe)
    if config.mlp_only_layers or config.decoder_sparse_step != 1 or not config.norm_topk_prob:
        raise SetupError(
            "mlp_only_layers, decoder_sparse_step and norm_topk_prob must have their defaults"
        )
    shape = read_text(raw | {"intermediate_size": config.moe_intermediate_size})  # none is dense
    experts = MoEConfig(
        layers=tuple(range(shape.layers)),
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        shared_size=config.shared_expert_intermediate_size,
        shared_gate=True,
        names=_MOE,
    )
    return replace(shape, experts=experts)


def read_whole(decoder: Architecture, raw: Config) -> Architecture:
    return replace(decoder, prefix="model.language_model", unread=r"model\.visual\..*")


def _read_delta(config: _Text, layers: int) -> DeltaConfig | None:
    if config.layer_types is None:
        recurrent = [(index + 1) % config.full_attention_interval > 0 for index in range(layers)]
    else:
        recurrent = [kind == "linear_attention" for kind in config.layer_types]
    if len(recurrent) != layers:
        raise SetupError(f"layer_types has {len(recurrent)} entries, for {layers} layers")
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise SetupError("linear_num_key_heads must divide linear_num_value_heads")
    delta = DeltaConfig(
        layers=tuple(index for index in range(layers) if recurrent[index]),
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
    )
    return delta if delta.layers else None
