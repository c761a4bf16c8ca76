import pytest

from baton.deadlines import Deadline
from baton.rates import LONG_SPAN_TOKENS
from tests.support.timed_cores import TARGET, Replica

PATIENT = {"deadline": Deadline(1000, 1000, 1008)}
HEAVY = {"length": 300_016, "cached": 300_000}  # its stream adds 6 ms to a step, so three fit


def worst_itl(replica):
    """In targets, of any stream if it had ended at any of its tokens."""
    streams = replica.times.values()
    means = ((time - own[0]) / n for own in streams for n, time in enumerate(own[1:], 1))
    return max(means) / TARGET


@pytest.mark.parametrize("workers", [1, 2])
def test_a_prompt_runs_in_long_chunks_and_leaves_streams_a_set_target(workers):
    replica = Replica(workers=workers)
    replica.stream(4)
    replica.submit("prompt", 30_000, **PATIENT)
    replica.run_until("prompt")
    assert 0.8 < worst_itl(replica) <= 1
    assert sorted(chunks := replica.chunks["prompt"])[len(chunks) // 4] >= LONG_SPAN_TOKENS


def test_the_hosts_time_between_steps_is_measured_and_left_to_it():
    replica = Replica()
    replica.host_seconds = 0.004
    replica.stream(4)
    for _ in range(200):
        replica.step()
    replica.submit("prompt", 30_000, **PATIENT)
    steps = len(replica.times["stream 0"])
    seconds = replica.run_until("prompt")
    assert 0.8 < seconds / (len(replica.times["stream 0"]) - steps) / TARGET <= 1


@pytest.mark.parametrize(("target", "deadline"), [(None, PATIENT), (TARGET, {})])
def test_a_default_target_or_a_resumed_request_keeps_only_the_bound_on_pauses(target, deadline):
    replica = Replica(target=target)
    replica.stream(4)
    replica.submit("prompt", 30_000, **deadline)
    replica.run_until("prompt")
    assert worst_itl(replica) > 1.5


def heavy(replica, name, max_tokens, **deadline):
    replica.submit(name, max_tokens=max_tokens, **HEAVY, **deadline or PATIENT)


def test_a_new_stream_waits_until_a_step_has_time_for_it_and_a_small_one_passes():
    replica = Replica(blocks=80_000)
    for name in "abcd":
        heavy(replica, name, 200)
    replica.submit("small", 16, 10, **PATIENT)
    replica.run_until("a", "b", "c", "small")
    assert len(replica.cores[0].scheduler.load().queue.ready) == 1
    replica.run_until("d")
    assert len(replica.times["a"]) == 200
    assert replica.times["d"][0] - replica.times["a"][-1] < 2 * TARGET


def test_a_stream_that_is_late_by_itself_keeps_others_waiting_only_until_they_are_overdue():
    replica = Replica(blocks=80_000, target=0.008)
    heavy(replica, "slow", 10**5)
    replica.run_until("slow")
    replica.submit("small", 16, 10, deadline=Deadline(1, 1, 3))
    heavy(replica, "as slow", 10**5)
    assert replica.run_until("as slow") < 1
    assert replica.run_until("small") == pytest.approx(3, abs=0.2)
