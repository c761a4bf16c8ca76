"""A case for `comparison.error_of`: one sparse MLA layer, with its indexer.

Rounding could swap two tokens whose scores are close, and that would change the output by far more
than any tolerance. So the indexer's inputs here give small whole scores, which every type holds
exactly. Many of them tie, and both sides must still choose the very same tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from engine.kernels.batch import Batch
from engine.kernels.comparison import Attention, Side
from engine.kernels.interface.attention import ContextGroup, Heads, MLAInputs
from engine.kernels.interface.base import Norm
from engine.kernels.interface.sparse import Indexer

_PREFIX_STEP = 4096


@dataclass(frozen=True)
class SparseAttention(Attention):
    index_heads: int = 4
    index_width: int = 32
    top_k: int = 8

    def _steps(self, side: Side, group: ContextGroup, heads: Heads) -> Iterator[Tensor]:
        ops, count, tail = side.ops, heads.queries, heads.width - heads.latent
        heads = heads._replace(key_norm=Norm(side.vector(heads.latent), 1e-6))
        if self.fp8:
            heads = heads._replace(kv_scales=torch.tensor([[0.5, 0.125]], device=side.device))
        indexer = self._indexer(side, heads)
        kv, tables = self._pool(side)
        pool = kv.new_empty(len(kv), 1, 2, 1, BLOCK_TOKENS, -(-self.index_width // 16) * 16)
        pool[0] = pool[min(map(min, tables)) // heads.dcp :] = torch.nan
        pool = pool[:, :, 1]

        def store(batch: Batch) -> tuple[Tensor, Tensor]:
            rows = batch.num_tokens
            cos_sin = _quarter_turns(side, rows, tail)
            mains, tails = (side.rows(rows, count * n) for n in (heads.latent, tail))
            shift = 0 if heads.replicated else heads.dcp_rank
            parts = MLAInputs(mains.roll(shift, 1), tails, side.rows(rows, heads.width))
            asking = _whole(side, rows, self.index_heads * self.index_width)
            keys = _two_levels(side, rows, self.index_width)
            return (
                ops.store_mla(parts, cos_sin, heads, kv, batch),
                ops.store_index(asking, keys, cos_sin, indexer, pool, batch),
            )

        for start in range(0, self.prefix, _PREFIX_STEP):
            store(Batch.of([([0] * min(_PREFIX_STEP, self.prefix - start), start, tables[0])]))
        for batch in self._batches(tables):
            queries, asking = store(batch)
            weights = _whole(side, batch.num_tokens, self.index_heads)
            yield (chosen := ops.choose_tokens(group, asking, weights, indexer, pool, batch))
            out = ops.attend_chosen_across(group, queries, chosen, heads, kv)
            yield out.unflatten(1, (count, -1))

    def _indexer(self, side: Side, heads: Heads) -> Indexer:
        # Odd weights and even biases keep keys off 0, so that storing them rounds away any error.
        weight, bias = (_whole(side, self.index_width).float() // 2 * 2 + odd for odd in (1, 0))
        own = heads._replace(queries=self.index_heads, width=self.index_width, latent=0)
        own = own._replace(key_norm=Norm(weight, 0.0))
        if self.fp8:
            own = own._replace(kv_scales=torch.full((1, 2), 0.25, device=side.device))
        longest = max(sum(map(abs, counts)) for counts in zip(*self.steps, strict=True))
        return Indexer(own, bias, self.top_k, self.prefix + longest)


def _whole(side: Side, *shape: int) -> Tensor:
    return (side.rows(*shape) * 2).round().clamp(-3, 3)


def _two_levels(side: Side, rows: int, width: int) -> Tensor:
    """Half of a row is 5 and half is 1, which a LayerNorm turns into exactly 1 and -1."""
    order = side.vector(rows * width).view(rows, width).argsort(dim=1, stable=True)
    return (order % 2 * 4 + 1).to(side.ops.dtype)


def _quarter_turns(side: Side, rows: int, width: int) -> Tensor:
    angles = _whole(side, rows, width // 2).float() * torch.pi / 2
    return torch.cat([angles.cos(), angles.sin()], dim=1).round()
