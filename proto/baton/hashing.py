"""Block hashes. A hash names a block's tokens and images, and everything before them."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

from blake3 import blake3

from baton.messages import Image
from baton.specs import BLOCK_TOKENS

HASH_BYTES = 16
CHECKPOINT_BLOCKS = 4  # a shorter shared stretch is computed twice, which is quicker than waiting


def root_hash(fingerprint: bytes, account: str) -> bytes:
    """The parent of every first block. Other weights or another account share nothing."""
    return blake3(account.encode(), key=blake3(fingerprint).digest()).digest(HASH_BYTES)


def image_digest(width: int, height: int, pixels: bytes) -> bytes:
    return blake3(b"%dx%d " % (width, height)).update(pixels).digest()


def block_hashes(
    parent: bytes, tokens: Sequence[int], images: Sequence[Image] = (), first: int = 0
) -> list[bytes]:
    """One hash for each full block of `tokens`, which begin at position `first`."""
    # All images have the same placeholder, so each is named in the block where it begins.
    marks: defaultdict[int, bytes] = defaultdict(bytes)
    for image in images:
        block, slot = divmod(image.start - first, BLOCK_TOKENS)
        marks[block] += bytes([slot]) + image.digest
    packed = array("i", tokens).tobytes()
    size = 4 * BLOCK_TOKENS
    hashes = []
    for block in range(len(packed) // size):
        content = packed[block * size : (block + 1) * size] + marks.get(block, b"")
        parent = blake3(parent + content).digest(HASH_BYTES)
        hashes.append(parent)
    return hashes


def checkpoints(hashes: list[bytes], first: int) -> list[bytes]:
    """Every few of the hashes from block `first` on. They stand for all in a promise."""
    return hashes[first + (-1 - first) % CHECKPOINT_BLOCKS :: CHECKPOINT_BLOCKS]


def reusable_blocks(tokens: int) -> int:
    """How many of a prompt's blocks may come from a cache: sampling needs the last token run."""
    return (tokens - 1) // BLOCK_TOKENS
