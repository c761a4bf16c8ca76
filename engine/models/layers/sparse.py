"""Sparse MLA (DeepSeek-V3.2, GLM-5): each query attends to the tokens that an indexer chooses."""

import torch
from torch import Tensor

from engine.kernels.interface.base import Norm
from engine.kernels.interface.sparse import Indexer
from engine.kernels.interface.weights import dense, take_rows
from engine.models.builder import LayerBuilder
from engine.models.layers.base import Step
from engine.models.layers.kv_scales import after_rope, norm_bound, scales_for
from engine.models.layers.mla import MLAAttention, rope_order
from engine.models.layers.rope import make_rope
from engine.models.loader.weights import WHOLE

_NORM_EPSILON = 1e-6  # fixed in DeepSeek's code and in transformers


class LightningIndexer:
    """Every tensor-parallel rank computes all of it, so they agree without a collective."""

    def __init__(self, builder: LayerBuilder, hidden: int, index: int) -> None:
        arch, weights, config = builder.arch, builder.weights, builder.arch.indexer
        assert config
        assert arch.latent
        assert arch.latent.query_rank
        self.kernels, self.dcp = builder.kernels, builder.groups.context
        self.layer, count, width = config.layers.index(index), config.heads, config.width
        rope = rope_order(arch.head_dim, config.interleaved)
        order = torch.cat([rope, torch.arange(len(rope), width)])

        queries = weights.matrix("wq_b", count * width, arch.latent.query_rank, WHOLE)
        rows = torch.arange(count * width).view(count, width)[:, order]
        self.wq_b = builder.pack(take_rows(queries, rows.flatten()))
        # These two are small and, like an MoE gate, decide a choice, so they are not quantized.
        keys = dense(weights.matrix("wk", width, hidden, WHOLE))[order]
        head_weights = dense(weights.matrix("weights_proj", count, hidden, WHOLE))
        self.wk = self.kernels.pack(keys.to(weights.dtype))
        self.weights_proj = self.kernels.pack(head_weights.to(weights.dtype))

        norm = Norm(weights.get("k_norm.weight", width)[order], _NORM_EPSILON)
        bias = weights.get("k_norm.bias", width)[order]
        heads = builder.heads(count, 1, width)._replace(key_norm=norm)
        if builder.fp8_kv:
            # Subtracting the mean comes before the division, so an RMSNorm's bound holds here too.
            bound = norm_bound(norm, 1) + bias.abs().max()
            bound = after_rope(bound, max(make_rope(arch.rope, arch.head_dim).scale, 1))
            heads = heads._replace(kv_scales=scales_for(bound, bound))
        self.indexer = Indexer(heads, bias, config.top_k, arch.max_positions)

    def write_keys(self, x: Tensor, query_latent: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Returns the queries, and the weight of each of their heads."""
        kernels, pool = self.kernels, step.cache["index"][:, :, self.layer]
        keys, weights = kernels.linear_pair(x, self.wk, self.weights_proj)
        queries = kernels.linear(query_latent, self.wq_b)
        queries = kernels.store_index(queries, keys, step.cos_sin, self.indexer, pool, step.batch)
        return queries, weights

    def choose(self, x: Tensor, query_latent: Tensor, step: Step) -> Tensor:
        queries, weights = self.write_keys(x, query_latent, step)
        pool = step.cache["index"][:, :, self.layer]
        return self.kernels.choose_tokens(
            self.dcp, queries, weights, self.indexer, pool, step.batch
        )


class SparseMLA(MLAAttention):
    """A layer without an indexer of its own attends to what the last one chose.

    Queries have different tokens, so nothing is gained by expanding K and V, even for a prompt.
    """

    def __init__(self, builder: LayerBuilder, input_norm: Norm, index: int) -> None:
        super().__init__(builder, input_norm, index)
        assert builder.arch.indexer
        self.indexer = None
        if index in builder.arch.indexer.layers:
            self.indexer = LightningIndexer(builder.scope("indexer"), len(input_norm.weight), index)

    def write_kv(self, x: Tensor, step: Step) -> None:
        parts, query_latent = self._project(x)
        self._absorb_and_store(parts, step)
        if self.indexer:
            self.indexer.write_keys(x, query_latent, step)

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        parts, query_latent = self._project(x)
        if self.indexer:
            step.chosen = self.indexer.choose(x, query_latent, step)
        assert step.chosen is not None
        queries, kv = self._absorb_and_store(parts, step), step.cache["kv"][:, :, self.layer]
        latents = self.kernels.attend_chosen_across(self.dcp, queries, step.chosen, self.heads, kv)
        return self._output(self.kernels.linear(latents, self.up.w_uv), residual)
