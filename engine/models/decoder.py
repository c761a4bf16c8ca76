"""The decoder that all model families share: embedding, attention and MLP layers, and LM head."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface.base import Norm
from engine.models.builder import LayerBuilder
from engine.models.layers.attention import GQAAttention
from engine.models.layers.base import Attention, Cache, Step
from engine.models.layers.delta import GatedDeltaNet
from engine.models.layers.mla import MLAAttention
from engine.models.layers.mlp import Mlp, MoE
from engine.models.layers.rope import rope_on
from engine.models.layers.sparse import SparseMLA

# Takes a layer's index and the residual stream that enters it, which the layer may overwrite.
Tap: TypeAlias = Callable[[int, Tensor], None]


class Layer:
    """In the methods, `x` is attention's input, and `hidden` is the residual stream."""

    def __init__(self, builder: LayerBuilder, index: int, second_norm: Norm | None = None) -> None:
        """With `second_norm`, that norm's output follows `attention_norm`'s in each row of `x`."""
        arch = builder.arch
        self.kernels, self.shards = builder.kernels, builder.groups.shards
        self.attention_norm = norm = builder.norm("input_layernorm", arch.hidden_size)
        if second_norm:
            # Two normalized rows together are as long as one normalized row of their joint width,
            # so this bounds the FP8 keys and values correctly.
            norm = norm._replace(weight=torch.cat([norm.weight, second_norm.weight]))
        self.attention = _attention(builder, norm, index)
        self.mlp_norm = builder.norm("post_attention_layernorm", arch.hidden_size)
        self.mlp = (
            MoE(builder, arch.experts)
            if arch.experts and index in arch.experts.layers
            else Mlp(builder.scope("mlp"), arch.mlp_size)
        )

    def forward(self, hidden: Tensor, step: Step, x: Tensor | None = None) -> Tensor:
        hidden = self.attention.forward(self._input(hidden, x), hidden, step)
        x = self.kernels.rms_norm(hidden, self.mlp_norm)
        return self.shards.all_reduce(self.mlp.forward(x, self.shards.on_leader(hidden)))

    def write_kv(self, hidden: Tensor, step: Step, x: Tensor | None = None) -> None:
        x = self._input(hidden, x)
        self.attention.write_kv(x, step)
        # A barrier. The first shard publishes the blocks when its own step ends, so by then every
        # shard must have written them.
        self.shards.all_reduce(x[:1])

    def _input(self, hidden: Tensor, x: Tensor | None) -> Tensor:
        return self.kernels.rms_norm(hidden, self.attention_norm) if x is None else x


def _attention(builder: LayerBuilder, norm: Norm, index: int) -> Attention:
    arch = builder.arch
    if arch.delta and index in arch.delta.layers:
        return GatedDeltaNet(builder.scope("linear_attn"), norm, index)
    kind = SparseMLA if arch.indexer else MLAAttention if arch.latent else GQAAttention
    return kind(builder.scope("self_attn"), norm, index)


def run_layers(
    layers: Sequence[Layer],
    hidden: Tensor,
    step: Step,
    *,
    kv_only: bool,
    tap: Tap | None = None,
    first_input: Tensor | None = None,
) -> Tensor:
    """`first_input` is the input of the first layer's attention, if not its normed `hidden`."""
    for index, layer in enumerate(layers):
        if tap:
            tap(index, hidden)
        x = None if index else first_input
        if kv_only and layer is layers[-1]:
            layer.write_kv(hidden, step, x)
        else:
            hidden = layer.forward(hidden, step, x)
    return hidden


class Decoder:
    def __init__(self, builder: LayerBuilder, on_progress: Callable[[float], None]) -> None:
        arch, body = builder.arch, builder.scope(builder.arch.prefix)
        self.arch, self.kernels, self.shards = arch, builder.kernels, builder.groups.shards
        self.rope = rope_on(self.kernels.device, arch)
        self.embeddings = self.lm_head = body.vocab_parallel("embed_tokens", arch.vocab_size)
        if not arch.tied_embeddings:
            self.lm_head = builder.vocab_parallel(arch.head_name, arch.vocab_size)
        self.norm = body.norm("norm", arch.hidden_size)
        self.layers: list[Layer] = []
        for index in range(arch.layers):
            self.layers.append(Layer(body.scope(f"layers.{index}"), index))
            on_progress(len(self.layers) / arch.layers)

    def forward(
        self,
        batch: Batch,
        cache: Cache,
        *,
        kv_only: bool = False,
        tap: Tap | None = None,
    ) -> Tensor:
        """Returns [tokens, hidden].

        With `kv_only`, the last layer stops once it has written its KV, and its input is returned.
        """
        embedded = self.kernels.embed(self.embeddings, batch, self.arch.embedding_scale)
        hidden = self.shards.all_reduce(embedded)
        cos_sin = self.kernels.rope_cos_sin(self.rope, batch)
        return run_layers(
            self.layers, hidden, Step(batch, cos_sin, cache), kv_only=kv_only, tap=tap
        )

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] -> float32 [tokens, vocab]. Each rank computes a slice of the vocab."""
        x = self.kernels.rms_norm(hidden, self.norm)
        local = self.kernels.linear(x, self.lm_head, scale=self.arch.logit_scale)
        return self.shards.all_gather_columns(local, self.arch.vocab_size).float()
