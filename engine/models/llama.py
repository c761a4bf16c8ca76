"""Llama, Qwen2 (which adds biases) and Qwen3 (which normalises queries and keys)."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.architecture import Architecture
from engine.kernels.interface import Batch, Heads, Kernels, LayerKV, Norm
from engine.models.rope import make_rope
from engine.models.weights import Weights


class Layer:
    def __init__(
        self, shape: Architecture, weights: Weights, kernels: Kernels, prefix: str
    ) -> None:
        def norm(name: str, width: int) -> Norm:
            return Norm(weights.get(f"{prefix}.{name}.weight", width), shape.norm_epsilon)

        def stacked(sizes: dict[str, int], inputs: int, bias: bool) -> tuple[Tensor, Tensor | None]:
            def part(kind: str, *rest: int) -> Tensor:
                names = sizes.items()
                return torch.cat([weights.get(f"{prefix}.{n}.{kind}", s, *rest) for n, s in names])

            return part("weight", inputs), part("bias") if bias else None

        hidden, inner, width = shape.hidden_size, shape.mlp_size, shape.head_dim
        queries, keys = shape.heads * width, shape.kv_heads * width
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        gate_up = {"mlp.gate_proj": inner, "mlp.up_proj": inner}

        self.kernels = kernels
        self.heads = Heads(shape.heads, shape.kv_heads, width)
        if shape.qk_norm:
            norms = norm("self_attn.q_norm", width), norm("self_attn.k_norm", width)
            self.heads = self.heads._replace(norms=norms)
        self.attention_norm = norm("input_layernorm", hidden)
        self.qkv = kernels.pack(*stacked(qkv, hidden, shape.qkv_bias))
        self.output = kernels.pack(
            *stacked({"self_attn.o_proj": hidden}, queries, shape.output_bias)
        )
        self.mlp_norm = norm("post_attention_layernorm", hidden)
        self.gate_up = kernels.pack_gated(*stacked(gate_up, hidden, shape.mlp_bias))
        self.down = kernels.pack(*stacked({"mlp.down_proj": hidden}, inner, shape.mlp_bias))

    def forward(self, hidden: Tensor, rotations: Tensor, batch: Batch, kv: LayerKV) -> Tensor:
        ops = self.kernels
        qkv = ops.linear(ops.rms_norm(hidden, self.attention_norm), self.qkv)
        queries = ops.store_kv(qkv, rotations, self.heads, kv, batch)
        hidden = ops.linear(ops.attend(queries, self.heads, kv, batch), self.output, hidden)
        gated = ops.gated_linear(ops.rms_norm(hidden, self.mlp_norm), self.gate_up)
        return ops.linear(gated, self.down, hidden)


class Llama:
    def __init__(
        self,
        shape: Architecture,
        weights: Weights,
        kernels: Kernels,
        on_progress: Callable[[float], None],
    ) -> None:
        table = (shape.vocab_size, shape.hidden_size)
        self.kernels = kernels
        self.rope = make_rope(shape.rope, shape.head_dim)
        self.embeddings = self.head = kernels.pack(weights.get("model.embed_tokens.weight", *table))
        if not shape.tied_embeddings:
            self.head = kernels.pack(weights.get("lm_head.weight", *table))
        self.norm = Norm(weights.get("model.norm.weight", shape.hidden_size), shape.norm_epsilon)
        self.layers = []
        for index in range(shape.layers):
            self.layers.append(Layer(shape, weights, kernels, f"model.layers.{index}"))
            on_progress(len(self.layers) / shape.layers)

    def forward(self, batch: Batch, pool: Tensor) -> Tensor:
        """Takes the pool as [block, KV head, layer, K|V, token, width]; gives [rows, hidden]."""
        hidden = self.kernels.embed(self.embeddings, batch)
        rotations = self.kernels.rotations(self.rope, batch)
        for index, layer in enumerate(self.layers):
            hidden = layer.forward(hidden, rotations, batch, pool[:, :, index])
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(self.kernels.rms_norm(hidden, self.norm), self.head)
