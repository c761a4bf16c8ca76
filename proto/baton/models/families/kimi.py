"""Kimi K2.5: the Kimi K2 decoder with a MoonViT vision tower."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture, VisionConfig
from baton.models.families.common import Config, Count, Size, convert

# Moonshot's key names, and the names that transformers writes when it saves the model again.
_MOONVIT_KEYS = {
    "vt_hidden_size": "hidden_size",
    "vt_intermediate_size": "intermediate_size",
    "vt_num_hidden_layers": "num_hidden_layers",
    "vt_num_attention_heads": "num_attention_heads",
    "init_pos_emb_height": "pos_emb_height",
    "init_pos_emb_width": "pos_emb_width",
    "projector_ln_eps": "projection_layer_norm_eps",
    "media_placeholder_token_id": "image_token_id",
}


class _MoonVit(Struct):
    image_token_id: Count = 163_605
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_hidden_layers: Size = 27
    num_attention_heads: Size = 16
    patch_size: Size = 14
    pos_emb_height: Size = 64
    pos_emb_width: Size = 64
    merge_kernel_size: tuple[Literal[2], Literal[2]] = (2, 2)
    projection_layer_norm_eps: float = 1e-5
    projector_hidden_act: Literal["gelu"] = "gelu"
    mm_projector_type: Literal["patchmerger"] = "patchmerger"
    merge_type: Literal["sd2_tpool"] = "sd2_tpool"


def read_kimi_k25(decoder: Architecture, raw: Config) -> Architecture:
    renamed = {new: raw[old] for old, new in _MOONVIT_KEYS.items() if old in raw}
    config = convert(raw | renamed, _MoonVit)
    if config.hidden_size % (config.num_attention_heads * 4):  # 2D RoPE rotates groups of four
        raise SetupError("vision_config: the hidden size does not suit the number of heads")
    vision = VisionConfig(
        kind="moonvit",
        token=config.image_token_id,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        patch=config.patch_size,
        merge=2,
        table=(config.pos_emb_height, config.pos_emb_width),
        norm_epsilon=config.projection_layer_norm_eps,
    )
    names = {"prefix": "language_model.model", "head_name": "language_model.lm_head"}
    return replace(decoder, vision=vision, **names)
