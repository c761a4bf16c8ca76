"""SmolVLM (Idefics3): a Llama decoder with a SigLIP vision tower."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture, VisionConfig
from baton.models.families.common import Config, Count, Size, convert


class _Siglip(Struct):
    image_token_id: Count = 128_257
    scale_factor: Size = 2
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 16
    patch_size: Size = 32
    image_size: Size = 224
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


def read_smolvlm(decoder: Architecture, raw: Config) -> Architecture:
    config = convert(raw, _Siglip)
    side = config.image_size // config.patch_size
    if config.hidden_size % config.num_attention_heads:
        raise SetupError("vision_config: the hidden size does not suit the number of heads")
    if side % config.scale_factor or not side:
        raise SetupError("scale_factor must divide the patches along a side of image_size")
    vision = VisionConfig(
        kind="siglip",
        token=config.image_token_id,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        patch=config.patch_size,
        merge=config.scale_factor,
        table=(side, side),
        norm_epsilon=config.layer_norm_eps,
    )
    return replace(decoder, vision=vision, prefix="model.text_model")
