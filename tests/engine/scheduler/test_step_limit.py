"""The bound on pauses, on workers whose steps take other times than their first rates say."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from baton.messages import Peer
from baton.pauses import PauseBound
from baton.rates import Rates, pairs
from decode.policy import AutoPolicy, DecodePolicy
from tests.support.fake_engine import Oracle
from tests.support.timed_cores import PAIR, TARGET, TRUE, Replica

LONG = 50_000


def scaled(**factors):
    names = {f"seconds_per_{unit}": factor for unit, factor in factors.items()}
    return replace(TRUE, **{name: getattr(TRUE, name) * factor for name, factor in names.items()})


FIRST_RATES = {
    "right": TRUE,
    "attention too cheap": scaled(pair=0.25, short_pair=0.25, cached_token=0.25),
    "short spans too cheap": scaled(short_pair=0.25),
    "tokens too cheap": scaled(token=0.25),
    "all too dear": scaled(token=4, pair=4, short_pair=4, cached_token=4, decode=4),
}


ARRIVALS = {
    "a cold prompt": {"length": 20_000},
    "a short tail": {"length": LONG + 150, "cached": LONG},
    "a long tail": {"length": LONG + 4096, "cached": LONG},
    "a background tail": {"length": LONG + 512, "cached": LONG, "is_background": True},
    "a resumed request": {"length": 20_000, "max_tokens": 3, "outputs": {0: [1, 1]}},
}


@pytest.mark.parametrize("arrival", ARRIVALS.values(), ids=ARRIVALS)
@pytest.mark.parametrize("rates", FIRST_RATES.values(), ids=FIRST_RATES)
@pytest.mark.parametrize(("workers", "overlaps"), [(1, False), (1, True), (2, False), (2, True)])
def test_no_prompt_pauses_a_stream_for_over_three_targets(workers, overlaps, rates, arrival):
    replica = Replica(rates, workers, overlaps)
    replica.stream(4)
    replica.submit("prompt", **arrival)
    replica.run_until("prompt")
    assert replica.longest_pause() <= 3


def test_a_prompt_whose_transfer_failed_is_cut_too():
    replica = Replica(workers=2)
    replica.stream()
    replica.submit("prompt", 30_000, source=Peer("holder", "", ""))
    replica.step()
    replica.cores[1].scheduler.end_fetch("prompt")
    replica.run_until("prompt")
    assert replica.longest_pause() <= 3


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("overlaps", [False, True])
def test_the_step_after_a_streams_first_token_is_already_short(workers, overlaps):
    replica = Replica(workers=workers, overlaps=overlaps)
    replica.submit("stream", 20, 50, worker=0)
    replica.submit("prompt", LONG + 8000, cached=LONG)
    replica.run_until("prompt")
    assert replica.chunks["prompt"][0] > 2000, "nothing was streaming yet"
    assert replica.longest_pause() <= 3


def test_one_workers_attention_and_anothers_tokens_together_keep_the_bound():
    replica = Replica(workers=3, policy=DecodePolicy(8192, 256, 256))
    replica.stream()
    replica.submit("tail", LONG + 20_000, worker=1, cached=LONG)
    for _ in range(20):  # its factors settle while it is alone
        replica.step()
    names = [f"chat {index}" for index in range(100)]
    for name in names:
        replica.submit(name, 500, worker=2)
    replica.run_until("tail", *names)
    assert replica.longest_pause() <= 3


@pytest.mark.parametrize("workers", [1, 2])
def test_steps_are_full_while_nothing_streams(workers):
    replica = Replica(workers=workers)
    replica.submit("brief", 20, 3, worker=0)
    for _ in range(4):
        replica.step()
    replica.submit("prompt", LONG + 4096, cached=LONG)
    replica.run_until("prompt")
    assert replica.chunks["prompt"] == [2048, 2048]


@pytest.mark.parametrize(("workers", "count"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_resumed_requests_do_not_limit_steps_while_none_has_caught_up(workers, count):
    replica = Replica(workers=workers)
    for index in range(count):
        replica.submit(f"resumed {index}", LONG + 4096, 9, cached=LONG, outputs={0: [1]})
    replica.run_until("resumed 0")
    assert replica.chunks["resumed 0"] == [2048, 2048]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("owner", [b"first", b"second"])
def test_a_migrated_stream_does_not_wait_for_any_accounts_prompt(workers, owner):
    replica = Replica(workers=workers)
    replica.stream()
    replica.submit("prompt", 100_000, owner=b"first")
    replica.step()
    replica.submit("migrated", 4096 + 5, 50, cached=4096, outputs={0: [1]}, owner=owner)
    assert replica.run_until("migrated") <= 3 * TARGET


def test_long_spans_shrink_as_the_hardware_slows_although_no_short_span_is_timed():
    replica = Replica(scaled(short_pair=0.25))
    replica.attention_seconds = lambda span: (
        PAIR / 4 * pairs(span.start, span.start + len(span.tokens))
    )
    replica.stream()
    for index in range(10):  # these confirm the short spans' rates
        replica.submit(f"tail {index}", 70_150, cached=70_000)
        replica.run_until(f"tail {index}")
    replica.submit("prompt", 100_000, cached=70_000)
    while not replica.times["prompt"]:
        replica.step()
        replica.slowdown = min(replica.slowdown * 1.02, 2.5)
    assert replica.longest_pause() <= 3


@pytest.mark.parametrize("rates", FIRST_RATES.values(), ids=FIRST_RATES)
def test_prompts_come_to_use_the_room_in_spans_that_are_expanded(rates):
    replica = Replica(rates, overlaps=True)
    replica.stream(4)
    replica.submit("prompt", LONG + 15_000, cached=LONG)
    seconds = replica.run_until("prompt")
    assert min(replica.chunks["prompt"][-10:-1]) > 330, "350 take two targets"
    assert seconds < 2.2 * TRUE.prompt_seconds(LONG, LONG + 15_000)


def test_a_burst_of_short_chats_is_as_fast_as_without_a_bound():
    def seconds(first_rates):
        replica = Replica(first_rates, overlaps=True)
        for index in range(200):
            replica.submit(f"chat {index}", 200, 100)
        while not replica.cores[0].scheduler.is_idle:
            replica.step()
        return replica.now

    assert seconds(TRUE) < 1.01 * seconds(Rates())  # with no rates, everything fits


def test_prompts_get_a_quarter_of_the_time_when_decodes_alone_miss_the_target():
    replica = Replica()
    replica.stream(16, 12_000 + 1, cached=12_000)
    replica.slowdown = 10
    for _ in range(30):
        replica.step()
    replica.submit("prompt", 8000)
    assert replica.run_until("prompt") < 6 * replica.slowdown * TRUE.prompt_seconds(0, 8000)


def test_a_prompt_that_seems_not_to_fit_at_all_still_corrects_the_estimate():
    replica = Replica(scaled(short_pair=100, pair=100))
    replica.stream()
    replica.submit("prompt", LONG + 2000, cached=LONG)
    replica.run_until("prompt")
    assert replica.chunks["prompt"][0] == 2
    assert max(replica.chunks["prompt"]) > 100


def test_steps_shrink_at_once_when_the_hardware_slows():
    replica = Replica()
    replica.stream()
    replica.submit("prompt", LONG + 12_000, cached=LONG)
    for _ in range(12):
        replica.step()
    replica.slowdown = 2.5
    replica.step()
    replica.times.clear()
    replica.run_until("prompt")
    assert replica.longest_pause() <= 3


def test_waiting_for_a_peer_does_not_change_a_workers_rates():
    replica = Replica(workers=2)
    replica.stream(4)
    replica.submit("prompt", LONG + 8000, cached=LONG)
    replica.run_until("prompt")
    rates = replica.cores[0].calibration.rates
    assert rates.step_seconds(4, 1000) == pytest.approx(TRUE.step_seconds(4, 1000), rel=0.05)


@pytest.mark.parametrize(("max_tokens", "sleeps"), [(5, True), (0, False)])
def test_an_auto_worker_does_not_sleep_while_it_prefills_for_another(max_tokens, sleeps):
    replica = Replica(policy=AutoPolicy(2048, 256, 256, backlog_pace=20))
    replica.backlog = 2
    replica.submit("prompt", 32, max_tokens)
    replica.step()
    assert bool(replica.cores[0].limit.waited) == sleeps


def test_a_sleep_between_steps_counts_towards_the_pause():
    replica = Replica(policy=DecodePolicy(2048, 256, 256, backlog_pace=20))
    replica.backlog = 2
    replica.stream()
    for name in ("first", "second"):
        replica.step()
        replica.submit(name, LONG + 4096, cached=LONG)
        replica.run_until(name)
    assert 2 < replica.longest_pause() <= 3


def test_draft_tokens_get_only_the_time_that_a_prompt_leaves():
    policy = DecodePolicy(2048, 256, 256)
    policy.drafter = Oracle
    replica = Replica(policy=policy)
    replica.stream()
    replica.step()
    replica.submit("prompt", LONG + 4096, cached=LONG)
    replica.step()
    before, beside = replica.chunks["stream 0"][-2:]
    assert before > beside == 1


def test_one_streams_draft_tokens_do_not_pause_another():
    policy = DecodePolicy(2048, 256, 256)
    policy.drafter = Oracle
    replica = Replica(replace(TRUE, seconds_per_step=1, seconds_per_decode=0.1), policy=policy)
    replica.cores[0].calibration.learn = lambda seconds, **amounts: None
    replica.stream(2)
    replica.step()
    drafts = sum(chunks[-1] - 1 for chunks in replica.chunks.values())
    assert 0 < drafts <= 4, "a third of the decodes' time, which is over the target"
    replica.cores[0].limit.bound = PauseBound(TARGET, shares_hardware=True)
    replica.step()
    assert 0 < sum(chunks[-1] - 1 for chunks in replica.chunks.values()) <= drafts / 2


def test_the_default_target_does_not_grow_when_other_work_slows_the_steps():
    replica = Replica(target=None)
    replica.stream()
    replica.slowdown = 4
    for _ in range(50):
        replica.step()
    replica.submit("prompt", 8000)
    replica.run_until("prompt")
    assert replica.longest_pause() <= 3


@given(st.integers(0, 200_000), st.integers(1, 4096), st.floats(0, 0.2))
def test_the_longest_span_that_fits_is_found(start, limit, seconds):
    def fits(tokens):
        return TRUE.prompt_seconds(start, start + tokens) <= seconds * (1 + 1e-9)

    tokens = TRUE.tokens_within(start, limit, seconds, seconds)
    assert fits(tokens)
    assert not any(map(fits, range(tokens + 2, limit + 1, 7)))
