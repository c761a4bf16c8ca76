"""A model's shape, read from its `config.json` without torch."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton.errors import SetupError

FAMILIES = ("llama", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")

_Size = Annotated[int, Meta(ge=1)]
_Positive = Annotated[float, Meta(gt=0)]


class RopeConfig(Struct, frozen=True):
    rope_type: str = "default"
    rope_theta: _Positive = 10_000.0
    original_max_position_embeddings: int = 0
    factor: _Positive = 1.0
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    attention_factor: float | None = None
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True


class Architecture(Struct, frozen=True, kw_only=True):
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    max_positions: int
    rope: RopeConfig
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @property
    def parameters(self) -> int:
        """In the matrices, which is nearly all of them."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.layers * (attention + 3 * self.mlp_size) + embeddings)


class _Config(Struct):
    """The keys of `config.json` that matter, as transformers spells them."""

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
    rope_theta: _Positive = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: _Size | None = None


def parse_architecture(raw: dict[str, Any]) -> Architecture:
    if raw.get("model_type") not in FAMILIES:
        raise SetupError(
            f"model_type {raw.get('model_type')!r} is not supported; "
            f"Baton runs {', '.join(FAMILIES)}"
        )
    if raw.get("quantization_config"):
        raise SetupError("quantization_config is set, and quantized weights are not supported")
    config = _convert(raw, _Config)
    if config.hidden_act not in ("silu", "swish"):
        raise SetupError(f"hidden_act {config.hidden_act!r} is not supported; only silu is")
    family, heads = config.model_type, config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_dim = config.head_dim or (128 if family == "qwen3" else config.hidden_size // heads)
    if heads % kv_heads:
        raise SetupError("num_key_value_heads must divide num_attention_heads")
    if head_dim % 2 or not head_dim:
        raise SetupError(f"head_dim must be even and positive, not {head_dim}")
    rope = _parse_rope(config)
    return Architecture(
        family=family,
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
        qkv_bias=family == "qwen2" or config.attention_bias,
        output_bias=family != "qwen2" and config.attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
    )


def _convert(raw: dict[str, Any], kind: type) -> Any:
    try:
        return msgspec.convert({k: v for k, v in raw.items() if v is not None}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(str(error)) from None


def _parse_rope(config: _Config) -> RopeConfig:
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


def _max_positions(config: _Config, rope: RopeConfig) -> int:
    # Dynamic scaling starts past this length, and there changes the keys of earlier tokens,
    # which no cache can follow. So it does not extend the context.
    positions = config.max_position_embeddings
    if rope.rope_type == "yarn":
        positions = max(positions, int(rope.original_max_position_embeddings * rope.factor))
    if config.use_sliding_window and config.sliding_window:
        # Up to the window's length, full attention gives the same result.
        positions = min(positions, config.sliding_window)
    return positions
