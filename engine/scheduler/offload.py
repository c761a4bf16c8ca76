"""Decides which KV blocks to copy between the pool and its tiers (host memory and disk). Pure.

A prefix is saved when its sequence finishes, while it is still in the pool, so evicting it later
costs nothing. Each tier saves one prefix at a time, and only that prefix is pinned meanwhile.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from baton.blocks import BLOCK_TOKENS
from baton.rates import Tier
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration

_MAX_QUEUED = 1024  # prefixes to save, for each tier; a slow tier drops the oldest


@dataclass(eq=False)
class TierCopy:
    """A prefix that is pinned in the pool as `blocks`, and in the tier as `slots`."""

    tier: Tier
    hashes: list[bytes]
    blocks: list[int]
    slots: list[int]
    indices: Sequence[int]  # the blocks of the prefix that the copy's target lacks
    is_load: bool
    is_state: bool = False  # it is one checkpoint, and `blocks` has its slot in the state pool


class OffloadManager:
    """The worker takes each of `copies`, carries it out, and then calls `end_copy`.

    The state pool has a manager of its own, in which each checkpoint is a prefix of one entry.
    """

    def __init__(
        self,
        pool: BlockPool,
        tiers: dict[Tier, BlockPool],
        calibration: Calibration,
        state_blocks: int = 0,
    ) -> None:
        """For the state pool, `state_blocks` is a checkpoint's size in blocks."""
        self.pool, self.pools, self._calibration = pool, tiers, calibration
        self._is_state, self.entry_blocks = bool(state_blocks), state_blocks or 1
        self._queues = {tier: deque[list[bytes]](maxlen=_MAX_QUEUED) for tier in tiers}
        self._saving: set[Tier] = set()
        self.copies: list[TierCopy] = []
        self.blocks_loaded = self.failures = 0

    def load(self, hashes: list[bytes], first: int, blocks: list[int]) -> TierCopy | None:
        """Loads `blocks[first:]` from the tier that saves most time, unless compute is faster."""
        rates, options = self._calibration.rates, []
        for tier, pool in self.pools.items():
            if first < len(hashes) and pool.find(hashes[first]):
                slots = pool.match(hashes)
                computing = rates.prompt_seconds(first * BLOCK_TOKENS, len(slots) * BLOCK_TOKENS)
                if (gain := computing - (len(slots) - first) * rates.seconds_per_block(tier)) > 0:
                    options.append((gain, tier, slots))
                else:
                    self._calibration.record_skip(tier)
        if not options or len((best := max(options))[2]) <= first:
            return None
        _, tier, slots = best
        end = len(slots)
        self.pools[tier].pin(slots)
        self.pool.pin(blocks[:end])
        copy = TierCopy(tier, hashes[:end], blocks[:end], slots, range(first, end), is_load=True)
        self.copies.append(copy)
        return copy

    def load_checkpoint(self, hashes: list[bytes], first: int, end: int) -> TierCopy | None:
        """Loads the one after `end` blocks, unless computing it from block `first` is faster."""
        rates, wanted = self._calibration.rates, hashes[end - 1]
        holders = (tier for tier, pool in self.pools.items() if wanted in pool)
        tier = min(holders, key=rates.seconds_per_block)
        computing = rates.prompt_seconds(first * BLOCK_TOKENS, end * BLOCK_TOKENS)
        if computing <= self.entry_blocks * rates.seconds_per_block(tier):
            self._calibration.record_skip(tier)
            return None
        if not (places := self.pool.take(1)):
            return None
        self.pools[tier].pin(slots := self.pools[tier].match([wanted]))
        self.copies.append(TierCopy(tier, [wanted], places, slots, [0], True, is_state=True))
        return self.copies[-1]

    def save(self, hashes: list[bytes]) -> None:
        for tier, queue in self._queues.items():
            queue.append(hashes)
            self._save_next(tier)

    def end_copy(self, copy: TierCopy, num_copied: int) -> None:
        """Publishes the first `num_copied` blocks of the copy. Any others have failed."""
        tier = self.pools[copy.tier]
        target, places = (self.pool, copy.blocks) if copy.is_load else (tier, copy.slots)
        for index in copy.indices[:num_copied]:
            places[index] = target.adopt(places[index], copy.hashes[index])
        self.failures += num_copied < len(copy.indices)
        if copy.is_load:
            self.blocks_loaded += num_copied
            if copy.is_state:  # so that it lasts until its request is admitted
                self.pool.promote(copy.blocks)
            for index in copy.indices[num_copied:]:
                tier.forget(copy.hashes[index])
        else:
            tier.promote(copy.slots[: self.pool.num_promoted(copy.blocks)])
        self.pool.unpin(copy.blocks)
        tier.unpin(copy.slots)
        if not copy.is_load:
            if num_copied < len(copy.indices):
                tier.retire_free()  # the disk is full, but the slots that it has can be reused
            self._saving.remove(copy.tier)
            self._save_next(copy.tier)

    def _save_next(self, name: Tier) -> None:
        tier, queue = self.pools[name], self._queues[name]
        while queue and name not in self._saving:
            hashes = queue.popleft()[: tier.size - tier.in_use]
            blocks = self.pool.match(hashes)  # blocks that were evicted meanwhile are not saved
            del hashes[len(blocks) :]
            found = [tier.find(block_hash) for block_hash in hashes]
            present = [slot for slot in found if slot]
            missing = [index for index, slot in enumerate(found) if not slot]
            taken = tier.take_for(missing, present)
            assert taken is not None
            empty = iter(taken)
            slots = [slot or next(empty) for slot in found]
            if missing:
                self.pool.pin(blocks)
                self._saving.add(name)
                copy = TierCopy(name, hashes, blocks, slots, missing, False, self._is_state)
                self.copies.append(copy)
            else:
                tier.promote(slots[: self.pool.num_promoted(blocks)])
                tier.unpin(slots)
