"""Computes the size of a rank's weights from the architecture, without reading a checkpoint."""

from baton.models.architecture import INT4_GROUP, INT8_GROUP, Architecture, VisionConfig
from baton.models.layout import Layout
from baton.specs import ModelSpec, element_bytes

_INT4_BYTES = 0.5 + 2 / INT4_GROUP  # a nibble, and its share of a 16-bit scale
_INT8_BYTES = 1 + 4 / INT8_GROUP


def rank_bytes(model: ModelSpec, layout: Layout, rank: int) -> int:
    """Counts only the matrices. Norms and biases are a few ten-thousandths of the total."""
    shape, unquantized = model.architecture, 0  # MoE gates and vision towers are never quantized
    size = _INT8_BYTES if model.int8 else element_bytes(model.dtype)
    vocab_rows = len(layout.columns(rank, shape.vocab_size)) * (1 if shape.tied_embeddings else 2)
    moe_layers = len(shape.experts.layers) if shape.experts else 0
    rows = vocab_rows + (shape.layers - moe_layers) * 3 * len(layout.columns(rank, shape.mlp_size))
    routed = 0.0
    if experts := shape.experts:
        rows += moe_layers * 3 * len(layout.columns(rank, experts.shared_size))
        unquantized += moe_layers * experts.count * shape.hidden_size
        inner = len(layout.expert_columns(rank, experts.size, experts.int4))
        local_experts = len(layout.experts(rank, experts.count))
        routed = moe_layers * local_experts * 3 * inner * shape.hidden_size
        routed *= _INT4_BYTES if experts.int4 else size
    params = rows * shape.hidden_size + shape.layers * _attention_params(shape, layout)
    if shape.vision and rank % layout.shards == 0:
        unquantized += _vision_params(shape.vision, shape.hidden_size)
    return int(params * size + unquantized * element_bytes(model.dtype) + routed)


def _attention_params(shape: Architecture, layout: Layout) -> int:
    heads, hidden = shape.heads // layout.tp, shape.hidden_size
    if not (latent := shape.latent):
        return 2 * (heads + len(layout.heads(0, shape.kv_heads))) * shape.head_dim * hidden
    replicated = hidden * ((latent.query_rank or 0) + latent.rank + shape.head_dim)
    query = (latent.plain_dim + shape.head_dim) * (latent.query_rank or hidden)
    expansion = (latent.plain_dim + latent.value_dim) * latent.rank
    return replicated + heads * (query + expansion + latent.value_dim * hidden)


def _vision_params(vision: VisionConfig, text_width: int) -> int:
    hidden, merged = vision.hidden_size, vision.hidden_size * vision.merge**2
    embedding = 3 * vision.patch**2 + vision.table[0] * vision.table[1]
    tower = hidden * (embedding + vision.layers * (4 * hidden + 2 * vision.mlp_size))
    return tower + merged * (text_width + (merged if vision.kind == "moonvit" else 0))
