"""Reference counts, prefix cache and LRU eviction of KV blocks. Pure: blocks are only numbers."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

_PROMOTION = 3  # a promoted block outlasts this many poolfuls of evictions
_NORMAL, _PROMOTED, _DEMOTED = range(3)


class BlockPool:
    """Blocks 1 to `size`; padding writes to block 0.

    A block is free, in use (pinned at least once), or cached: unpinned, but still found by its
    hash until it is evicted. Eviction is LRU, except that promoted blocks last longer and demoted
    blocks go first. Callers pin, unpin and promote whole prefixes, so no block is evicted before
    its children. Only a pinned block's priority may be changed.
    """

    def __init__(self, size: int, cached: Sequence[tuple[int, bytes]] = ()) -> None:
        """`cached` lists the blocks that already have contents, oldest first."""
        self.size = size
        self._hash_of = dict(cached)
        self._block_of = {block_hash: block for block, block_hash in cached}
        # A stack, so that memory which was never needed is never touched.
        self._free = [block for block in range(size, 0, -1) if block not in self._hash_of]
        self._pins: dict[int, int] = {}
        # An LRU list for each priority. It maps a block to the eviction count at its last use.
        self._cached = [OrderedDict[int, int]() for _ in (_NORMAL, _PROMOTED, _DEMOTED)]
        self._cached[_NORMAL].update(dict.fromkeys(self._hash_of, 0))
        self._priority: dict[int, int] = {}  # only for promoted and demoted blocks
        self._evictions = 0
        self._changes: dict[bytes, bool] = {}

    @property
    def in_use(self) -> int:
        return len(self._pins)

    @property
    def cached(self) -> int:
        return self.size - len(self._pins) - len(self._free)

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

    def take(self, count: int, reusing: Sequence[int] = ()) -> list[int] | None:
        """Pins `reusing` and `count` empty blocks and returns them all, or None if too many."""
        unpinned = sum(block not in self._pins for block in reusing)
        if count + unpinned > self.size - self.in_use:
            return None
        self.pin(reusing)
        empty = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self._pins.update(dict.fromkeys(empty, 1))
        return [*reusing, *empty]

    def pin(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            if block in self._pins:
                self._pins[block] += 1
            else:
                del self._cached[self._priority.get(block, _NORMAL)][block]
                self._pins[block] = 1

    def unpin(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix is useful without its tail, but not the other way round.
        for block in reversed(blocks):
            self._pins[block] -= 1
            if self._pins[block]:
                continue
            del self._pins[block]
            if block in self._hash_of:
                self._cached[self._priority.get(block, _NORMAL)][block] = self._evictions
            else:
                self._free.append(block)
                self._priority.pop(block, None)

    def promote(self, blocks: Sequence[int]) -> None:
        self._priority.update(dict.fromkeys(blocks, _PROMOTED))

    def demote(self, block: int) -> None:
        self._priority[block] = _DEMOTED

    def undemote(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            if self._priority.get(block) == _DEMOTED:
                del self._priority[block]

    def num_promoted(self, blocks: Sequence[int]) -> int:
        """Counts the leading blocks that are promoted."""
        return len(list(takewhile(lambda block: self._priority.get(block) == _PROMOTED, blocks)))

    def publish(self, block: int, block_hash: bytes) -> int:
        """Caches a pinned block whose KV is final. Returns the earlier copy if there is one."""
        if block_hash not in self._block_of:
            self._block_of[block_hash], self._hash_of[block] = block, block_hash
            self._record_change(block_hash, stored=True)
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
        self.size -= len(self._free)
        self._free.clear()

    def hashes(self) -> list[bytes]:
        return list(self._block_of)

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes stored and those evicted since the last call."""
        changes, self._changes = self._changes, {}
        stored = [block_hash for block_hash, is_stored in changes.items() if is_stored]
        return stored, [block_hash for block_hash, is_stored in changes.items() if not is_stored]

    def _evict(self) -> int:
        normal, promoted, demoted = self._cached
        evicts_promoted = not normal or (
            bool(promoted)
            and next(iter(promoted.values())) + _PROMOTION * self.size < next(iter(normal.values()))
        )
        block, _ = (demoted or (promoted if evicts_promoted else normal)).popitem(last=False)
        self._priority.pop(block, None)
        self._evictions += 1
        self.forget(self._hash_of[block])
        return block

    def _record_change(self, block_hash: bytes, *, stored: bool) -> None:
        if self._changes.pop(block_hash, None) is None:  # otherwise the two changes cancel
            self._changes[block_hash] = stored
