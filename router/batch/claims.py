"""Leases on queued items: claiming, renewing, and taking back those that have lapsed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, select, text, update

from router.batch.controls import Controls, controls_of, lock_queue
from router.batch.records import Api
from router.request import Caller
from router.settings import QueueSettings
from router.store.tables import backlogs, batches, items, queue, tasks

# Strikes against an item. A lapsed lease counts for less, as a restart of the cluster causes one.
LOST_WORKER, LAPSED_LEASE = 3, 1

_WAITING, _LEASED = tasks.c.holder.is_(None), tasks.c.holder.is_not(None)
_STRUCK = text("strikes > 0")  # spelled as in its index, which a parameter would not match
_BURST_SECONDS = 1


@dataclass(frozen=True)
class Ask:
    holder: str
    model: str
    account: str
    count: int
    prefix: int | None  # items with this one come first
    is_neighbour: Callable[[str], bool]  # whether an account's items run on the same workers


@dataclass(frozen=True)
class Task:
    turn: int
    prefix: int
    body: bytes
    api: Api
    caller: Caller


@dataclass(frozen=True)
class Survey:
    controls: Controls
    backlogs: dict[tuple[str, str], int]  # by model and account; leased items too
    lapsed: list[Any]  # each one's turn and holder


def survey(connection: Connection, settings: QueueSettings, now: float) -> Survey:
    controls = controls_of(connection.execute(select(queue)).one(), settings)
    counts = {(row.model, row.account): row.tasks for row in connection.execute(select(backlogs))}
    lapsed = select(tasks.c.turn, tasks.c.holder).where(_LEASED, tasks.c.expires < now)
    return Survey(controls, counts, list(connection.execute(lapsed)) if counts else [])


def claim(connection: Connection, ask: Ask, settings: QueueSettings, now: float) -> list[Task]:
    state = lock_queue(connection)
    controls, count = controls_of(state, settings), ask.count
    full_at, rate = max(state.claims_full_at, now), controls.items_per_second
    if rate:  # a bucket that holds a second's worth, or one item
        count = min(count, int(max(_BURST_SECONDS * rate, 1) - (full_at - now) * rate + 1e-9))
    if controls.paused or count < 1 or not (turns := _choose(connection, ask, count, settings)):
        return []
    chosen = tasks.c.turn.in_(turns)
    lease = {"holder": ask.holder, "expires": now + settings.lease_seconds}
    connection.execute(update(tasks).where(chosen).values(lease))
    if rate:
        connection.execute(update(queue).values(claims_full_at=full_at + len(turns) / rate))
    rows = connection.execute(
        select(
            tasks.c.turn, tasks.c.prefix, items.c.body, *batches.c["api", "key", "first", "status"]
        )
        .join_from(tasks, items, items.c.number == tasks.c.item)
        .join(batches, batches.c.first == tasks.c.batch)
        .where(chosen)
    ).all()
    if begun := {row.first for row in rows if row.status == "queued"}:
        connection.execute(
            update(batches).where(batches.c.first.in_(begun)).values(status="running")
        )
    rows = sorted(rows, key=lambda row: turns.index(row.turn))
    return [Task(r.turn, r.prefix, r.body, r.api, Caller(ask.account, r.key)) for r in rows]


def renew(connection: Connection, holder: str, seconds: float, now: float) -> set[int]:
    """Gives the turns that it still holds."""
    lock_queue(connection)
    own = tasks.c.holder == holder
    connection.execute(update(tasks).where(own).values(expires=now + seconds))
    return set(connection.scalars(select(tasks.c.turn).where(own)))


def _choose(connection: Connection, ask: Ask, count: int, settings: QueueSettings) -> list[int]:
    if (alone := _last_try(connection, ask, settings)) is not None:
        return alone
    waiting = select(tasks.c.turn).where(_WAITING).order_by(tasks.c.turn).limit(count)
    turns: list[int] = []
    if ask.prefix is not None:
        # The prefix covers account and model, so naming those would only mislead the planner.
        alike = waiting.add_columns(tasks.c.account, tasks.c.model).filter_by(prefix=ask.prefix)
        turns += [
            row.turn for row in connection.execute(alike) if row[1:] == (ask.account, ask.model)
        ]
    if len(turns) < count:
        turns += connection.scalars(waiting.filter_by(model=ask.model, account=ask.account))
    return list(dict.fromkeys(turns))[:count]


def _last_try(connection: Connection, ask: Ask, settings: QueueSettings) -> list[int] | None:
    """None unless an item awaits its last try, which it has with no other item beside it.

    A worker's death strikes all that ran there, and only so can the innocent be told apart.
    """
    least = (settings.max_tries - 1) * LOST_WORKER
    struck = select(tasks.c.turn, tasks.c.account).filter_by(model=ask.model)
    rows = connection.execute(struck.where(_STRUCK, tasks.c.strikes >= least))
    if not (doubtful := [row for row in rows if ask.is_neighbour(row.account)]):
        return None
    running = connection.execute(select(tasks.c.model, tasks.c.account).where(_LEASED))
    if any(model == ask.model and ask.is_neighbour(account) for model, account in running):
        return []
    return sorted(row.turn for row in doubtful if row.account == ask.account)[:1]
