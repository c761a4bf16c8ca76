"""Caches a prompt's block hashes in chunks, so that a chat's history is not hashed every turn."""

import sys
from functools import partial

from baton.hashing import block_hashes
from baton.messages import Image
from router.chat.account_cache import AccountCache
from router.thread_pool.checkpoints import checked

_CHUNK_TOKENS = 2048
_CACHE_BYTES = 32 << 20


class HashCache:
    def __init__(self) -> None:
        self._cache = AccountCache(_CACHE_BYTES)

    def get(
        self, root: bytes, tokens: list[int], images: list[Image], account: str = ""
    ) -> list[bytes]:
        """Returns the same hashes as `block_hashes`."""
        hashes, cache = [root], self._cache.for_account(account)
        for first in checked(range(0, len(tokens), _CHUNK_TOKENS)):
            chunk = tokens[first : first + _CHUNK_TOKENS]
            inside = [image for image in images if first <= image.start < first + _CHUNK_TOKENS]
            key = (hashes[-1], chunk, [(image.start, image.digest) for image in inside])
            compute = partial(block_hashes, hashes[-1], chunk, inside, first)
            hashes += cache.get(key, compute, _size) if len(chunk) == _CHUNK_TOKENS else compute()
        return hashes[1:]


def _size(hashes: list[bytes]) -> int:
    return sys.getsizeof(hashes) + len(hashes) * sys.getsizeof(hashes[0])
