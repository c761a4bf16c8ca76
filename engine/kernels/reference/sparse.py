"""Sparse MLA and its indexer in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.blocks import BLOCK_TOKENS
from engine.kernels.batch import Batch
from engine.kernels.interface.attention import Heads, LayerKV
from engine.kernels.interface.sparse import POSITION_BITS, Indexer, SparseKernels
from engine.kernels.reference.attention import (
    ReferenceAttention,
    apply_rope,
    is_local,
    scales_of,
    sequences_of,
    store_tokens,
)

_LAST_POSITION = 2**POSITION_BITS - 1
_QUERY_ROWS = 16  # at a time, to bound the memory of their scores


class ReferenceSparse(ReferenceAttention, SparseKernels):
    def store_index(
        self,
        queries: Tensor,
        keys: Tensor,
        cos_sin: Tensor,
        indexer: Indexer,
        pool: LayerKV,
        batch: Batch,
    ) -> Tensor:
        def rotated(x: Tensor) -> Tensor:
            turned, rest = x.tensor_split([cos_sin.shape[1]], dim=2)
            return torch.cat([apply_rope(turned, cos_sin), rest], dim=2)

        heads, norm = indexer.heads, indexer.heads.key_norm
        assert norm
        keys = self.rms_norm(keys - keys.mean(1, keepdim=True), norm) + indexer.key_bias
        key_scale = None if heads.kv_scales is None else heads.kv_scales[:, :1]
        store_tokens(
            rotated(keys[:, None])[:, :, None], heads._replace(kv_scales=key_scale), pool, batch
        )
        return rotated(queries.unflatten(1, (heads.queries, heads.width))).flatten(1)

    def find_candidates(
        self, queries: Tensor, weights: Tensor, indexer: Indexer, pool: LayerKV, batch: Batch
    ) -> Tensor:
        heads, top_k = indexer.heads, indexer.top_k
        queries = queries.unflatten(1, (heads.queries, heads.width))
        out = torch.zeros(len(queries), top_k, dtype=torch.int64)
        for rows, positions, block_table, _ in sequences_of(batch):
            seen = torch.arange(int(positions[-1]) + 1)
            seen = seen[is_local(seen, heads)]
            keys = _rows_at(pool, _pool_rows(seen, block_table, heads), heads)
            for first in range(0, len(positions), _QUERY_ROWS):
                own = slice(first, first + _QUERY_ROWS)
                products = (queries[rows][own] @ keys.T).relu()  # [query, head, token]
                scores = (products * weights[rows][own, :, None]).sum(1)
                asking = positions[own, None]
                hidden = (seen > asking) | ((seen == 0) & (asking > 0) & heads.hides_first)
                candidates = pad(_candidates(scores, seen).masked_fill(hidden, 0), (0, top_k))
                out[rows][own] = candidates.gather(1, candidates.topk(top_k).indices.sort().values)
        return out[None]

    def keep_best(self, candidates: Tensor, indexer: Indexer, batch: Batch) -> Tensor:
        best = candidates.transpose(0, 1).flatten(1).topk(indexer.top_k).values
        positions = _LAST_POSITION - (best & _LAST_POSITION)
        is_own = (best > 0) & is_local(positions, indexer.heads)
        positions = positions.where(is_own, _LAST_POSITION).sort().values
        chosen = torch.full_like(positions, -1)
        for rows, _, block_table, _ in sequences_of(batch):
            exists = positions[rows] < _LAST_POSITION
            chosen[rows][exists] = _pool_rows(positions[rows][exists], block_table, indexer.heads)
        return chosen.int()

    def attend_chosen(self, queries: Tensor, chosen: Tensor, heads: Heads, kv: LayerKV) -> Tensor:
        partial = self.attend_chosen_partial(queries, chosen, heads, kv)
        return partial[..., :-1].transpose(0, 1).flatten(1)

    def attend_chosen_partial(
        self, queries: Tensor, chosen: Tensor, heads: Heads, kv: LayerKV
    ) -> Tensor:
        queries = queries.unflatten(1, (heads.queries, heads.width))
        out = queries.new_empty(heads.queries, len(queries), heads.latent + 1)
        for row, (query, own) in enumerate(zip(queries, chosen, strict=True)):
            keys = _rows_at(kv, own[own >= 0], heads) * scales_of(heads)
            keys = keys.view(-1, heads.width)
            scores = query @ keys.T * heads.scale
            out[:, row, :-1] = scores.softmax(1) @ keys[:, : heads.latent]
            out[:, row, -1] = scores.logsumexp(1)
        return out


def _candidates(scores: Tensor, positions: Tensor) -> Tensor:
    bits = (scores + 0.0).view(torch.int32).long()  # the addition turns -0 into 0
    ordered = torch.where(bits < 0, ~bits, bits + 2**31)
    return ordered << POSITION_BITS | _LAST_POSITION - positions


def _pool_rows(positions: Tensor, block_table: Tensor, heads: Heads) -> Tensor:
    blocks = block_table[positions // BLOCK_TOKENS] // heads.dcp
    return blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS


def _rows_at(pool: LayerKV, rows: Tensor, heads: Heads) -> Tensor:
    return pool[rows // BLOCK_TOKENS, 0, 0, rows % BLOCK_TOKENS, : heads.width].float()
