"""Whether a deep queue is slower than a shallow one: `python -m bench.queue_depth [URL URL]`.

The URLs are of two empty PostgreSQL databases; without them it uses SQLite. It times the router's
own transactions, with their writes to disk.
"""

import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any

from baton.errors import SetupError
from bench.common.figures import cell, spread
from bench.common.workload import words
from router.accounts.usage import Entry
from router.batch.acks import Ack, settle
from router.batch.claims import Claim, claim, snapshot
from router.batch.records import find_batch
from router.batch.submissions import Item, Submission, submit
from router.request import Caller, Usage
from router.settings import Settings
from router.store.migrate import open_database

_DEPTHS, _BATCH_ITEMS, _ACCOUNTS = (1000, 100_000), 10, 4
_PAIRS, _ROUNDS = 5, 60


class _Queue:
    def __init__(self, location: str, depth: int) -> None:
        self._database, self._settings = open_database(location), Settings(database=location)
        self._draw, self._prefix = random.Random(depth), 0
        self._times: dict[str, list[float]] = defaultdict(list)
        self._batches: list[Any] = []
        with self._database.reading() as connection:
            if snapshot(connection, self._settings.queue, 0).backlogs:
                raise SetupError(f"{self._database.title} is not empty.")
        for number in range(depth // _BATCH_ITEMS):
            self._submit(number, durable=False)

    def measure(self) -> dict[str, float]:
        """Median milliseconds. Each round ends as many items as it adds."""
        self._times.clear()
        for number in range(_ROUNDS):
            self._submit(number, durable=True)
            self._work(f"a{number % _ACCOUNTS}")
            batch, read = self._draw.choice(self._batches), self._database.reading
            self._timed("Poll", read(), find_batch, batch.account, batch.id)
            self._timed("Look for work", read(), snapshot, self._settings.queue, time.time())
        return {name: 1e3 * median(seconds) for name, seconds in self._times.items()}

    def _submit(self, number: int, *, durable: bool) -> None:
        texts = (words(self._draw, 128).encode() for _ in range(_BATCH_ITEMS))
        items = [Item(text, None, text) for text in texts]
        given = Submission(
            Caller(f"a{number % _ACCOUNTS}"), "m", "http", items, b"%d" % len(self._batches)
        )
        write = self._database.writing(durable=durable)
        self._batches.append(
            self._timed("Submit", write, submit, given, self._settings, time.time())
        )

    def _work(self, account: str) -> None:
        wanted, now = Claim("r", "m", account, _BATCH_ITEMS, self._prefix, bool), time.time()
        write = self._database.writing(durable=False)
        tasks = self._timed("Claim", write, claim, wanted, self._settings.queue, now)
        self._prefix = tasks[-1].prefix
        fields: Any = now, Caller(account), "m", "batch", "completed", None, Usage(128, 0, 32)
        acks = [Ack(task.id, task.body, Entry(str(task.id), *fields)) for task in tasks]
        self._timed("Finish", self._database.writing(), settle, acks, self._settings, now)

    def _timed(self, name: str, transaction: Any, job: Callable, *arguments: Any) -> Any:
        began = time.perf_counter()
        with transaction as connection:
            result = job(connection, *arguments)
        self._times[name].append(time.perf_counter() - began)
        return result


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        locations = sys.argv[1:] or [f"{folder}/{depth}.db" for depth in _DEPTHS]
        shallow, deep = (_Queue(*pair) for pair in zip(locations, _DEPTHS, strict=True))
        pairs = [(shallow.measure(), deep.measure()) for _ in range(_PAIRS)]
    for name in pairs[0][0]:
        alone = cell(spread([few[name] for few, _ in pairs]))
        ratio = cell(spread([many[name] / few[name] for few, many in pairs]))
        print(f"{name}: {alone} ms with {_DEPTHS[0]:,} queued; {ratio} of that with {_DEPTHS[1]:,}")


if __name__ == "__main__":
    main()
