"""Grouped-query attention. `input_norm` gives the layer's input, and so has that input's width."""

import torch
from torch import Tensor

from engine.kernels.interface.base import Norm
from engine.kernels.interface.weights import Matrix, Weight, dense, take_rows
from engine.models.builder import LayerBuilder
from engine.models.layers.base import Step
from engine.models.layers.kv_scales import after_rope, norm_bound, projection_bound, scales_for
from engine.models.layers.rope import make_rope
from engine.models.loader.weights import Region, head_range


class GQAAttention:
    def __init__(self, builder: LayerBuilder, input_norm: Norm, index: int) -> None:
        arch, groups, width = builder.arch, builder.groups, builder.arch.head_dim
        local, local_kv = builder.local_heads(arch.heads), builder.local_heads(arch.kv_heads)
        self.kernels, self.scale = builder.kernels, arch.residual_scale
        self.tp, self.dcp = builder.attention_group, groups.context
        self.heads = builder.heads(len(local), len(local_kv), width)._replace(
            rotary_dim=0 if index in arch.nope_layers else arch.rotary_dim
        )
        if arch.window and index in arch.window.layers:
            self.layer = arch.window.layers.index(index)
            self.heads = self.heads._replace(window=arch.window.tokens)
        else:
            self.layer = arch.full_layers.index(index)
        if arch.qk_norm:
            query_norm, key_norm = builder.norm("q_norm", width), builder.norm("k_norm", width)
            self.heads = self.heads._replace(query_norm=query_norm, key_norm=key_norm)
        if arch.sinks:
            sinks = builder.weights.get("sinks", arch.heads, region=Region(local))
            self.heads = self.heads._replace(sinks=sinks)

        query_rows = 2 * width if arch.output_gate else width
        queries = (arch.heads * query_rows, head_range(local, query_rows))
        keys = (arch.kv_heads * width, head_range(local_kv, width))
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        weight, bias = builder.column_parallel(parts, len(input_norm.weight), arch.qkv_bias)
        self.gate_proj: Matrix | None = None
        if arch.output_gate:  # in `q_proj`, each head's query is followed by its gate
            rows = torch.arange(2 * (len(local) + len(local_kv)) * width, device="cpu")
            is_gate = (rows < len(local) * query_rows) & (rows % query_rows >= width)
            self.gate_proj = builder.pack(*_rows(weight, bias, rows[is_gate]))
            weight, bias = _rows(weight, bias, rows[~is_gate])
        self.qkv_proj = builder.pack(weight, bias)
        inputs = arch.heads * width, head_range(local, width)
        self.o_proj = builder.row_parallel("o_proj", *inputs, self.tp, arch.output_bias)
        if builder.fp8_kv and not self.heads.window:  # a ring is always in the model's dtype
            projection = _rows(weight, bias, slice(len(local) * width, None))
            scales = self._kv_scales(input_norm, *projection, make_rope(arch.rope, width).scale)
            self.heads = self.heads._replace(kv_scales=scales)

    def write_kv(self, x: Tensor, step: Step) -> None:
        qkv = self.kernels.linear(x, self.qkv_proj)
        if self.heads.window:
            self._attend(qkv, step)
        else:
            kv = step.cache["kv"][:, :, self.layer]
            self.kernels.store_kv(qkv, step.cos_sin, self.heads, kv, step.batch)

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        if self.gate_proj is None:
            out = self._attend(self.kernels.linear(x, self.qkv_proj), step)
        else:
            qkv, gates = self.kernels.linear_pair(x, self.qkv_proj, self.gate_proj)
            out = self.kernels.sigmoid_gate(self._attend(qkv, step), gates)
        out = self.kernels.linear(out, self.o_proj, self.tp.on_leader(residual), self.scale)
        return self.tp.all_reduce(out)

    def _attend(self, qkv: Tensor, step: Step) -> Tensor:
        """[tokens, (heads + 2 x kv_heads) x head_dim] -> [tokens, heads x head_dim]."""
        if self.heads.window:
            ring = step.cache["window"][:, :, self.layer]
            return self.kernels.attend_window(qkv, step.cos_sin, self.heads, ring, step.batch)
        kv = step.cache["kv"][:, :, self.layer]
        queries = self.kernels.store_kv(qkv, step.cos_sin, self.heads, kv, step.batch)
        return self.kernels.attend_across(self.dcp, queries, self.heads, kv, step.batch)

    def _kv_scales(
        self, input_norm: Norm, weight: Weight, bias: Tensor | None, rope_scale: float
    ) -> Tensor:
        """`weight` and `bias` have the keys' rows, and then the values'."""
        heads = self.heads
        key, value = projection_bound(input_norm, dense(weight), bias, 2 * heads.keys).chunk(2)
        key = norm_bound(heads.key_norm, heads.keys) if heads.key_norm else key
        if heads.turned:
            turned = after_rope(key, rope_scale)
            key = turned if heads.turned == heads.width else torch.maximum(key, turned)
        return scales_for(key, value)


def _rows(
    weight: Weight, bias: Tensor | None, index: Tensor | slice
) -> tuple[Weight, Tensor | None]:
    return take_rows(weight, index), None if bias is None else bias[index]
