"""Llama, SmolLM2 and Mistral. The other decoder families start from this reader."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture, Positive, RopeConfig
from baton.models.families.common import Config, Size, convert
from baton.models.families.windows import with_window

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}


class _Llama(Struct, kw_only=True):
    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    max_position_embeddings: Size = 2048
    rope_theta: Positive = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False


def read_llama(raw: Config, default_head_dim: int | None = None) -> Architecture:
    config = convert(raw, _Llama)
    if config.hidden_act not in ("silu", "swish"):
        raise SetupError(f"hidden_act {config.hidden_act!r} is not supported; only silu is")
    family, heads = config.model_type, config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_dim = config.head_dim or default_head_dim or config.hidden_size // heads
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
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
    )


def read_mistral(raw: Config) -> Architecture:
    raw = _MISTRAL | raw
    shape = replace(read_llama(raw), qkv_bias=False, output_bias=False)
    return with_window(shape, raw | {"use_sliding_window": True}, range(shape.layers))


def _parse_rope(config: _Llama) -> RopeConfig:
    given = (config.rope_parameters or {}) | (config.rope_scaling or {})
    defaults = {
        "rope_theta": config.rope_theta,
        "original_max_position_embeddings": config.max_position_embeddings,
    }
    # `rope_scaling` is the key that users add by hand, so its type wins, under either spelling.
    scaling = config.rope_scaling or given
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind not in ROPE_TYPES:
        raise SetupError(f"rope_type {kind!r} is not supported; Baton has {', '.join(ROPE_TYPES)}")
    return convert(defaults | given | {"rope_type": kind}, RopeConfig)


def _max_positions(config: _Llama, rope: RopeConfig) -> int:
    # Dynamic scaling does not extend the context. Past this length it changes the keys of
    # earlier tokens, which would invalidate the KV cache.
    positions = config.max_position_embeddings
    if rope.rope_type == "yarn":
        positions = max(positions, int(rope.original_max_position_embeddings * rope.factor))
    return positions
