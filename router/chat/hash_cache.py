"""Hashes a prompt's blocks, without going over its history again on every turn."""

from functools import partial

from baton.hashing import block_hashes
from baton.messages import Image
from router.chat.memo import Memo

_RUN_TOKENS = 2048
_REMEMBERED_BYTES = 32 << 20


class HashCache:
    def __init__(self) -> None:
        self._memo = Memo(_REMEMBERED_BYTES)

    def of(self, root: bytes, tokens: list[int], images: list[Image]) -> list[bytes]:
        """The same as `block_hashes`."""
        hashes = [root]
        for first in range(0, len(tokens), _RUN_TOKENS):
            run = tokens[first : first + _RUN_TOKENS]
            own = [image for image in images if first <= image.start < first + _RUN_TOKENS]
            key = (hashes[-1], run, [(image.start, image.digest) for image in own])
            hashes += self._memo.get(key, partial(block_hashes, hashes[-1], run, own, first))
        return hashes[1:]
