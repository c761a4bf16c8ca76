from itertools import count

import pytest

from baton.deadlines import Deadline
from baton.messages import Peer
from decode.policy import DecodePolicy
from prefill.policy import PrefillPolicy
from tests.support.timed_cores import TRUE, Replica


def within(seconds, overdue=1000):
    return {"deadline": Deadline(seconds, seconds, overdue)}


def cold(tokens):
    return TRUE.prompt_seconds(0, tokens)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_short_turn_passes_a_long_cold_prompt_which_is_still_on_time(overlaps):
    worker = Replica(overlaps=overlaps)
    worker.submit("long", 60_000, **within(5 * cold(60_000)))
    worker.step()
    worker.submit("turn", 50_200, cached=50_000, **within(2))
    assert worker.run_until("turn") < cold(60_000) / 10
    assert worker.run_until("long") < 2 * cold(60_000)


def test_a_prompt_that_will_miss_anyway_makes_no_other_miss():
    worker, names = Replica(), [f"short {n}" for n in range(8)]
    worker.submit("long", 30_000, **within(1.1 * cold(30_000)))
    for name in names:
        worker.submit(name, 4000, **within(1.3 * cold(30_000)))
    queue = worker.cores[0].scheduler.load().queue
    assert (len(queue.on_time), queue.late_seconds) == (8, pytest.approx(cold(30_000)))
    assert worker.run_until(*names) < 1.3 * cold(30_000)
    worker.run_until("long")


def test_an_overdue_prompt_gets_a_quarter_of_a_worker_that_others_keep_busy():
    worker, numbers = Replica(), count()
    scheduler = worker.cores[0].scheduler
    worker.submit("late", 20_000, **within(0, overdue=1))
    while not worker.times["late"]:
        while scheduler.load().queued_prompts < 4:
            worker.submit(f"short {next(numbers)}", 2048, **within(2))
        worker.step()
        assert worker.now > 1 or not worker.chunks["late"]
        assert worker.now < 20, "it starves"
    assert worker.now - 1 == pytest.approx(4 * cold(20_000), rel=0.2)


def test_a_long_chunk_does_not_make_a_prompt_in_the_same_step_late():
    worker = Replica(policy=PrefillPolicy(65_536, 8, 8))
    worker.submit("long", 60_000, 0, **within(100))
    worker.submit("short", 1600, 0, **within(0.5))
    worker.step()
    assert worker.chunks["short"] == [1600]
    assert 0 < worker.chunks["long"][0] < 60_000
    assert worker.now < 0.5


def test_a_late_request_keeps_the_blocks_that_it_has_just_fetched():
    worker = Replica(blocks=100)
    scheduler, remote = worker.cores[0].scheduler, {"source": Peer("p", "", "")} | within(2)
    worker.submit("late", 1285, 10, **remote)
    scheduler.plan()
    worker.now = 3
    worker.submit("new", 1285, 10, **remote)
    scheduler.plan()
    scheduler.fetched("late", 80)
    scheduler.end_fetch("late")
    worker.run_until("late")
    assert worker.chunks["late"] == [5]


def test_a_preempted_stream_does_not_keep_another_account_from_its_share_of_the_batch():
    worker = Replica(policy=DecodePolicy(2048, 8, 256), target=None)
    for number in range(8):
        worker.submit(f"a{number}", 40, 1000, owner=b"a", **within(2))
    worker.run_until("a7")
    for name in "b0", "b1", "b2":
        worker.submit(name, 40, 1000, owner=b"b", **within(2))
        assert worker.run_until(name) < 0.1
