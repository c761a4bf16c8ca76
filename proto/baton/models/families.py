"""Reads each supported family's `config.json` into an `Architecture`, without torch."""

import math
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import (
    INT4_GROUP,
    Architecture,
    MLAConfig,
    MoEConfig,
    Positive,
    RopeConfig,
    VisionConfig,
)

DEEPSEEK_SHAPED = ("deepseek_v3", "kimi_k2")
DECODERS = ("llama", "qwen2", "qwen3", "qwen3_moe", "granitemoe", *DEEPSEEK_SHAPED)
FAMILIES = (*DECODERS, "kimi_k25", "idefics3")
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")

_Size = Annotated[int, Meta(ge=1)]
_Count = Annotated[int, Meta(ge=0)]
_Kind = TypeVar("_Kind")

# Moonshot's spelling, and transformers' when it saves the model again.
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


class _Decoder(Struct, kw_only=True):
    """Here and below: the keys that matter, with the names and defaults of transformers."""

    model_type: str
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    max_position_embeddings: _Size = 2048
    rope_theta: Positive = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: _Size | None = None


class _Granite(Struct):
    num_local_experts: _Size = 8
    num_experts_per_tok: _Size = 2
    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


class _QwenMoe(Struct):
    moe_intermediate_size: _Size = 768
    num_experts: _Size = 128
    num_local_experts: _Size | None = None
    num_experts_per_tok: _Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: _Size = 1
    mlp_only_layers: list[int] = []


class _DeepSeek(Struct):
    kv_lora_rank: _Size = 512
    qk_nope_head_dim: _Size = 128
    qk_rope_head_dim: _Size = 64
    v_head_dim: _Size = 128
    q_lora_rank: _Size | None = None
    rope_interleave: bool = True
    moe_intermediate_size: _Size = 2048
    n_routed_experts: _Size = 256
    n_shared_experts: _Count = 1
    num_experts_per_tok: _Size = 8
    first_k_dense_replace: _Count = 3
    moe_layer_freq: _Size = 1
    num_nextn_predict_layers: _Count = 1
    n_group: _Size = 8
    topk_group: _Size = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    attention_bias: bool = False


class _MoonVit(Struct):
    image_token_id: _Count = 163_605
    hidden_size: _Size = 1152
    intermediate_size: _Size = 4304
    num_hidden_layers: _Size = 27
    num_attention_heads: _Size = 16
    patch_size: _Size = 14
    pos_emb_height: _Size = 64
    pos_emb_width: _Size = 64
    merge_kernel_size: tuple[Literal[2], Literal[2]] = (2, 2)
    projection_layer_norm_eps: float = 1e-5
    projector_hidden_act: Literal["gelu"] = "gelu"
    mm_projector_type: Literal["patchmerger"] = "patchmerger"
    merge_type: Literal["sd2_tpool"] = "sd2_tpool"


class _Siglip(Struct):
    image_token_id: _Count = 128_257
    scale_factor: _Size = 2
    hidden_size: _Size = 1152
    intermediate_size: _Size = 3072
    num_hidden_layers: _Size = 12
    num_attention_heads: _Size = 16
    patch_size: _Size = 32
    image_size: _Size = 224
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


def parse_architecture(raw: dict[str, Any]) -> Architecture:
    family = _model_type(raw, FAMILIES)
    if family in DECODERS:
        return _decoder(raw)
    text, vision = _section(raw, "text_config"), _section(raw, "vision_config")
    outer = {
        key: raw[key]
        for key in ("quantization_config", "tie_word_embeddings")
        if raw.get(key) is not None
    }
    if family == "kimi_k25":
        shape = _decoder({"model_type": "kimi_k2"} | text | outer)
        names = {"prefix": "language_model.model", "head_name": "language_model.lm_head"}
        return replace(shape, family=family, vision=_moonvit(raw | vision), **names)
    shape = _decoder({"model_type": "llama"} | text | outer)
    return replace(shape, family=family, vision=_siglip(raw | vision), prefix="model.text_model")


def _decoder(raw: dict[str, Any]) -> Architecture:
    family = _model_type(raw, DECODERS)
    shape = _llama(_convert(raw, _Decoder))
    if family == "granitemoe":
        shape = _granite(shape, _convert(raw, _Granite))
    elif family == "qwen3_moe":
        shape = _qwen_moe(shape, _convert(raw, _QwenMoe))
    elif family in DEEPSEEK_SHAPED:
        # A null rank means no compression, which is not the same as leaving the key out.
        shape = _deepseek(shape, _convert({"q_lora_rank": 1536} | raw, _DeepSeek))
    if shape.head_dim % 2 or not shape.head_dim:
        raise SetupError(f"head_dim must be even and positive, not {shape.head_dim}")
    if shape.experts:
        _check_choice(shape.experts)
    quantization = raw.get("quantization_config")
    return _quantized(shape, quantization) if quantization else shape


def _llama(config: _Decoder) -> Architecture:
    if config.hidden_act not in ("silu", "swish"):
        raise SetupError(f"hidden_act {config.hidden_act!r} is not supported; only silu is")
    family, heads = config.model_type, config.num_attention_heads
    kv_heads = 1 if family in DEEPSEEK_SHAPED else config.num_key_value_heads or heads
    head_dim = config.head_dim or (128 if family == "qwen3" else config.hidden_size // heads)
    if heads % kv_heads:
        raise SetupError("num_key_value_heads must divide num_attention_heads")
    rope = _parse_rope(config)
    return Architecture(
        family=family,
        prefix="model",
        head_name="lm_head",
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_epsilon=config.rms_norm_eps,
        max_positions=_max_positions(config, rope),
        rope=rope,
        tied_embeddings=config.tie_word_embeddings,
        attention_scale=max(head_dim, 1) ** -0.5,
        qkv_bias=family == "qwen2" or config.attention_bias,
        output_bias=family != "qwen2" and config.attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family in ("qwen3", "qwen3_moe"),
    )


def _granite(shape: Architecture, config: _Granite) -> Architecture:
    experts = MoEConfig(
        layers=tuple(range(shape.layers)),
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        size=shape.mlp_size,
    )
    return replace(
        shape,
        experts=experts,
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _qwen_moe(shape: Architecture, config: _QwenMoe) -> Architecture:
    step = config.decoder_sparse_step
    experts = MoEConfig(
        layers=tuple(
            i for i in range(step - 1, shape.layers, step) if i not in config.mlp_only_layers
        ),
        count=config.num_local_experts or config.num_experts,
        chosen=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        normalize=config.norm_topk_prob,
    )
    return replace(shape, experts=experts)


def _deepseek(shape: Architecture, config: _DeepSeek) -> Architecture:
    if config.attention_bias:
        raise SetupError("attention_bias is not supported with latent attention")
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
    shape = replace(shape, head_dim=config.qk_rope_head_dim, attention_scale=scale)
    return replace(
        shape, latent=latent, experts=experts, draft_layers=config.num_nextn_predict_layers
    )


def _check_choice(experts: MoEConfig) -> None:
    members, rest = divmod(experts.count, experts.groups)
    if rest or experts.chosen_groups > experts.groups or (experts.groups > 1 and members < 2):
        raise SetupError("n_group must divide the experts into pairs or more, and cover topk_group")
    if experts.chosen > members * experts.chosen_groups:
        raise SetupError("num_experts_per_tok is more than the experts that it can choose from")


def _quantized(shape: Architecture, config: Any) -> Architecture:
    wanted = {"num_bits": 4, "type": "int", "symmetric": True, "group_size": INT4_GROUP}
    try:
        schemes = list(config["config_groups"].values())
        known = config["format"] == "pack-quantized" and all(
            wanted.items() <= scheme["weights"].items()
            and scheme["weights"].get("actorder") not in ("group", "dynamic", True)
            and not scheme.get("input_activations")
            for scheme in schemes
        )
    except (KeyError, TypeError, AttributeError):
        known = False
    if not known or not shape.experts or shape.family == "granitemoe":
        raise SetupError(
            "quantization_config is not supported: the only quantized weights that Baton reads are "
            f"routed experts in symmetric INT4, pack-quantized in groups of {INT4_GROUP}"
        )
    if shape.hidden_size % INT4_GROUP or shape.experts.size % INT4_GROUP:
        raise SetupError(f"INT4 needs hidden and expert sizes that are multiples of {INT4_GROUP}")
    return replace(shape, experts=replace(shape.experts, int4=True))


def _moonvit(raw: dict[str, Any]) -> VisionConfig:
    config = _convert(
        raw | {new: raw[old] for old, new in _MOONVIT_KEYS.items() if old in raw}, _MoonVit
    )
    table = (config.pos_emb_height, config.pos_emb_width)
    return _vision("moonvit", config, 2, table, config.projection_layer_norm_eps)


def _siglip(raw: dict[str, Any]) -> VisionConfig:
    config = _convert(raw, _Siglip)
    side = config.image_size // config.patch_size
    return _vision("siglip", config, config.scale_factor, (side, side), config.layer_norm_eps)


def _vision(
    kind: Literal["moonvit", "siglip"],
    config: _MoonVit | _Siglip,
    merge: int,
    table: tuple[int, int],
    epsilon: float,
) -> VisionConfig:
    unit = 4 if kind == "moonvit" else 1  # its rotations take a head's dimensions in fours
    if config.hidden_size % (config.num_attention_heads * unit):
        raise SetupError("vision_config: the hidden size does not suit the number of heads")
    if kind == "siglip" and (table[0] % merge or not table[0]):
        raise SetupError("scale_factor must divide the patches along a side of image_size")
    return VisionConfig(
        kind=kind,
        token=config.image_token_id,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        patch=config.patch_size,
        merge=merge,
        table=table,
        norm_epsilon=epsilon,
    )


def _model_type(raw: dict[str, Any], known: tuple[str, ...]) -> str:
    if raw.get("model_type") not in known:
        raise SetupError(
            f"model_type {raw.get('model_type')!r} is not supported; Baton runs {', '.join(known)}"
        )
    return raw["model_type"]


def _section(raw: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(raw.get(key), dict):
        raise SetupError(f"{key} is missing")
    return raw[key]


def _convert(raw: dict[str, Any], kind: type[_Kind]) -> _Kind:
    try:
        return msgspec.convert({k: v for k, v in raw.items() if v is not None}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(str(error)) from None


def _parse_rope(config: _Decoder) -> RopeConfig:
    given = (config.rope_parameters or {}) | (config.rope_scaling or {})
    defaults = {
        "rope_theta": config.rope_theta,
        "original_max_position_embeddings": config.max_position_embeddings,
    }
    # `rope_scaling` is what people add by hand, so its type wins, in the older spelling too.
    scaling = config.rope_scaling or given
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind not in ROPE_TYPES:
        raise SetupError(f"rope_type {kind!r} is not supported; Baton has {', '.join(ROPE_TYPES)}")
    return _convert(defaults | given | {"rope_type": kind}, RopeConfig)


def _max_positions(config: _Decoder, rope: RopeConfig) -> int:
    # Dynamic scaling starts past this length, and there changes the keys of earlier tokens,
    # which no cache can follow. So it does not extend the context.
    positions = config.max_position_embeddings
    if rope.rope_type == "yarn":
        positions = max(positions, int(rope.original_max_position_embeddings * rope.factor))
    if config.use_sliding_window and config.sliding_window:
        # Up to the window's length, full attention gives the same result.
        positions = min(positions, config.sliding_window)
    return positions
