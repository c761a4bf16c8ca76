"""Grouped-query attention. `input_norm` gives the layer's input, and so has that input's width."""

from torch import Tensor

from engine.kernels.interface.base import Norm
from engine.models.builder import LayerBuilder
from engine.models.layers.base import Step
from engine.models.layers.kv_scales import after_rope, norm_bound, projection_bound, scales_for
from engine.models.layers.rope import make_rope
from engine.models.loader.weights import head_range


class GQAAttention:
    def __init__(self, builder: LayerBuilder, input_norm: Norm, index: int) -> None:
        self.layer = builder.arch.full_layers.index(index)
        arch, groups, width = builder.arch, builder.groups, builder.arch.head_dim
        local, local_kv = builder.local_heads(arch.heads), builder.local_heads(arch.kv_heads)
        queries = (arch.heads * width, head_range(local, width))
        keys = (arch.kv_heads * width, head_range(local_kv, width))
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}

        self.kernels, self.scale = builder.kernels, arch.residual_scale
        self.tp, self.dcp = builder.attention_group, groups.context
        self.heads = builder.heads(len(local), len(local_kv), width)
        if arch.qk_norm:
            query_norm, key_norm = builder.norm("q_norm", width), builder.norm("k_norm", width)
            self.heads = self.heads._replace(query_norm=query_norm, key_norm=key_norm)
        weight, bias = builder.column_parallel(parts, len(input_norm.weight), arch.qkv_bias)
        self.qkv_proj = builder.pack(weight, bias)
        self.o_proj = builder.row_parallel("o_proj", *queries, self.tp, arch.output_bias)
        if builder.fp8_kv:
            bounds = projection_bound(input_norm, weight, bias, len(local) + 2 * len(local_kv))
            key, value = bounds[len(local) :].chunk(2)
            key = norm_bound(key_norm, len(local_kv)) if arch.qk_norm else key
            key = after_rope(key, make_rope(arch.rope, width).scale)
            self.heads = self.heads._replace(kv_scales=scales_for(key, value))

    def write_kv(self, x: Tensor, step: Step) -> Tensor:
        """Returns the queries."""
        kv = step.cache["kv"][:, :, self.layer]
        qkv = self.kernels.linear(x, self.qkv_proj)  # [tokens, (heads + 2 x kv_heads) x head_dim]
        return self.kernels.store_kv(qkv, step.cos_sin, self.heads, kv, step.batch)

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        kv = step.cache["kv"][:, :, self.layer]
        queries = self.write_kv(x, step)  # [tokens, heads x head_dim]
        out = self.kernels.attend_across(self.dcp, queries, self.heads, kv, step.batch)
        out = self.kernels.linear(out, self.o_proj, self.tp.on_leader(residual), self.scale)
        return self.tp.all_reduce(out)
