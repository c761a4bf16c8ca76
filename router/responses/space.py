"""Adds and removes responses, within each account's bound.

A response that later turns continue is only hidden when it expires or is deleted. Its row goes once
theirs have, so a conversation is removed from its end, and none is ever left with a gap.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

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

    @property
    def size(self) -> int:
        return ROW_BYTES + sum(map(len, (self.input, self.output, self.object, self.job or b"")))

    def standing_alone(self) -> "Turn":
        """For a first turn, or one whose previous response was deleted while it ran."""
        return replace(self, previous=None, input=joined([self.earlier, self.input]))


def add_size(connection: Connection, account: str, size: int) -> None:
    """Also locks the account's responses, until the transaction ends."""
    add_to(connection, response_totals, [{"account": account, "size": size}])


def check_size(turn: Turn, max_size: int) -> None:
    """Refuses a conversation that cannot fit, before others make way for it."""
    if len(turn.earlier) + turn.size > max_size:
        raise _no_room(Problem.TOO_LARGE, max_size)


def save(connection: Connection, turns: Sequence[Turn], max_size: int, now: float) -> bool:
    """Takes one account's turns. Returns False if it only made some room, and must be repeated."""
    add_size(connection, account := turns[0].account, 0)
    known = select(responses.c.id, responses.c.history_size)
    named = [turn.previous for turn in turns if turn.previous]
    found = connection.execute(known.where(responses.c.id.in_(named))) if named else ()
    histories = {row.id: row.history_size for row in found}
    turns = [turn if turn.previous in histories else turn.standing_alone() for turn in turns]
    size = sum(turn.size for turn in turns)
    if not _make_room(connection, account, list(histories), max_size - size, max_size):
        return False
    rows = [
        {"id": turn.id, "account": account, "previous": turn.previous, "children": 0}
        | {"is_background": bool(turn.job), "ended": None if turn.job else now, "size": turn.size}
        | {"history_size": histories.get(turn.previous, 0) + len(turn.input) + len(turn.output)}
        for turn in turns
    ]
    connection.execute(insert(responses), rows)
    names = response_contents.columns.keys()
    connection.execute(
        insert(response_contents), [{n: getattr(t, n) for n in names} for t in turns]
    )
    _add_children(connection, Counter(turn.previous for turn in turns if turn.previous))
    add_size(connection, account, size)
    return True


def expired_account(connection: Connection, oldest: float) -> str | None:
    found = select(responses.c.account).where(responses.c.children == 0, responses.c.ended < oldest)
    return connection.scalar(found.order_by(responses.c.ended).limit(1))


def expire(connection: Connection, account: str, oldest: float) -> None:
    add_size(connection, account, 0)
    _remove_oldest(connection, account, responses.c.ended < oldest, math.inf)


def _make_room(
    connection: Connection, account: str, spared: list[str], most: int, max_size: int
) -> bool:
    """Removes the conversations that have been idle longest, until the account holds `most`."""
    held = connection.scalars(select(response_totals.c.size).filter_by(account=account)).one()
    if held <= most:
        return True
    may_go = responses.c.ended.is_not(None) & responses.c.id.not_in(spared)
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
