"""The database schema, and the queue's transactions on a fake clock."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace

from baton.errors import SetupError
from router.accounts.usage import Entry
from router.batch import submissions
from router.batch.acks import Ack, Nack, settle
from router.batch.claims import EXPIRED_LEASE, LOST_WORKER, Claim, claim, renew, snapshot
from router.batch.controls import Changes, change_controls
from router.batch.records import find_batch, read_results
from router.batch.retention import expire
from router.errors import RequestError
from router.request import Caller, Usage
from router.settings import QueueSettings, Settings, Webhook
from router.store.database import Database
from router.store.migrate import open_database
from router.store.tables import metadata
from tests.support.databases import query

DAY = 86_400


class Store:
    def __init__(self, location):
        self.database, self.now = Database(location), 1000.0
        self.settings = Settings(database=location, webhooks=[Webhook(url="http://127.0.0.1")])

    def do(self, job, *arguments):
        with self.database.writing(durable=False) as connection:
            return job(connection, *arguments)

    def submit(self, *prompts, account="a"):
        items = [submissions.Item(text.encode(), None, text.encode()) for text in prompts]
        given = submissions.Submission(Caller(account), "m", "http", items, None)
        return self.do(submissions.submit, given, self.settings, self.now).id

    def claim(self, holder, count=9, prefix=None):
        wanted = Claim(holder, "m", "a", count, prefix, lambda account: True)
        return self.do(claim, wanted, self.settings.queue, self.now)

    def end(self, *acks):
        self.do(settle, acks, self.settings, self.now)

    def done(self, task, text):
        fields = task.caller, "m", "batch", "completed", None, Usage(10, 0, 1)
        return Ack(task.id, text.encode(), Entry(f"{task.id}{text}", self.now, *fields))

    def results(self, name):
        batch = self.do(find_batch, "a", name)
        assert batch.ended
        return [each.error_code or each.data.decode() for each in self.do(read_results, batch, 0)]

    def count(self, table):
        return query(self.settings.database, f"SELECT count(*) FROM {table}")[0][0]


@pytest.fixture
def store(location):
    store = Store(location)
    with closing(store.database):
        yield store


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
