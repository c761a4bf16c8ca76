"""Finds how many of a prompt's leading blocks a worker has cached."""

from bisect import bisect_left
from collections.abc import Container

from baton.hashing import PROMISE_STRIDE


class PrefixMatcher:
    """Uses binary search: a worker evicts no block before its children, so hits form a prefix."""

    def __init__(self, hashes: list[bytes], blocks: int) -> None:
        self.hashes, self._blocks = hashes, min(blocks, len(hashes))
        self._last = 0  # tried first, since most workers have only the same system prompt

    def match(self, cached: Container[bytes], least: int = 0) -> int:
        """Returns how many leading blocks are in `cached`, or `least` if that is more."""
        hashes, last, end = self.hashes, self._last, self._blocks
        if least >= end or hashes[least] not in cached:
            return least
        if not least < last < end or hashes[last - 1] not in cached or hashes[last] in cached:
            self._last = bisect_left(hashes, True, least, end, key=lambda h: h not in cached)
        return self._last

    def match_promised(self, checkpoints: Container[bytes], least: int, mark: bytes = b"") -> int:
        """Extends a match of `least` blocks with those that the worker is about to compute."""
        hashes, stride = self.hashes, PROMISE_STRIDE
        first = least + (-1 - least) % stride
        if first >= self._blocks or mark + hashes[first] not in checkpoints:
            return least
        places = range(first, self._blocks, stride)
        count = bisect_left(places, True, key=lambda i: mark + hashes[i] not in checkpoints)
        return places[count - 1] + 1
