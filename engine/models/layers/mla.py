"""Multi-head latent attention (DeepSeek, Kimi)."""

import torch
from torch import Tensor

from engine.kernels.interface.attention import MLAInputs, UpProjections
from engine.kernels.interface.base import Norm
from engine.kernels.interface.weights import Weight, dense, stack, take_rows
from engine.models.builder import LayerBuilder
from engine.models.layers.base import Step
from engine.models.layers.kv_scales import after_rope, norm_bound, projection_bound, scales_for
from engine.models.layers.rope import make_rope
from engine.models.loader.weights import WHOLE, Region, head_range


class MLAAttention:
    """The pool holds one latent for each token. The kernels choose how to attend to it."""

    def __init__(self, builder: LayerBuilder, input_norm: Norm, index: int) -> None:
        arch, weights, mla = builder.arch, builder.weights, builder.arch.latent
        assert mla
        self.layer = arch.full_layers.index(index)
        hidden, nope, rope, rank = len(input_norm.weight), mla.plain_dim, arch.head_dim, mla.rank
        local = builder.local_heads(arch.heads)

        def own_heads(name: str, width: int, inputs: int) -> Weight:
            region = Region(head_range(local, width))
            return weights.matrix(name, arch.heads * width, inputs, region)

        order = rope_order(rope, mla.interleaved)
        self.kernels, self.tp = builder.kernels, builder.attention_group
        self.dcp = builder.groups.context
        self.q_lora, query_name = None, "q_proj"
        if mla.query_rank:
            matrix = builder.pack(weights.matrix("q_a_proj", mla.query_rank, hidden, WHOLE))
            norm = builder.norm("q_a_layernorm", mla.query_rank, mla.norm_epsilon)
            self.q_lora, query_name = (matrix, norm), "q_b_proj"
        queries = own_heads(query_name, nope + rope, mla.query_rank or hidden)
        rows = torch.arange(len(local) * (nope + rope)).view(len(local), -1)
        self.q_nope = builder.pack(take_rows(queries, rows[:, :nope].flatten()))
        self.q_rope = builder.pack(take_rows(queries, rows[:, nope + order].flatten()))

        key = weights.matrix("kv_a_proj_with_mqa", rank + rope, hidden, WHOLE)
        self.kv_a_proj = builder.pack(take_rows(key, torch.cat([torch.arange(rank), rank + order])))
        norm = builder.norm("kv_a_layernorm", rank, mla.norm_epsilon)
        self.heads = builder.heads(len(local), 1, rank + rope)._replace(key_norm=norm, latent=rank)
        if builder.fp8_kv:
            tail = projection_bound(input_norm, dense(key)[rank:], None, 1)
            tail = after_rope(tail, make_rope(arch.rope, rope).scale)
            self.heads = self.heads._replace(kv_scales=scales_for(norm_bound(norm, 1), tail))

        # W_UK is transposed, which scales along its rows would not survive, so it is widened.
        up = dense(own_heads("kv_b_proj", nope + mla.value_dim, rank))
        keys, values = up.unflatten(0, (len(local), -1)).tensor_split([nope], dim=1)
        self.up = UpProjections(
            stack([builder.pack(matrix.T) for matrix in keys]),
            stack([builder.pack(matrix) for matrix in values]),
        )
        columns = arch.heads * mla.value_dim, head_range(local, mla.value_dim)
        self.o_proj = builder.row_parallel("o_proj", *columns, self.tp, bias=False)

    def write_kv(self, x: Tensor, step: Step) -> None:
        self._absorb_and_store(self._project(x)[0], step)

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        kv = step.cache["kv"][:, :, self.layer]
        parts, _ = self._project(x)
        values = self.kernels.mla(
            self.dcp, parts, self.up, step.cos_sin, self.heads, kv, step.batch
        )
        return self._output(values, residual)

    def _absorb_and_store(self, parts: MLAInputs, step: Step) -> Tensor:
        """Returns the absorbed queries."""
        kv = step.cache["kv"][:, :, self.layer]
        return self.kernels.absorb_and_store(
            parts, self.up, step.cos_sin, self.heads, kv, step.batch
        )

    def _output(self, values: Tensor, residual: Tensor) -> Tensor:
        tp = self.tp
        return tp.all_reduce(self.kernels.linear(values, self.o_proj, tp.on_leader(residual)))

    def _project(self, x: Tensor) -> tuple[MLAInputs, Tensor]:
        """Also returns what the queries were projected from."""
        if self.q_lora:
            matrix, norm = self.q_lora
            x, keys = self.kernels.linear_pair(x, matrix, self.kv_a_proj)
            x = self.kernels.rms_norm(x, norm)
        else:
            keys = self.kernels.linear(x, self.kv_a_proj)  # [tokens, kv_lora_rank + rope_dim]
        return MLAInputs(*self.kernels.linear_pair(x, self.q_nope, self.q_rope), keys), x


def rope_order(width: int, interleaved: bool) -> Tensor:
    """The kernels' RoPE is NeoX-style (halves). Permuting Q and K alike keeps their dot product."""
    order = torch.arange(width)
    return order.view(-1, 2).T.flatten() if interleaved else order
