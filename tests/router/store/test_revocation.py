"""What revoking a key does to the queue."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from router.accounts.keys import create_key, id_of, revoke_key
from router.batch.outbox import address_events, has_unaddressed_events
from router.batch.records import find_batch
from router.batch.revocation import revoke
from router.errors import Problem, RequestError
from tests.support.databases import query


@pytest.fixture
def key(store):
    return id_of(store.do(create_key, "a", store.now))


def test_revoking_cancels_the_keys_batches_and_keeps_what_has_ended(store, key, monkeypatch):
    monkeypatch.setattr("router.batch.revocation._BATCHES", 2)
    ended, begun = store.submit("0", key=key), store.submit("1", "2", key=key)
    waiting = [store.submit("3", key=key) for _ in range(2)]
    other = store.submit("4", key=id_of(store.do(create_key, "a", store.now)))
    *done, running = store.claim("router", 3)
    store.end(*(store.done(task, "kept") for task in done))

    assert revoke(store.database, key) == 3
    store.end(store.done(running, "late"))
    results = [store.results(name) for name in (ended, begun, *waiting)]
    assert results == [["kept"], ["kept", 3008], [3008], [3008]]
    assert store.do(find_batch, "a", ended).status == "succeeded"
    assert store.count("usage") == 2
    assert query(store.settings.database, "SELECT tasks, size FROM backlogs") == [(1, 1)]
    assert [task.body for task in store.claim("router")] == [b"4"]
    assert not store.do(find_batch, "a", other).ended

    for _ in range(2):  # each router tries
        store.do(address_events, store.settings, store.now)
    events = query(store.settings.database, "SELECT batch, body FROM outbox")
    assert sorted(name for name, body in events if "3008" in body) == sorted([begun, *waiting])
    assert not store.do(has_unaddressed_events)


def test_a_revoked_keys_batch_that_is_not_cancelled_yet_starts_and_bills_nothing(store, key):
    begun, waiting = store.submit("1", key=key), store.submit("2", key=key)
    store.submit("other")
    (running,) = store.claim("router", 1)
    store.do(revoke_key, key, store.now)
    assert [task.body for task in store.claim("router")] == [b"other"]
    store.end(store.done(running, "late"))
    assert [store.results(begun), store.results(waiting)] == [[3008], [3008]]
    assert (store.count("usage"), store.count("tasks")) == (0, 1)


def test_a_submit_that_races_with_a_revocation_is_refused_or_cancelled(store, key):
    def submit_until_refused():
        with pytest.raises(RequestError) as refusal:
            for _ in range(10_000):
                store.submit("x", key=key)
                store.count("tasks")  # a pause, in which the revocation can get SQLite's lock
        return refusal.value.problem

    store.submit("x", key=key)
    with ThreadPoolExecutor(2) as threads:
        racers = [threads.submit(submit_until_refused) for _ in range(2)]
        revoke(store.database, key)
    assert [racer.result() for racer in racers] == [Problem.NO_KEY] * 2
    assert query(store.settings.database, "SELECT DISTINCT status FROM batches") == [("cancelled",)]
