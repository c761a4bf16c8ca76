"""Who holds which KV block. Pure: blocks are only numbers here."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    """Blocks 1 to `size`; block 0 absorbs padding.

    A block is free, in use (pinned at least once), or cached: unpinned, but still found by its
    hash until it is the least recently used and its room is needed.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that memory which was never needed is never touched.
        self._free = list(range(size, 0, -1))
        self._pins: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def in_use(self) -> int:
        return len(self._pins)

    @property
    def cached(self) -> int:
        return len(self._cached)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def match(self, hashes: Sequence[bytes]) -> list[int]:
        """The blocks of the longest prefix of `hashes` that is here."""
        blocks = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def take(self, count: int, reusing: Sequence[int] = ()) -> list[int] | None:
        """Pins `reusing` and `count` empty blocks and returns them all, or pins none."""
        revived = sum(block in self._cached for block in reusing)
        if count + revived > self.size - self.in_use:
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
                del self._cached[block]
                self._pins[block] = 1

    def unpin(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix is useful without its tail, but not the other way round.
        for block in reversed(blocks):
            self._pins[block] -= 1
            if self._pins[block]:
                continue
            del self._pins[block]
            if block in self._hash_of:
                self._cached[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, block_hash: bytes) -> int:
        """Names a pinned block that is full and final. Returns the block that has the name."""
        if block_hash not in self._block_of:
            self._block_of[block_hash], self._hash_of[block] = block, block_hash
            self._note(block_hash, stored=True)
        return self._block_of[block_hash]

    def hashes(self) -> list[bytes]:
        return list(self._block_of)

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes stored and those evicted since the last call."""
        changes, self._changes = self._changes, {}
        stored = [block_hash for block_hash, is_stored in changes.items() if is_stored]
        return stored, [block_hash for block_hash, is_stored in changes.items() if not is_stored]

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        self._note(block_hash, stored=False)
        return block

    def _note(self, block_hash: bytes, *, stored: bool) -> None:
        if self._changes.pop(block_hash, None) is None:  # otherwise the two changes cancel
            self._changes[block_hash] = stored
