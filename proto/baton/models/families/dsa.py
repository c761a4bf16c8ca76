"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3's layers with DeepSeek Sparse Attention (DSA)."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.families.common import Config, Size, convert, given
from baton.models.families.deepseek import read_deepseek
from baton.models.indexer import MAX_TOP_K, IndexerConfig

# Where GLM-5's defaults differ from DeepSeek's.
_GLM = {
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202_752,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
}
_IndexerType = Literal["full", "shared"]


class _Dsa(Struct):
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Annotated[int, Meta(ge=1, le=MAX_TOP_K)] = 2048
    index_kpool: Literal[1] = 1
    indexer_rope_interleave: bool = False
    # Three ways to say which layers have an indexer. The first that is given counts.
    indexer_types: list[_IndexerType] | None = None
    index_topk_pattern: Annotated[str, Meta(pattern="^[FS]*$")] | list[_IndexerType] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    layer_types: list[Literal["indexed_attention", "deepseek_sparse_attention"]] | None = None
    num_experts: Size | None = None  # an older name of n_routed_experts


def read_glm_moe_dsa(raw: Config) -> Architecture:
    return _read(raw, _GLM)


def read_deepseek_v32(raw: Config) -> Architecture:
    return _read(raw, {"max_position_embeddings": 163_840})


def _read(raw: Config, defaults: Config) -> Architecture:
    if raw.get("q_lora_rank", 1) is None:
        raise SetupError("q_lora_rank is null, but the indexer reads the compressed query")
    raw = defaults | given(raw)
    config = convert(raw, _Dsa)
    shape = read_deepseek(raw | given({"n_routed_experts": config.num_experts}))
    if config.index_head_dim < shape.head_dim:
        raise SetupError("index_head_dim must be at least qk_rope_head_dim")
    if shape.experts and config.mlp_layer_types is not None:
        routed = _layers_of("sparse", "mlp_layer_types", config.mlp_layer_types, shape.layers)
        shape = replace(shape, experts=replace(shape.experts, layers=routed))
    indexer = IndexerConfig(
        layers=_indexer_layers(config, shape.layers),
        heads=config.index_n_heads,
        width=config.index_head_dim,
        top_k=config.index_topk,
        interleaved=config.indexer_rope_interleave,
    )
    if 0 not in indexer.layers:
        raise SetupError("the first layer's indexer is shared, but no layer before it has one")
    # A model that was trained with an indexer in every layer keeps their weights when it shares.
    shared = "|".join(str(index) for index in range(shape.layers) if index not in indexer.layers)
    unread = rf"model\.layers\.({shared})\.self_attn\.indexer\..*" if shared else ""
    return replace(shape, indexer=indexer, unread=unread)


def _indexer_layers(config: _Dsa, layers: int) -> tuple[int, ...]:
    if config.indexer_types is not None:
        return _layers_of("full", "indexer_types", config.indexer_types, layers)
    if (pattern := config.index_topk_pattern) is not None:
        full = "F" if isinstance(pattern, str) else "full"
        return _layers_of(full, "index_topk_pattern", pattern, layers)
    period, offset = max(config.index_topk_freq, 1), config.index_skip_topk_offset
    return tuple(index for index in range(layers) if max(index - offset + 1, 0) % period == 0)


def _layers_of(kind: str, key: str, kinds: Sequence[str], layers: int) -> tuple[int, ...]:
    """Entries after the last layer's are those of MTP layers."""
    if len(kinds) < layers:
        raise SetupError(f"{key} has {len(kinds)} entries, but the model has {layers} layers")
    return tuple(index for index in range(layers) if kinds[index] == kind)
