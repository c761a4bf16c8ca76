"""Ends background responses. One transaction removes the run and bills it, so that happens once."""

from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Row, delete, func, insert, select, update

from router.accounts.usage import Entry, record
from router.errors import Problem, RequestError
from router.responses.partial_output import assemble
from router.responses.records import DELETED, NO_ITEMS, find, read_object, with_fields
from router.responses.runs import MAX_TRIES, Claim, Step
from router.responses.space import ROW_BYTES, add_size, expire
from router.store.tables import keys, responses
from router.store.tables import response_contents as contents
from router.store.tables import response_runs as runs
from router.store.tables import response_steps as steps

_UNCLAIMED_SECONDS = 86_400
_LOST_CAUSES = 20  # in one transaction
_ERROR_CODES = {Problem.INVALID: "invalid_prompt", Problem.OVER_BUDGET: "rate_limit_exceeded"}


class Ending(NamedTuple):
    step: Step
    object: bytes
    output: bytes
    entry: Entry


def failure_of(error: RequestError) -> dict[str, str]:
    """The `error` of a response object, whose codes are not those of an error reply."""
    return {"code": _ERROR_CODES.get(error.problem, "server_error"), "message": error.message}


def finish(connection: Connection, claim: Claim, ending: Ending, now: float) -> None:
    if run := _lock(connection, claim.caller.account, claim.id, claim.holder):
        connection.execute(insert(steps), ending.step._asdict() | {"id": run.id})
        _end(connection, run, ending.object, ending.output, now)
        record(connection, [replace(ending.entry, time=now)])


def fail(connection: Connection, claim: Claim, error: RequestError, now: float) -> None:
    if run := _lock(connection, claim.caller.account, claim.id, claim.holder):
        _stop(connection, run, error, now)


def cancel(connection: Connection, account: str, response: str, oldest: float, now: float) -> None:
    """The router that runs it finds its lease gone. A response that has ended stays as it is."""
    run = _lock(connection, account, response)
    find(connection, account, response, oldest)
    if run:
        _stop(connection, run, None, now)


def remove(connection: Connection, account: str, response: str, oldest: float, now: float) -> None:
    cancel(connection, account, response, oldest, now)
    connection.execute(update(responses).filter_by(id=response).values(ended=DELETED))
    expire(connection, account, DELETED + 1)


def lost_cause(connection: Connection, now: float) -> str | None:
    """Returns an account that has responses for `give_up`."""
    return connection.scalar(select(runs.c.account).where(_is_lost(now)).limit(1))


def give_up(connection: Connection, account: str, now: float) -> None:
    """Ends some responses whose key is revoked, that crash routers, or that no router takes."""
    add_size(connection, account, 0)
    found = select(runs, _is_revoked().label("is_revoked")).filter_by(account=account)
    found = found.where(_is_lost(now)).order_by(runs.c.created).limit(_LOST_CAUSES)
    for run in connection.execute(found.with_for_update(of=runs, skip_locked=True)).all():
        message = f"No router could start {run.model} for a day."
        if run.tries >= MAX_TRIES:
            message = f"{run.tries} routers were lost while serving it, which may be the cause."
        error = None if run.is_revoked else RequestError(Problem.FAILED, message)
        _stop(connection, run, error, now)


def _is_revoked() -> Any:
    return select(keys.c.id).where(keys.c.id == runs.c.key, keys.c.revoked.is_not(None)).exists()


def _is_lost(now: float) -> Any:
    has_crashed = (runs.c.expires <= now) & (runs.c.tries >= MAX_TRIES)
    return has_crashed | (runs.c.expires < now - _UNCLAIMED_SECONDS) | _is_revoked()


def _lock(
    connection: Connection, account: str, response: str, holder: str | None = None
) -> Row | None:
    add_size(connection, account, 0)
    run = connection.execute(select(runs).filter_by(id=response).with_for_update()).first()
    return run if run and run.account == account and holder in (None, run.holder) else None


def _stop(connection: Connection, run: Row, error: RequestError | None, now: float) -> None:
    """Ends a response at its last stored step. Without `error`, it is cancelled."""
    fields = {"status": "failed", "error": failure_of(error)} if error else {"status": "cancelled"}
    own = select(steps.c.changes).filter_by(id=run.id).order_by(steps.c.number)
    output = assemble(connection.scalars(own))
    response = with_fields(read_object(connection, run.id), output=msgspec.Raw(output), **fields)
    _end(connection, run, response, NO_ITEMS if error else output, now)
    if run.bill:  # a worker has accepted it
        entry = msgspec.json.decode(run.bill, type=Entry)
        is_free = error and (error.problem.status >= 500 or error.problem is Problem.OVER_BUDGET)
        price = None if is_free else entry.price
        outcome: Any = "failed" if error else "aborted"
        record(connection, [replace(entry, time=now, outcome=outcome, price=price)])


def _end(connection: Connection, run: Row, response: bytes, output: bytes, now: float) -> None:
    connection.execute(delete(runs).filter_by(id=run.id))
    changes = {"object": response, "output": output, "job": None}
    connection.execute(update(contents).filter_by(id=run.id).values(changes))
    step_size = sum(map(func.length, steps.c["tokens", "changes", "frames"]))
    of_steps, of_input, before = (
        int(connection.scalars(query.filter_by(id=run.id)).one())
        for query in (
            select(func.sum(step_size)).select_from(steps),
            select(func.length(contents.c.input)).select_from(contents),
            select(responses.c.size),
        )
    )
    size = ROW_BYTES + of_steps + of_input + len(response) + len(output)
    history = responses.c.history_size + len(output)
    ended = update(responses).filter_by(id=run.id)
    connection.execute(ended.values(ended=now, size=size, history_size=history))
    add_size(connection, run.account, size - before)
