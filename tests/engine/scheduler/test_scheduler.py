"""The scheduler's rules for admission, preemption, prefix caching, drafts and overlap."""

import pytest

from baton.messages import Refused, Started, Tokens
from engine.scheduler.plan import Sampled
from tests.support.fake_engine import Engine, Oracle, expected_output, prefetch
from tests.support.submits import make_submit, prompt


def test_accepted_drafts_save_steps_and_their_blocks_serve_the_next_turn():
    engine, first, steps = (
        Engine(max_running=32, drafter=Oracle()),
        make_submit("a", prompt(20), 61),
        0,
    )
    engine.scheduler.submit(first)
    while (plan := engine.scheduler.plan()).spans:
        engine.run(plan)
        steps += 1
    load = engine.scheduler.load()
    assert steps == 61 - load.accepted_drafts < 20
    assert engine.computed == 20 + steps - 1 + load.drafted_tokens
    engine.scheduler.submit(make_submit("b", first.tokens + expected_output(first, 0)))
    assert engine.finish().notices_of(Started)[-1].cached_tokens == 80


def test_drafts_take_no_batch_slot_from_a_decode_and_none_are_made_for_background_work():
    for count, fields, is_drafted in (
        (3, {}, True),
        (4, {}, False),
        (1, {"is_background": True}, False),
    ):
        engine = Engine(drafter=Oracle())
        for name in map(str, range(count)):
            engine.scheduler.submit(make_submit(name, prompt(5, name), 9, **fields))
        assert bool(engine.finish().scheduler.load().drafted_tokens) == is_drafted


def test_overlap_keeps_a_decode_in_every_step_and_wastes_one_only_on_a_stop():
    for stops, steps in ((frozenset(), 4), (frozenset(range(3)), 2)):
        engine = Engine(overlaps=True)
        engine.scheduler.submit(make_submit("a", prompt(16), 4, stop_tokens=stops))
        plans = [engine.scheduler.plan()]
        while plans[-1].spans:
            plans.append(engine.scheduler.plan())
            engine.run(plans[-2])
        assert [len(plan.spans) for plan in plans] == [1] * steps + [0]
        assert len(engine.outputs()["a", 0]) == (1 if stops else 4)
        assert engine.scheduler.load().blocks_in_use == 0


def test_generated_blocks_serve_the_next_turn():
    engine, first = Engine(), make_submit("a", prompt(20), 45)
    engine.scheduler.submit(first)
    engine.finish().scheduler.submit(
        make_submit("b", first.tokens + expected_output(first, 0) + [5])
    )
    assert [started.cached_tokens for started in engine.finish().notices_of(Started)] == [0, 64]


def test_sessions_and_shared_prefixes_outlast_one_off_prompts_but_not_for_ever():
    engine, names = Engine(blocks=12), map(str, range(999))

    def serve(*prompts, **fields):
        for tokens in prompts:
            engine.scheduler.submit(make_submit(next(names), tokens, 1, **fields))
            engine.finish()

    def held(tokens):
        return len(engine.scheduler.pool.match(make_submit("", tokens).hashes))

    live, shared, once = prompt(33, "live"), prompt(32, "shared"), prompt(33, "once")
    serve(live, sessions={b"s": 0})
    serve(shared + prompt(40, 1), shared + prompt(40, 2), once)
    serve(*(prompt(65, seed) for seed in range(4)))
    assert (held(live), held(shared + prompt(40, 2)), held(once)) == (2, 2, 0)
    serve(*(prompt(65, seed) for seed in range(4, 20)))
    assert (held(live), held(shared)) == (0, 0)


@pytest.mark.parametrize(("expects_keep", "held"), [(False, 2), (True, 0)])
def test_a_session_is_promoted_only_while_its_pauses_are_unknown(expects_keep, held):
    engine = Engine(blocks=12)
    first = make_submit("first", prompt(33), 1, sessions={b"s": 0}, expects_keep=expects_keep)
    for submit in first, *(make_submit(str(seed), prompt(65, seed), 1) for seed in range(1, 5)):
        engine.scheduler.submit(submit)
        engine.finish()
    assert engine.scheduler.pool.count_cached(first.hashes) == held


def test_a_prefetch_loads_past_a_full_batch_and_neither_computes_nor_crowds_out_its_request():
    engine = Engine(blocks=8, max_running=1, tiered=True)
    scheduler, pool = engine.scheduler, engine.scheduler.pool
    scheduler.submit(make_submit("first", prompt(64), 0))
    engine.finish()
    while engine.offload.copies:
        engine.copy(engine.offload.copies.pop())
    pool.unpin(pool.take(8))
    assert scheduler.prefetch(command := prefetch("prefetch", prompt(96)))
    assert scheduler.submit(make_submit("decode", prompt(20, 1), 9, may_queue=False))
    engine.run(scheduler.plan())
    engine.copy(engine.offload.copies.pop())
    engine.run(scheduler.plan())
    assert not scheduler.has("prefetch")
    assert (len(pool.match(command.hashes)), engine.computed) == (4, 64 + 20 + 1)


def test_choices_and_identical_requests_compute_a_shared_prompt_once():
    engine = Engine(max_running=8)
    engine.scheduler.submit(make_submit("a", prompt(129), 1, choices=4))
    engine.scheduler.submit(make_submit("b", prompt(129), 1))
    assert engine.finish().computed == 129 + 4


def test_the_youngest_is_preempted_and_loses_nothing():
    engine = Engine(blocks=6)
    requests = [make_submit(name, prompt(30, name), 60) for name in "ab"]
    for submit in requests:
        engine.scheduler.submit(submit)
    outputs = engine.finish().outputs()
    assert engine.scheduler.load().preemptions > 0
    assert [notice.request for notice in engine.notices_of(Tokens) if notice.finish] == ["a", "b"]
    assert all(outputs[submit.request, 0] == expected_output(submit, 0) for submit in requests)


def test_memory_is_not_reserved_for_max_tokens_and_a_full_pool_ends_the_output():
    engine = Engine(blocks=3)
    engine.scheduler.submit(make_submit("a", prompt(10), 32_000))
    assert len(engine.finish().outputs()["a", 0]) == 3 * 16 - 10 + 1
    assert engine.notices_of(Tokens)[-1].finish == "length"


def test_a_commit_may_accept_no_token_or_several():
    engine = Engine()
    engine.scheduler.submit(make_submit("a", prompt(15), 10, stop_tokens=frozenset([9])))
    for tokens in ([], [1, 2, 3], [4, 9, 5]):
        engine.scheduler.commit(engine.scheduler.plan(), [Sampled(tokens)])
    emitted = [(notice.tokens, notice.finish) for notice in engine.notices_of(Tokens)]
    assert emitted == [([1, 2, 3], None), ([4, 9], "stop")]


def test_the_queue_is_bounded():
    engine = Engine(blocks=4, max_running=1, max_queued=1)
    assert not engine.scheduler.submit(make_submit("long", prompt(65)))
    assert engine.scheduler.submit(make_submit("a", prompt(5), may_queue=False))
    assert not engine.scheduler.submit(make_submit("impatient", prompt(5), may_queue=False))
    assert engine.scheduler.submit(make_submit("b", prompt(5)))
    assert not engine.scheduler.submit(make_submit("c", prompt(5)))
    assert [notice.reason for notice in engine.notices_of(Refused)] == ["too_long", "busy", "busy"]


def test_many_choices_leave_room_for_others_and_count_towards_the_bound():
    engine = Engine(max_running=4, max_queued=8)
    assert engine.scheduler.submit(make_submit("many", prompt(5), 50, choices=10))
    assert not engine.scheduler.submit(make_submit("more", prompt(5), choices=3))
    assert engine.scheduler.submit(make_submit("one", prompt(5), 1))
    engine.run(engine.scheduler.plan())
    assert engine.outputs()["one", 0]
    assert len(engine.finish().outputs()["many", 9]) == 50


def test_a_fully_cached_prompt_runs_its_last_token_in_place_and_its_drafts_in_a_new_block():
    engine, submit = Engine(max_running=32, drafter=Oracle()), make_submit("b", prompt(32), 30)
    engine.scheduler.submit(make_submit("a", prompt(32), 1))
    engine.finish().scheduler.submit(submit)
    spans = []
    while (plan := engine.scheduler.plan()).spans:
        spans += plan.spans
        engine.run(plan)
    assert (spans[0].start, len(spans[0].tokens), spans[0].num_cached) == (31, 1, 1)
    assert list(spans[0].block_table) == engine.scheduler.pool.match(submit.hashes)
    assert not any(span.num_cached for span in spans[1:])
    assert engine.notices_of(Started)[-1].cached_tokens == 31
    assert engine.outputs()["b", 0] == expected_output(submit, 0)
