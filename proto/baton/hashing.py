"""Block hashes. A hash covers a block's tokens and images, and everything before them."""

from array import array
from collections import defaultdict
from collections.abc import Container, Sequence

from blake3 import blake3
from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS, CHECKPOINT_BLOCKS, CHECKPOINT_TOKENS
from baton.messages import Image, Submit

HASH_BYTES = 16
BACKGROUND_MARK = b"~"
# Workers announce every fourth hash of the blocks that they will compute. A shorter shared prefix
# is computed twice, which is faster than waiting for it.
PROMISE_STRIDE = CHECKPOINT_BLOCKS
# A chat template may write a turn's last tokens differently once it is history, as when it drops
# an opening `<think>`. So the next prompt may leave this one by up to this many tokens early.
_REWRITTEN_TOKENS = 16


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


def reusable_blocks(tokens: int, has_state: bool = False) -> int:
    """How many of a prompt's blocks a prefill worker hands over: all that are full.

    If they hold the whole prompt, its last token still runs for its logits, and writes no KV.
    With a state they end at a checkpoint, early enough for the decode worker to have both of those
    that the next turn may need.
    """
    return (min(checkpoints_near(tokens)) if has_state else tokens) // BLOCK_TOKENS


def checkpoints_near(end: int) -> set[int]:
    """The one or two positions from which a later prompt will go on, if it extends `end` tokens."""
    return {n - n % CHECKPOINT_TOKENS for n in (end, max(end - _REWRITTEN_TOKENS, 0))}


def anchor_block(prompt_tokens: int) -> int:
    """The index of a prompt's last block that the next turn will have too. Negative if none."""
    return (prompt_tokens - _REWRITTEN_TOKENS) // BLOCK_TOKENS - 1


def last_checkpoint(hashes: Sequence[bytes], blocks: int, *held: Container[bytes]) -> int:
    """How many of the first `blocks` blocks lie before a checkpoint that is in any of `held`."""
    for count in range(blocks - blocks % CHECKPOINT_BLOCKS, 0, -CHECKPOINT_BLOCKS):
        if any(hashes[count - 1] in own for own in held):
            return count
    return 0
