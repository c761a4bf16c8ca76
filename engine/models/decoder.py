"""The decoder of every family: embeddings, layers of attention and MLP, and the head."""

from collections.abc import Callable

from torch import Tensor

from engine.kernels.interface import Batch, LayerKV, Matrix
from engine.models.builder import LayerBuilder
from engine.models.layers.attention import GroupedAttention, MLAAttention
from engine.models.layers.mlp import Mlp, MoE
from engine.models.layers.rope import make_rope
from engine.models.loader.weights import Region


class Layer:
    def __init__(self, builder: LayerBuilder, index: int) -> None:
        shape, inner = builder.shape, builder.under("self_attn")
        self.ops, self.shards = builder.kernels, builder.groups.shards
        self.attention_norm = builder.norm("input_layernorm", shape.hidden_size)
        self.attention = (
            MLAAttention(inner, shape.latent) if shape.latent else GroupedAttention(inner)
        )
        self.mlp_norm = builder.norm("post_attention_layernorm", shape.hidden_size)
        self.mlp = (
            MoE(builder, shape.experts)
            if shape.experts and index in shape.experts.layers
            else Mlp(builder.under("mlp"), shape.mlp_size)
        )

    def forward(self, hidden: Tensor, rotations: Tensor, batch: Batch, kv: LayerKV) -> Tensor:
        x = self.ops.rms_norm(hidden, self.attention_norm)
        hidden = self.attention.forward(x, hidden, rotations, batch, kv)
        x = self.ops.rms_norm(hidden, self.mlp_norm)
        return self.shards.all_reduce(self.mlp.forward(x, self.shards.once(hidden)))


class Decoder:
    def __init__(self, builder: LayerBuilder, on_progress: Callable[[float], None]) -> None:
        shape, body = builder.shape, builder.under(builder.shape.prefix)
        self.shape, self.ops, self.shards = shape, builder.kernels, builder.groups.shards
        rope = make_rope(shape.rope, shape.head_dim)
        self.rope = rope._replace(frequencies=rope.frequencies.to(builder.kernels.device))
        self.embeddings = _vocabulary(body, "embed_tokens")
        self.head = (
            self.embeddings if shape.tied_embeddings else _vocabulary(builder, shape.head_name)
        )
        self.norm = body.norm("norm", shape.hidden_size)
        self.layers: list[Layer] = []
        for index in range(shape.layers):
            self.layers.append(Layer(body.under(f"layers.{index}"), index))
            on_progress(len(self.layers) / shape.layers)

    def forward(self, batch: Batch, pool: Tensor) -> Tensor:
        """Takes the pool as [block, KV head, layer, K|V, token, width]; gives [rows, hidden]."""
        hidden = self.shards.all_reduce(
            self.ops.embed(self.embeddings, batch, self.shape.embedding_scale)
        )
        rotations = self.ops.rotations(self.rope, batch)
        for index, layer in enumerate(self.layers):
            hidden = layer.forward(hidden, rotations, batch, pool[:, :, index])
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        x = self.ops.rms_norm(hidden, self.norm)
        own = self.ops.linear(x, self.head, scale=self.shape.logit_scale)
        return self.shards.all_gather_columns(own, self.shape.vocab_size).float()


def _vocabulary(builder: LayerBuilder, name: str) -> Matrix:
    shape = builder.shape
    own = builder.groups.layout.columns(builder.groups.rank, shape.vocab_size)
    rows = builder.weights.get(
        f"{name}.weight", shape.vocab_size, shape.hidden_size, region=Region(own)
    )
    return builder.pack(rows)._replace(first=own.start)
