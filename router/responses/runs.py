"""The runs of unfinished background responses: their leases, and the steps that they store.

A step has new tokens, from which another router can resume, and the events that they caused. Only
the holder of the lease can add one, and clients read only stored events, so none is ever undone.
"""

import uuid
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, insert, select, update

from router.accounts.keys import revoked_among
from router.errors import Problem, RequestError
from router.request import Caller
from router.responses.records import not_found, read_object, status_of, with_fields
from router.responses.space import Turn, save
from router.settings import ResponseSettings
from router.store.tables import response_contents, responses
from router.store.tables import response_runs as runs
from router.store.tables import response_steps as steps

MAX_TRIES = 5  # leases in a row that may expire before the response has made progress
SUSPECT_TRIES = 2  # after this many, it may be what crashes routers
OPENING_STEPS = 2  # that it was queued, and that a worker accepted it
_PAGE_STEPS = 256
# Every open stream runs this many times a second, and building it costs more than running it.
_PAGE = (
    select(responses.c.ended, steps.c.number, steps.c.events, steps.c.frames)
    .outerjoin(
        steps,
        (steps.c.id == bindparam("id"))
        & (steps.c.number >= bindparam("step"))
        & (steps.c.events > bindparam("events")),
    )
    .where(responses.c.id == bindparam("id"))
    .order_by(steps.c.number)
    .limit(_PAGE_STEPS)
)


class Step(NamedTuple):
    number: int
    events: int  # in this step and all before it
    frames: bytes  # server-sent events
    tokens: bytes = b""
    changes: bytes = b""  # to the output, for `partial_output`


class Lane(NamedTuple):
    """Responses that start in order. Each key has its own, as it may be held up by its limits."""

    model: str
    caller: Caller
    is_flex: bool
    is_suspect: bool


class Claim(NamedTuple):
    id: str
    caller: Caller
    holder: str  # new for each claim


class Progress(NamedTuple):
    step: Step
    bill: bytes  # the usage entry to record if the response ends here

    @property
    def has_tokens(self) -> bool:
        return self.step.number >= OPENING_STEPS


class Page(NamedTuple):
    steps: list[Step]
    object: bytes | None  # given after the last step of a response that has ended
    events: int = 0  # with `object`, of all its steps

    @property
    def has_more(self) -> bool:
        return len(self.steps) == _PAGE_STEPS


def submit(
    connection: Connection,
    turn: Turn,
    lane: Lane,
    opening: Step,
    settings: ResponseSettings,
    now: float,
) -> bool:
    """Returns False if it must be called again, as `save` does."""
    if not save(connection, [turn], int(settings.max_size), now):
        return False
    unfinished = select(func.count()).select_from(runs).filter_by(account=turn.account)
    if connection.scalars(unfinished).one() >= settings.max_background:
        message = f"The account has {settings.max_background:,} unfinished background responses."
        raise RequestError(Problem.QUEUE_FULL, message, "background")
    if revoked_among(connection, [key := lane.caller.key]):
        raise RequestError(Problem.NO_KEY, "The API key has been revoked.")
    names = {"id": turn.id, "account": turn.account, "key": key, "model": lane.model}
    state = {"is_flex": lane.is_flex, "created": now, "expires": now, "tries": 0, "steps": 1}
    connection.execute(insert(runs), {**names, **state})
    connection.execute(insert(steps), opening._asdict() | {"id": turn.id})
    return True


def waiting_lanes(connection: Connection, now: float) -> set[Lane]:
    columns = runs.c.model, runs.c.account, runs.c.key, runs.c.is_flex, runs.c.tries
    rows = connection.execute(select(*columns).where(runs.c.expires <= now).distinct())
    return {
        Lane(model, Caller(account, key), is_flex, tries >= SUSPECT_TRIES)
        for model, account, key, is_flex, tries in rows
    }


def claim(
    connection: Connection, lane: Lane, count: int, seconds: float, now: float
) -> list[Claim]:
    """Leases the lane's oldest responses that have no lease, or an expired one."""
    tries = (SUSPECT_TRIES, MAX_TRIES - 1) if lane.is_suspect else (0, SUSPECT_TRIES - 1)
    ids = connection.scalars(
        select(runs.c.id)
        .filter_by(account=lane.caller.account, key=lane.caller.key)
        .filter_by(model=lane.model, is_flex=lane.is_flex)
        .where(runs.c.expires <= now, runs.c.tries.between(*tries))
        .order_by(runs.c.created)
        .limit(count)
        .with_for_update(skip_locked=True)
    ).all()
    holder, own = uuid.uuid4().hex, runs.c.id.in_(ids)
    lease = {"holder": holder, "expires": now + seconds, "tries": runs.c.tries + 1}
    connection.execute(update(runs).where(own).values(lease))
    return [Claim(each, lane.caller, holder) for each in ids]


def advance(
    connection: Connection, claims: dict[Claim, Progress | None], seconds: float, now: float
) -> set[Claim]:
    """Stores steps and renews leases. Returns the claims that still hold. It may be repeated."""
    found = select(runs.c.id, runs.c.holder, runs.c.steps, runs.c.expires).order_by(runs.c.id)
    found = found.where(runs.c.id.in_([each.id for each in claims])).with_for_update()
    rows = {(row.id, row.holder): row for row in connection.execute(found)}
    held = {each: rows[key] for each in claims if (key := (each.id, each.holder)) in rows}
    new = {
        each.id: progress
        for each, row in held.items()
        if (progress := claims[each]) and progress.step.number == row.steps
    }
    if new:
        connection.execute(insert(steps), [p.step._asdict() | {"id": n} for n, p in new.items()])
        counted = update(runs).where(runs.c.id == bindparam("run")).values(tries=1)
        changes = [{"run": n, "steps": p.step.number + 1, "bill": p.bill} for n, p in new.items()]
        connection.execute(counted, changes)
    if due := [row.id for row in held.values() if row.expires < now + seconds * 0.75]:
        connection.execute(update(runs).where(runs.c.id.in_(due)).values(expires=now + seconds))
    return set(held)


def release(connection: Connection, claims: Sequence[Claim], now: float) -> None:
    """Gives the responses back, without using a try."""
    own = (runs.c.id == bindparam("run")) & (runs.c.holder == bindparam("own"))
    free = update(runs).where(own).values(holder=None, expires=now, tries=runs.c.tries - 1)
    ordered = sorted(claims, key=lambda each: each.id)
    connection.execute(free, [{"run": each.id, "own": each.holder} for each in ordered])


def read_run(connection: Connection, response: str) -> tuple[bytes | None, list[bytes]]:
    """Returns the last bill, and the tokens of each step."""
    bill = connection.scalar(select(runs.c.bill).filter_by(id=response))
    own = select(steps.c.tokens).filter_by(id=response).order_by(steps.c.number)
    return bill, list(connection.scalars(own))


def read_job(connection: Connection, response: str) -> bytes | None:
    """Returns None once the response has ended."""
    return connection.scalar(select(response_contents.c.job).filter_by(id=response))


def read_current(connection: Connection, response: str) -> bytes:
    """Until a response ends, its stored object is the one that it was accepted with."""
    has_begun = (connection.scalar(select(runs.c.steps).filter_by(id=response)) or 0) > 1
    stored = read_object(connection, response)
    is_running = has_begun and status_of(stored) == "queued"
    return with_fields(stored, status="in_progress") if is_running else stored


def read_page(connection: Connection, response: str, step: int, events: int, oldest: float) -> Page:
    """Returns steps from `step` on, without those that have only the first `events` events."""
    rows = connection.execute(_PAGE, {"id": response, "step": step, "events": events}).all()
    if not rows or ((ended := rows[0].ended) is not None and ended < oldest):
        raise not_found(response)
    found = [Step(*row[1:]) for row in rows if row.number is not None]
    if found or ended is None:
        return Page(found, None)
    last = select(steps.c.events).filter_by(id=response).order_by(steps.c.number.desc())
    total = connection.scalar(last.limit(1)) or 0
    return Page([], read_object(connection, response), total)
