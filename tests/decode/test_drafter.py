"""The context drafter, the budget for its draft tokens, and a real grammar's part in them."""

import asyncio
import math
from array import array
from contextlib import closing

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
from tests.support.submits import make_submit, prompt

FILE = list(range(55_000, 57_000, 5))  # some are surrogates, as characters
NAMES = 'start: ("[name]=" /[a-c]+/ ";")+'
RATES = Rates(seconds_per_step=6, seconds_per_decode=0.7)


def decoding(tokens, output=(), matcher=None, arrival=0, **fields):
    sequence = Sequence(make_submit("", tokens, 999, **fields), 0, arrival, matcher)
    sequence.tokens.extend(output)
    sequence.num_computed_tokens = len(sequence.tokens) - 1
    return sequence


def steps_to_generate(output, sequence, others=()):
    """Returns how many steps the output takes, and how many draft tokens they run."""
    speculator = Speculator(ContextDrafter(32), Calibration(RATES), BlockPool(9999))
    steps = drafted = 0
    while rest := output[sequence.num_generated :]:
        request = speculator.choose([sequence, *others], 99, math.inf).get(sequence)
        drafts = request.guess[: request.count] if request else []
        pairs = enumerate(zip([*drafts, None], rest, strict=False))
        accepted = next((index for index, (a, b) in pairs if a != b), len(rest))
        sequence.tokens.extend(rest[: accepted + 1])
        steps, drafted = steps + 1, drafted + len(drafts)
    return steps, drafted


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60))
def test_the_draft_follows_the_latest_of_the_longest_matches(tokens):
    proposer = NgramProposer("")
    proposer.update(array("i", tokens))
    places = [
        end
        for length in range(1, 17)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    assert proposer.propose(1).tokens == [tokens[end] for end in places[-1:]]


def test_an_edit_costs_a_few_steps_and_a_loop_copies_itself():
    edited = [*FILE[:200], 7, 8, 9, *FILE[205:]]
    assert steps_to_generate(edited, decoding([*FILE, 1]))[0] < 45
    assert steps_to_generate([1, 2, 3] * 100, decoding([9]))[0] < 35


def test_drafting_backs_off_when_it_misses_and_when_the_batch_is_large():
    steps, drafted = steps_to_generate(prompt(800, 1), decoding(prompt(2000)))
    assert drafted < steps / 10
    others = [decoding([1, 2], arrival=number) for number in range(1, 40)]
    alone, batched = (
        steps_to_generate(FILE[:30], decoding([*FILE, 1]), batch) for batch in ((), others)
    )
    assert alone[1] > 2 * batched[1]


@pytest.mark.parametrize(
    ("fields", "is_known"),
    [({"sessions": {b"s": 1}}, True), ({"sessions": {b"t": 1}}, False), ({}, False),
     ({"sessions": {b"s": 1}, "root": b"o" * 16}, False)],
)  # fmt: skip
def test_earlier_output_serves_only_its_own_session(fields, is_known):
    drafter = ContextDrafter(4)
    drafter.finish(decoding([1], FILE, sessions={b"s": 0}))
    drafter.finish(decoding([1], FILE))
    (draft,) = drafter.propose([decoding([2], FILE[:20], **fields)], 9)
    assert draft.tokens == (FILE[20:24] if is_known else [])


async def test_a_grammar_gives_what_it_forces_and_cuts_what_it_forbids(agent_kimi):
    async def draft(context, output):
        (matcher,) = grammars.matchers(make_submit("", [1], grammar=NAMES))
        sequence, drafter = decoding(list(context), (), matcher), ContextDrafter(32)
        matcher.start()
        await asyncio.wrap_future(matcher.mask())
        sequence.extend(list(output), 999)
        drafter.look_ahead(sequence)
        assert drafter.propose([sequence], 32) == [([], [], 0)], (
            "a plan never waits for the grammar"
        )
        await grammars.wait_for_lookaheads(60)
        (found,) = drafter.propose([sequence], 32)
        return bytes(found.tokens), found.probs

    with closing(Grammars(agent_kimi, 1, lambda: None)) as grammars:
        assert await draft(b"?", b"[") == (b"name]=", [1] * 6)
        tokens, probs = await draft(b"=a;[name]=cbz", b"[name]=a;[")
    assert (tokens, probs[:6], probs[6] < 1) == (b"name]=cb", [1] * 6, True)
