"""Ends leases. An ack stores an item's result and usage, and a nack requeues the item."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from sqlalchemy import Connection, bindparam, delete, select, update

from router.accounts.keys import revoked_among
from router.accounts.usage import Entry, record
from router.batch.claims import EXPIRED_LEASE, LOST_WORKER
from router.batch.controls import lock_queue
from router.batch.records import Batch
from router.batch.submissions import add_to_backlog, cancel_unfinished, save_batch
from router.errors import Problem, RequestError
from router.request import Usage
from router.settings import Settings
from router.store.tables import batches, items, tasks


@dataclass(frozen=True)
class Ack:
    task_id: int
    result: bytes | RequestError
    entry: Entry | None = None  # None if the item never reached a worker


@dataclass(frozen=True)
class Nack:
    task_id: int
    holder: str
    strikes: int = 0


def settle(
    connection: Connection, acks: Sequence[Ack | Nack], settings: Settings, now: float
) -> None:
    """An item's first result deletes its task, so a duplicate is neither stored nor billed."""
    lock_queue(connection)
    found = select(tasks).where(tasks.c.turn.in_([ack.task_id for ack in acks]))
    live = {row.turn: row for row in connection.execute(found)}
    ended: dict[int, list[tuple[Any, Ack]]] = defaultdict(list)
    for ack in sorted(acks, key=lambda ack: isinstance(ack, Nack)):
        if not (task := live.pop(ack.task_id, None)):
            continue
        final = ack if isinstance(ack, Ack) else _retry(connection, task, ack, settings, now)
        if final:
            ended[task.batch].append((task, final))
    rows = connection.execute(select(batches).where(batches.c.first.in_(ended))).all()
    revoked = revoked_among(connection, (row.key for row in rows))
    entries: list[Entry] = []
    for batch in (Batch(**row._asdict()) for row in rows):
        if batch.ended:  # a staged batch's tasks outlive it for a while
            continue
        if batch.key in revoked:
            cancel_unfinished(connection, batch, settings.webhooks, now)
        else:
            _finish(connection, batch, ended[batch.first], settings, now)
            entries += [final.entry for _, final in ended[batch.first] if final.entry]
    if entries:
        record(connection, entries)  # in one call, so that usage rows lock in a fixed order


def _retry(
    connection: Connection, task: Any, nack: Nack, settings: Settings, now: float
) -> Ack | None:
    """Requeues the task, or returns its failure if it has used all its tries."""
    was_renewed = nack.strikes == EXPIRED_LEASE and task.holder and task.expires >= now
    if task.holder != nack.holder or was_renewed:
        return None
    strikes, tries = task.strikes + nack.strikes, settings.queue.max_tries
    if strikes >= tries * LOST_WORKER:
        message = f"The request was given up: its worker or router was lost on all {tries} tries."
        return Ack(task.turn, RequestError(Problem.FAILED, message))
    waiting = {"holder": None, "expires": None, "strikes": strikes}
    connection.execute(update(tasks).filter_by(turn=task.turn).values(waiting))
    return None


def _finish(
    connection: Connection,
    batch: Batch,
    pairs: list[tuple[Any, Ack]],
    settings: Settings,
    now: float,
) -> None:
    connection.execute(delete(tasks).where(tasks.c.turn.in_([task.turn for task, _ in pairs])))
    results = [{"item": task.item, "body": None} | _columns(final.result) for task, final in pairs]
    connection.execute(update(items).where(items.c.number == bindparam("item")), results)
    add_to_backlog(connection, batch, -len(pairs), -sum(task.size for task, _ in pairs))
    succeeded = sum(isinstance(final.result, bytes) for _, final in pairs)
    used: Usage = sum((final.entry.usage for _, final in pairs if final.entry), batch.usage)
    batch = replace(
        batch,
        succeeded=batch.succeeded + succeeded,
        failed=batch.failed + len(pairs) - succeeded,
        input_tokens=used.prompt_tokens,
        cached_tokens=used.cached_tokens,
        output_tokens=used.completion_tokens,
        reasoning_tokens=used.reasoning_tokens,
    )
    if batch.succeeded + batch.failed == batch.total:
        batch = replace(batch, status="succeeded" if batch.succeeded else "failed", ended=now)
    save_batch(connection, batch, settings.webhooks)


def _columns(result: bytes | RequestError) -> dict[str, Any]:
    if isinstance(result, bytes):
        return {"result": result, "error_code": None, "error": None}
    field = result.field and result.field.encode(errors="replace").decode()
    return {
        "result": result.message.encode(errors="replace"),
        "error_code": result.problem.number,
        "error": msgspec.json.encode([result.problem.code, field]),
    }
