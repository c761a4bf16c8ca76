"""What the tiers under a worker's pool hold, and which copies to make. Pure: moves go out.

A chain is saved when its sequence ends, while it is still in the pool. So evicting it from there
later costs nothing. Each tier saves one chain at a time, and only that one is pinned meanwhile.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from baton.rates import Tier
from baton.specs import BLOCK_TOKENS
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration

_QUEUED_CHAINS = 1024  # for each tier; a slow one loses the oldest


@dataclass(eq=False)
class Move:
    """A chain that is pinned in the pool as `blocks`, and in the tier as `slots`."""

    tier: Tier
    hashes: list[bytes]
    blocks: list[int]
    slots: list[int]
    copied: Sequence[int]  # the places in the chain that one side lacks
    is_load: bool


class OffloadManager:
    """Whoever takes `moves` makes the copies, and reports each to the scheduler's `moved`."""

    def __init__(
        self, pool: BlockPool, tiers: dict[Tier, BlockPool], calibration: Calibration
    ) -> None:
        self._pool, self.pools, self._calibration = pool, tiers, calibration
        self._queues: dict[Tier, deque[list[bytes]]] = {
            tier: deque(maxlen=_QUEUED_CHAINS) for tier in tiers
        }
        self._saving: set[Tier] = set()
        self.moves: list[Move] = []
        self.blocks_loaded = self.failures = 0

    def load(self, hashes: list[bytes], first: int, blocks: list[int]) -> Move | None:
        """Fills `blocks` from `first` on, from the tier that saves most time, if any saves some."""
        rates, options = self._calibration.rates, []
        for tier, pool in self.pools.items():
            if first < len(hashes) and pool.find(hashes[first]):
                slots = pool.match(hashes)
                computing = rates.prompt_seconds(first * BLOCK_TOKENS, len(slots) * BLOCK_TOKENS)
                if (gain := computing - (len(slots) - first) * rates.seconds_per_block(tier)) > 0:
                    options.append((gain, tier, slots))
                else:
                    self._calibration.passed_over(tier)
        if not options or len((best := max(options))[2]) <= first:
            return None
        _, tier, slots = best
        end = len(slots)
        self.pools[tier].pin(slots)
        self._pool.pin(blocks[:end])
        self.moves.append(Move(tier, hashes[:end], blocks[:end], slots, range(first, end), True))
        return self.moves[-1]

    def save(self, hashes: list[bytes]) -> None:
        for tier, queue in self._queues.items():
            queue.append(hashes)
            self._save_next(tier)

    def ended(self, move: Move, count: int) -> None:
        """The first `count` of its copies are good."""
        tier = self.pools[move.tier]
        target, places = (self._pool, move.blocks) if move.is_load else (tier, move.slots)
        for index in move.copied[:count]:
            places[index] = target.adopt(places[index], move.hashes[index])
        self.failures += count < len(move.copied)
        if move.is_load:
            self.blocks_loaded += count
            for index in move.copied[count:]:
                tier.forget(move.hashes[index])
        else:
            tier.promote(move.slots[: self._pool.favoured(move.blocks)])
        self._pool.unpin(move.blocks)
        tier.unpin(move.slots)
        if not move.is_load:
            if count < len(move.copied):
                tier.retire_free()  # the disk is full, but the slots that it has can be reused
            self._saving.remove(move.tier)
            self._save_next(move.tier)

    def _save_next(self, name: Tier) -> None:
        tier, queue = self.pools[name], self._queues[name]
        while queue and name not in self._saving:
            hashes = queue.popleft()[: tier.size - tier.in_use]
            blocks = self._pool.match(hashes)  # what has been evicted meanwhile is lost
            found = [tier.find(block_hash) for block_hash in hashes[: len(blocks)]]
            held = [slot for slot in found if slot]
            missing = [index for index, slot in enumerate(found) if not slot]
            taken = tier.take(len(missing), held)
            assert taken is not None
            empty = iter(taken[len(held) :])
            slots = [slot or next(empty) for slot in found]
            if missing:
                self._pool.pin(blocks)
                self._saving.add(name)
                self.moves.append(Move(name, hashes[: len(blocks)], blocks, slots, missing, False))
            else:
                tier.promote(slots[: self._pool.favoured(blocks)])
                tier.unpin(slots)
