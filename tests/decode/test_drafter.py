"""The context drafter, the budget for its guesses, and a real grammar's part in them."""

from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.rates import Rates
from decode.drafter import ContextDrafter
from decode.ngram import NgramProposer
from engine.runner.grammar import Grammars
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.sequence import Sequence
from engine.scheduler.speculation import Speculator
from tests.support.orders import order, prompt

FILE = list(range(55_000, 57_000, 5))  # some are surrogates, as characters
RATES = Rates(seconds_per_step=6, seconds_per_decode=0.7)


def stream(tokens, output=(), matcher=None, arrival=0, **fields):
    sequence = Sequence(order("", tokens, 999, **fields), 0, arrival, matcher)
    sequence.tokens.extend(output)
    sequence.planned = len(sequence.tokens) - 1
    return sequence


def steps_to_say(output, sequence, others=()):
    """How many steps it takes, and how many guesses they run."""
    drafts, steps = Speculator(ContextDrafter(32), Calibration(RATES), BlockPool(9999)), 0
    while rest := output[sequence.generated :]:
        guesses = drafts.choose([sequence, *others], 99, looks_ahead=False).get(sequence, [])
        pairs = enumerate(zip([*guesses, None], rest, strict=False))
        right = next((index for index, (a, b) in pairs if a != b), len(rest))
        sequence.tokens.extend(rest[: right + 1])
        steps += 1
    return steps, drafts.tried


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60))
def test_the_guess_follows_the_latest_of_the_longest_matches(tokens):
    copier = NgramProposer("")
    copier.follow(array("i", tokens))
    places = [
        end
        for length in range(1, 17)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    assert copier.guess(1).tokens == [tokens[end] for end in places[-1:]]


def test_an_edit_costs_a_few_steps_and_a_loop_copies_itself():
    edited = [*FILE[:200], 7, 8, 9, *FILE[205:]]
    assert steps_to_say(edited, stream([*FILE, 1]))[0] < 45
    assert steps_to_say([1, 2, 3] * 100, stream([9]))[0] < 35


def test_guessing_backs_off_when_it_misses_and_when_the_batch_is_large():
    steps, tried = steps_to_say(prompt(800, 1), stream(prompt(2000)))
    assert tried < steps / 10
    others = [stream([1, 2], arrival=number) for number in range(1, 40)]
    alone, crowded = (steps_to_say(FILE[:30], stream([*FILE, 1]), batch) for batch in ((), others))
    assert alone[1] > 2 * crowded[1]


@pytest.mark.parametrize(
    ("fields", "is_known"),
    [({"sessions": {b"s": 1}}, True), ({"sessions": {b"t": 1}}, False), ({}, False),
     ({"sessions": {b"s": 1}, "root": b"o" * 16}, False)],
)  # fmt: skip
def test_earlier_output_serves_only_its_own_session(fields, is_known):
    drafter = ContextDrafter(4)
    drafter.ended(stream([1], FILE, sessions={b"s": 0}))
    drafter.ended(stream([1], FILE))
    (guess,) = drafter.guess([stream([2], FILE[:20], **fields)], 9)
    assert guess.tokens == (FILE[20:24] if is_known else [])


@pytest.fixture
def new_guide(agent_kimi):
    grammars = Grammars(agent_kimi)
    submit = order("", [1], grammar='start: ("[name]=" /[a-c]+/ ";")+')
    yield lambda: grammars.matchers(submit, lambda: None)[0]
    grammars.close()


def test_a_grammar_gives_what_it_forces_and_cuts_what_it_forbids(new_guide):
    def guess(context, output):
        (found,) = ContextDrafter(32).guess([stream(list(context), output, new_guide())], 32)
        return bytes(found.tokens), found.chances

    assert guess(b"?", b"[") == (b"name]=", [1] * 6)
    tokens, chances = guess(b"=a;[name]=cbz", b"[name]=a;[")
    assert (tokens, chances[:6], chances[6] < 1) == (b"name]=cb", [1] * 6, True)


def test_a_guide_takes_rejected_guesses_back(new_guide):
    matcher = new_guide()
    for output in (b"[name]=a", b"[name]=ab;[na", b"[name]=abc", b"[name]=", b"[name]=b;"):
        assert matcher.mask(list(output)) == new_guide().mask(list(output))
