"""Writes each request's token usage to the database, and keeps daily sums."""

import asyncio
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Literal

from sqlalchemy import Connection, insert, select

from baton.specs import ModelSpec, Price
from router.dispatch.request_state import RequestState
from router.dispatch.token_log import Outcome
from router.request import Caller, Usage
from router.store.database import Database, Unavailable, add_to
from router.store.tables import PRICES, TOKENS, daily_usage, usage

_WRITE_ENTRIES = 500
_MAX_PENDING = 100_000  # in memory; beyond this, entries are merged into sums
_PAUSE_SECONDS, _RETRY_SECONDS = 0.1, 1.0


@dataclass(frozen=True)
class Entry:
    id: str
    time: float
    caller: Caller
    model: str
    kind: Literal["sync", "batch"]
    outcome: Outcome
    price: Price | None  # None if it is free
    usage: Usage
    requests: int = 1

    @property
    def day(self) -> str:
        return datetime.fromtimestamp(self.time, UTC).date().isoformat()


def entry_for(state: RequestState, model: ModelSpec, caller: Caller, now: float) -> Entry:
    """A request that failed with a server error is counted, but is free."""
    error = state.log.error
    price = None if error and error.problem.status >= 500 else model.price
    kind: Any = "batch" if state.is_background else "sync"
    return Entry(state.id, now, caller, model.name, kind, state.log.outcome, price, state.billed)


def record(connection: Connection, entries: Sequence[Entry]) -> None:
    """Skips entries that are already stored, so a write with an unknown outcome can be retried."""
    ids = [entry.id for entry in entries]
    known = set(connection.scalars(select(usage.c.id).where(usage.c.id.in_(ids))))
    rows, days = [], defaultdict[tuple, Counter](Counter)
    for entry in (entry for entry in entries if entry.id not in known):
        rows.append(row := _row(entry))
        names = {name: row[name] for name in ("account", "model", *PRICES)} | {"day": entry.day}
        days[tuple(names.items())].update({name: row[name] for name in ("requests", *TOKENS)})
    if rows:
        connection.execute(insert(usage), rows)
        add_to(connection, daily_usage, [dict(names) | sums for names, sums in days.items()])


class Ledger:
    """Buffers entries and writes them in the background, retrying while the database is down."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._entries: list[Entry] = []
        self._writing: list[Entry] = []  # may be in the database already, so they keep their ids
        self._room = _MAX_PENDING
        self._has_entries, self._flushing = asyncio.Event(), asyncio.Lock()

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)
        self._has_entries.set()
        if len(self._entries) > self._room:
            self._entries = _merged(self._entries)
            self._room = len(self._entries) + _MAX_PENDING

    async def run(self) -> None:
        while await self._has_entries.wait():
            pause = _RETRY_SECONDS
            with suppress(Unavailable):
                await self.flush()
                pause = _PAUSE_SECONDS
            await asyncio.sleep(pause)

    async def flush(self) -> None:
        """Writes every entry that was added before the call."""
        async with self._flushing:
            for _ in range(len(self._entries) // _WRITE_ENTRIES + 1 + bool(self._writing)):
                if not self._writing:
                    self._writing = self._entries[:_WRITE_ENTRIES]
                    del self._entries[:_WRITE_ENTRIES]
                if self._writing:
                    await self._database.write(record, self._writing)
                    self._writing = []
            if not self._entries:
                self._has_entries.clear()


def _merged(entries: list[Entry]) -> list[Entry]:
    sums: dict[tuple, Entry] = {}
    for entry in entries:
        key = entry.day, entry.caller, entry.model, entry.outcome, entry.price
        if (own := sums.get(key)) is None:
            sums[key] = replace(entry, id=uuid.uuid4().hex)
        else:
            requests = own.requests + entry.requests
            sums[key] = replace(own, usage=own.usage + entry.usage, requests=requests)
    return list(sums.values())


def _row(entry: Entry) -> dict[str, Any]:
    price, used = entry.price, entry.usage
    prices = (price.input, price.cached, price.output) if price else (0, 0, 0)
    tokens = used.prompt_tokens, used.cached_tokens, used.completion_tokens
    return {
        **{name: getattr(entry, name) for name in ("id", "time", "model", "kind", "outcome")},
        **{"account": entry.caller.account, "key": entry.caller.key, "requests": entry.requests},
        **dict(zip(PRICES, map(str, prices), strict=True)),
        **dict(zip(TOKENS, tokens, strict=True)),
    }
