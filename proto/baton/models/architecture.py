"""A model's shape, in the same terms for every family. `families` reads it from `config.json`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.models.delta import DeltaConfig
from baton.models.indexer import IndexerConfig
from baton.models.moe import MoEConfig
from baton.models.quantization import Quantization

Positive = Annotated[float, Meta(gt=0)]


class RopeConfig(Struct, frozen=True):
    rope_type: str = "default"
    rope_theta: Positive = 10_000.0
    original_max_position_embeddings: int = 0
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: float | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True


class MLAConfig(Struct, frozen=True, kw_only=True):
    """Multi-head latent attention. Each token caches a latent of `rank` values and one RoPE key."""

    rank: int  # kv_lora_rank
    query_rank: int | None  # q_lora_rank
    plain_dim: int  # qk_nope_head_dim: the part of a query or key without RoPE
    value_dim: int
    interleaved: bool  # RoPE pairs adjacent dimensions (GPT-J style), not the two halves
    # Fixed in DeepSeek's code and in transformers, whatever `rms_norm_eps` is.
    norm_epsilon: float = 1e-6


class WindowConfig(Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]
    tokens: int  # that a query sees, its own included


class MtpNames(Struct, frozen=True, kw_only=True):
    """Where a checkpoint has its first MTP layer, and the modules around it.

    A name that begins with `model.` has the decoder's `prefix` in place of that.
    """

    layer: str
    embedding_norm: str
    state_norm: str
    projection: str
    norm: str


class VisionConfig(Struct, frozen=True, kw_only=True):
    kind: Literal["moonvit", "siglip"]
    token: int  # the placeholder token whose positions take an image's embeddings
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    patch: int  # pixels along a patch's side
    merge: int  # patches along the side of the square that becomes one token
    table: tuple[int, int]  # rows and columns of the learned position embeddings
    norm_epsilon: float  # for all of SigLIP's norms, but only for MoonViT's projector


class Architecture(Struct, frozen=True, kw_only=True):
    family: str
    prefix: str  # the start of the decoder's tensor names in a checkpoint
    head_name: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int  # with MLA, only the RoPE part
    norm_epsilon: float
    max_positions: int
    rope: RopeConfig
    tied_embeddings: bool
    attention_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    norm_offset: float = 0.0  # is added to the weights of RMSNorms
    rotary_dim: int | None = None  # if RoPE turns only this many of a head's first dimensions
    nope_layers: tuple[int, ...] = ()  # layers without RoPE
    sinks: bool = False  # each head has a learned logit that joins the softmax's denominator
    output_gate: bool = False  # `q_proj` also gives a gate, whose sigmoid scales a head's output
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    draft_layers: int = 0  # MTP layers
    mtp_names: MtpNames | None = None
    unread: str = ""  # a pattern for the checkpoint's tensors that Baton has no use for
    quantization: Quantization | None = None
    latent: MLAConfig | None = None
    indexer: IndexerConfig | None = None
    window: WindowConfig | None = None
    delta: DeltaConfig | None = None
    experts: MoEConfig | None = None
    vision: VisionConfig | None = None

    @property
    def full_layers(self) -> list[int]:
        """The layers that keep every token's KV, in blocks. The others keep a state."""
        others = {index for kind in (self.window, self.delta) if kind for index in kind.layers}
        return [index for index in range(self.layers) if index not in others]
