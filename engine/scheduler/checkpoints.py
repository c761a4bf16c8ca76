"""The cache manager of models with window or recurrent layers. Pure: slots are only numbers.

A running sequence has one slot of the state pool, which every step updates in place. A checkpoint
is a copy of that slot, named by the hash of the block that it ends. A prefix is a cache hit only up
to a checkpoint, so checkpoints are taken where later prompts are likely to go on or to fork.
"""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field

from baton.blocks import BLOCK_TOKENS, CHECKPOINT_BLOCKS, CHECKPOINT_TOKENS
from baton.hashing import last_checkpoint
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.checkpoint_cache import CheckpointCache, prompt_ends
from engine.scheduler.kv_cache_manager import KVCacheManager
from engine.scheduler.offload import OffloadManager, TierCopy
from engine.scheduler.plan import Span
from engine.scheduler.sequence import BaseSequence, Sequence, State

_RUNNING_SHARE = 0.75  # of the slots; the rest leaves room to take and to load checkpoints
_MIN_SPACING = 1024  # tokens between a long prompt's spare checkpoints


@dataclass
class _Running:
    slot: int
    start: int  # the position of the checkpoint that it resumed from
    committed: int  # the tokens of its steps that have ended
    source: int  # the checkpoint that its first step copies to `slot`, or 0
    latest: deque[int] = field(default_factory=deque)  # the ends of its last two checkpoints


class HybridCacheManager(KVCacheManager):
    states: BlockPool

    def __init__(
        self,
        pool: BlockPool,
        offload: OffloadManager | None,
        state_offload: OffloadManager,
        step_tokens: int,
    ) -> None:
        super().__init__(pool, offload)
        self.states, self._state_offload = state_offload.pool, state_offload
        self.max_sequences = max(1, int(_RUNNING_SHARE * self.states.size))
        # Spare checkpoints bound what a preemption costs. They take no more memory than the blocks
        # between them, and cut no more than one step each.
        least = max(_MIN_SPACING, state_offload.entry_blocks * BLOCK_TOKENS)
        self._spacing = _rounded_up(_rounded_up(least, step_tokens), CHECKPOINT_TOKENS)
        self._running: dict[BaseSequence, _Running] = {}
        self._cache = CheckpointCache(state_offload)

    def usable_blocks(self, hashes: list[bytes], num_blocks: int) -> int:
        return last_checkpoint(hashes, num_blocks, self.states)

    def ready_blocks(self, sequence: BaseSequence) -> int:
        """Cached blocks past its checkpoint must run again before there is a later one."""
        own, published = self._running.get(sequence), sequence.num_published_blocks
        return min(published, own.committed // BLOCK_TOKENS) if own else published

    def allocate(self, sequence: BaseSequence) -> bool:
        if isinstance(sequence, Sequence):  # leases may have pinned every slot
            source = self._source(sequence, self._pool.count_cached(sequence.reusable_hashes))
            if not self.states.fits([0], source):
                return False
        return super().allocate(sequence)

    def load_from_tier(self, sequence: BaseSequence) -> TierCopy | None:
        """Loads the blocks first. When the sequence is admitted again, it loads the checkpoint."""
        if copy := super().load_from_tier(sequence):
            return copy
        if sequence.has_tried_checkpoint:
            return None
        hashes, cached = sequence.hashes, sequence.num_published_blocks
        first = self.usable_blocks(hashes, cached)
        end = last_checkpoint(hashes, cached, *self._state_offload.pools.values())
        copy = self._state_offload.load_checkpoint(hashes, first, end) if end > first else None
        sequence.has_tried_checkpoint = bool(copy)
        return copy

    def begin(self, sequence: BaseSequence) -> None:
        """Takes a slot. The tokens of cached blocks past the last checkpoint then run again."""
        cached = sequence.num_published_blocks
        start = self.usable_blocks(sequence.hashes, cached) * BLOCK_TOKENS
        # A checkpoint from a tier or a peer arrives promoted, which batch work must not leave so.
        is_imported = sequence.has_tried_checkpoint or start <= sequence.num_fetched_tokens
        if sequence.is_demoted and start and is_imported:
            self._cache.reset_priority(sequence, start)
        if not isinstance(sequence, Sequence):
            return
        source = self._source(sequence, cached)
        slots = self.states.take_for([0], source)
        assert slots  # `allocate` has made sure
        self._running[sequence] = _Running(slots[0], start, start, sum(source))
        if not sequence.is_demoted:
            self.states.undemote(source)
        if not sequence.is_background:
            sequence.is_promoted |= 2 * cached * BLOCK_TOKENS > sequence.num_tokens
        if (fork := _boundary(cached * BLOCK_TOKENS)) > start and not sequence.has_started:
            sequence.forks.add(fork)  # two prompts part there, so a third may too
        sequence.stops = sorted(stop for stop in self._stops(sequence) if stop > start)

    def prepare(self, sequence: Sequence, span: Span) -> None:
        """The span pins its slots until its commit, whatever becomes of the sequence."""
        own, end = self._running[sequence], sequence.num_computed_tokens
        span.slot, span.restores, own.source = own.slot, own.source, 0
        self.states.pin([own.slot])
        # A late grammar mask makes the last known token run again, and so may a cache hit.
        span.settled = min(end, sequence.num_tokens) - 1
        is_stop = sequence.stops[:1] == [end]
        del sequence.stops[:is_stop]
        furthest = end + span.num_drafts + (span.awaited.num_drafts if span.awaited else 0)
        if not (is_stop or (span.sample and _boundary(furthest) >= end)):
            return
        if not (sequence.generates or sequence.num_pending):  # nothing will change its slot again
            self.states.pin([own.slot])
            span.saves = own.slot
        else:
            (span.saves,) = self.states.take(1) or [0]  # if every slot is pinned, none is taken

    def publish_span(self, sequence: BaseSequence, span: Span, num_tokens: int) -> None:
        super().publish_span(sequence, span, num_tokens)
        own, end = self._running[sequence], _boundary(num_tokens)
        own.committed = num_tokens
        if not span.saves or end <= span.settled:  # a state cannot go back past `settled`
            return
        if sequence.hashes[end // BLOCK_TOKENS - 1] in self.states:
            return
        self._cache.publish(sequence, end, span.saves)
        latest = own.latest
        if end not in prompt_ends(sequence) and not sequence.is_demoted:
            latest.append(end)
            if len(latest) > 2:
                self._cache.demote(sequence, latest.popleft())

    def release(self, spans: list[Span]) -> None:
        for span in spans:
            self.states.unpin([slot for slot in (span.saves, span.restores, span.slot) if slot])

    def retain(self, sequence: BaseSequence) -> None:
        own = self._running.get(sequence)
        start = own.start if own else 0
        if not sequence.is_demoted:
            kept = self._cache.retain(sequence, start)
            self._retain_blocks(sequence, [end // BLOCK_TOKENS for end in kept])
        elif 0 < start <= sequence.num_fetched_tokens:  # it came from a peer, for this item alone
            self._cache.demote(sequence, start)

    def free(self, sequence: BaseSequence) -> None:
        super().free(sequence)
        if own := self._running.pop(sequence, None):
            self.states.unpin([slot for slot in (own.source, own.slot) if slot])
        sequence.stops = []

    def will_publish_for(self, leader: BaseSequence, follower: BaseSequence) -> bool:
        """Also asks `leader` for a checkpoint where their prompts fork."""
        is_running = leader.state is State.RUNNING
        reached = self._running[leader].committed // BLOCK_TOKENS if is_running else 0
        reached -= reached % CHECKPOINT_BLOCKS
        fork = _common_blocks(leader.hashes, follower.reusable_hashes, reached)
        if leader.is_background > follower.is_background or fork == reached:
            return False
        cached = self._pool.count_cached(follower.hashes)
        if cached >= fork and self.usable_blocks(follower.hashes, cached) >= fork:
            return False
        if leader.state is State.FETCHING and fork < leader.submit.found_blocks:
            return False  # the checkpoint that it fetches is past the fork
        end = fork * BLOCK_TOKENS
        if leader.submit is not follower.submit:
            leader.forks.add(end)
        if is_running and end > leader.num_computed_tokens and end not in leader.stops:
            insort(leader.stops, end)
        return True

    def _loadable_blocks(self, sequence: BaseSequence) -> int:
        pools: list[Container[bytes]] = [self.states, *self._state_offload.pools.values()]
        known = last_checkpoint(sequence.hashes, sequence.num_reusable_blocks, *pools)
        return max(known, sequence.submit.found_blocks if sequence.wants_fetch else 0)

    def _stops(self, sequence: Sequence) -> set[int]:
        sequence.forks.add(_boundary(sequence.submit.shared_tokens))
        length = sequence.num_tokens
        spare = range(self._spacing, length - self._spacing // 2, self._spacing)
        stops = {*sequence.forks, *spare, *prompt_ends(sequence), _boundary(length)}
        return {stop for stop in stops if stop <= length}

    def _source(self, sequence: Sequence, cached: int) -> list[int]:
        """The slot of the last checkpoint in its first `cached` blocks, if there is one."""
        usable = self.usable_blocks(sequence.hashes, cached)
        return self.states.match(sequence.hashes[usable - 1 : usable])


def _common_blocks(first: list[bytes], second: list[bytes], least: int) -> int:
    """The last checkpoint's place in a common prefix, or `least` if there is none after that."""
    ends = range(least + CHECKPOINT_BLOCKS - 1, min(len(first), len(second)), CHECKPOINT_BLOCKS)
    if not ends or first[ends[0]] != second[ends[0]]:  # the usual case, for each waiting sequence
        return least
    return least + CHECKPOINT_BLOCKS * bisect_left(ends, True, key=lambda i: first[i] != second[i])


def _boundary(tokens: int) -> int:
    return tokens - tokens % CHECKPOINT_TOKENS


def _rounded_up(value: int, unit: int) -> int:
    return value + -value % unit
