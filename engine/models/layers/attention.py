"""Attention with grouped KV heads (Llama, Qwen, Granite), and latent attention (DeepSeek, Kimi).

Each rank has some of the heads, and the ranks sum their outputs.
"""

import torch
from torch import Tensor

from baton.models.architecture import MLAConfig
from engine.kernels.interface import Batch, Heads, LatentParts, LayerKV, stack
from engine.models.builder import LayerBuilder
from engine.models.loader.weights import Region, scaled


class GroupedAttention:
    def __init__(self, builder: LayerBuilder) -> None:
        shape, groups, width = builder.shape, builder.groups, builder.shape.head_dim
        own, own_keys = (groups.layout.heads(groups.rank, n) for n in (shape.heads, shape.kv_heads))
        queries = (shape.heads * width, scaled(own, width))
        keys = (shape.kv_heads * width, scaled(own_keys, width))
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}

        self.ops, self.team, self.scale = builder.kernels, groups.heads, shape.residual_scale
        self.heads = Heads(len(own), len(own_keys), width, shape.attention_scale)
        if shape.qk_norm:
            query_norm, key_norm = builder.norm("q_norm", width), builder.norm("k_norm", width)
            self.heads = self.heads._replace(query_norm=query_norm, key_norm=key_norm)
        self.qkv = builder.pack(*builder.rows(parts, shape.hidden_size, shape.qkv_bias))
        self.output = builder.output("o_proj", *queries, self.team, shape.output_bias)

    def forward(
        self, x: Tensor, residual: Tensor, rotations: Tensor, batch: Batch, kv: LayerKV
    ) -> Tensor:
        ops, team = self.ops, self.team
        queries = ops.store_kv(ops.linear(x, self.qkv), rotations, self.heads, kv, batch)
        mixed = ops.attend(queries, self.heads, kv, batch)
        return team.all_reduce(ops.linear(mixed, self.output, team.once(residual), self.scale))


class MLAAttention:
    """In absorbed form: a head's key matrix goes into its query, and its value matrix comes last.

    So all heads attend to the cached latents as one KV head, and nothing is expanded.
    """

    def __init__(self, builder: LayerBuilder, latent: MLAConfig) -> None:
        shape, ops, weights = builder.shape, builder.kernels, builder.weights
        hidden, plain, tail, rank = shape.hidden_size, latent.plain_dim, shape.head_dim, latent.rank
        own = builder.groups.layout.heads(builder.groups.rank, shape.heads)

        def by_head(name: str, rest: int, inputs: int) -> list[Tensor]:
            """Each head's rows: its `plain` ones, and the `rest`."""
            width = plain + rest
            region = Region(scaled(own, width))
            matrix = weights.get(f"{name}.weight", shape.heads * width, inputs, region=region)
            return list(matrix.unflatten(0, (len(own), width)).tensor_split([plain], dim=1))

        # The kernels rotate halves. Reordering a query and a key alike keeps their product.
        order = torch.arange(tail)
        order = order.view(-1, 2).T.flatten() if latent.interleaved else order

        self.ops, self.team = ops, builder.groups.heads
        self.compress_query, query_name = None, "q_proj"
        if latent.query_rank:
            matrix = builder.pack(weights.get("q_a_proj.weight", latent.query_rank, hidden))
            norm = builder.norm("q_a_layernorm", latent.query_rank, latent.norm_epsilon)
            self.compress_query, query_name = (matrix, norm), "q_b_proj"
        queries, tails = by_head(query_name, tail, latent.query_rank or hidden)
        self.queries = builder.pack(queries.flatten(0, 1))
        self.query_tails = builder.pack(tails[:, order].flatten(0, 1))

        key = weights.get("kv_a_proj_with_mqa.weight", rank + tail, hidden)
        self.key = builder.pack(torch.cat([key[:rank], key[rank:][order]]))
        norm = builder.norm("kv_a_layernorm", rank, latent.norm_epsilon)
        self.heads = Heads(len(own), 1, rank + tail, shape.attention_scale, None, norm, rank)

        keys, values = by_head("kv_b_proj", latent.value_dim, rank)
        self.absorb = stack([builder.pack(matrix.T) for matrix in keys])
        self.values = stack([builder.pack(matrix) for matrix in values])
        columns = shape.heads * latent.value_dim, scaled(own, latent.value_dim)
        self.output = builder.output("o_proj", *columns, self.team, bias=False)

    def forward(
        self, x: Tensor, residual: Tensor, rotations: Tensor, batch: Batch, kv: LayerKV
    ) -> Tensor:
        ops, team = self.ops, self.team
        key = ops.linear(x, self.key)
        if self.compress_query:
            matrix, norm = self.compress_query
            x = ops.rms_norm(ops.linear(x, matrix), norm)
        absorbed = ops.linear(ops.linear(x, self.queries), self.absorb)
        parts = LatentParts(absorbed, ops.linear(x, self.query_tails), key)
        queries = ops.store_latent(parts, rotations, self.heads, kv, batch)
        values = ops.linear(ops.attend(queries, self.heads, kv, batch), self.values)
        return team.all_reduce(ops.linear(values, self.output, team.once(residual)))
