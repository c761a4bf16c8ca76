"""Specs of models whose drafts' KV differs in shape from their own. They have no weights."""

from msgspec.structs import replace

from baton.models.architecture import Architecture, MLAConfig, RopeConfig
from baton.models.draft import DraftArchitecture
from baton.specs import DraftSpec, ModelSpec, SamplingOptions


def gqa(heads: int, kv_heads: int, *, layers: int = 1, head_dim: int = 16) -> Architecture:
    return Architecture(
        family="llama",
        prefix="model.",
        head_name="lm_head",
        vocab_size=300,
        hidden_size=64,
        mlp_size=96,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_epsilon=1e-5,
        max_positions=4096,
        rope=RopeConfig(),
        tied_embeddings=True,
        attention_scale=0.25,
    )


def mla(*, layers: int = 1, rank: int = 32) -> Architecture:
    latent = MLAConfig(rank=rank, query_rank=24, plain_dim=12, value_dim=10, interleaved=True)
    return replace(gqa(8, 1, layers=layers), latent=latent)


def drafted(target: Architecture, draft: Architecture | None) -> ModelSpec:
    shape = draft and DraftArchitecture(kind="model", shape=draft, head_size=draft.vocab_size)
    return ModelSpec(
        name="m",
        folder="",
        architecture=target,
        draft=shape and DraftSpec(name="d", folder="", architecture=shape),
        dtype="bfloat16",
        max_context=64,
        defaults=SamplingOptions(),
    )
