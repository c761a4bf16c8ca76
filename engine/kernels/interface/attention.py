"""The kernels that write KV and attend to it."""

from typing import NamedTuple, Protocol, TypeAlias

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface.base import Norm
from engine.kernels.interface.matmul import MatmulKernels
from engine.kernels.interface.weights import Matrix

# One layer's view of the KV pool: [block, KV head, K|V, token, head_dim]. Each back end orders the
# elements of a [token, head_dim] page in its own way, which `Kernels.kv_format` names.
LayerKV: TypeAlias = Tensor
# One window layer's view of the state pool: [slot, KV head, K|V, ring tokens, head_dim]. A token is
# at its position modulo the ring's length. Each back end orders a head's elements in its own way.
LayerRing: TypeAlias = Tensor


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
    rotary_dim: int | None = None  # GQA only: if RoPE turns just this many first dimensions, or 0
    window: int = 0  # for `attend_window`: the tokens that a query sees, its own included
    sinks: Tensor | None = None  # float32 [query heads]: logits that join only the denominator

    @property
    def turned(self) -> int:
        """How many of a GQA head's dimensions get RoPE."""
        return self.width if self.rotary_dim is None else self.rotary_dim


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


class AttentionKernels(MatmulKernels, Protocol):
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
        Sinks are left to the merge, so that each is counted once.
        """

    def merge_partials(self, parts: Tensor, sinks: Tensor | None = None) -> Tensor:
        """[dcp, heads, tokens, n] from `attend_partial` -> [tokens, heads x (latent or width)]."""

    def attend_window(
        self, qkv: Tensor, cos_sin: Tensor, heads: Heads, ring: LayerRing, batch: Batch
    ) -> Tensor:
        """`store_kv` and `attend` for a sliding window, whose KV is in each sequence's slot.

        They are one call because a chunk may be longer than the ring. Each rank has whole rings,
        whatever `heads.dcp` is.
        """

    def attend_across(
        self, group: ContextGroup, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        """Like `attend`. Each rank attends with the whole group's heads to its own blocks."""
        if group.size == 1 or not len(queries):
            return self.attend(queries, heads, kv, batch)
        if heads.replicated:
            partials = group.all_gather(self.attend_partial(queries, heads, kv, batch))
            return self.merge_partials(partials.unflatten(0, (group.size, -1)), heads.sinks)
        everyones = group.all_gather(queries).unflatten(0, (group.size, -1)).transpose(0, 1)
        all_heads = heads._replace(queries=group.size * heads.queries)
        partial = self.attend_partial(everyones.flatten(1).contiguous(), all_heads, kv, batch)
        partials = group.exchange(partial)
        return self.merge_partials(partials.unflatten(0, (group.size, -1)), heads.sinks)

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
