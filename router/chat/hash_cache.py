"""Caches a prompt's block hashes in chunks, so that a chat's history is not hashed every turn."""

from functools import partial

from baton.hashing import block_hashes
from baton.messages import Image
from router.chat.account_cache import AccountCache

_CHUNK_TOKENS = 2048
_CACHE_BYTES = 32 << 20


class HashCache:
    def __init__(self) -> None:
        self._cache = AccountCache(_CACHE_BYTES)

    def get(self, root: bytes, tokens: list[int], images: list[Image]) -> list[bytes]:
        """Returns the same hashes as `block_hashes`."""
        hashes = [root]
        for first in range(0, len(tokens), _CHUNK_TOKENS):
            chunk = tokens[first : first + _CHUNK_TOKENS]
            inside = [image for image in images if first <= image.start < first + _CHUNK_TOKENS]
            key = (hashes[-1], chunk, [(image.start, image.digest) for image in inside])
            hashes += self._cache.get(key, partial(block_hashes, hashes[-1], chunk, inside, first))
        return hashes[1:]
