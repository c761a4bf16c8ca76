"""Where a model with a state takes checkpoints, and what later prompts then compute."""

import pytest
from msgspec.structs import replace

from baton.messages import Started
from tests.support.fake_engine import Engine, Oracle, draft_model, expected_output, prefetch
from tests.support.submits import make_submit, prompt


def serve(engine, *submits):
    """Returns the tokens that each request found cached."""
    for submit in submits:
        assert engine.scheduler.submit(submit)
    while not engine.scheduler.is_idle or engine.offload.copies:
        engine.finish()
        while engine.offload.copies:
            engine.copy(engine.offload.copies.pop(0))
    for submit in submits:
        for choice in range(submit.choices):
            assert engine.outputs()[submit.request, choice] == expected_output(submit, choice)
    cached = {notice.request: notice.cached_tokens for notice in engine.notices_of(Started)}
    return [cached[submit.request] for submit in submits]


def crowded(slots=8, blocks=512, sessions=None, **options):
    """Every slot already has a checkpoint, as in a worker that has run for a while."""
    engine = Engine(blocks=blocks, slots=slots, **options)
    for name in range(slots):
        serve(
            engine,
            make_submit(f"old {name}", prompt(90, f"old {name}"), 1, sessions=sessions or {}),
        )
    return engine


@pytest.mark.parametrize("options", [{}, {"drafter": Oracle(), "draft_model": draft_model(5)}])
@pytest.mark.parametrize("keeps_reply", [True, False])
def test_a_turn_goes_back_less_than_one_interval_from_where_it_leaves_the_last(
    keeps_reply, options
):
    """A template may drop the reply's reasoning, and with it the prompt's last tokens."""
    engine, tokens, common = crowded(**options), prompt(130), 0
    for turn in range(12):
        submit = make_submit(str(turn), tokens, 150 + turn)
        assert common - 64 <= serve(engine, submit)[0] <= common
        tokens = (tokens + expected_output(submit, 0) if keeps_reply else tokens)[:-5]
        common = len(tokens)
        tokens = [*tokens, 99, *prompt(20 + 7 * turn, turn)]


@pytest.mark.parametrize(("hint", "cached"), [(200, [0, 192, 192]), (0, [0, 0, 192])])
def test_sessions_share_a_system_prompt_at_once_with_a_hint_or_else_after_a_fork(hint, cached):
    engine = crowded()
    submits = [
        make_submit(str(n), prompt(200) + prompt(200, n + 1), 200, shared_tokens=hint)
        for n in range(3)
    ]
    assert [serve(engine, submit)[0] for submit in submits] == cached


def test_a_burst_computes_its_common_prefix_once():
    engine = Engine(blocks=512, slots=16)
    submits = [make_submit(str(n), prompt(200) + prompt(200, n + 1), 2) for n in range(4)]
    assert serve(engine, *submits) == [0, 192, 192, 192]


def test_choices_start_together_from_the_prompts_checkpoint():
    engine = Engine(blocks=512, slots=16, max_running=8)
    serve(engine, make_submit("a", prompt(260), 1, choices=4))
    assert engine.computed == 260 + 3 * 4


def test_a_long_reply_pins_no_more_slots_than_a_short_one_and_evicts_few_checkpoints():
    engine, most = crowded(), 0
    engine.scheduler.submit(make_submit("long", prompt(10), 1500))
    while (plan := engine.scheduler.plan()).spans:
        most = max(most, engine.scheduler.load().states_in_use)
        engine.run(plan)
    assert most == 2
    assert serve(engine, make_submit("again", prompt(90, "old 7"), 1)) == [64]


def test_while_slots_are_free_an_edited_prompt_resumes_from_a_spare_checkpoint():
    engine = Engine(blocks=512, slots=16)
    serve(engine, make_submit("a", prompt(2000), 1))
    assert serve(engine, make_submit("b", prompt(1500) + prompt(50, 1), 1)) == [1024]


def test_an_evicted_checkpoint_comes_back_from_a_tier():
    engine = Engine(blocks=512, slots=3, tiered=True)
    for name in "abcd":
        serve(engine, make_submit(name, prompt(90, name), 1))
    again = make_submit("again", prompt(90, "a"), 3)
    assert again.hashes[3] not in engine.scheduler.kv_cache.states
    assert serve(engine, again) == [64]


def test_more_requests_than_slots_take_turns():
    serve(Engine(blocks=512, slots=2), *(make_submit(n, prompt(70, n), 70) for n in "abcd"))


def next_turn(submit, new):
    return submit.tokens + expected_output(submit, 0) + new


def test_the_question_after_a_tool_loop_goes_on_from_the_one_before_it():
    """The template then drops the loop's reasoning."""
    engine, history, common = crowded(12), prompt(200), 0
    for question in range(4):
        tokens = history = history + prompt(300, question + 1)
        for call in range(6):
            submit = make_submit(f"{question} {call}", tokens, 100, in_tool_loop=call > 0)
            assert serve(engine, submit)[0] >= common - 64
            tokens = next_turn(submit, prompt(20, call))
            common = len(tokens) - 20
        common, history = len(history), [*history, 99, *prompt(100, "without reasoning")]


def test_a_side_request_leaves_its_sessions_checkpoint():
    engine, first = crowded(16), make_submit("first", prompt(500), 50)
    serve(engine, first)
    serve(engine, make_submit("title", next_turn(first, prompt(150, 1)), 50))
    serve(engine, make_submit("other", prompt(150, 2), 100))
    assert serve(engine, make_submit("second", next_turn(first, prompt(30, 3)), 1)) == [512]


@pytest.mark.parametrize(("length", "sessions"), [(1100, {}), (300, {b"s": 0})])
def test_a_long_history_or_a_named_session_outlasts_a_pool_of_short_requests(length, sessions):
    engine, first = crowded(16), make_submit("first", prompt(length), 5, sessions=sessions)
    serve(engine, first)
    for name in range(16):
        serve(engine, make_submit(str(name), prompt(100, name + 1), 40))
    assert serve(engine, make_submit("second", next_turn(first, [1]), 1))[0] >= length - 64


def test_a_turn_with_a_later_checkpoint_does_not_wait_for_one_at_a_fork():
    engine, first = crowded(), make_submit("first", prompt(600) + prompt(200, 1), 5)
    serve(engine, first)
    engine.scheduler.submit(make_submit("new", prompt(600) + prompt(200, 2), 5))
    engine.scheduler.submit(make_submit("second", next_turn(first, [1]), 5))
    engine.scheduler.plan()
    assert engine.scheduler.load().waiting == 0


def test_cached_blocks_without_a_checkpoint_are_shared_and_not_written_again():
    engine = crowded(blocks=80, drafter=Oracle(), draft_model=draft_model(3))
    engine.scheduler.submit(make_submit("first", prompt(800) + prompt(200, 1), 100))
    while not engine.outputs()["first", 0]:
        engine.run(engine.scheduler.plan())
    second = make_submit("second", prompt(800) + prompt(20, 2), 5)
    engine.scheduler.submit(second)
    engine.run(engine.scheduler.plan())
    assert engine.scheduler.load().running == 2
    assert engine.finish().outputs()["second", 0] == expected_output(second, 0)


def test_a_new_unnamed_session_is_not_crowded_out_by_old_named_ones():
    engine, first = crowded(16, sessions={b"s": 0}), make_submit("first", prompt(300), 5)
    serve(engine, first)
    serve(engine, make_submit("other", prompt(100, 1), 1))
    assert serve(engine, make_submit("second", next_turn(first, [1]), 1)) == [256]


def test_prefetches_of_one_sessions_checkpoints_do_not_demote_each_other():
    engine, tokens = crowded(16), prompt(640)
    serve(engine, make_submit("first", tokens, 0, shared_tokens=128))
    states, hashes = engine.scheduler.kv_cache.states, prefetch("", tokens).hashes
    (slot,) = states.take(1)  # as a pull leaves it
    states.publish(slot, hashes[19])
    states.unpin([slot])
    for end in (320, 640):
        engine.scheduler.prefetch(prefetch(str(end), tokens[:end]))
        engine.finish()
    serve(engine, make_submit("other", prompt(100, 1), 1))
    assert all(hashes[end // 16 - 1] in states for end in (128, 320, 640))


def evict_checkpoints(engine):
    states = engine.scheduler.kv_cache.states
    states.unpin(states.take(states.size))
    return states


def arrive(states, block_hash):
    """Leaves a checkpoint as a pull does."""
    slots = states.take(1)
    states.publish(slots[0], block_hash)
    states.promote(slots)
    states.unpin(slots)


def test_a_session_that_has_moved_here_moves_on_with_all_its_checkpoints():
    engine, tokens = Engine(blocks=512, slots=32), prompt(640)
    serve(engine, make_submit("blocks", tokens, 0))
    states = evict_checkpoints(engine)
    for end in (128, 256, 320, 640):
        moved = replace(prefetch(str(end), tokens[:end]), sessions={b"s": 1} if end == 640 else {})
        arrive(states, moved.hashes[-1])
        engine.scheduler.prefetch(moved)
        engine.finish()
    (prefix,) = engine.scheduler.kv_cache.hot_prefixes.cached_in(engine.scheduler.pool)
    assert [16 * end for end in (*prefix.checkpoints, len(prefix.hashes))] == [128, 256, 320, 640]


def test_a_batch_item_leaves_no_promoted_checkpoint_from_a_tier():
    engine, tokens = Engine(blocks=512, slots=8, tiered=True), prompt(90)
    serve(engine, make_submit("first", tokens, 1))
    states = evict_checkpoints(engine)
    assert serve(engine, make_submit("item", tokens, 1, is_background=True)) == [64]
    slots = states.match(prefetch("", tokens[:64]).hashes[-1:])
    assert slots
    assert not states.num_promoted(slots)


def test_a_prompt_of_cached_blocks_is_prefilling_until_its_checkpoint_exists():
    engine, tokens = Engine(blocks=512, slots=8), prompt(640)
    serve(engine, make_submit("first", tokens, 0))
    states = evict_checkpoints(engine)
    engine.scheduler.submit(make_submit("again", tokens, 0))
    while (plan := engine.scheduler.plan()).spans:
        assert engine.scheduler.is_prefilling("again")
        engine.run(plan)
    assert prefetch("", tokens).hashes[-1] in states
