"""Writes each request's token usage to the database, and keeps daily sums."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Final, Literal, TypeAlias

from sqlalchemy import Connection, Table, bindparam, delete, insert, select, update

from baton.specs import ModelSpec, Price
from router.dispatch.request_state import RequestState
from router.dispatch.token_log import Outcome
from router.errors import Problem
from router.request import Caller, Usage
from router.store.database import add_to
from router.store.tables import PRICES, TOKENS, daily_key_usage, daily_usage, usage

UNFINISHED: Final = "unfinished"  # the outcome in a stream's checkpoint
_SUMS = ("requests", *TOKENS)


@dataclass(frozen=True)
class Entry:
    id: str
    time: float
    caller: Caller
    model: str
    kind: Literal["sync", "flex", "batch"]
    outcome: Outcome | Literal["unfinished"]
    price: Price | None  # None if it is free
    usage: Usage
    requests: int = 1


Meter: TypeAlias = Callable[[float], Entry]  # gives a request's usage so far, with the time


def entry_for(
    state: RequestState, model: ModelSpec, caller: Caller, now: float, *, is_streamed: bool = False
) -> Entry:
    """A server error makes a request free. A stream that a stop cut short pays for what it got."""
    log, problem = state.log, state.log.error and state.log.error.problem
    was_cut = is_streamed and problem is Problem.STOPPING
    is_free = problem and problem.status >= 500 and not was_cut
    kind: Any = "flex" if state.is_flex else "batch" if state.is_background else "sync"
    price = None if is_free else model.price
    if price and state.is_background:
        price = price.for_batches()
    return Entry(state.id, now, caller, model.name, kind, log.outcome, price, state.billed)


def record(connection: Connection, entries: Sequence[Entry]) -> None:
    """Stores each entry, in place of its stream's last checkpoint.

    An entry that is no newer than its row is skipped. So a write with an unknown outcome can be
    retried, and does no harm if it commits late.
    """
    found = select(usage).where(usage.c.id.in_([entry.id for entry in entries]))
    stored = {row["id"]: row for row in connection.execute(found.with_for_update()).mappings()}
    added, changed, replaced = [], [], []
    for row in map(_row, entries):
        if not (old := stored.get(row["id"])):
            added.append(row)
        elif old["outcome"] == UNFINISHED and _progress(row) > _progress(old):
            row["time"] = old["time"]  # or its tokens could move to another day
            changed.append(row | {"stored_id": row["id"]})
            replaced.append(dict(old) | {name: -old[name] for name in _SUMS})
    if added:
        connection.execute(insert(usage), added)
    if changed:
        connection.execute(update(usage).where(usage.c.id == bindparam("stored_id")), changed)
    rows = [row | {"day": day_of(row["time"])} for row in (*added, *changed, *replaced)]
    _add_to_days(connection, daily_usage, rows)
    _add_to_days(connection, daily_key_usage, [row for row in rows if row["key"]])


def _add_to_days(connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
    days = defaultdict[tuple, Counter](Counter)
    for row in rows:
        names = tuple((column.name, row[column.name]) for column in table.primary_key)
        days[names].update({name: row[name] for name in _SUMS})
    if days:
        add_to(connection, table, [dict(names) | sums for names, sums in days.items()])
    for names in (names for names, sums in days.items() if sums["requests"] < 0):
        connection.execute(delete(table).filter_by(**dict(names), requests=0))


def _progress(row: Mapping[Any, Any]) -> tuple[bool, int]:
    return row["outcome"] != UNFINISHED, row["output_tokens"]


def day_of(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).date().isoformat()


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
