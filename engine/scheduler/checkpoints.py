"""The cache manager of models with window or recurrent layers. Pure: slots are only numbers.

A running sequence has one slot of the state pool, which every step updates in place. A checkpoint
is a copy of that slot, named by the hash of the block that it ends. A prefix is a cache hit only up
to a checkpoint, so checkpoints are taken where later prompts are likely to go on or to fork.

None is promoted. Turns leave dead ends, such as dropped reasoning, which would outlast live ones.
"""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field

from baton.blocks import BLOCK_TOKENS, CHECKPOINT_BLOCKS, CHECKPOINT_TOKENS
from baton.hashing import checkpoints_near, last_checkpoint
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.kv_cache_manager import KVCacheManager
from engine.scheduler.offload import OffloadManager, TierCopy
from engine.scheduler.plan import Span
from engine.scheduler.sequence import BaseSequence, Sequence, State

_RUNNING_SHARE = 0.75  # of the slots; the rest leaves room to take and to load checkpoints
_MIN_SPACING = 1024  # tokens between a long prompt's spare checkpoints


@dataclass
class _Running:
    slot: int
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
        # Spare checkpoints bound what a preemption or an edited history costs. They take no more
        # memory than the blocks between them, and cut no more than one step each.
        least = max(_MIN_SPACING, state_offload.entry_blocks * BLOCK_TOKENS)
        self._spacing = _rounded_up(_rounded_up(least, step_tokens), CHECKPOINT_TOKENS)
        self._running: dict[BaseSequence, _Running] = {}
        self._forks: dict[int, bytes] = {}  # by slot, the checkpoints that several prompts share

    def usable_blocks(self, hashes: list[bytes], num_blocks: int) -> int:
        return last_checkpoint(hashes, num_blocks, self.states)

    def allocate(self, sequence: BaseSequence) -> bool:
        # Leases may have pinned every slot. Blocks would then be evicted for nothing.
        has_slot = self.states.in_use < self.states.size or not isinstance(sequence, Sequence)
        return has_slot and super().allocate(sequence)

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

    def begin(self, sequence: BaseSequence) -> bool:
        """Goes back to the last checkpoint, and takes a slot.

        The cached blocks after the checkpoint are computed again, into blocks of its own.
        """
        if not isinstance(sequence, Sequence):
            return True
        cached = sequence.num_published_blocks
        usable = self.usable_blocks(sequence.hashes, cached)
        source = [self.states.find(sequence.hashes[usable - 1]) or 0] if usable else []
        if not self.states.fits([0], source):
            return self._undo_allocation(sequence)
        if usable < cached:
            self._undo_allocation(sequence)
            if not self._allocate_after(sequence, self.match(sequence)[:usable]):
                return False
        self._running[sequence] = _Running(self._take_slot(source), sum(source))
        if not sequence.is_background:
            self.states.undemote(source)
        if cached >= usable + CHECKPOINT_BLOCKS:  # two prompts fork there, so a third may too
            sequence.forks.add(_boundary(cached * BLOCK_TOKENS))
        sequence.stops = sorted(n for n in self._stops(sequence) if n > usable * BLOCK_TOKENS)
        return True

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
            span.saves = self._take_slot()

    def publish_span(self, sequence: BaseSequence, span: Span, num_tokens: int) -> None:
        super().publish_span(sequence, span, num_tokens)
        end = _boundary(num_tokens)
        if not span.saves or end <= span.settled:  # a state cannot go back past `settled`
            return
        block_hash = sequence.hashes[end // BLOCK_TOKENS - 1]
        if block_hash in self.states:
            return
        self.states.publish(span.saves, block_hash)
        if sequence.is_background:
            self.states.demote(span.saves)
        elif end in sequence.forks:
            self._forks[span.saves] = block_hash
        elif end not in _prompt_ends(sequence):
            (latest := self._running[sequence].latest).append(end)
            if len(latest) > 2:
                self._demote(sequence.hashes[latest.popleft() // BLOCK_TOKENS - 1])

    def release(self, spans: list[Span]) -> None:
        for span in spans:
            self.states.unpin([slot for slot in (span.saves, span.restores, span.slot) if slot])

    def retain(self, sequence: BaseSequence) -> None:
        """Keeps the forks, and the ends of the prompt and the reply. Others are evicted first."""
        super().retain(sequence)
        if sequence.is_background:
            return
        hashes = sequence.hashes[: sequence.num_published_blocks]
        ends = _prompt_ends(sequence) | checkpoints_near(sequence.num_tokens)
        ends.add(self.usable_blocks(hashes, len(hashes)) * BLOCK_TOKENS)
        for count in range(CHECKPOINT_BLOCKS, len(hashes) + 1, CHECKPOINT_BLOCKS):
            block_hash, end = hashes[count - 1], count * BLOCK_TOKENS
            if not (slot := self.states.find(block_hash)):
                continue
            if end in sequence.forks:  # it may have come from a peer or a tier
                self._forks[slot] = block_hash
            if end in ends or self._forks.get(slot) == block_hash:
                self.states.pin([slot])  # which makes it the most recently used
                self.states.undemote([slot])
                self.states.unpin([slot])
                self._state_offload.save([block_hash])
            else:
                self._demote(block_hash)

    def free(self, sequence: BaseSequence) -> None:
        super().free(sequence)
        if own := self._running.pop(sequence, None):
            self.states.unpin([slot for slot in (own.source, own.slot) if slot])
        sequence.stops = []

    def will_publish_for(self, leader: BaseSequence, follower: BaseSequence) -> bool:
        """Also asks `leader` for a checkpoint where their prompts fork."""
        is_running = leader.state is State.RUNNING
        reached = leader.num_published_blocks if is_running else 0
        reached -= reached % CHECKPOINT_BLOCKS
        fork = _common_blocks(leader.hashes, follower.hashes, reached)
        if leader.is_background > follower.is_background or fork == reached:
            return False
        if follower.hashes[fork - 1] in self.states:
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
        stops = {*sequence.forks, *spare, *_prompt_ends(sequence), _boundary(length)}
        return {stop for stop in stops if stop <= length}

    def _take_slot(self, reusing: list[int] | None = None) -> int:
        """Returns 0 if every slot is pinned."""
        (slot,) = self.states.take_for([0], reusing or ()) or (0,)
        return slot

    def _undo_allocation(self, sequence: BaseSequence) -> bool:
        self._pool.unpin(sequence.block_table)  # no step has touched them
        del sequence.block_table[:]
        sequence.num_computed_tokens = sequence.num_published_blocks = 0
        return False

    def _demote(self, block_hash: bytes) -> None:
        if (slot := self.states.find(block_hash)) and self._forks.get(slot) != block_hash:
            self.states.pin([slot])
            self.states.demote(slot)
            self.states.unpin([slot])


def _prompt_ends(sequence: BaseSequence) -> set[int]:
    """A prefill-only request already ends where the router wants its checkpoint."""
    if isinstance(sequence, Sequence) and sequence.generates:
        return checkpoints_near(sequence.submit.prompt_length)
    return {_boundary(sequence.num_tokens)}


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
