"""Block hashes. A hash names a block's tokens and everything before them."""

from array import array
from collections.abc import Sequence

from blake3 import blake3

from baton.specs import BLOCK_TOKENS

HASH_BYTES = 16


def root_hash(fingerprint: bytes, account: str) -> bytes:
    """The parent of every first block. Other weights or another account share nothing."""
    return blake3(account.encode(), key=blake3(fingerprint).digest()).digest(HASH_BYTES)


def block_hashes(parent: bytes, tokens: Sequence[int]) -> list[bytes]:
    """One hash for each full block of `tokens`."""
    packed = array("i", tokens).tobytes()
    size = 4 * BLOCK_TOKENS
    hashes = []
    for start in range(0, len(packed) - size + 1, size):
        parent = blake3(parent + packed[start : start + size]).digest(HASH_BYTES)
        hashes.append(parent)
    return hashes


def reusable_blocks(tokens: int) -> int:
    """How many of a prompt's blocks may come from a cache: sampling needs the last token run."""
    return (tokens - 1) // BLOCK_TOKENS
