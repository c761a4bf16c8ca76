"""Gives sequences their KV blocks: prefix matching, allocation, publishing and freeing. Pure.

A block is published (enters the prefix cache) only once its KV is final. Only published blocks
are shared, and no block is freed while a step in flight may still touch it.
"""

import sys
from collections import deque

from baton.blocks import BLOCK_TOKENS, blocks_for
from baton.hashing import PROMISE_STRIDE
from baton.messages import Submit
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.hot_prefixes import HotPrefixes
from engine.scheduler.offload import OffloadManager, TierCopy
from engine.scheduler.plan import Span
from engine.scheduler.sequence import BaseSequence, Sequence


class KVCacheManager:
    """`HybridCacheManager` extends it for models that also keep a state."""

    states: BlockPool | None = None
    max_sequences = sys.maxsize

    def __init__(self, pool: BlockPool, offload: OffloadManager | None) -> None:
        self._pool, self._offload, self.hot_prefixes = pool, offload, HotPrefixes()
        self._deferred: deque[list[int]] = deque()  # what to unpin after each step in flight

    @property
    def num_deferred_blocks(self) -> int:
        return sum(map(len, self._deferred))

    def begin_step(self) -> None:
        self._deferred.append([])

    def end_step(self) -> None:
        self._pool.unpin(self._deferred.popleft())

    def match(self, sequence: BaseSequence) -> list[int]:
        return self._pool.match(sequence.reusable_hashes)

    def allocate(self, sequence: BaseSequence) -> bool:
        """Pins the cached prefix and new blocks for the rest. Returns False if they do not fit."""
        cached = self.match(sequence)
        blocks = self._pool.take(blocks_for(sequence.num_slots) - len(cached), cached)
        if blocks is None:
            return False
        sequence.block_table.extend(blocks)
        if not sequence.is_demoted:
            self._pool.undemote(cached)
        sequence.num_published_blocks = len(cached)
        sequence.num_computed_tokens = len(cached) * BLOCK_TOKENS
        return True

    def usable_blocks(self, hashes: list[bytes], num_blocks: int) -> int:
        """How many of a prefix's `num_blocks` cached blocks need not be computed again."""
        return num_blocks

    def ready_blocks(self, sequence: BaseSequence) -> int:
        """How many of its leading blocks need no more steps."""
        return sequence.num_published_blocks

    def begin(self, sequence: BaseSequence) -> None:
        """Readies an allocated sequence to run."""

    def prepare(self, sequence: Sequence, span: Span) -> None:
        """Completes a span that has just been planned."""

    def release(self, spans: list[Span]) -> None:
        """Unpins what `prepare` has pinned, after the spans' commit."""

    def append_block(self, sequence: BaseSequence) -> bool:
        blocks = self._pool.take_for([len(sequence.block_table)])
        sequence.block_table.extend(blocks or ())
        return bool(blocks)

    def fits_after_steps(self, sequence: BaseSequence) -> bool:
        """Whether the steps in flight will free enough blocks for the sequence."""
        needed = range(len(self.match(sequence)), blocks_for(sequence.num_slots))
        deferred = [block for blocks in self._deferred for block in blocks]
        return bool(deferred) and self._pool.fits(needed, freed=deferred)

    def load_from_tier(self, sequence: BaseSequence) -> TierCopy | None:
        """Starts to load the blocks after the cached prefix, if a tier has them."""
        if not (self._offload and self._offload.pools) or sequence.has_tried_tiers:
            return None
        sequence.has_tried_tiers = True
        first, blocks = sequence.num_published_blocks, sequence.block_table.tolist()
        copy = self._offload.load(sequence.hashes[: self._loadable_blocks(sequence)], first, blocks)
        if copy:
            self._pool.undemote(blocks[:first])  # they must outlast their loaded children
        return copy

    def publish(self, sequence: BaseSequence, num_blocks: int) -> None:
        """Adds the sequence's first `num_blocks` blocks to the prefix cache."""
        for index in range(sequence.num_published_blocks, num_blocks):
            block = sequence.block_table[index]
            cached = self._pool.publish(block, sequence.hashes[index])
            if cached != block:  # it was computed twice, so keep only the earlier copy
                self._pool.pin([cached])
                self._pool.undemote([] if sequence.is_demoted else [cached])
                sequence.block_table[index] = cached
                self._release([block])
            elif sequence.is_demoted:  # so that batch items do not evict interactive sessions
                self._pool.demote(block)
        sequence.num_published_blocks = max(num_blocks, sequence.num_published_blocks)

    def publish_span(self, sequence: BaseSequence, span: Span, num_tokens: int) -> None:
        """Publishes what a step has computed, now that the first `num_tokens` tokens are final."""
        self.publish(sequence, num_tokens // BLOCK_TOKENS)

    def record_hit(self, sequence: BaseSequence, num_cached_tokens: int) -> None:
        """Promotes a reused prefix. A mostly cached prompt is probably a session's next turn."""
        if not sequence.is_background:
            self._pool.promote(sequence.block_table[: blocks_for(num_cached_tokens)])
            sequence.is_promoted |= 2 * num_cached_tokens > sequence.num_tokens

    def retain(self, sequence: BaseSequence) -> None:
        """Offloads a finished sequence's blocks, and may promote them. Call it before `free`."""
        self._retain_blocks(sequence, [])

    def free(self, sequence: BaseSequence) -> None:
        self._release(sequence.block_table.tolist())
        del sequence.block_table[:]
        sequence.num_computed_tokens = sequence.num_published_blocks = 0

    def will_publish_for(self, leader: BaseSequence, follower: BaseSequence) -> bool:
        """Whether `leader` is about to publish blocks that `follower` would otherwise compute."""
        is_committed = follower.is_following or leader.submit is follower.submit
        index = leader.num_published_blocks + (0 if is_committed else PROMISE_STRIDE - 1)
        return (
            leader.is_background <= follower.is_background
            and index < min(len(leader.hashes), follower.num_reusable_blocks)
            and leader.hashes[index] == follower.hashes[index]
            and not (leader.is_scoring and leader.hashes[index] in self._pool)
        )

    def _retain_blocks(self, sequence: BaseSequence, checkpoints: list[int]) -> None:
        hashes = sequence.hashes[: sequence.num_published_blocks]
        if sequence.is_promoted:
            self.hot_prefixes.add(submit := sequence.submit, hashes, checkpoints)
            if not (isinstance(submit, Submit) and submit.expects_keep):
                self._pool.promote(sequence.block_table[: len(hashes)])
        if self._offload and hashes and not sequence.is_demoted:
            self._offload.save(hashes)

    def _loadable_blocks(self, sequence: BaseSequence) -> int:
        return sequence.num_reusable_blocks

    def _release(self, blocks: list[int]) -> None:
        if self._deferred:
            self._deferred[-1] += blocks
        else:
            self._pool.unpin(blocks)
