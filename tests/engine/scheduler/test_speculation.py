"""Which streams draft, how many tokens, and from which source."""

import math
from random import Random

from msgspec.structs import replace

from baton.rates import Rates
from decode.drafter import ContextDrafter
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration, Work
from engine.scheduler.plan import Span
from engine.scheduler.speculation import Speculator
from tests.decode.test_drafter import FILE, decoding
from tests.support.fake_engine import Engine, Oracle, draft_model, expected_output
from tests.support.submits import make_submit, prompt

RATES = Rates(
    seconds_per_step=0.01,
    seconds_per_decode=0.0005,
    seconds_per_short_pair=1e-8,
    seconds_per_draft_pass=0.0005,
    seconds_per_draft_token=0.00002,
)


def speculator(rates=RATES):
    return Speculator(ContextDrafter(32), Calibration(rates), BlockPool(99_999), draft_model())


def streams(count, length=9):
    return [
        decoding([n % 999_999 for n in range(length)], arrival=number) for number in range(count)
    ]


def mean_drafts(own, chances, steps=300):
    """`chances` has each stream's chance of accepting a token. Returns each one's mean count."""
    random, totals = Random(0), dict.fromkeys(chances, 0)
    for _ in range(steps):
        for stream, request in own.choose(list(chances), 999, math.inf).items():
            hits = (n for n in range(request.count) if random.random() > chances[stream])
            own.record(stream, request, next(hits, request.count))
            totals[stream] += request.count
    return [total / steps for total in totals.values()]


def test_each_stream_drafts_as_deep_as_its_own_acceptance_warrants():
    code, prose, noise = mean_drafts(
        speculator(), dict(zip(streams(3), (0.95, 0.6, 0), strict=True))
    )
    assert code > 5 > 3 > prose > 1 > 0.5 > noise


def test_a_useless_draft_model_is_dropped_but_tried_again_until_it_works():
    own, (stream,) = speculator(), streams(1)
    mean_drafts(own, {stream: 0})
    assert 0 < mean_drafts(own, {stream: 0}, 2000)[0] < 0.3
    assert mean_drafts(own, {stream: 0.9})[0] > 3


def test_a_full_batch_and_a_context_that_is_dear_to_verify_get_no_drafts():
    for decodes in (streams(200), streams(1, 900_000)):
        own = speculator()
        assert (own.choose(decodes, 999, math.inf), own.expects_model) == ({}, False)
    assert (own := speculator()).choose(streams(8), 999, math.inf)
    assert own.expects_model


def test_a_stream_that_copies_takes_the_context_and_the_other_the_model():
    copying, (other,) = decoding(FILE, FILE[:20], arrival=1), streams(1)
    requests = speculator().choose([copying, other], 999, math.inf)
    assert [requests[each].source for each in (copying, other)] == ["context", "model"]


def test_a_pass_of_the_draft_model_must_pay_and_must_fit_in_the_pause_bound():
    slow = replace(RATES, seconds_per_draft_pass=0.007, seconds_per_decode=0.0001)
    assert not speculator(slow).choose(streams(1), 999, math.inf)
    assert not speculator().choose(streams(8), 999, 0.001)
    assert len(speculator().choose(streams(8), 999, 0.0016)) == 2


def test_tokens_past_those_that_reading_the_weights_hides_cost_as_much_as_a_prompts():
    own = speculator(replace(RATES, seconds_per_token=0.002))
    own._calibration.shortest_step = 0.01
    counts = [sum(r.count for r in own.choose(streams(n), 999, math.inf).values()) for n in (4, 8)]
    assert counts == [1, 0]


def test_a_pass_that_was_timed_too_slow_is_tried_again():
    own, (stream,) = speculator(replace(RATES, seconds_per_draft_pass=0.02)), streams(1)
    assert mean_drafts(own, {stream: 0.9}, 20) == [0]
    assert mean_drafts(own, {stream: 0.9})[0] > 0


def test_in_lockstep_a_lone_stream_drafts_only_if_the_busiest_peer_would():
    def drafts_beside(count):
        return speculator().choose(streams(1), 999, math.inf, Work(streams=count))

    assert (bool(drafts_beside(4)), bool(drafts_beside(128))) == (True, False)


def test_with_overlap_drafts_must_pay_for_the_launch_that_they_expose():
    own, decodes = speculator(), streams(16)
    for decode in decodes:
        decode.pending_spans.append(Span([0], 0, [], None))
    assert own.choose(decodes, 999, math.inf)
    own._calibration.launch_seconds = 0.004
    assert not own.choose(decodes, 999, math.inf)


def test_long_contexts_take_turns_to_be_searched():
    drafter, decodes = ContextDrafter(4), [decoding([1, 2, 3] * 9999, arrival=n) for n in range(8)]
    for decode in decodes:
        decode.tokens.extend([7, 1])
    drafter.propose(decodes, 1e-4)
    found = [[bool(guess.tokens) for guess in drafter.propose(decodes, 1e-4)] for _ in range(4)]
    assert [sum(step) for step in found] == [2] * 4
    assert all(map(any, zip(*found, strict=True)))


def test_with_overlap_a_stream_that_drafts_is_in_every_step():
    for model in (None, draft_model(3)):
        engine = Engine(max_running=32, drafter=Oracle(), overlaps=True, draft_model=model)
        engine.scheduler.submit(submit := make_submit("a", prompt(20), 90))
        plan, steps = engine.scheduler.plan(), 0
        while plan.spans:
            following = engine.scheduler.plan()
            engine.run(plan)
            plan, steps = following, steps + 1
        assert engine.outputs()["a", 0] == expected_output(submit, 0)
        assert steps < 50
