"""Finds how much of a prompt a worker has."""

from bisect import bisect_left
from collections.abc import Container

from baton.hashing import CHECKPOINT_BLOCKS


class Prefix:
    """A worker evicts no block before its children, so what it holds of a prompt is a prefix.

    A dozen look-ups then find the end of that, however long the prompt and however large the index.
    """

    def __init__(self, hashes: list[bytes], blocks: int) -> None:
        self._hashes, self._blocks = hashes, min(blocks, len(hashes))
        self._guess = 0  # the last answer: most workers have the same system prompt, and no more

    def held(self, held: Container[bytes], least: int = 0) -> int:
        """How many leading blocks are among `held`, or `least` if that is more."""
        hashes, guess = self._hashes, self._guess
        if least >= self._blocks or hashes[least] not in held:
            return least
        if (
            not least < guess < self._blocks
            or hashes[guess - 1] not in held
            or hashes[guess] in held
        ):
            self._guess = bisect_left(
                hashes, True, least, self._blocks, key=lambda h: h not in held
            )
        return self._guess

    def promised(self, checkpoints: Container[bytes], held: int, mark: bytes = b"") -> int:
        """The same for blocks that are promised, with this mark, after the first `held`."""
        hashes, stride = self._hashes, CHECKPOINT_BLOCKS
        first = held + (-1 - held) % stride
        if first >= self._blocks or mark + hashes[first] not in checkpoints:
            return held
        places = range(first, self._blocks, stride)
        count = bisect_left(places, True, key=lambda i: mark + hashes[i] not in checkpoints)
        return places[count - 1] + 1
