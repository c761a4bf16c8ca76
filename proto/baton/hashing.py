"""Block hashes. A hash covers a block's tokens and images, and everything before them."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

from blake3 import blake3
from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS
from baton.messages import Image, Submit

HASH_BYTES = 16
BACKGROUND_MARK = b"~"
# Workers announce every fourth hash of the blocks that they will compute. A shorter shared prefix
# is computed twice, which is faster than waiting for it.
PROMISE_STRIDE = 4


def cache_scope(account: str, salt: str | None) -> str:
    """The namespace of all cached data. No account's name can contain the separator."""
    return f"{account}\0{salt}" if salt else account


def root_hash(fingerprint: bytes, account: str) -> bytes:
    """The parent of every first block. It differs for other weights and other accounts."""
    return blake3(account.encode(), key=blake3(fingerprint).digest()).digest(HASH_BYTES)


def scoped_image(image: Image, account: str) -> Image:
    """Workers cache an encoded image by its digest, which must not match another account's."""
    return replace(image, digest=root_hash(image.digest, account))


def image_digest(width: int, height: int, pixels: bytes) -> bytes:
    return blake3(b"%dx%d " % (width, height)).update(pixels).digest()


def block_hashes(
    parent: bytes, tokens: Sequence[int], images: Sequence[Image] = (), first: int = 0
) -> list[bytes]:
    """One hash for each full block of `tokens`, which begin at position `first`."""
    # All images have the same placeholder, so the block where one begins hashes its digest.
    digests: defaultdict[int, bytes] = defaultdict(bytes)
    for image in images:
        block, slot = divmod(image.start - first, BLOCK_TOKENS)
        digests[block] += bytes([slot]) + image.digest
    packed = array("i", tokens).tobytes()
    size = 4 * BLOCK_TOKENS
    hashes = []
    for block in range(len(packed) // size):
        content = packed[block * size : (block + 1) * size] + digests.get(block, b"")
        parent = blake3(parent + content).digest(HASH_BYTES)
        hashes.append(parent)
    return hashes


def promised_hashes(submit: Submit, first: int) -> list[bytes]:
    """Every `PROMISE_STRIDE`-th hash from block `first` on: what the request will compute.

    A background request's hashes are marked, so that no interactive request waits for them.
    """
    hashes = submit.hashes[first + (-1 - first) % PROMISE_STRIDE :: PROMISE_STRIDE]
    return [BACKGROUND_MARK + each for each in hashes] if submit.is_background else hashes


def reusable_blocks(tokens: int) -> int:
    """How many of a prompt's blocks may come from a cache: all that are full.

    If they hold the whole prompt, its last token still runs for its logits, and writes no KV.
    """
    return tokens // BLOCK_TOKENS
