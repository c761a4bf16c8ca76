"""Who holds which KV block. Pure: blocks are only numbers here."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

_FAVOUR = 3  # a favoured block outlasts this many pools' worth of others
_PLAIN, _FAVOURED, _CHEAP = range(3)


class BlockPool:
    """Blocks 1 to `size`; block 0 absorbs padding.

    A block is free, in use (pinned at least once), or cached: unpinned, but still found by its
    hash until it is the least recently used and its room is needed. A favoured block counts as
    used later than it was, and a cheap one goes before all others. So long as callers pin, unpin,
    keep and favour whole prefixes, no block is evicted before its children.
    """

    def __init__(self, size: int, held: Sequence[tuple[int, bytes]] = ()) -> None:
        """It may start with some blocks cached, the oldest first."""
        self.size = size
        self._hash_of = dict(held)
        self._block_of = {block_hash: block for block, block_hash in held}
        # A stack, so that memory which was never needed is never touched.
        self._free = [block for block in range(size, 0, -1) if block not in self._hash_of]
        self._pins: dict[int, int] = {}
        # For each worth, blocks with their time of use, which is counted in evictions.
        self._cached = [OrderedDict[int, int]() for _ in (_PLAIN, _FAVOURED, _CHEAP)]
        self._cached[_PLAIN].update(dict.fromkeys(self._hash_of, 0))
        self._worth: dict[int, int] = {}  # of those that are not plain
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
        """The blocks of the longest prefix of `hashes` that is here."""
        blocks = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def take(self, count: int, reusing: Sequence[int] = ()) -> list[int] | None:
        """Pins `reusing` and `count` empty blocks and returns them all, or pins none."""
        revived = sum(block not in self._pins for block in reusing)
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
                del self._cached[self._worth.get(block, _PLAIN)][block]
                self._pins[block] = 1

    def unpin(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix is useful without its tail, but not the other way round.
        for block in reversed(blocks):
            self._pins[block] -= 1
            if self._pins[block]:
                continue
            del self._pins[block]
            if block in self._hash_of:
                self._cached[self._worth.get(block, _PLAIN)][block] = self._evictions
            else:
                self._free.append(block)
                self._worth.pop(block, None)

    def promote(self, blocks: Sequence[int]) -> None:
        """Takes pinned blocks that are likely to be wanted again."""
        self._worth.update(dict.fromkeys(blocks, _FAVOURED))

    def demote(self, block: int) -> None:
        """Takes a pinned block that was just published. It is cheap until someone keeps it."""
        self._worth[block] = _CHEAP

    def keep(self, blocks: Sequence[int]) -> None:
        """Takes pinned blocks, which then are cheap no longer."""
        for block in blocks:
            if self._worth.get(block) == _CHEAP:
                del self._worth[block]

    def favoured(self, blocks: Sequence[int]) -> int:
        """How many of the leading ones are."""
        return len(list(takewhile(lambda block: self._worth.get(block) == _FAVOURED, blocks)))

    def publish(self, block: int, block_hash: bytes) -> int:
        """Names a pinned block that is full and final. Returns the block that has the name."""
        if block_hash not in self._block_of:
            self._block_of[block_hash], self._hash_of[block] = block, block_hash
            self._note(block_hash, stored=True)
        return self._block_of[block_hash]

    def adopt(self, block: int, block_hash: bytes) -> int:
        """Publishes, and moves the caller's pin to the block that has the name."""
        if (named := self.publish(block, block_hash)) != block:
            self.pin([named])
            self.keep([named])
            self.unpin([block])
        return named

    def forget(self, block_hash: bytes) -> None:
        """Takes the name from a pinned block whose contents are lost."""
        if block := self._block_of.pop(block_hash, None):
            del self._hash_of[block]
            self._note(block_hash, stored=False)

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
        plain, favoured, cheap = self._cached
        takes_favoured = not plain or (
            bool(favoured)
            and next(iter(favoured.values())) + _FAVOUR * self.size < next(iter(plain.values()))
        )
        block, _ = (cheap or (favoured if takes_favoured else plain)).popitem(last=False)
        self._worth.pop(block, None)
        self._evictions += 1
        self.forget(self._hash_of[block])
        return block

    def _note(self, block_hash: bytes, *, stored: bool) -> None:
        if self._changes.pop(block_hash, None) is None:  # otherwise the two changes cancel
            self._changes[block_hash] = stored
