"""The database schema, and the queue's transactions on a fake clock."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace

from baton.errors import SetupError
from router.accounts.keys import keys_since
from router.batch import submissions
from router.batch.acks import Ack, Nack
from router.batch.claims import EXPIRED_LEASE, LOST_WORKER, renew, snapshot
from router.batch.controls import Changes, change_controls, lock_queue
from router.batch.records import find_batch, read_results, result_pages
from router.batch.retention import expire
from router.errors import RequestError
from router.settings import QueueSettings
from router.store.migrate import open_database
from router.store.tables import metadata

DAY = 86_400


def test_the_migrations_produce_the_current_schema(store):
    with store.database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "baton_version"})
        assert compare_metadata(context, metadata) == []


def test_a_database_from_a_later_version_is_refused_untouched(store):
    location = store.settings.database
    store.submit("kept")
    store.do(lambda own: own.exec_driver_sql("UPDATE baton_version SET version_num = '9999'"))
    store.database.close()

    def contents():
        if not store.database.is_postgres:
            return Path(location).read_bytes()
        with store.database.reading() as connection:
            names = [*metadata.tables, "baton_version"]
            return [connection.exec_driver_sql(f"SELECT * FROM {name}").all() for name in names]

    before = contents()
    with pytest.raises(SetupError, match="format 9999, from a later version"):
        open_database(location)
    assert contents() == before


def test_a_database_that_cannot_be_used_is_named_without_its_password(tmp_path, postgres):
    (tmp_path / "notes.db").write_text("my notes\n" * 100)
    with pytest.raises(SetupError, match=r"notes\.db: file is not a database"):
        open_database(str(tmp_path / "notes.db"))
    with pytest.raises(SetupError, match='"absent" does not exist') as refusal:
        open_database(postgres.url("absent").replace("@", ":hunter2@"))
    assert "hunter2" not in str(refusal.value)
    for password in ("hunter%zz", "x@hunter", "x/hunter"):
        with pytest.raises(SetupError, match="percent-encoded") as refusal:
            open_database(postgres.url("absent").replace("@", f":{password}@"))
        assert "hunter" not in str(refusal.value)


def test_concurrent_consumers_never_claim_the_same_item(store):
    batch = store.submit(*map(str, range(64)))

    def consume(holder):
        count = 0
        while tasks := store.claim(holder, 3):
            store.end(*(store.done(task, task.body.decode()) for task in tasks))
            count += len(tasks)
        return count

    with ThreadPoolExecutor(3) as threads:
        assert sum(threads.map(consume, "xyz")) == 64
    assert store.results(batch) == list(map(str, range(64)))
    assert [store.count(name) for name in ("usage", "tasks", "backlogs")] == [64, 0, 0]


def test_an_item_that_ran_twice_has_one_result_one_bill_and_one_event(store):
    batch = store.submit("p")
    (task,) = store.claim("frozen")
    store.now += 9
    assert store.do(renew, "frozen", 10, store.now) == {task.id}
    store.now += 9
    assert not store.do(snapshot, store.settings.queue, store.now).expired
    store.now += 2
    ((task_id, holder),) = store.do(snapshot, store.settings.queue, store.now).expired
    store.end(Nack(task_id, holder, EXPIRED_LEASE))
    assert store.claim("second") == [task]
    store.end(Nack(task_id, holder, EXPIRED_LEASE))  # from a second router that saw the expiry
    assert not store.claim("third")
    assert store.do(renew, "frozen", 10, store.now) == set()
    for text in ("first", "first", "late"):
        store.end(store.done(task, text))
    assert store.results(batch) == ["first"]
    assert (store.count("usage"), store.count("outbox")) == (1, 2)


def test_an_item_that_keeps_killing_workers_fails_and_its_neighbours_do_not(store):
    batch, tries = store.submit("a", "poison", "z"), 0
    while tasks := store.claim("router"):
        if any(task.body == b"poison" for task in tasks):
            store.end(*(Nack(task.id, "router", LOST_WORKER) for task in tasks))
            tries += 1
        else:
            store.end(*(store.done(task, "fine") for task in tasks))
    assert (store.results(batch), tries) == (["fine", 5001, "fine"], 3)


def test_items_with_one_prefix_are_claimed_together_even_from_a_later_batch(store):
    x, y = "x" * 600, "y" * 600
    store.submit(y + "1", x + "1", y + "2", x + "2")
    store.submit(x + "3")
    first = store.claim("router", 2)
    rest = store.claim("router", 3, first[-1].prefix)
    assert [t.body[-2:] for t in first + rest] == [b"x1", b"x2", b"x3", b"y1", b"y2"]


def test_pause_and_rate_hold_across_routers(store):
    store.submit(*map(str, range(30)))
    store.do(change_controls, Changes(paused=True, items_per_second=4))
    assert not store.claim("x")
    store.do(change_controls, Changes(paused=False))
    counts = []
    for holder in "xyxyxy":
        counts.append(len(store.claim(holder)))
        store.now += 0.5
    assert counts == [4, 2, 2, 2, 2, 2]
    store.do(change_controls, Changes(items_per_second=None))
    assert len(store.claim("x")) == 9


def test_each_account_has_its_own_queue_quota(store):
    store.settings = replace(store.settings, queue=QueueSettings(max_queued_items=3))
    first = store.submit("1", "2")
    with pytest.raises(RequestError, match="may have 3 requests"):
        store.submit("3", "4")
    store.submit("3", "4", account="b")
    store.do(submissions.cancel, "a", first, store.settings, store.now)
    store.submit("3", "4")


def test_only_ended_batches_expire_and_daily_totals_stay(store):
    ended, waiting = store.submit("1"), store.submit("2")
    store.end(store.done(store.claim("router", 1)[0], "text"))
    assert not store.do(expire, store.settings, store.now + 6.9 * DAY)
    assert store.do(expire, store.settings, store.now + 91 * DAY)
    with pytest.raises(RequestError, match="expired"):
        store.results(ended)
    assert store.do(find_batch, "a", waiting).status == "queued"
    assert [store.count(name) for name in ("items", "usage", "daily_usage")] == [1, 0, 1]


def test_a_claim_takes_the_bytes_that_it_may_and_one_item_if_that_is_larger(store):
    store.submit("a" * 40, "b" * 40, "c" * 40, "d" * 500, "e")
    assert len(store.claim("x", max_bytes=100)) == 2
    assert len(store.claim("x", max_bytes=100)) == 1
    assert not store.claim("x", max_bytes=100, max_first_bytes=499)
    assert [len(task.body) for task in store.claim("x", max_bytes=100)] == [500]


def test_a_page_of_results_is_bounded_in_bytes_and_in_number(store):
    name = store.submit(*(f"{number:03}" for number in range(300)))
    sizes = [600_000, 600_000, 2_000_000, *[1] * 297]
    tasks = store.claim("x", 300)
    store.end(*(Ack(task.id, b"x" * size) for task, size in zip(tasks, sizes, strict=True)))
    batch = store.do(find_batch, "a", name)
    pages = store.do(result_pages, batch)
    assert [page.size for page in pages] == [600_000, 600_000, 2_000_000, 256, 41]
    results = [each for page in pages for each in store.do(read_results, batch, page.positions)]
    assert [(each.position, len(each.data)) for each in results] == list(enumerate(sizes))


async def test_reads_go_on_while_writes_wait_for_a_lock(store):
    database = store.database
    with database.writing() as connection:
        lock_queue(connection)
        writes = [asyncio.create_task(database.write(lock_queue)) for _ in range(8)]
        await asyncio.sleep(0)
        assert await database.read(keys_since, None, seconds=10) == (0, [])
        assert not any(write.done() for write in writes)
    await asyncio.gather(*writes)
