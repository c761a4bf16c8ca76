"""Qwen2, Qwen3 and Qwen3 MoE."""

from msgspec import Struct
from msgspec.structs import replace

from baton.models.architecture import Architecture
from baton.models.families.common import Config, Count, Size, convert
from baton.models.families.llama import read_llama
from baton.models.families.windows import with_window
from baton.models.moe import MoEConfig

_DEFAULTS = {"sliding_window": 4096}  # a null there means that there is no window


class _Qwen(Struct):
    max_window_layers: Count = 28  # despite the name, how many first layers have no window


class _QwenMoe(Struct):
    moe_intermediate_size: Size = 768
    num_experts: Size = 128
    num_local_experts: Size | None = None
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = []


def read_qwen2(raw: Config) -> Architecture:
    return _with_window(replace(read_llama(raw), qkv_bias=True, output_bias=False), raw)


def read_qwen3(raw: Config) -> Architecture:
    return _with_window(replace(read_llama(raw, default_head_dim=128), qk_norm=True), raw)


def read_qwen3_moe(raw: Config) -> Architecture:
    shape, config = read_llama(raw), convert(raw, _QwenMoe)
    sparse = range(config.decoder_sparse_step - 1, shape.layers, config.decoder_sparse_step)
    experts = MoEConfig(
        layers=tuple(index for index in sparse if index not in config.mlp_only_layers),
        count=config.num_local_experts or config.num_experts,
        chosen=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        normalize=config.norm_topk_prob,
    )
    shape = replace(shape, experts=experts, qk_norm=True)
    # In transformers, this family's window is on all layers or on none.
    return with_window(shape, _DEFAULTS | raw | {"layer_types": None}, range(shape.layers))


def _with_window(shape: Architecture, raw: Config) -> Architecture:
    first = convert(raw, _Qwen).max_window_layers
    return with_window(shape, _DEFAULTS | raw, range(first, shape.layers))
