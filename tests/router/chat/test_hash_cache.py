from baton.hashing import block_hashes
from baton.messages import Image
from router.chat.hash_cache import HashCache
from tests.support.submits import ROOT, prompt


def test_cached_hashes_equal_fresh_ones():
    cache, tokens = HashCache(), prompt(5000)
    edited = [*tokens[:100], 0, *tokens[101:]]
    images = [
        [],
        *([Image(at, 4, digest, 1, 1, b"")] for at in (2047, 2048) for digest in (b"a", b"b")),
    ]
    for root in (ROOT, ROOT[::-1].upper()):
        for each in (tokens[:3], tokens[:2048], tokens[:2070], tokens, edited, tokens):
            for own in images:
                assert cache.get(root, each, own) == block_hashes(root, each, own)
