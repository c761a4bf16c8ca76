"""Reference counts, prefix cache and LRU eviction of KV blocks. Pure: blocks are only numbers."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, filterfalse, takewhile

_PROMOTION = 3  # a promoted block outlasts this many poolfuls of evictions
_NORMAL, _PROMOTED, _DEMOTED = range(3)
_RECOVERY = 1 / 64  # blocks of allowance for each eviction, so that keeping is tried again


class BlockPool:
    """The ids of `size` blocks, from `dcp` on. Lower ids take the writes of padding.

    A block is free, in use (pinned at least once), or cached: unpinned, but still found by its
    hash until it is evicted. Eviction is LRU, except that promoted blocks last longer and demoted
    blocks go first. Callers pin, unpin and promote whole prefixes, so no block is evicted before
    its children. Only a pinned block's priority may be changed.

    A kept block is spared when its turn comes, and the next block goes in its place. A spared block
    goes first once it is released. Keeping changes nothing for one that LRU would not have evicted.
    How many may be spared follows what sparing earns: the allowance grows with each spared block
    that is used again, and shrinks with each block that went in its place and had to come back.

    With decode context parallelism, block `id` is on shard `id % dcp`, and entry i of a block table
    must be on shard `i % dcp`. Each shard has a free list, but all share one eviction order: a
    shard that evicted by itself would leave holes in prefixes, and the blocks after them unusable.
    """

    def __init__(self, size: int, cached: Sequence[tuple[int, bytes]] = (), dcp: int = 1) -> None:
        """`size` is a multiple of `dcp`. `cached` lists blocks with contents, oldest first."""
        self.size, self.dcp = size, dcp
        self.promoted_ratio = size  # the most promoted cached blocks for each normal one
        self._hash_of = dict(cached)
        self._block_of = {block_hash: block for block, block_hash in cached}
        # Stacks, so that memory which was never needed is never touched.
        self._free = [
            [block for block in range(size + shard, shard, -dcp) if block not in self._hash_of]
            for shard in range(dcp)
        ]
        self._capacity = [size // dcp] * dcp
        self._room = self._capacity.copy()  # each shard's blocks that are free or cached
        self._pins: dict[int, int] = {}
        # An LRU list for each priority. It maps a block to the eviction count at its last use.
        self._cached = [OrderedDict[int, int]() for _ in (_NORMAL, _PROMOTED, _DEMOTED)]
        self._cached[_NORMAL].update(dict.fromkeys(self._hash_of, 0))
        self._priority: dict[int, int] = {}  # only for promoted and demoted blocks
        self._evictions = 0
        self.give_up: Callable[[], None] = lambda: None  # must release one of the kept prefixes
        # Called once, before the next eviction for which a block has been spared.
        self.on_pressure: Callable[[], None] | None = None
        self._kept = Counter[bytes]()
        self._spared: set[int] = set()
        self._released = OrderedDict[int, int]()  # spared, and no longer kept
        self._displaced = OrderedDict[bytes, None]()  # evicted, but LRU would still hold them
        self._allowance: float = size
        self._changes: dict[bytes, bool] = {}

    @property
    def in_use(self) -> int:
        """Counts every shard as the fullest, so that any `size - in_use` more entries fit."""
        return self.size - self.dcp * min(self._room)

    @property
    def cached(self) -> int:
        """The part of `size - in_use` that cannot be taken without evicting."""
        return self.dcp * (min(self._room) - min(map(len, self._free)))

    @property
    def num_kept(self) -> int:
        """Includes kept hashes that are not in the pool."""
        return len(self._kept)

    def footprint(self, count: int) -> int:
        """The most that `count` consecutive entries of a block table add to `in_use`."""
        return count + -count % self.dcp

    def __contains__(self, block_hash: object) -> bool:
        return block_hash in self._block_of

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def match(self, hashes: Sequence[bytes]) -> list[int]:
        """The blocks of the longest prefix of `hashes` that is in the pool."""
        blocks = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def count_cached(self, hashes: Sequence[bytes]) -> int:
        """The length of that prefix, by binary search, as no block outlasts its parent."""
        return bisect_left(hashes, True, key=lambda each: each not in self._block_of)

    def take(self, count: int, reusing: Sequence[int] = ()) -> list[int] | None:
        """Pins a new block table: `reusing`, then `count` empty blocks. None if they don't fit."""
        empty = self.take_for(range(len(reusing), len(reusing) + count), reusing)
        return None if empty is None else [*reusing, *empty]

    def take_for(self, entries: Sequence[int], reusing: Sequence[int] = ()) -> list[int] | None:
        """Pins `reusing`, and returns a pinned empty block for each of a table's `entries`."""
        if not self.fits(entries, reusing):
            return None
        self.pin(reusing)
        return [self._take_from(entry % self.dcp) for entry in entries]

    def fits(
        self, entries: Sequence[int], reusing: Sequence[int] = (), freed: Iterable[int] = ()
    ) -> bool:
        """Whether `take_for` would succeed, if the pinned blocks `freed` were unpinned first."""
        if len(entries) + len(reusing) <= min(self._room):  # saves a walk over a long prefix
            return True
        room, dcp = self._room.copy(), self.dcp
        for block in freed:
            room[block % dcp] += 1
        for number in chain(entries, filterfalse(self._pins.__contains__, reusing)):
            room[number % dcp] -= 1
        return min(room) >= 0

    def pin(self, blocks: Sequence[int]) -> None:
        pins, room, dcp = self._pins, self._room, self.dcp  # a prefix may have 16,000 blocks
        cached, priority = self._cached, self._priority
        for block in blocks:
            if block in pins:
                pins[block] += 1
                continue
            if cached[priority.get(block, _NORMAL)].pop(block, None) is None:
                self._spared.discard(block)
                self._released.pop(block, None)
                self._allowance += 1
            pins[block] = 1
            room[block % dcp] -= 1

    def unpin(self, blocks: Sequence[int]) -> None:
        pins, room, dcp = self._pins, self._room, self.dcp
        # Last block first: a prefix is useful without its tail, but not the other way round.
        for block in reversed(blocks):
            if left := pins.pop(block) - 1:
                pins[block] = left
                continue
            room[block % dcp] += 1
            if block in self._hash_of:
                self._cached[self._priority.get(block, _NORMAL)][block] = self._evictions
            else:
                self._free[block % dcp].append(block)
                self._priority.pop(block, None)

    def keep(self, hashes: Sequence[bytes]) -> None:
        """Spares a whole prefix until `release`, including blocks that are stored later."""
        self._kept.update(hashes)

    def release(self, hashes: Sequence[bytes]) -> None:
        """Undoes one `keep`."""
        kept, spared, released = self._kept, self._spared, self._released
        for block_hash in reversed(hashes):
            if left := kept.pop(block_hash) - 1:
                kept[block_hash] = left
            elif (block := self._block_of.get(block_hash, 0)) in spared:
                spared.remove(block)
                released[block] = self._evictions
            elif block in released:  # by an earlier release, and now it is ahead of its children
                released.move_to_end(block)

    def is_kept(self, block_hash: bytes) -> bool:
        return block_hash in self._kept

    def count_unpinned(self, hashes: Iterable[bytes]) -> int:
        """How many of them are in the pool and not in use."""
        blocks = filter(None, map(self._block_of.get, hashes))
        return len(list(filterfalse(self._pins.__contains__, blocks)))

    def promote(self, blocks: Sequence[int]) -> None:
        self._priority.update(dict.fromkeys(blocks, _PROMOTED))

    def demote(self, block: int) -> None:
        self._priority[block] = _DEMOTED

    def undemote(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            if self._priority.get(block) == _DEMOTED:
                del self._priority[block]

    def reset_priority(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._priority.pop(block, None)

    def num_promoted(self, blocks: Sequence[int]) -> int:
        """Counts the leading blocks that are promoted."""
        return len(list(takewhile(lambda block: self._priority.get(block) == _PROMOTED, blocks)))

    def publish(self, block: int, block_hash: bytes) -> int:
        """Caches a pinned block whose KV is final. Returns the earlier copy if there is one."""
        if block_hash not in self._block_of:
            self._block_of[block_hash], self._hash_of[block] = block, block_hash
            self._record_change(block_hash, stored=True)
            if block_hash in self._displaced:
                del self._displaced[block_hash]
                self._allowance = max(min(self._allowance, self.size) - 1, 0)
        return self._block_of[block_hash]

    def adopt(self, block: int, block_hash: bytes) -> int:
        """Like `publish`, but also moves the caller's pin to the block that it returns."""
        if (cached := self.publish(block, block_hash)) != block:
            self.pin([cached])
            self.undemote([cached])
            self.unpin([block])
        return cached

    def forget(self, block_hash: bytes) -> None:
        """Removes a block whose contents are lost from the prefix cache."""
        if block := self._block_of.pop(block_hash, None):
            del self._hash_of[block]
            self._record_change(block_hash, stored=False)

    def retire_free(self) -> None:
        """Gives up the free blocks for good. `size` then counts every shard as the smallest."""
        for shard, free in enumerate(self._free):
            self._capacity[shard] -= len(free)
            self._room[shard] -= len(free)
            free.clear()
        self.size = self.dcp * min(self._capacity)

    def hashes(self) -> list[bytes]:
        return list(self._block_of)

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes stored and those evicted since the last call."""
        changes, self._changes = self._changes, {}
        stored = [block_hash for block_hash, is_stored in changes.items() if is_stored]
        return stored, [block_hash for block_hash, is_stored in changes.items() if not is_stored]

    def _take_from(self, shard: int) -> int:
        while not self._free[shard]:
            self._evict()
        block = self._free[shard].pop()
        self._pins[block] = 1
        self._room[shard] -= 1
        return block

    def _evict(self) -> None:
        """Evicts a block, spares one, or has a kept prefix given up."""
        normal, promoted, demoted = self._cached
        spared, displaced = self._spared, self._displaced
        if spared and (on_pressure := self.on_pressure):
            self.on_pressure = None
            on_pressure()
        if not (queue := self._released or demoted):
            if len(spared) > self._allowance or not (normal or promoted):
                self.give_up()
                return
            queue = self._least_recent()
        block, _ = queue.popitem(last=False)
        if (block_hash := self._hash_of[block]) in self._kept and queue is not demoted:
            spared.add(block)
            return
        self._priority.pop(block, None)
        self._evictions += 1
        self._allowance += _RECOVERY
        self.forget(block_hash)
        self._free[block % self.dcp].append(block)
        if spared and (queue is normal or queue is promoted):
            displaced[block_hash] = None
            while len(displaced) > len(spared):
                displaced.popitem(last=False)

    def _least_recent(self) -> OrderedDict[int, int]:
        normal, promoted, _ = self._cached
        evicts_promoted = len(promoted) > self.promoted_ratio * len(normal) or (
            bool(promoted)
            and next(iter(promoted.values())) + _PROMOTION * self.size < next(iter(normal.values()))
        )
        return promoted if evicts_promoted else normal

    def _record_change(self, block_hash: bytes, *, stored: bool) -> None:
        if self._changes.pop(block_hash, None) is None:  # otherwise the two changes cancel
            self._changes[block_hash] = stored
