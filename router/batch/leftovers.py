"""Deletes the rows that nothing visible owns, a few at a time.

A *leftover* is a range of the keys of `items`, `tasks` and `chunks`. Deleting a large file or batch
only makes it one. An upload is one until it is committed, so a crash leaves nothing else behind.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal, TypeAlias

from sqlalchemy import Connection, Table, delete, func, insert, select, update

from router.batch.controls import lock_queue
from router.store.tables import chunks, items, leftovers, tasks

Kind: TypeAlias = Literal["file", "batch", "tasks"]  # "tasks" spares the results of a batch

DISCARDED = 0  # as the time at which a leftover is due
_RANGES, _ROWS, _BYTES = 20, 2000, 8_000_000  # in one transaction, which takes one row at least
_ROW_BYTES = _BYTES // _ROWS  # what deleting a row costs besides its own bytes


def discard(connection: Connection, kind: Kind, first: int, count: int) -> None:
    connection.execute(delete(leftovers).filter_by(first=first))
    counts = {"first": first, "last": first + count - 1, "size": 0, "writes": 0}
    connection.execute(insert(leftovers).values(kind=kind, account="", due=DISCARDED, **counts))


def are_any_due(connection: Connection, now: float) -> bool:
    return bool(connection.execute(select(leftovers).where(leftovers.c.due < now).limit(1)).first())


def sweep(connection: Connection, now: float) -> None:
    lock_queue(connection)
    due = select(leftovers).where(leftovers.c.due < now).order_by(leftovers.c.due).limit(_RANGES)
    room = _BYTES
    for leftover in connection.execute(due.with_for_update()).all():
        # An upload that was only slow must now fail, since some of its rows will be gone.
        connection.execute(update(leftovers).filter_by(first=leftover.first).values(due=DISCARDED))
        while room > 0 and (cost := _delete_some(connection, leftover, room)):
            room -= cost
        if room <= 0:
            return
        connection.execute(delete(leftovers).filter_by(first=leftover.first))


def _delete_some(connection: Connection, leftover: Any, room: int) -> int:
    """Returns what it cost in bytes, which is 0 if nothing was left."""

    def take(table: Table, size: Any, *more: Any) -> tuple[Sequence[Any], int]:
        (key,) = table.primary_key
        own = select(key, size, *more).where(key.between(leftover.first, leftover.last))
        rows = connection.execute(own.order_by(key).limit(_ROWS)).all()
        costs = list(accumulate(_ROW_BYTES + row[1] for row in rows))
        if not (rows := rows[: 1 + sum(cost < room for cost in costs)]):
            return rows, 0
        connection.execute(delete(table).where(key.between(leftover.first, rows[-1][0])))
        return rows, costs[len(rows) - 1]

    if leftover.kind == "file":
        return take(chunks, func.length(chunks.c.data))[1]
    taken, cost = take(tasks, tasks.c.size, tasks.c.item)
    if taken:
        unfinished = items.c.number.in_([task.item for task in taken])
        connection.execute(update(items).where(unfinished).values(body=None))
    if taken or leftover.kind == "tasks":
        return cost
    body, result = (func.coalesce(func.length(each), 0) for each in items.c["body", "result"])
    return take(items, body + result)[1]
