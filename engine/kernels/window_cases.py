"""Cases for `comparison`: sliding windows, and attention sinks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.blocks import BLOCK_TOKENS, UNSETTLED_TOKENS, blocks_for
from engine.kernels.batch import Batch
from engine.kernels.comparison import Attention, Side
from engine.kernels.interface.attention import ContextGroup, Heads
from engine.kernels.interface.base import Norm, Rope


class AttentionWithSinks(Attention):
    def _steps(self, side: Side, group: ContextGroup, heads: Heads) -> Iterator[Tensor]:
        shift = 0 if heads.replicated else heads.dcp_rank
        sinks = _sinks(side, heads).roll(shift)
        return super()._steps(side, group, heads._replace(sinks=sinks))


@dataclass(frozen=True)
class Window:
    """A case: one window layer's steps. The slots start as NaN, which nothing may read."""

    heads: Heads
    # For each step, every sequence's number of new tokens. With -n, it first goes back n tokens,
    # as after rejected drafts, and then takes one.
    steps: Sequence[Sequence[int]]
    normed: bool = False
    sinks: bool = False

    def __call__(self, side: Side) -> Iterator[Tensor]:
        ops, heads, done = side.ops, self.heads, [0] * len(self.steps[0])
        if self.normed:
            norms = [Norm(side.vector(heads.width), 1e-6) for _ in range(2)]
            heads = heads._replace(query_norm=norms[0], key_norm=norms[1])
        if self.sinks:
            heads = heads._replace(sinks=_sinks(side, heads))
        shape = len(done) + 1, heads.keys, 2, *ring_shape(heads)
        rings = torch.full(shape, torch.nan, dtype=side.dtype, device=side.device)[:, :, 1]
        rope = Rope(side.vector((heads.turned or heads.width) // 2, 0) ** 4, 1.1)
        for counts in self.steps:
            spans = [(i, done[i] + min(n, 0), max(n, 1)) for i, n in enumerate(counts) if n]
            batch = Batch.of(([0] * n, start, [0] * blocks_for(start + n)) for _, start, n in spans)
            for index, (sequence, start, count) in enumerate(spans):
                batch.slots[index], done[sequence] = len(done) - sequence, start + count
            qkv = side.rows(batch.num_tokens, (heads.queries + 2 * heads.keys) * heads.width)
            out = ops.attend_window(qkv, ops.rope_cos_sin(rope, batch), heads, rings, batch)
            yield out.unflatten(1, (heads.queries, -1))


def ring_shape(heads: Heads) -> tuple[int, int, int]:
    """[K|V, ring tokens, width], as in the state pool."""
    tokens = blocks_for(heads.window + UNSETTLED_TOKENS) * BLOCK_TOKENS
    return 2, tokens, heads.width + -heads.width % 16


def _sinks(side: Side, heads: Heads) -> Tensor:
    """They are about as large as the best scores, so that both matter."""
    return side.vector(heads.queries) * 5
