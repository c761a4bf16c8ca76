"""Adds and removes responses, within each account's bound.

A response that later turns continue is only hidden when it expires or is deleted. Its row goes once
theirs have, so a conversation is removed from its end, and none is ever left with a gap.
"""

import math
from collections import Counter
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, bindparam, delete, insert, select, update

from router.errors import Problem, RequestError
from router.responses.records import NO_ITEMS, joined
from router.store.database import add_to
from router.store.tables import response_contents, response_steps, response_totals, responses

ROW_BYTES = 512  # what a response counts for besides its contents
# In one transaction, except that a response is removed whole.
_ROUNDS, _ROWS, _BYTES = 10, 100, 8 << 20


@dataclass(kw_only=True)
class Turn:
    id: str
    account: str
    previous: str | None = None
    earlier: bytes = NO_ITEMS  # what `previous` stood for when the request was read
    input: bytes = NO_ITEMS
    output: bytes = NO_ITEMS
    object: bytes = b""  # the response object, as the client gets it
    job: bytes | None = None  # what a router needs to run a background response


def add_size(connection: Connection, account: str, size: int) -> None:
    """Also locks the account's responses, until the transaction ends."""
    add_to(connection, response_totals, [{"account": account, "size": size}])


def save(connection: Connection, turn: Turn, max_size: int, now: float) -> bool:
    """Returns False if it has only made some room, and must be called again."""
    add_size(connection, turn.account, 0)
    known = select(responses.c.history_size).filter_by(id=turn.previous)
    earlier = connection.scalar(known) if turn.previous else None
    # The previous response may have been deleted while this one ran.
    previous = None if earlier is None else turn.previous
    items = turn.input if previous else joined([turn.earlier, turn.input])
    history = len(items) + len(turn.output)
    size = ROW_BYTES + history + len(turn.object) + len(turn.job or b"")
    if (earlier or 0) + size > max_size:
        raise _no_room(Problem.TOO_LARGE, max_size)
    if not _make_room(connection, turn.account, previous, max_size - size, max_size):
        return False
    names = {"id": turn.id, "account": turn.account, "previous": previous}
    state = {"children": 0, "is_background": bool(turn.job), "ended": None if turn.job else now}
    sizes = {"size": size, "history_size": (earlier or 0) + history}
    connection.execute(insert(responses), {**names, **state, **sizes})
    contents = {"object": turn.object, "output": turn.output, "job": turn.job, "input": items}
    connection.execute(insert(response_contents), {"id": turn.id} | contents)
    _add_children(connection, {previous: 1} if previous else {})
    add_size(connection, turn.account, size)
    return True


def expired_account(connection: Connection, oldest: float) -> str | None:
    found = select(responses.c.account).where(responses.c.children == 0, responses.c.ended < oldest)
    return connection.scalar(found.order_by(responses.c.ended).limit(1))


def expire(connection: Connection, account: str, oldest: float) -> None:
    add_size(connection, account, 0)
    _remove_oldest(connection, account, responses.c.ended < oldest, math.inf)


def _make_room(
    connection: Connection, account: str, spared: str | None, most: int, max_size: int
) -> bool:
    """Removes the conversations that have been idle longest, until the account holds `most`."""
    held = connection.scalars(select(response_totals.c.size).filter_by(account=account)).one()
    if held <= most:
        return True
    may_go = responses.c.ended.is_not(None) & (responses.c.id != (spared or ""))
    if not (freed := _remove_oldest(connection, account, may_go, held - most)):
        raise _no_room(Problem.QUEUE_FULL, max_size)
    return held - freed <= most


def _remove_oldest(
    connection: Connection, account: str, condition: ColumnElement[bool], wanted: float
) -> int:
    """Returns the bytes freed. Each round removes last turns, and so uncovers those before them."""
    last_turns = (
        select(responses.c.id, responses.c.previous, responses.c.size)
        .filter_by(account=account, children=0)
        .where(condition)
        .order_by(responses.c.ended)
        .limit(_ROWS)
    )
    freed, wanted = 0, min(wanted, _BYTES)
    for _ in range(_ROUNDS):
        doomed = []
        for row in connection.execute(last_turns).all() if freed < wanted else ():
            if freed < wanted:
                doomed.append(row)
                freed += row.size
        if not doomed:
            break
        for table in (responses, response_contents, response_steps):
            connection.execute(delete(table).where(table.c.id.in_([row.id for row in doomed])))
        lost = Counter(row.previous for row in doomed if row.previous)
        _add_children(connection, {parent: -count for parent, count in lost.items()})
    add_size(connection, account, -freed)
    return freed


def _add_children(connection: Connection, counts: dict[str, int]) -> None:
    if counts:
        parents = update(responses).where(responses.c.id == bindparam("parent"))
        connection.execute(
            parents.values(children=responses.c.children + bindparam("count")),
            [{"parent": parent, "count": count} for parent, count in counts.items()],
        )


def _no_room(problem: Problem, max_size: int) -> RequestError:
    message = (
        "The response cannot be stored: its conversation and the unfinished background responses "
        f"fill the {max_size:,} bytes that an account may keep (`responses.max_size`)."
    )
    return RequestError(problem, message, "store")
