"""Buffers usage and writes it in the background, retrying while the database is down."""

import asyncio
import logging
import math
import time
import uuid
from contextlib import suppress
from dataclasses import replace

from router.accounts.usage import UNFINISHED, Entry, Meter, day_of, record
from router.store.database import Database, Unavailable

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 2
_WRITE_ENTRIES = 500
_MAX_PENDING = 100_000  # in memory; beyond this, entries are merged into sums
_PAUSE_SECONDS, _RETRY_SECONDS = 0.1, 1.0
_CLOSE_SECONDS = 5


class Ledger:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._entries: list[Entry] = []
        self._updates: dict[str, Entry] = {}  # of streams that may have a row, so keep their ids
        self._writing: list[Entry] = []  # may be in the database already, so they keep their ids
        self._room = _MAX_PENDING
        self._streams: dict[str, Meter] = {}
        self._checkpointed: dict[str, int] = {}  # the output tokens in each stream's last one
        # Entries are counted, to tell whether an account's last one has been written.
        self._added = self._written = 0
        self._last_added: dict[str, int] = {}
        self._has_entries = asyncio.Event()
        self._flushing: asyncio.Task[Unavailable | None] | None = None

    def follow(self, request: str, meter: Meter) -> None:
        """Writes checkpoints of a stream's usage, until `add` is given its last entry."""
        self._streams[request] = meter

    def add(self, entry: Entry) -> None:
        self._streams.pop(entry.id, None)
        self._added = self._last_added[entry.caller.account] = self._added + 1
        self._has_entries.set()
        if self._checkpointed.pop(entry.id, None):
            self._updates[entry.id] = entry
            return
        self._entries.append(entry)
        if len(self._entries) > self._room:
            self._entries = _merged(self._entries)
            self._room = len(self._entries) + _MAX_PENDING

    async def run(self) -> None:
        due = time.monotonic() + CHECKPOINT_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self._has_entries.wait()
            if time.monotonic() >= due:
                due = time.monotonic() + CHECKPOINT_SECONDS
                if not self._writing:  # in an outage, checkpoints would only pile up
                    self.checkpoint()
            pause = _RETRY_SECONDS
            with suppress(Unavailable):
                await self.flush()
                pause = _PAUSE_SECONDS
            await asyncio.sleep(pause)

    def checkpoint(self) -> None:
        now = time.time()
        for request, meter in self._streams.items():
            tokens = (entry := meter(now)).usage.completion_tokens
            if tokens > self._checkpointed.get(request, 0):
                self._checkpointed[request] = tokens
                self._updates[request] = replace(entry, outcome=UNFINISHED)

    async def flush(self, account: str | None = None) -> None:
        """Writes every entry that was added before the call, or at least those of one account.

        Callers share a write, so they also fail together, and one that is cancelled leaves it be.
        """
        needed = math.inf if account is None else self._last_added.get(account, 0)
        has_begun = self._flushing and not self._flushing.done()  # perhaps before the last entry
        for _ in range(2 if has_begun else 1):
            if needed <= self._written:
                return
            if not self._flushing or self._flushing.done():
                self._flushing = asyncio.create_task(self._write_all())
            if failure := await asyncio.shield(self._flushing):
                raise Unavailable(failure.reason)

    async def close(self) -> None:
        """Writes everything. What the database does not take in time goes to the log."""
        self.checkpoint()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                while self._unwritten or self._writing:
                    try:
                        await self.flush()
                    except Unavailable:
                        await asyncio.sleep(_RETRY_SECONDS)
        for entry in _merged([*self._writing, *self._updates.values(), *self._entries]):
            names = entry.caller.account, entry.model, entry.requests, entry.usage
            logger.error("Usage was not stored: account %s, model %s, %d requests, %s", *names)

    @property
    def _unwritten(self) -> int:
        return len(self._entries) + len(self._updates)

    async def _write_all(self) -> Unavailable | None:
        """Returns its failure, since every caller may have left by then."""
        added = self._added
        for _ in range(self._unwritten // _WRITE_ENTRIES + 1 + bool(self._writing)):
            self._writing = self._writing or self._take()
            if self._writing:
                try:
                    await self._database.write(record, self._writing)
                except Unavailable as error:
                    return error
                self._writing = []
        self._written = added
        if not self._unwritten:
            self._has_entries.clear()
        return None

    def _take(self) -> list[Entry]:
        taken = [self._updates.pop(name) for name in list(self._updates)[:_WRITE_ENTRIES]]
        room = _WRITE_ENTRIES - len(taken)
        taken, self._entries[:room] = taken + self._entries[:room], []
        return taken


def _merged(entries: list[Entry]) -> list[Entry]:
    sums: dict[tuple, Entry] = {}
    for entry in entries:
        key = day_of(entry.time), entry.caller, entry.model, entry.kind, entry.outcome, entry.price
        if (own := sums.get(key)) is None:
            sums[key] = replace(entry, id=uuid.uuid4().hex)
        else:
            requests = own.requests + entry.requests
            sums[key] = replace(own, usage=own.usage + entry.usage, requests=requests)
    return list(sums.values())
