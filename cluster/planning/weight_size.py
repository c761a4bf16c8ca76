"""Computes the size of a rank's weights from the architecture, without reading a checkpoint.

It counts matrices and the routed experts' biases. Norms, other biases, sinks and convolutions are
a few ten-thousandths of the total.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from baton.blocks import DType, element_bytes
from baton.models.architecture import Architecture, MLAConfig, VisionConfig
from baton.models.delta import DeltaConfig
from baton.models.layout import Layout
from baton.models.moe import MoEConfig
from baton.models.quantization import INT8_GROUP
from baton.specs import ModelSpec

_INT8_BYTES = 1 + 4 / INT8_GROUP


class _Matrix(NamedTuple):
    """A rank's shard of a module's matrix, or of all its experts' matrices."""

    module: str
    rows: int
    columns: range
    # `stored` keeps the checkpoint's format. If that is not quantized, it is as `widened`: in the
    # model's dtype or in INT8. `plain` is always in the dtype.
    held: Literal["stored", "widened", "plain", "float32"] = "stored"


_Matrices: TypeAlias = Iterator[_Matrix]


def rank_bytes(model: ModelSpec, layout: Layout, rank: int) -> int:
    shape = model.architecture
    matrices = list(_decoder(shape, layout, rank, layout))
    if shape.vision and rank % layout.shards == 0:
        matrices.append(_vision(shape.vision, shape.hidden_size))
    return _bytes(matrices, shape, model.dtype, model.int8) + draft_bytes(model, layout, rank)


def draft_bytes(model: ModelSpec, layout: Layout, rank: int) -> int:
    """The draft model's part of `rank_bytes`."""
    if not model.draft:
        return 0
    draft = model.draft.architecture
    shape, hidden = draft.shape, draft.shape.hidden_size
    attention = layout if draft.splits_heads(layout) else Layout()
    match draft.kind:
        case "model":
            matrices = list(_decoder(shape, layout, rank, attention))
        case "mtp":  # it shares the target's embedding and head
            layer, projection = mtp_modules(model.architecture)
            matrices = list(_layer(shape, layer, 0, layout, rank, attention, hidden))
            matrices.append(_Matrix(projection, hidden, range(2 * hidden)))
        case "eagle3":
            # Only the checkpoint says whether it has an embedding, so one is always counted.
            matrices = [
                _vocabulary("embed_tokens", shape.vocab_size, hidden, layout, rank),
                _vocabulary("lm_head", draft.head_size, hidden, layout, rank),
                _Matrix("fc", hidden, range(len(draft.state_layers) * hidden)),
            ]
            for index in range(shape.layers):
                # The first layer's attention takes an embedding and a state side by side.
                inputs = hidden if index else 2 * hidden
                matrices += _layer(shape, f"layers.{index}", index, layout, rank, attention, inputs)
    return _bytes(matrices, shape, model.dtype, model.draft.int8)


def parameters(shape: Architecture) -> int:
    """The parameters of a whole decoder."""
    return sum(own.rows * len(own.columns) for own in _decoder(shape, Layout(), 0, Layout()))


def mtp_modules(target: Architecture) -> list[str]:
    """The names that the first MTP layer and its projection have in the target's checkpoint."""
    assert target.mtp_names
    names = target.mtp_names.layer, target.mtp_names.projection
    return [re.sub(r"^model(?=\.)", target.prefix, name) for name in names]


def _bytes(matrices: Iterable[_Matrix], shape: Architecture, dtype: DType, int8: bool) -> int:
    sizes: dict[str, float] = {"plain": element_bytes(dtype), "float32": 4}
    sizes["stored"] = sizes["widened"] = _INT8_BYTES if int8 else element_bytes(dtype)
    total = 0.0
    for module, rows, columns, held in matrices:
        quantization = shape.quantization if held == "stored" else None
        packed = quantization.matrix_bytes(module, rows, columns) if quantization else None
        total += packed or rows * len(columns) * sizes[held]
    return int(total)


def _decoder(shape: Architecture, layout: Layout, rank: int, attention: Layout) -> _Matrices:
    """`attention` divides the heads, which a draft may not divide as `layout` does."""
    hidden = shape.hidden_size
    for name in ("embed_tokens",) if shape.tied_embeddings else ("embed_tokens", shape.head_name):
        yield _vocabulary(name, shape.vocab_size, hidden, layout, rank)
    for index in range(shape.layers):
        name = f"{shape.prefix}.layers.{index}"
        yield from _layer(shape, name, index, layout, rank, attention, hidden)


def _vocabulary(name: str, tokens: int, hidden: int, layout: Layout, rank: int) -> _Matrix:
    rows = len(layout.columns(rank, tokens))
    return _Matrix(name, rows, range(hidden), "widened" if name == "embed_tokens" else "stored")


def _layer(
    shape: Architecture,
    name: str,
    index: int,
    layout: Layout,
    rank: int,
    attention: Layout,
    inputs: int,
) -> _Matrices:
    if shape.delta and index in shape.delta.layers:
        heads = attention.heads(rank, shape.delta.value_heads)
        yield from _within(f"{name}.linear_attn", _delta(shape.delta, heads, shape.hidden_size))
    elif shape.latent:
        heads = attention.heads(rank, shape.heads)
        yield from _within(f"{name}.self_attn", _mla(shape, shape.latent, index, heads, inputs))
    else:
        yield from _within(f"{name}.self_attn", _gqa(shape, attention, rank, inputs))
    if (experts := shape.experts) and index in experts.layers:
        name += f".{experts.names.module}"
        yield from _within(name, _experts(shape, experts, layout, rank))
        yield from _mlp(shape, f"{name}.{experts.names.shared}", experts.shared_size, layout, rank)
    else:
        yield from _mlp(shape, f"{name}.mlp", shape.mlp_size, layout, rank)


def _gqa(shape: Architecture, layout: Layout, rank: int, inputs: int) -> _Matrices:
    queries = _columns(layout.heads(rank, shape.heads), shape.head_dim)
    yield _Matrix("q_proj", len(queries) * (2 if shape.output_gate else 1), range(inputs))
    for name in ("k_proj", "v_proj"):
        yield _Matrix(name, len(layout.heads(rank, shape.kv_heads)) * shape.head_dim, range(inputs))
    yield _Matrix("o_proj", shape.hidden_size, queries)


def _mla(shape: Architecture, mla: MLAConfig, index: int, heads: range, inputs: int) -> _Matrices:
    queries, latent = len(heads) * (mla.plain_dim + shape.head_dim), range(mla.query_rank or 0)
    if mla.query_rank:
        yield _Matrix("q_a_proj", mla.query_rank, range(inputs))
        yield _Matrix("q_b_proj", queries, latent)
    else:
        yield _Matrix("q_proj", queries, range(inputs))
    yield _Matrix("kv_a_proj_with_mqa", mla.rank + shape.head_dim, range(inputs))
    expanded = len(heads) * (mla.plain_dim + mla.value_dim)
    yield _Matrix("kv_b_proj", expanded, range(mla.rank), "widened")
    yield _Matrix("o_proj", shape.hidden_size, _columns(heads, mla.value_dim))
    if (indexer := shape.indexer) and index in indexer.layers:  # every rank has all of it
        yield _Matrix("indexer.wq_b", indexer.heads * indexer.width, latent)
        yield _Matrix("indexer.wk", indexer.width, range(inputs), "plain")
        yield _Matrix("indexer.weights_proj", indexer.heads, range(inputs), "plain")


def _delta(delta: DeltaConfig, value_heads: range, hidden: int) -> _Matrices:
    values = _columns(value_heads, delta.value_dim)
    keys = len(value_heads) // delta.group * delta.key_dim
    yield _Matrix("in_proj_qkv", 2 * keys + len(values), range(hidden))
    yield _Matrix("in_proj_z", len(values), range(hidden))
    for name in ("in_proj_b", "in_proj_a"):
        yield _Matrix(name, len(value_heads), range(hidden), "plain")
    yield _Matrix("out_proj", hidden, values)


def _mlp(shape: Architecture, name: str, size: int, layout: Layout, rank: int) -> _Matrices:
    is_quantized = bool(shape.quantization and shape.quantization.scheme_of(f"{name}.down_proj"))
    columns = layout.mlp_columns(rank, size, is_quantized)
    return _within(name, _gated(1, columns, shape.hidden_size))


def _experts(shape: Architecture, moe: MoEConfig, layout: Layout, rank: int) -> _Matrices:
    hidden, count = shape.hidden_size, len(layout.experts(rank, moe.count))
    columns = layout.expert_columns(rank, moe.size, bool(shape.quantization))
    yield _Matrix(moe.names.gate, moe.count + moe.shared_gate, range(hidden), "plain")
    yield from _within("experts.0", _gated(count, columns, hidden))
    if moe.expert_bias:
        down = 0 if rank % layout.expert_tp else hidden
        yield _Matrix("biases", count, range(2 * len(columns) + down), "float32")


def _gated(count: int, columns: range, hidden: int) -> _Matrices:
    for name in ("gate_proj", "up_proj"):
        yield _Matrix(name, count * len(columns), range(hidden))
    yield _Matrix("down_proj", count * hidden, columns)


def _vision(vision: VisionConfig, text_width: int) -> _Matrix:
    """The whole tower, as one row."""
    hidden, merged = vision.hidden_size, vision.hidden_size * vision.merge**2
    embedding = 3 * vision.patch**2 + vision.table[0] * vision.table[1]
    tower = hidden * (embedding + vision.layers * (4 * hidden + 2 * vision.mlp_size))
    projector = merged * (text_width + (merged if vision.kind == "moonvit" else 0))
    return _Matrix("vision", 1, range(tower + projector), "plain")


def _within(name: str, matrices: _Matrices) -> _Matrices:
    return (own._replace(module=f"{name}.{own.module}") for own in matrices)


def _columns(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)
