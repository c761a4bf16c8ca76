"""The kernel interface that models are written against. `reference.py` defines its results."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.models.architecture import INT8_GROUP, MoEConfig
from engine.kernels.batch import Batch

# One layer's view of the KV pool: [block, KV head, K|V, token, head_dim]. Each back end orders the
# elements of a [token, head_dim] page in its own way, which `Kernels.kv_format` names.
LayerKV: TypeAlias = Tensor
Forward: TypeAlias = Callable[[Batch], Tensor]


class Int4(NamedTuple):
    """An [outputs, inputs] INT4 matrix, as compressed-tensors stores it."""

    words: Tensor  # int32: eight columns each, lowest nibble first, offset by 8
    scales: Tensor  # one for each 32 columns


class Int8(NamedTuple):
    """An [outputs, inputs] matrix that was quantized at load time. Only the CPU kernels take it."""

    values: Tensor
    scales: Tensor  # float32, one for each group of 64 columns; the last group may be shorter

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Quantizes 1,024 rows at a time, to bound the temporary float32 copies."""
        parts = [cls._quantize(rows) for rows in weight.split(1024)]
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    @classmethod
    def _quantize(cls, weight: Tensor) -> Self:
        inputs = weight.shape[1]
        padded = pad(weight.float(), (0, -inputs % INT8_GROUP))
        groups = padded.unflatten(1, (padded.shape[1] // INT8_GROUP, INT8_GROUP))
        scales = (groups.abs().amax(2) / 127).clamp(min=1e-30)
        values = (groups / scales[:, :, None]).round_().to(torch.int8)
        return cls(values.flatten(1)[:, :inputs], scales)

    def dequantized(self) -> Tensor:
        scales = self.scales.repeat_interleave(INT8_GROUP, dim=1)
        return self.values * scales[:, : self.values.shape[1]]


Weight: TypeAlias = Tensor | Int4 | Int8


class Matrix(NamedTuple):
    """A weight matrix, packed into the layout that its back end multiplies fastest."""

    data: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    dtype: torch.dtype  # for INT4, the type of `scales`
    scales: Tensor | None = None
    stacked: int = 1  # how many matrices of this shape are concatenated: one per head or expert
    first: int = 0  # the id of this rank's first token (in an embedding) or expert
    total_experts: int = 0  # the number of experts on all ranks together

    @classmethod
    def of(cls, weight: Weight, bias: Tensor | None = None) -> Self:
        """Wraps the weights unchanged, for a back end to rearrange."""
        if isinstance(weight, Int4):
            outputs, words = weight.words.shape
            return cls(weight.words, bias, 8 * words, outputs, weight.scales.dtype, weight.scales)
        if isinstance(weight, Int8):
            return cls.of(weight.values, bias)._replace(scales=weight.scales)
        return cls(weight, bias, weight.shape[1], weight.shape[0], weight.dtype)


def stack(matrices: Sequence[Matrix], first: int = 0, total_experts: int = 0) -> Matrix:
    """Concatenates packed matrices that have the same shape and no bias."""
    scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
    return matrices[0]._replace(
        data=torch.cat([matrix.data for matrix in matrices]),
        scales=torch.cat(scales) if scales else None,
        stacked=len(matrices),
        first=first,
        total_experts=total_experts,
    )


class Experts(NamedTuple):
    """This rank's routed experts, each projection as one stack."""

    gate_up: Matrix
    down: Matrix


class MoEGate(NamedTuple):
    config: MoEConfig
    matrix: Matrix
    bias: Tensor | None  # float32; sigmoid scoring has one, and softmax has none


class Norm(NamedTuple):
    weight: Tensor  # float32
    epsilon: float


class Rope(NamedTuple):
    frequencies: Tensor  # float32, one for each pair of a head's dimensions
    scale: float


class Heads(NamedTuple):
    """The attention heads of one layer on this rank."""

    queries: int  # query heads
    keys: int  # KV heads
    width: int  # head_dim
    scale: float
    query_norm: Norm | None = None  # both norms come before RoPE, and have the same epsilon
    key_norm: Norm | None = None
    latent: int = 0  # nonzero for MLA, where a value is its key's first `latent` elements
    # With decode context parallelism, this rank holds entry i of each block table if i % dcp is
    # `dcp_rank`. That block is at index id // dcp of its pool.
    dcp: int = 1
    dcp_rank: int = 0
    # For an FP8 pool, float32 [KV heads, 2]: what stored keys and values must be multiplied by.
    # For MLA, the two are for the latent and the tail.
    kv_scales: Tensor | None = None
    # Only the query at position 0 sees the key at position 0. A draft model whose slot i holds the
    # target's state i - 1 has nothing to put there. The slot must still hold finite values.
    hides_first: bool = False
    replicated: bool = False  # the `dcp` ranks all have the same query heads


class MLAInputs(NamedTuple):
    """MLA's projections. Each query and the single key has a tail, which gets RoPE."""

    queries: Tensor  # [tokens, heads x nope_dim], or once absorbed, [tokens, heads x latent]
    query_tails: Tensor  # [tokens, heads x (width - latent)]
    keys: Tensor  # [tokens, width]


class UpProjections(NamedTuple):
    """MLA's `kv_b_proj`, as two stacks with a matrix for each head."""

    w_uk: Matrix  # transposed: from a query to the latent space
    w_uv: Matrix  # from a latent to a value


class ContextGroup(Protocol):
    """The ranks that divide a KV head's blocks under decode context parallelism."""

    size: int

    def all_gather(self, x: Tensor) -> Tensor: ...

    def exchange(self, x: Tensor) -> Tensor: ...


class SampleParams(NamedTuple):
    """How to sample one token. Tokens that tie with the last one to pass a filter also pass."""

    temperature: float  # 0 takes the most likely token
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    key: int  # a 64-bit seed, hashed with each token id to give that token's noise
    mask: bytes | None = None  # one bit per allowed token, lowest bit first, in 32-bit words


class Kernels(Protocol):
    """Activations are [tokens, width]. A `residual` argument may be overwritten by the result.

    The methods with a body here only combine others. A back end may replace them by faster ones.
    """

    name: str
    kv_format: str
    device: torch.device
    dtype: torch.dtype  # of activations
    is_async: bool  # calls only queue work on the device, and `compile` can capture collectives

    def clone(self) -> "Kernels":
        """Returns a second instance, which another thread may call concurrently."""

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Packs an [outputs, inputs] matrix for `linear`, `embed` or `Experts.down`."""

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Packs gate_proj's rows followed by up_proj's, for `gated_linear` or `fused_moe`."""

    def pack_stack(self, weight: Weight, count: int, *, gated: bool) -> Matrix:
        """Packs `count` matrices of one shape, whose rows follow one another, as a `stack`."""
        pack = self.pack_gated if gated else self.pack
        if isinstance(weight, Tensor):
            return stack([pack(rows) for rows in weight.tensor_split(count)])
        parts = zip(*(values.tensor_split(count) for values in weight), strict=True)
        return stack([pack(type(weight)(*part)) for part in parts])

    def embed(self, matrix: Matrix, batch: Batch, scale: float = 1) -> Tensor:
        """Returns [tokens, hidden], with zeros for tokens and images that another rank embeds."""

    def rope_cos_sin(self, rope: Rope, batch: Batch) -> Tensor:
        """Returns [tokens, rotary_dim]: the cosines for each token's position, then the sines."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Joins each token's rows. The result is a copy, even of a single part."""
        return torch.cat(list(parts), dim=1)

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        """Returns residual + scale * (x @ matrix.T + bias).

        Stacked matrices form a batched matmul: [tokens, n x inputs] -> [tokens, n x outputs].
        """

    def linear_pair(self, x: Tensor, first: Matrix, second: Matrix) -> tuple[Tensor, Tensor]:
        return self.linear(x, first), self.linear(x, second)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Returns silu(gate(x)) * up(x), the first half of a SwiGLU MLP."""

    def select_experts(self, x: Tensor, gate: MoEGate) -> Tensor:
        """Returns `routes`, float32 [tokens, 2 x top_k]: ascending expert ids, then weights.

        An all-zero (padding) token may get -1 for every id, since its output is zero anyway.
        """

    def route_and_gate(self, x: Tensor, gate: MoEGate, shared: Matrix) -> tuple[Tensor, Tensor]:
        """Returns the routes, and the first half of the shared expert."""
        return self.select_experts(x, gate), self.gated_linear(x, shared)

    def fused_moe(
        self, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None, scale: float
    ) -> Tensor:
        """Returns residual + scale * the weighted sum of the routed experts on this rank."""

    def store_kv(
        self, qkv: Tensor, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        """Applies QK norm and RoPE, and writes this step's keys and values to the pool.

        `qkv` is [tokens, (heads + 2 x KV heads) x width]. Returns queries, [tokens, heads x width].
        """

    def store_mla(
        self, parts: MLAInputs, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        """Like `store_kv`, for MLA: applies RoPE to the tails, and RMSNorm to the key's latent."""

    def attend(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        """Causal attention over the pool's KV. Returns [tokens, heads x (latent or width)]."""

    def attend_partial(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        """Like `attend`, over this rank's blocks only. Returns [heads, tokens, n].

        The n values are a head's output and its softmax state, in the back end's own format.
        """

    def merge_partials(self, parts: Tensor) -> Tensor:
        """[dcp, heads, tokens, n] from `attend_partial` -> [tokens, heads x (latent or width)]."""

    def attend_across(
        self, group: ContextGroup, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        """Like `attend`. Each rank attends with the whole group's heads to its own blocks."""
        if group.size == 1 or not len(queries):
            return self.attend(queries, heads, kv, batch)
        if heads.replicated:
            partials = group.all_gather(self.attend_partial(queries, heads, kv, batch))
            return self.merge_partials(partials.unflatten(0, (group.size, -1)))
        everyones = group.all_gather(queries).unflatten(0, (group.size, -1)).transpose(0, 1)
        all_heads = heads._replace(queries=group.size * heads.queries)
        partial = self.attend_partial(everyones.flatten(1).contiguous(), all_heads, kv, batch)
        return self.merge_partials(group.exchange(partial).unflatten(0, (group.size, -1)))

    def absorb_and_store(
        self,
        parts: MLAInputs,
        up: UpProjections,
        cos_sin: Tensor,
        heads: Heads,
        kv: LayerKV,
        batch: Batch,
    ) -> Tensor:
        absorbed = parts._replace(queries=self.linear(parts.queries, up.w_uk))
        return self.store_mla(absorbed, cos_sin, heads, kv, batch)

    def mla(
        self,
        group: ContextGroup,
        parts: MLAInputs,
        up: UpProjections,
        cos_sin: Tensor,
        heads: Heads,
        kv: LayerKV,
        batch: Batch,
    ) -> Tensor:
        """Writes the step's latents, and attends. Returns [tokens, heads x value_dim].

        In this absorbed form, W_UK is applied to the queries and W_UV to attention's output. All
        heads then attend to the latents as one KV head, and K and V are never expanded.
        """
        queries = self.absorb_and_store(parts, up, cos_sin, heads, kv, batch)
        return self.linear(self.attend_across(group, queries, heads, kv, batch), up.w_uv)

    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> Tensor:
        """Returns int32 token ids. `logits` is float32 [tokens, vocab], and may be overwritten."""

    def compile(self, forward: Forward, max_tokens: int) -> Forward:
        """Returns a faster `forward`, whose output is valid until its next call.

        `forward` must compute only through these kernels, and call the same ones for every batch.
        """
