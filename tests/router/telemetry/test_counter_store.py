from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.dispatch.counters import IN_FLIGHT
from router.telemetry.counter_store import GONE_SECONDS, LIVE_SECONDS, CounterStore
from tests.support.rig import MemoryDirectory

KEY, OPEN, START = ("m", "requests", "completed"), ("m", IN_FLIGHT, "placed"), 1e9
ACTIONS = st.sampled_from(["count", "publish", "scrape", "leave", "die", "wait"])


@given(st.lists(st.tuples(ACTIONS, st.integers(0, 2)), max_size=60))
def test_the_sum_is_all_that_was_published_whichever_routers_die_leave_or_freeze(steps):
    directory, now, gone = MemoryDirectory(), START, 0
    routers, counted, published = [CounterStore(directory) for _ in range(3)], [0] * 3, [0] * 3
    for action, i in steps:
        counted[i] += action == "count"
        now += (action == "wait") * (GONE_SECONDS + 1)  # all are frozen meanwhile
        if action in ("publish", "scrape", "leave"):
            routers[i].publish({KEY: counted[i]}, now, is_leaving=action == "leave")
            published[i] = counted[i]
        if action == "scrape":
            assert routers[i].totals({KEY: counted[i]}, now).counts[KEY] == gone + sum(published)
        if action in ("leave", "die"):
            gone += published[i]
            routers[i], counted[i], published[i] = CounterStore(directory), 0, 0


def test_gauges_add_up_over_live_routers_only():
    directory, later = MemoryDirectory(), START + GONE_SECONDS + 1
    frozen, steady = CounterStore(directory), CounterStore(directory)
    frozen.publish({KEY: 5, OPEN: 3}, START)
    assert steady.totals({OPEN: 1}, START).counts == {KEY: 5, OPEN: 4}
    assert steady.totals({OPEN: 1}, START + LIVE_SECONDS).counts == {KEY: 5, OPEN: 1}
    assert steady.totals({}, later).counts == {KEY: 5}
    assert frozen.totals({KEY: 6, OPEN: 2}, later).counts == {KEY: 6, OPEN: 2}
    assert steady.totals({}, later).counts == {KEY: 6, OPEN: 2}


def test_gone_routers_leave_only_one_archive_behind_and_the_oldest_router_leads():
    steady = CounterStore(directory := MemoryDirectory())
    for number in range(1, 50):
        steady.totals({}, now := START + number * (GONE_SECONDS + 1))
        totals = CounterStore(directory).totals({KEY: 1}, now + 1)
        assert totals == ({KEY: number}, START + GONE_SECONDS + 1, 2, False)
    steady.totals({}, now := now + 2 * GONE_SECONDS)
    assert steady.totals({}, now + LIVE_SECONDS + 1) == (*totals[:2], 1, True)
    assert len(directory.snapshot_keys()) == 2


@pytest.mark.parametrize(
    ("call", "nth"),
    [("snapshot", 0), ("snapshot", 1), ("post", 0), ("post", 1), ("delete_snapshot", 0)],
)
def test_a_router_that_freezes_in_any_call_while_another_archives_changes_no_total(call, nth):
    directory, later = MemoryDirectory(), START + GONE_SECONDS + 1
    CounterStore(directory).publish({KEY: 1}, START)
    CounterStore(directory).totals({KEY: 2}, later)
    frozen, steady = CounterStore(directory), CounterStore(directory)
    frozen.publish({KEY: 4}, later := later + GONE_SECONDS + 1)
    real, calls = getattr(directory, call), count()

    def freezing(*arguments, **options):
        if next(calls) == nth:
            for number in range(1, 4):
                CounterStore(directory).publish({}, START)
                assert steady.totals({}, later + number * GONE_SECONDS * 2).counts[KEY] == 7
        return real(*arguments, **options)

    setattr(directory, call, freezing)
    assert frozen.totals({KEY: 4}, later).counts[KEY] == 7
    assert next(calls) > nth
    assert frozen.totals({KEY: 5}, later + 7 * GONE_SECONDS).counts[KEY] == 8


def test_a_write_that_failed_but_landed_is_counted_once():
    directory = MemoryDirectory()
    router, post = CounterStore(directory), directory.post
    directory.post = lambda *arguments: post(*arguments) or 1 / 0
    with pytest.raises(ZeroDivisionError):
        router.publish({KEY: 3}, START)
    directory.post = post
    assert router.totals({KEY: 4}, START + GONE_SECONDS / 2).counts == {KEY: 4}


@pytest.mark.parametrize("lands", [True, False])
def test_a_failed_write_is_counted_once_even_if_its_key_is_archived_meanwhile(lands):
    directory = MemoryDirectory()
    router, steady, post = CounterStore(directory), CounterStore(directory), directory.post
    router.publish({KEY: 10}, START)
    directory.post = lambda *arguments: (lands and post(*arguments)) or 1 / 0
    with pytest.raises(ZeroDivisionError):
        router.publish({KEY: 13}, START + 1)
    directory.post, later = post, START + 2 * GONE_SECONDS
    for now in (later, later + LIVE_SECONDS + 1):
        assert steady.totals({}, now).counts == {KEY: 13 if lands else 10}
    assert len(directory.snapshot_keys()) == 2
    assert router.totals({KEY: 13}, now).counts == {KEY: 13}


def test_all_routers_report_the_same_seconds_to_the_last_bit():
    directory = MemoryDirectory()
    steady = CounterStore(directory)
    for number in range(1, 50):
        CounterStore(directory).publish({KEY: 1 / number}, START, is_leaving=True)
        assert steady.totals({}, START).counts == CounterStore(directory).totals({}, START).counts


def test_what_every_router_sees_is_counted_once_and_a_new_router_continues_from_it():
    directory, drafted = MemoryDirectory(), ("m", "drafted", "model")
    first, second = CounterStore(directory), CounterStore(directory)
    for router in (first, second):
        router.totals({}, START)
    first.publish({drafted: 10}, START)
    assert second.totals({drafted: 9}, START).counts == {drafted: 10}
    late = CounterStore(directory)  # it has seen only the last 2 of those
    assert late.totals({drafted: 2}, START).counts == {drafted: 10}
    for number in range(1, 5):  # the others are archived, and its own key changes
        now = START + number * (GONE_SECONDS + 1)
        assert late.totals({drafted: 2 + number}, now).counts == {drafted: 10 + number}
