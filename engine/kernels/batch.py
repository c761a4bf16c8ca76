"""One step's tokens and block tables, as the kernels take them."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import sub
from typing import NamedTuple, Self

from torch import Tensor

from baton.blocks import BLOCK_TOKENS

MIN_SHARED_BLOCKS = 64  # GPUs read a shorter shared prefix once for each sequence, mostly from L2


class BatchShape(NamedTuple):
    """The only properties of a batch that GPU kernels use to choose its padding and CUDA graph."""

    num_tokens: int
    max_query_len: int
    num_blocks: int  # in all block tables together
    has_images: int
    max_pairs: int = 0  # the most new tokens x context of any sequence
    shares_prefix: int = False


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens, from all its sequences, as flat int32 arrays on the host."""

    tokens: "array[int]"
    positions: "array[int]"
    starts: "array[int]"  # sequence i owns the tokens from starts[i] to starts[i + 1]
    block_tables: "array[int]"  # all sequences' block tables, concatenated
    block_table_starts: "array[int]"
    # For each sequence, how many of its first tokens are in a cached block, which is immutable.
    unwritten: "array[int]" = field(default_factory=lambda: array("i"))
    # For each sequence, its slot in the state pool, which window and recurrent layers update in
    # place. Slot 0 takes the writes of padding. A sequence at position 0 ignores what is there.
    slots: "array[int]" = field(default_factory=lambda: array("i"))
    # For each sequence, a position that its next step will not begin before. Later tokens may be
    # run again or replaced, so they must leave no trace. There are at most `UNSETTLED_TOKENS`.
    settled: "array[int]" = field(default_factory=lambda: array("i"))
    # Pairs of slots, the source and then the target, to copy before the step and after it.
    restores: "array[int]" = field(default_factory=lambda: array("i"))
    saves: "array[int]" = field(default_factory=lambda: array("i"))
    # The indices of the tokens whose logits score the prompt's next token.
    scored: "array[int]" = field(default_factory=lambda: array("i"))
    features: Tensor | None = None  # image embeddings; the token id ~i selects row i
    # Async kernels only: (indices into `tokens`, token ids), for ids that are still on the device.
    pending_tokens: tuple[Tensor, Tensor] | None = None
    # The maximum over expert-parallel workers, which must all pad alike and replay the same graph.
    common_shape: BatchShape | None = None

    @classmethod
    def of(
        cls,
        sequences: Iterable[tuple[Sequence[int], int, Sequence[int]]],
        features: Tensor | None = None,
    ) -> Self:
        """Takes each sequence's new tokens, the position of the first, and its block table."""
        batch = cls(
            array("i"), array("i"), array("i", [0]), array("i"), array("i"), features=features
        )
        for tokens, start, block_table in sequences:
            batch.tokens.extend(tokens)
            batch.positions.extend(range(start, start + len(tokens)))
            batch.starts.append(len(batch.tokens))
            batch.block_table_starts.append(len(batch.block_tables))
            batch.block_tables.extend(block_table)
            batch.unwritten.append(0)
            batch.slots.append(0)
            batch.settled.append(start + len(tokens) - 1)
        return batch

    @property
    def kernel_arrays(self) -> "tuple[array[int], ...]":
        per_sequence = self.block_tables, self.block_table_starts, self.unwritten
        return self.tokens, self.positions, self.starts, *per_sequence, self.slots, self.settled

    @property
    def arrays(self) -> "tuple[array[int], ...]":
        return *self.kernel_arrays, self.restores, self.saves, self.scored

    @property
    def num_tokens(self) -> int:
        return len(self.tokens)

    @property
    def shape(self) -> BatchShape:
        """The same on all of a worker's ranks, although only the first rank has `features`."""
        if self.common_shape:
            return self.common_shape
        counts = list(map(sub, self.starts[1:], self.starts))
        firsts = [self.positions[start] for start in self.starts[:-1]]
        # Sequences that share a prefix have the same block at its end.
        marks = [
            self.block_tables[table + MIN_SHARED_BLOCKS - 1]
            for table, first in zip(self.block_table_starts, firsts, strict=True)
            if first >= MIN_SHARED_BLOCKS * BLOCK_TOKENS
        ]
        return BatchShape(
            self.num_tokens,
            max(counts, default=0),
            len(self.block_tables),
            min(self.tokens, default=0) < 0,
            max((n * (first + n) for n, first in zip(counts, firsts, strict=True)), default=0),
            len(set(marks)) < len(marks),
        )
