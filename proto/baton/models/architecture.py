"""A model's shape, in the same terms for every family. `families` reads it from `config.json`."""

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
    """Multi-head latent attention. Each token caches a latent of `rank` values and one RoPE key."""

    rank: int  # kv_lora_rank
    query_rank: int | None  # q_lora_rank
    plain_dim: int  # qk_nope_head_dim: the part of a query or key without RoPE
    value_dim: int
    interleaved: bool  # RoPE pairs adjacent dimensions (GPT-J style), not the two halves
    # Fixed in DeepSeek's code and in transformers, whatever `rms_norm_eps` is.
    norm_epsilon: float = 1e-6


class MoEConfig(Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]  # the MoE layers; the others have a dense MLP
    count: int  # routed experts
    chosen: int  # top-k experts per token
    size: int  # an expert's intermediate size
    shared_size: int = 0  # the intermediate size of all shared experts together
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid adds a bias for top-k selection
    normalize: bool = True  # the chosen experts' weights sum to `scale`
    scale: float = 1.0
    groups: int = 1  # for grouped top-k
    chosen_groups: int = 1
    int4: bool = False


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
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    draft_layers: int = 0  # MTP layers, which follow the others in a checkpoint
    latent: MLAConfig | None = None
    experts: MoEConfig | None = None
    vision: VisionConfig | None = None
