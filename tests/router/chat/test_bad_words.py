"""Which tokens a bad word bans, when tokens contain more or less than the word."""

import pytest

from baton.restrictions import Restrictions
from engine.scheduler.restrictions import CompiledRestrictions
from router.chat.bad_words import BadWordIndex
from router.errors import RequestError

CUTS = [
    ("eval", "x|.eval|()", False),
    ("eval", "x|.ev|a|l(|)", False),
    ("eval", '"eval",', False),
    (" eval", "eval", False),
    ("eval", " medieval| evaluate| ev|alu|ate", True),
    ("as an AI", "(as| a|n AI.", False),
    ("as an AI", " has| an| AI", True),
    ("\n", "a|.\n|b", False),
    ("кот", " который", True),
    ("天气", "今天|气温", False),
]


@pytest.mark.parametrize(("word", "cut", "passes"), CUTS)
def test_a_word_is_banned_whatever_punctuation_shares_its_tokens(word, cut, passes):
    pieces = cut.encode().split(b"|")
    ids = {piece: [token] for token, piece in enumerate(dict.fromkeys([*pieces, b"?"]))}
    restrictions = Restrictions(bad_words=BadWordIndex(ids).find([word]))
    state = CompiledRestrictions(restrictions, frozenset()).start()
    allowed = []
    for (token,) in map(ids.get, pieces):
        allowed.append(state.mask(None, len(ids))[0] >> token & 1)
        state = state.after([token])
    assert all(allowed) == passes


def test_words_that_most_tokens_would_complete_are_refused():
    index = BadWordIndex({b" %d" % token: [token] for token in range(2000)})
    with pytest.raises(RequestError, match="too many of the model's tokens"):
        index.find([f"word{number} " for number in range(1000)])
