"""Attention in plain torch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from engine.kernels.batch import Batch
from engine.kernels.interface.attention import (
    AttentionKernels,
    Heads,
    LayerKV,
    LayerRing,
    MLAInputs,
)
from engine.kernels.reference.base import ReferenceRows

_QUERY_ROWS = 64  # at a time, to bound the memory of their scores


class ReferenceAttention(ReferenceRows, AttentionKernels):
    def store_kv(
        self, qkv: Tensor, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        queries, tokens = self._norm_and_rope(qkv, cos_sin, heads)
        store_tokens(tokens, heads, kv, batch)
        return queries

    def store_mla(
        self, parts: MLAInputs, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        assert heads.key_norm
        latent, tail = parts.keys[:, None].tensor_split([heads.latent], dim=2)
        key = torch.cat([self.rms_norm(latent, heads.key_norm), apply_rope(tail, cos_sin)], dim=2)
        store_tokens(key[:, :, None], heads, kv, batch)
        queries, tails = (x.unflatten(1, (heads.queries, -1)) for x in parts[:2])
        return torch.cat([queries, apply_rope(tails, cos_sin)], dim=2).flatten(1)

    def attend(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        return self.merge_partials(
            self.attend_partial(queries, heads, kv, batch)[None], heads.sinks
        )

    def attend_partial(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        """A head's output is followed by its log-sum-exp."""
        width = heads.latent or heads.width
        out = queries.new_empty(heads.queries, len(queries), width + 1)
        for rows, positions, block_table, _ in sequences_of(batch):
            seen = torch.arange(int(positions[-1]) + 1)
            seen = seen[is_local(seen, heads)]
            blocks = block_table[seen // BLOCK_TOKENS] // heads.dcp
            pages = kv[blocks, :, :, seen % BLOCK_TOKENS, : heads.width].float() * scales_of(heads)
            keys, values = pages[:, :, 0], pages[:, :, -1, :width]  # [tokens, KV heads, width]
            out[:, rows] = _attend(queries[rows], positions, keys, values, seen, heads)
        return out

    def merge_partials(self, parts: Tensor, sinks: Tensor | None = None) -> Tensor:
        if sinks is not None:  # a sink is one more part, whose value is zero
            parts = torch.cat([parts, torch.zeros_like(parts[:1])])
            parts[-1, :, :, -1] = sinks[:, None]
        mixed, lse = parts.tensor_split([-1], dim=3)
        return (mixed * lse.softmax(0)).sum(0).transpose(0, 1).flatten(1)

    def attend_window(
        self, qkv: Tensor, cos_sin: Tensor, heads: Heads, ring: LayerRing, batch: Batch
    ) -> Tensor:
        """In a head's ring, each token's key is followed by its value."""
        queries, tokens = self._norm_and_rope(qkv, cos_sin, heads)
        tokens, size = _saturated(tokens, ring.dtype).to(ring.dtype), ring.shape[3]
        rings = ring.flatten(2, 3).unflatten(2, (size, 2)).transpose(1, 2)[..., : heads.width]
        out = queries.new_empty(heads.queries, len(queries), heads.width + 1)
        for slot, (rows, positions, *_) in zip(batch.slots, sequences_of(batch), strict=True):
            start = int(positions[0])
            earlier = torch.arange(max(start - heads.window + 1, 0), start)
            keys, values = torch.cat([rings[slot, earlier % size], tokens[rows]]).float().unbind(2)
            seen = torch.cat([earlier, positions])
            out[:, rows] = _attend(queries[rows], positions, keys, values, seen, heads)
            rings[slot, positions[-size:] % size] = tokens[rows][-size:]
        return self.merge_partials(out[None], heads.sinks)

    def _norm_and_rope(self, qkv: Tensor, cos_sin: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
        """Returns the queries, and [tokens, KV head, K|V, width]."""
        # Each is [tokens, heads, width].
        queries, keys, values = qkv.unflatten(1, (-1, heads.width)).split(
            [heads.queries, heads.keys, heads.keys], dim=1
        )
        if heads.query_norm:
            queries = self.rms_norm(queries, heads.query_norm)
        if heads.key_norm:
            keys = self.rms_norm(keys, heads.key_norm)
        if turned := heads.turned:
            queries, keys = (
                torch.cat([apply_rope(x[..., :turned], cos_sin), x[..., turned:]], dim=2)
                for x in (queries, keys)
            )
        return queries.flatten(1), torch.stack([keys, values], dim=2)


def _attend(
    queries: Tensor, positions: Tensor, keys: Tensor, values: Tensor, seen: Tensor, heads: Heads
) -> Tensor:
    """Returns one sequence's rows of `attend_partial`. `seen` has the keys' positions."""
    parts = []
    for first in range(0, len(positions), _QUERY_ROWS):
        query = queries[first:][:_QUERY_ROWS].unflatten(1, (heads.keys, -1, heads.width))
        scores = torch.einsum("qhgd,khd->hgqk", query, keys) * heads.scale
        asking = positions[first:][:_QUERY_ROWS, None]
        scores.masked_fill_(seen > asking, -torch.inf)
        if heads.window:
            scores.masked_fill_(seen <= asking - heads.window, -torch.inf)
        if heads.hides_first:
            scores.masked_fill_((seen == 0) & (asking > 0), -torch.inf)
        mixed = torch.einsum("hgqk,khd->hgqd", scores.softmax(3), values)
        lse = scores.logsumexp(3, keepdim=True)
        mixed = mixed.masked_fill(lse == -torch.inf, 0)  # this rank has none of its keys
        parts.append(torch.cat([mixed, lse], dim=3).flatten(0, 1))
    return torch.cat(parts, dim=1)


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)


def store_tokens(tokens: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> None:
    """Writes [tokens, KV head, K|V, width] to the pool."""
    tokens = _saturated(tokens / scales_of(heads), kv.dtype)
    for rows, positions, block_table, unwritten in sequences_of(batch):
        is_written = is_local(positions, heads) & (positions >= positions[0] + unwritten)
        positions, written = positions[is_written], tokens[rows][is_written]
        blocks, slots = block_table[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
        kv[blocks // heads.dcp, :, :, slots, : tokens.shape[3]] = written.to(kv.dtype)


def is_local(positions: Tensor, heads: Heads) -> Tensor:
    return positions // BLOCK_TOKENS % heads.dcp == heads.dcp_rank


def scales_of(heads: Heads) -> Tensor | int:
    """`kv_scales`, in a shape that broadcasts to [KV head, K|V, width]."""
    if heads.kv_scales is None:
        return 1
    if heads.latent:
        return heads.kv_scales[:, None, (torch.arange(heads.width) >= heads.latent).long()]
    return heads.kv_scales[:, :, None]


def sequences_of(batch: Batch) -> Iterator[tuple[slice, Tensor, Tensor, int]]:
    """Yields each sequence's slice of the batch, positions, block table and unwritten tokens."""
    for index, table_start in enumerate(batch.block_table_starts):
        rows = slice(batch.starts[index], batch.starts[index + 1])
        block_table = torch.tensor(batch.block_tables[table_start:])
        yield rows, torch.tensor(batch.positions[rows]), block_table, batch.unwritten[index]


def apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
