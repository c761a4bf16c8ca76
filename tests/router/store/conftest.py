"""The queue's transactions, on a fake clock."""

from contextlib import closing

import pytest

from router.accounts.usage import Entry
from router.batch import submissions
from router.batch.acks import Ack, settle
from router.batch.claims import Claim, claim
from router.batch.records import find_batch, read_results
from router.request import Caller, Usage
from router.settings import Settings, Webhook
from router.store.database import Database
from tests.support.databases import query


class Store:
    def __init__(self, location):
        self.database, self.now = Database(location), 1000.0
        self.settings = Settings(database=location, webhooks=[Webhook(url="http://127.0.0.1")])

    def do(self, job, *arguments):
        with self.database.writing(durable=False) as connection:
            return job(connection, *arguments)

    def submit(self, *prompts, account="a", key=""):
        items = [submissions.Item(text.encode(), None, text.encode()) for text in prompts]
        given = submissions.Submission(Caller(account, key), "m", "http", items, None)
        return self.do(submissions.submit, given, self.settings, self.now).id

    def claim(self, holder, count=9, prefix=None, **limits):
        wanted = Claim(holder, "m", "a", count, prefix, lambda account: True, **limits)
        return self.do(claim, wanted, self.settings.queue, self.now)

    def end(self, *acks):
        self.do(settle, acks, self.settings, self.now)

    def done(self, task, text):
        fields = task.caller, "m", "batch", "completed", None, Usage(10, 0, 1)
        return Ack(task.id, text.encode(), Entry(f"{task.id}{text}", self.now, *fields))

    def results(self, name):
        batch = self.do(find_batch, "a", name)
        assert batch.ended
        results = self.do(read_results, batch, range(batch.total))
        return [each.error_code or each.data.decode() for each in results]

    def count(self, table):
        return query(self.settings.database, f"SELECT count(*) FROM {table}")[0][0]


@pytest.fixture
def store(location):
    store = Store(location)
    with closing(store.database):
        yield store
