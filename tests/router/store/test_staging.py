"""Staged batches in the queue's transactions."""

import time
from collections import Counter
from itertools import pairwise

import pytest
from sqlalchemy import update

from router.batch import leftovers, submissions
from router.batch.acks import Nack
from router.batch.claims import LOST_WORKER, release
from router.batch.queue import Queue
from router.batch.retention import expire
from router.batch.staged_batches import StagedBatch
from router.request import Caller
from router.store import tables
from router.store.database import Unavailable
from tests.support.databases import query


def staged(store):
    return StagedBatch(
        Queue(store.database, store.settings), Caller("a"), "openai", "/v1/responses", None
    )


def items(*prompts):
    return [submissions.Item(text.encode(), b"0", text.encode()) for text in prompts]


async def submit(store, *prompts):
    async with (batch := staged(store)).holding():
        await batch.add(items(*prompts))
        return await batch.submit("m", b"", is_retry=False)


def bodies(tasks):
    return [task.body.decode() for task in tasks]


def sweep_all(store, table, now):
    """Returns the most rows that one transaction deleted."""
    counts = [store.count(table)]
    while store.do(leftovers.are_any_due, now):
        store.do(leftovers.sweep, now)
        counts.append(store.count(table))
    return max(before - after for before, after in pairwise(counts))


async def test_batches_of_both_kinds_run_in_order_with_shared_prefixes_together(store):
    store.submit("first")
    shared = [letter * 200 + str(number) for number in range(3) for letter in "xy"]
    await submit(store, *shared)
    store.submit("third")
    await submit(store, "fourth")
    first, *second, third, fourth = [bodies(store.claim("r", 1))[0] for _ in range(9)]
    assert (first, third, fourth) == ("first", "third", "fourth")
    assert sorted(second) == sorted(shared)
    assert "".join(text[0] for text in second) in ("xxxyyy", "yyyxxx")


async def test_the_last_release_finds_no_staged_task_to_claim(store):
    await submit(store, "x", "y")
    store.end(Nack(store.claim("r", 1)[0].id, "r", LOST_WORKER))
    assert store.count("tasks") == 2
    assert not query(store.settings.database, "SELECT * FROM tasks WHERE model = 'm'")


async def test_a_staged_task_has_its_last_try_alone(store):
    await submit(store, "poison")
    for _ in range(2):
        store.end(Nack(store.claim("r")[0].id, "r", LOST_WORKER))
    store.submit("other")
    assert bodies(store.claim("r")) == ["poison"] and not store.claim("s")


async def test_a_large_batch_is_cancelled_at_once_and_deleted_in_parts(store):
    batch, now = await submit(store, *map(str, range(5000))), time.time()
    done, running = store.claim("r", 2)
    store.end(store.done(done, "kept"))
    [released] = store.claim("s", 1)
    store.do(release, "s", store.now)
    store.do(submissions.cancel, "a", batch.id, store.settings, now)
    assert store.count("tasks") == 4998 and not store.count("backlogs") and not store.claim("r")
    store.end(store.done(running, "late"), store.done(released, "late"))
    assert sweep_all(store, "tasks", now=now) <= 2000
    assert Counter(store.results(batch.id)) == {"kept": 1, 3008: 4999}
    assert store.count("usage") == 1
    assert not query(store.settings.database, "SELECT 1 FROM items WHERE body IS NOT NULL")

    store.do(expire, store.settings, now + 8 * 86_400)
    assert (store.count("batches"), store.count("items")) == (0, 5000)
    assert sweep_all(store, "items", now=now) <= 2000 and not store.count("items")


@pytest.mark.parametrize("loss", ["swept", "rolled back"])
async def test_an_upload_that_lost_a_part_is_never_committed(store, loss):
    with pytest.raises(Unavailable):
        async with (batch := staged(store)).holding():
            await batch.add(items(*map(str, range(3000))))
            if loss == "swept":
                store.do(leftovers.sweep, time.time() + 601)
            else:
                store.do(lambda c: c.execute(update(tables.leftovers).values(writes=0)))
            await batch.submit("m", b"", is_retry=False)
    assert not store.count("batches")
