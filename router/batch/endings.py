"""How a lease ends: with the item's one result and its bill, or with another try."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, bindparam, delete, select, update

from router.accounts.usage import Entry, record
from router.batch.claims import LAPSED_LEASE, LOST_WORKER
from router.batch.controls import lock_queue
from router.batch.records import Batch
from router.batch.submissions import count_backlog, save_batch
from router.errors import Problem, RequestError
from router.request import Usage
from router.settings import Settings
from router.store.tables import batches, items, tasks


@dataclass(frozen=True)
class Done:
    turn: int
    result: bytes | RequestError
    entry: Entry | None = None  # None if it never reached a worker


@dataclass(frozen=True)
class GivenBack:
    turn: int
    holder: str
    strikes: int = 0


def end_leases(
    connection: Connection, endings: Sequence[Done | GivenBack], settings: Settings, now: float
) -> None:
    """An item's first result deletes its task, so any later one is neither kept nor billed."""
    lock_queue(connection)
    found = select(tasks).where(tasks.c.turn.in_([ending.turn for ending in endings]))
    live = {row.turn: row for row in connection.execute(found)}
    ended = defaultdict(list)
    for ending in sorted(endings, key=lambda ending: isinstance(ending, GivenBack)):
        if not (task := live.pop(ending.turn, None)):
            continue
        done = (
            ending if isinstance(ending, Done) else _retry(connection, task, ending, settings, now)
        )
        if done:
            ended[task.batch].append((task, done))
    for first, pairs in ended.items():
        row = connection.execute(select(batches).filter_by(first=first)).one()
        _finish(connection, Batch(**row._asdict()), pairs, settings, now)
    if entries := [done.entry for pairs in ended.values() for _, done in pairs if done.entry]:
        record(connection, entries)  # once, as it locks rows in an order that must hold throughout


def _retry(
    connection: Connection, task: Any, back: GivenBack, settings: Settings, now: float
) -> Done | None:
    """Queues the task again, unless it has had all its tries."""
    was_renewed = back.strikes == LAPSED_LEASE and task.holder and task.expires >= now
    if task.holder != back.holder or was_renewed:
        return None
    strikes, tries = task.strikes + back.strikes, settings.queue.max_tries
    if strikes >= tries * LOST_WORKER:
        message = f"The request was given up: its worker or router was lost on all {tries} tries."
        return Done(task.turn, RequestError(Problem.FAILED, message))
    waiting = {"holder": None, "expires": None, "strikes": strikes}
    connection.execute(update(tasks).filter_by(turn=task.turn).values(waiting))
    return None


def _finish(
    connection: Connection,
    batch: Batch,
    pairs: list[tuple[Any, Done]],
    settings: Settings,
    now: float,
) -> None:
    connection.execute(delete(tasks).where(tasks.c.turn.in_([task.turn for task, _ in pairs])))
    results = [{"item": task.item, "body": None} | _columns(done.result) for task, done in pairs]
    connection.execute(update(items).where(items.c.number == bindparam("item")), results)
    count_backlog(connection, batch, -len(pairs), -sum(task.size for task, _ in pairs))
    good = sum(isinstance(done.result, bytes) for _, done in pairs)
    used: Usage = sum((done.entry.usage for _, done in pairs if done.entry), batch.usage)
    batch = replace(
        batch,
        succeeded=batch.succeeded + good,
        failed=batch.failed + len(pairs) - good,
        input_tokens=used.prompt_tokens,
        cached_tokens=used.cached_tokens,
        output_tokens=used.completion_tokens,
        reasoning_tokens=used.reasoning_tokens,
    )
    if batch.succeeded + batch.failed == batch.total:
        batch = replace(batch, status="succeeded" if batch.succeeded else "failed", ended=now)
    save_batch(connection, batch, settings)


def _columns(result: bytes | RequestError) -> dict[str, Any]:
    if isinstance(result, bytes):
        return {"result": result, "error_code": None}
    return {"result": result.message.encode(errors="replace"), "error_code": result.problem.number}
