from baton.hashing import block_hashes, root_hash
from tests.support.submits import ROOT, prompt


def test_a_hash_covers_every_token_before_it():
    tokens = prompt(70)
    edited = [*tokens[:20], 0, *tokens[21:]]
    pairs = zip(block_hashes(ROOT, tokens), block_hashes(ROOT, edited), strict=True)
    assert [ours == theirs for ours, theirs in pairs] == [True, False, False, False]


def test_a_chain_can_be_continued():
    tokens = prompt(64)
    whole = block_hashes(ROOT, tokens)
    assert block_hashes(whole[1], tokens[32:]) == whole[2:]


def test_weights_and_account_cannot_be_confused():
    assert len({root_hash(b"ab", "c"), root_hash(b"a", "bc"), root_hash(b"ab", "")}) == 3
