"""The kernels of sparse MLA and its indexer.

The indexer scores every token that a query sees, and attention reads only the `top_k` best:

    score(query, token) = sum over heads of weight[head] * relu(query[head] . key[token])

The model also scales the scores, by positive constants that cannot change which are the best.

A **candidate** is a score and a position in one positive int64, which is larger for the better
token: 32 bits that sort as the float32 score does, then the position's complement in 31. No two
are equal, so the best `top_k` are the same set however they are found, and of two tokens with one
score the earlier wins. 0 stands for no candidate.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface.attention import AttentionKernels, ContextGroup, Heads, LayerKV

POSITION_BITS = 31


class Indexer(NamedTuple):
    """One layer's indexer. Every tensor-parallel rank has all of its heads."""

    # It has one key head, whose `key_norm` is a LayerNorm. With FP8, both `kv_scales` are equal.
    heads: Heads
    key_bias: Tensor  # float32, of that LayerNorm
    top_k: int
    max_context: int  # sizes the scores' scratch memory where a batch cannot: in a CUDA graph


class SparseKernels(AttentionKernels, Protocol):
    """`chosen` is int32 [tokens, top_k]. A row lists where this rank's pool has a query's tokens,
    as block index x 16 + offset, in the order of their positions. Then it is filled with -1.
    """

    def store_index(
        self,
        queries: Tensor,
        keys: Tensor,
        cos_sin: Tensor,
        indexer: Indexer,
        pool: LayerKV,
        batch: Batch,
    ) -> Tensor:
        """Normalizes the keys and writes them to the pool. Returns queries for `find_candidates`.

        RoPE turns as many of the first dimensions of each as `cos_sin` is wide.
        """

    def find_candidates(
        self, queries: Tensor, weights: Tensor, indexer: Indexer, pool: LayerKV, batch: Batch
    ) -> Tensor:
        """Returns int64 [parts, tokens, top_k]: the best of each part of this rank's tokens.

        `weights` is [tokens, heads]. A rank's candidates are in the order of their positions.
        """

    def keep_best(self, candidates: Tensor, indexer: Indexer, batch: Batch) -> Tensor:
        """Takes all ranks' parts. Returns `chosen`, which is this rank's share of the best."""

    def attend_chosen(self, queries: Tensor, chosen: Tensor, heads: Heads, kv: LayerKV) -> Tensor:
        """Like `attend` for absorbed MLA, with each query seeing only its chosen tokens."""

    def attend_chosen_partial(
        self, queries: Tensor, chosen: Tensor, heads: Heads, kv: LayerKV
    ) -> Tensor:
        """Like `attend_chosen`, with the result of `attend_partial`."""

    def choose_tokens(
        self,
        group: ContextGroup,
        queries: Tensor,
        weights: Tensor,
        indexer: Indexer,
        pool: LayerKV,
        batch: Batch,
    ) -> Tensor:
        """Returns `chosen`. Whatever is among the best of all is among the best of its own rank."""
        candidates = self.find_candidates(queries, weights, indexer, pool, batch)
        if group.size > 1 and len(queries):
            candidates = group.all_gather(candidates)
        return self.keep_best(candidates, indexer, batch)

    def attend_chosen_across(
        self, group: ContextGroup, queries: Tensor, chosen: Tensor, heads: Heads, kv: LayerKV
    ) -> Tensor:
        """As `attend_across`: a rank attends with the group's heads to its own chosen tokens."""
        if group.size == 1 or not len(queries):
            return self.attend_chosen(queries, chosen, heads, kv)
        if heads.replicated:
            partials = group.all_gather(self.attend_chosen_partial(queries, chosen, heads, kv))
        else:
            everyones = group.all_gather(queries).unflatten(0, (group.size, -1)).transpose(0, 1)
            queries = everyones.flatten(1).contiguous()
            heads = heads._replace(queries=group.size * heads.queries)
            partials = group.exchange(self.attend_chosen_partial(queries, chosen, heads, kv))
        return self.merge_partials(partials.unflatten(0, (group.size, -1)))
