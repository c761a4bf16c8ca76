"""A model's shape, in the same terms for every family. `families.py` reads it from a config."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Positive = Annotated[float, Meta(gt=0)]

INT4_GROUP = 32  # input columns that share a scale
INT8_GROUP = 64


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
    """Multi-head latent attention. A token caches `rank` values and one rotated key."""

    rank: int
    query_rank: int | None
    plain_dim: int  # the part of a query or key that is not rotated
    value_dim: int
    interleaved: bool  # rotation pairs neighbours, instead of the two halves
    # Fixed in DeepSeek's code and in transformers, whatever `rms_norm_eps` is.
    norm_epsilon: float = 1e-6


class MoEConfig(Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]  # the others have a dense MLP
    count: int
    chosen: int
    size: int
    shared_size: int = 0
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid comes with a bias for choosing
    normalize: bool = True  # the chosen experts' weights sum to `scale`
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    int4: bool = False


class VisionConfig(Struct, frozen=True, kw_only=True):
    kind: Literal["moonvit", "siglip"]
    token: int  # the placeholder that stands for each of an image's rows
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    patch: int  # pixels along a patch's side
    merge: int  # patches along the side of the square that becomes one token
    table: tuple[int, int]  # rows and columns of learned positions
    norm_epsilon: float  # SigLIP's throughout, and MoonViT's in its projector


class Architecture(Struct, frozen=True, kw_only=True):
    family: str
    prefix: str  # of the decoder's tensor names
    head_name: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int  # with latent attention, the rotated part alone
    norm_epsilon: float
    max_positions: int
    rope: RopeConfig
    tied_embeddings: bool
    attention_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    draft_layers: int = 0  # after the others in a checkpoint, and not used
    latent: MLAConfig | None = None
    experts: MoEConfig | None = None
    vision: VisionConfig | None = None
