"""Runs the kernels of sparse MLA and its indexer."""

import numpy as np
import torch
from torch import Tensor

from baton.blocks import BLOCK_TOKENS, UNSETTLED_TOKENS
from engine.kernels.batch import Batch
from engine.kernels.cuda.attention import softmax
from engine.kernels.cuda.attention.backend import CudaAttention
from engine.kernels.cuda.attention.softmax import Output
from engine.kernels.cuda.launch import cdiv, padded
from engine.kernels.cuda.sparse import attend, scores, store, top_k
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.interface.attention import Heads, LayerKV
from engine.kernels.interface.sparse import Indexer, SparseKernels


class CudaSparse(CudaAttention, SparseKernels):
    def store_index(
        self,
        queries: Tensor,
        keys: Tensor,
        cos_sin: Tensor,
        indexer: Indexer,
        pool: LayerKV,
        batch: Batch,
    ) -> Tensor:
        staged = self._stage(batch)
        return store.store_index(self._gpu, queries, keys, cos_sin, indexer, pool, staged)

    def find_candidates(
        self, queries: Tensor, weights: Tensor, indexer: Indexer, pool: LayerKV, batch: Batch
    ) -> Tensor:
        """Takes the queries in rounds, of as many as the workspace has room for the scores of."""
        gpu, staged, count = self._gpu, self._stage(batch), len(queries)
        parts = top_k.parts_for(gpu, indexer, count)
        keys, buffered = _most_keys(indexer, staged), parts * top_k.buffer_size(indexer)
        fitting = max(gpu.workspace_bytes * 2 // 3 // (4 * keys + 8 * buffered), 1)
        step = max(cdiv(count, max(cdiv(count, fitting), 1)), 1)  # so that rounds are even
        scored = queries.new_empty(step, keys, dtype=torch.float32)
        buffers = queries.new_empty(step, buffered, dtype=torch.int64)
        out = queries.new_empty(parts, count, indexer.top_k, dtype=torch.int64)
        for first in range(0, count, step):
            rows = range(first, min(first + step, count))
            scores.score(gpu, queries, weights, indexer, pool, staged, rows, scored)
            top_k.find_candidates(gpu, scored, indexer, staged, rows, buffers, out)
        return out

    def keep_best(self, candidates: Tensor, indexer: Indexer, batch: Batch) -> Tensor:
        return top_k.keep_best(self._gpu, candidates, indexer, self._stage(batch))

    def attend_chosen(self, queries: Tensor, chosen: Tensor, heads: Heads, kv: LayerKV) -> Tensor:
        out = queries.new_empty(len(queries), heads.queries, heads.latent)
        self._attend_chosen(queries, chosen, heads, kv, Output(out))
        return out.flatten(1)

    def attend_chosen_partial(
        self, queries: Tensor, chosen: Tensor, heads: Heads, kv: LayerKV
    ) -> Tensor:
        out = softmax.partial_buffer(queries, heads.queries, heads.latent)
        self._attend_chosen(queries, chosen, heads, kv, Output.within(out))
        return out

    def _attend_chosen(
        self, queries: Tensor, chosen: Tensor, heads: Heads, kv: LayerKV, out: Output
    ) -> None:
        attend.attend(self._gpu, queries, chosen, heads, kv, out, deterministic=self.deterministic)


def _most_keys(indexer: Indexer, staged: DeviceBatch) -> int:
    """A bound on the keys that a query sees on this rank, in whole blocks."""
    if staged.fixed:  # a graph must suit any batch, and a draft may guess past the context's end
        tokens = indexer.max_context + 2 * UNSETTLED_TOKENS
    else:  # rounded up, so that the allocator sees few sizes as a long prompt advances
        tokens = padded(int(np.frombuffer(staged.batch.positions, np.int32).max(initial=0)) + 1)
    return cdiv(tokens, BLOCK_TOKENS * indexer.heads.dcp) * BLOCK_TOKENS
