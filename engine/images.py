"""The rows that images put into a prompt, kept so that each image is encoded once."""

import threading
from collections.abc import Callable
from operator import attrgetter

import torch
from cachetools import LRUCache
from torch import Tensor

from baton.messages import Image
from baton.specs import BLOCK_TOKENS, IMAGE_CACHE_BYTES

_TAIL_SHARE = 8  # tails get this fraction of the cache


class ImageRows:
    """An image may span several steps, so its rows are kept whole for a while.

    Its last rows may lie in a block that is not full, and that no cache or transfer therefore
    holds. So that tail is kept longer, and goes from worker to worker beside the blocks.
    """

    def __init__(self, encode: Callable[[Image], Tensor], width: int) -> None:
        self._encode, self._width = encode, width
        size, tails = attrgetter("nbytes"), IMAGE_CACHE_BYTES // _TAIL_SHARE
        self._wholes: LRUCache[bytes, Tensor] = LRUCache(IMAGE_CACHE_BYTES - tails, size)
        self._tails: LRUCache[bytes, Tensor] = LRUCache(tails, size)
        self._tails_lock = threading.Lock()  # transfers use them from the event loop
        self.encoded = 0

    def rows(self, image: Image, first: int, end: int) -> Tensor:
        tail = self._tail(image.digest)
        if tail is not None and first >= (skipped := image.length - len(tail)):
            return tail[first - skipped : end - skipped]
        if (whole := self._wholes.get(image.digest)) is None:
            whole = self._wholes[image.digest] = self._encode(image)
            self.encoded += 1
        with self._tails_lock:
            self._tails[image.digest] = whole[-BLOCK_TOKENS:].clone()
        return whole[first:end]

    def attachment(self, key: bytes) -> bytes | None:
        tail = self._tail(key)
        return None if tail is None else tail.numpy().tobytes()

    def attach(self, key: bytes, data: bytes) -> None:
        tail = torch.frombuffer(bytearray(data), dtype=torch.float32).view(-1, self._width)
        with self._tails_lock:
            self._tails[key] = tail

    def _tail(self, digest: bytes) -> Tensor | None:
        with self._tails_lock:
            return self._tails.get(digest)
