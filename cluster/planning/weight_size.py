"""Computes the size of a rank's weights from the architecture, without reading a checkpoint."""

from dataclasses import dataclass

from baton.blocks import DType, element_bytes
from baton.models.architecture import Architecture, VisionConfig
from baton.models.layout import Layout
from baton.models.quantization import INT4_GROUP, INT8_GROUP
from baton.specs import ModelSpec

_INT4_BYTES = 0.5 + 2 / INT4_GROUP  # a nibble, and its share of a 16-bit scale
_INT8_BYTES = 1 + 4 / INT8_GROUP


@dataclass
class _Params:
    plain: int = 0  # in the model's dtype, or in INT8
    unquantized: int = 0  # MoE gates and vision towers
    int4: int = 0

    def bytes(self, dtype: DType, int8: bool) -> int:
        size = element_bytes(dtype)
        plain = self.plain * (_INT8_BYTES if int8 else size)
        return int(plain + self.unquantized * size + self.int4 * _INT4_BYTES)


def rank_bytes(model: ModelSpec, layout: Layout, rank: int) -> int:
    """Counts only the matrices. Norms and biases are a few ten-thousandths of the total."""
    shape = model.architecture
    params = _layer_params(shape, layout, rank, layout)
    params.plain += _vocabulary_params(shape, layout, rank)
    if shape.vision and rank % layout.shards == 0:
        params.unquantized += _vision_params(shape.vision, shape.hidden_size)
    return params.bytes(model.dtype, model.int8) + draft_bytes(model, layout, rank)


def draft_bytes(model: ModelSpec, layout: Layout, rank: int) -> int:
    """The draft model's part of `rank_bytes`."""
    if not model.draft:
        return 0
    draft = model.draft.architecture
    shape, hidden = draft.shape, draft.shape.hidden_size
    attention = layout if draft.splits_heads(layout) else Layout()
    params = _layer_params(shape, layout, rank, attention)
    match draft.kind:
        case "model":
            params.plain += _vocabulary_params(shape, layout, rank)
        case "mtp":  # it shares the target's embedding and head
            params.plain += 2 * hidden * hidden
        case "eagle3":
            # Only the checkpoint says whether it has an embedding, so one is always counted.
            rows = sum(len(layout.columns(rank, n)) for n in (shape.vocab_size, draft.head_size))
            fc = len(draft.state_layers) * hidden
            # The first layer's attention takes an embedding and a state side by side.
            params.plain += (rows + fc + _attention_input_rows(shape, attention)) * hidden
    return params.bytes(model.dtype, model.draft.int8)


def parameters(shape: Architecture) -> int:
    """The parameters of a whole decoder."""
    params = _layer_params(shape, Layout(), 0, Layout())
    return params.plain + params.int4 + params.unquantized + _vocabulary_params(shape, Layout(), 0)


def _vocabulary_params(shape: Architecture, layout: Layout, rank: int) -> int:
    matrices = 1 if shape.tied_embeddings else 2
    return matrices * len(layout.columns(rank, shape.vocab_size)) * shape.hidden_size


def _layer_params(shape: Architecture, layout: Layout, rank: int, attention: Layout) -> _Params:
    params, hidden = _Params(), shape.hidden_size
    moe_layers = len(shape.experts.layers) if shape.experts else 0
    rows = (shape.layers - moe_layers) * 3 * len(layout.columns(rank, shape.mlp_size))
    if experts := shape.experts:
        rows += moe_layers * 3 * len(layout.columns(rank, experts.shared_size))
        params.unquantized = moe_layers * experts.count * hidden
        inner = len(layout.expert_columns(rank, experts.size, experts.int4))
        routed_rows = moe_layers * len(layout.experts(rank, experts.count)) * 3 * inner
        if experts.int4:
            params.int4 = routed_rows * hidden
        else:
            rows += routed_rows
    params.plain = rows * hidden + shape.layers * _attention_params(shape, attention)
    return params


def _attention_params(shape: Architecture, layout: Layout) -> int:
    heads, hidden = shape.heads // layout.tp, shape.hidden_size
    inputs = _attention_input_rows(shape, layout) * hidden
    if not (latent := shape.latent):
        return inputs + heads * shape.head_dim * hidden
    query = (latent.plain_dim + shape.head_dim) * (latent.query_rank or 0)
    expansion = (latent.plain_dim + latent.value_dim) * latent.rank
    return inputs + heads * (query + expansion + latent.value_dim * hidden)


def _attention_input_rows(shape: Architecture, layout: Layout) -> int:
    """The rows of the projections that take the layer's input."""
    heads = shape.heads // layout.tp
    if not (latent := shape.latent):
        return (heads + 2 * len(layout.heads(0, shape.kv_heads))) * shape.head_dim
    query = latent.query_rank or heads * (latent.plain_dim + shape.head_dim)
    return query + latent.rank + shape.head_dim


def _vision_params(vision: VisionConfig, text_width: int) -> int:
    hidden, merged = vision.hidden_size, vision.hidden_size * vision.merge**2
    embedding = 3 * vision.patch**2 + vision.table[0] * vision.table[1]
    tower = hidden * (embedding + vision.layers * (4 * hidden + 2 * vision.mlp_size))
    return tower + merged * (text_width + (merged if vision.kind == "moonvit" else 0))
