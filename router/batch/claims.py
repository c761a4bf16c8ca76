"""Claims tasks, renews and releases their leases, and finds the leases that have expired."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from sqlalchemy import Connection, Select, Text, cast, select, text, update

from router.accounts.keys import revoked_among
from router.batch.controls import Controls, controls_of, lock_queue
from router.batch.formats import Endpoint
from router.batch.records import LANE_SEPARATOR, Api, Batch
from router.batch.submissions import cancel_unfinished
from router.request import Caller
from router.settings import QueueSettings
from router.store.tables import backlogs, batches, items, queue, tasks

# Strikes for each kind of loss. An expired lease counts less, since every restart causes some.
LOST_WORKER, EXPIRED_LEASE = 3, 1

_WAITING, _LEASED = tasks.c.holder.is_(None), tasks.c.holder.is_not(None)
_HAS_STRIKES = text("strikes > 0")  # a literal, since a bound parameter misses the partial index
_BURST_SECONDS = 1


@dataclass(frozen=True)
class Claim:
    holder: str
    model: str
    account: str
    count: int
    prefix: int | None  # tasks with this prefix hash are claimed first
    shares_workers: Callable[[str], bool]  # whether an account's items run on the same workers
    max_bytes: float = math.inf  # of all bodies, if there are several
    max_first_bytes: float = math.inf


@dataclass(frozen=True)
class Task:
    id: int  # the `turn` column, which is also the order in which tasks run
    prefix: int
    body: bytes
    api: Api
    caller: Caller
    endpoint: Endpoint | None


@dataclass(frozen=True)
class Snapshot:
    controls: Controls
    backlogs: dict[tuple[str, str], int]  # task counts by lane, including leased tasks
    expired: list[Any]  # the id and holder of each task whose lease has expired


def snapshot(connection: Connection, settings: QueueSettings, now: float) -> Snapshot:
    controls = controls_of(connection.execute(select(queue)).one(), settings)
    counts = {(row.model, row.account): row.tasks for row in connection.execute(select(backlogs))}
    expired = select(tasks.c.turn, tasks.c.holder).where(_LEASED, tasks.c.expires < now)
    return Snapshot(controls, counts, list(connection.execute(expired)) if counts else [])


def claim(connection: Connection, spec: Claim, settings: QueueSettings, now: float) -> list[Task]:
    state = lock_queue(connection)
    controls, count = controls_of(state, settings), spec.count
    full_at, rate = max(state.claims_full_at, now), controls.items_per_second
    if rate:  # a token bucket whose burst is one second's items, and at least one
        count = min(count, int(max(_BURST_SECONDS * rate, 1) - (full_at - now) * rate + 1e-9))
    if controls.paused or count < 1:
        return []
    if not (ids := _that_fit(_choose(connection, spec, count, settings), spec)):
        return []
    chosen = tasks.c.turn.in_(ids)
    lease = {"holder": spec.holder, "expires": now + settings.lease_seconds}
    connection.execute(update(tasks).where(chosen).values(lease))
    if rate:
        connection.execute(update(queue).values(claims_full_at=full_at + len(ids) / rate))
    rows = connection.execute(
        select(tasks.c.turn, tasks.c.prefix, items.c.body)
        .add_columns(*batches.c["api", "endpoint", "key", "first", "status"])
        .join_from(tasks, items, items.c.number == tasks.c.item)
        .join(batches, batches.c.first == tasks.c.batch)
        .where(chosen)
    ).all()
    if revoked := revoked_among(connection, (row.key for row in rows)):
        doomed = batches.c.first.in_({row.first for row in rows if row.key in revoked})
        for row in connection.execute(select(batches).where(doomed)).all():
            cancel_unfinished(connection, Batch(**row._asdict()), None, now)
        rows = [row for row in rows if row.key not in revoked]
    if begun := {row.first for row in rows if row.status == "queued"}:
        connection.execute(
            update(batches).where(batches.c.first.in_(begun)).values(status="running")
        )
    rows = sorted(rows, key=lambda row: ids.index(row.turn))
    return [
        Task(row.turn, row.prefix, row.body, row.api, Caller(spec.account, row.key), row.endpoint)
        for row in rows
    ]


def renew(connection: Connection, holder: str, seconds: float, now: float) -> set[int]:
    """Returns the ids of the tasks that `holder` still holds."""
    lock_queue(connection)
    connection.execute(update(tasks).filter_by(holder=holder).values(expires=now + seconds))
    return held_by(connection, holder)


def release(connection: Connection, holder: str, now: float) -> None:
    """Requeues all of a router's tasks, with no strike."""
    lock_queue(connection)
    connection.execute(update(tasks).filter_by(holder=holder).values(holder=None, expires=None))


def held_by(connection: Connection, holder: str) -> set[int]:
    return set(connection.scalars(select(tasks.c.turn).filter_by(holder=holder)))


def _that_fit(sizes: dict[int, int], spec: Claim) -> list[int]:
    totals = list(accumulate(sizes.values()))
    if not totals or totals[0] > spec.max_first_bytes:
        return []
    return list(sizes)[: max(sum(total <= spec.max_bytes for total in totals), 1)]


def _choose(
    connection: Connection, spec: Claim, count: int, settings: QueueSettings
) -> dict[int, int]:
    """Returns the size of each task by its id, in the order in which they should run."""
    if (alone := _last_try(connection, spec, settings)) is not None:
        return alone
    waiting = select(tasks.c.turn, tasks.c.size).where(_WAITING).order_by(tasks.c.turn).limit(count)
    rows: list[Any] = []
    if spec.prefix is not None:
        # The prefix hash covers the lane. Filtering on that in SQL would mislead the query planner.
        alike = waiting.add_columns(tasks.c.account, tasks.c.model).filter_by(prefix=spec.prefix)
        rows += [row for row in connection.execute(alike) if row[2:] == (spec.account, spec.model)]
    if len(rows) < count:
        own = waiting.filter_by(account=spec.account)
        oldest = [*connection.execute(own.filter_by(model=spec.model))]
        rows += sorted(oldest + _of_staged_batches(connection, spec, own, count))
    return dict(list({row.turn: row.size for row in rows}.items())[:count])


def _of_staged_batches(
    connection: Connection, spec: Claim, waiting: Select, count: int
) -> list[Any]:
    """The oldest waiting tasks in the lanes that staged batches have to themselves."""
    lane = batches.c.model + LANE_SEPARATOR + cast(batches.c.first, Text)
    head = waiting.with_only_columns(tasks.c.turn).where(tasks.c.model == lane).limit(1)
    lanes = (
        select(lane)
        .where(batches.c.account == spec.account, batches.c.model == spec.model)
        .where(batches.c.endpoint.is_not(None), batches.c.ended.is_(None))
        .where(head.scalar_subquery().is_not(None))
        .order_by(batches.c.first)
    )
    rows: list[Any] = []
    for name in connection.scalars(lanes.limit(count)).all():
        if len(rows) < count:
            rows += connection.execute(waiting.filter_by(model=name))
    return rows


def _last_try(
    connection: Connection, spec: Claim, settings: QueueSettings
) -> dict[int, int] | None:
    """Isolates a task on its last try. Returns what to claim, or None if there is no such task.

    A crash strikes every task on the worker, so only running alone shows which task caused it.
    """
    least = (settings.max_tries - 1) * LOST_WORKER

    def on_these_workers(*conditions: Any) -> list[Any]:
        found = select(*tasks.c["turn", "size", "model", "account"]).where(*conditions)
        rows = connection.execute(found)
        own = (row for row in rows if row.model.partition(LANE_SEPARATOR)[0] == spec.model)
        return [row for row in own if spec.shares_workers(row.account)]

    if not (suspects := on_these_workers(_HAS_STRIKES, tasks.c.strikes >= least)):
        return None
    if on_these_workers(_LEASED):
        return {}
    return dict(sorted((row.turn, row.size) for row in suspects if row.account == spec.account)[:1])
