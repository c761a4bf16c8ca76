"""Reads stored responses, and the conversations that they form."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, Integer, func, literal_column, select

from router.errors import Problem, RequestError
from router.settings import ResponseSettings
from router.store.tables import response_contents as contents
from router.store.tables import responses

NO_ITEMS = b"[]"
DELETED = 0.0  # as `ended`, it makes a response older than any that is kept
GONE = "It may have expired, been deleted, or not been stored."
_DAY = 86_400


class _Status(msgspec.Struct):
    status: str


class Stored(NamedTuple):
    id: str
    is_background: bool
    ended: float | None
    history_size: int  # of all the conversation's items, up to this response's output
    object_size: int
    output_size: int


def oldest_kept(settings: ResponseSettings, now: float) -> float:
    return max(now - settings.retention_days * _DAY, DELETED + 1)


def find_all(
    connection: Connection, account: str, ids: Collection[str], oldest: float
) -> list[Stored]:
    """Leaves out those that have expired or were deleted, even if later turns keep their rows."""
    own = (responses.c[name] for name in Stored._fields[:4])
    sizes = (
        select(func.length(column)).where(contents.c.id == responses.c.id).scalar_subquery()
        for column in (contents.c.object, contents.c.output)
    )
    # Only the ids are in the condition, or a planner may prefer to scan the account's index.
    rows = connection.execute(
        select(responses.c.account, *own, *sizes).where(responses.c.id.in_(ids))
    )
    found = (Stored(*row[1:]) for row in rows if row.account == account)
    return [each for each in found if each.ended is None or each.ended >= oldest]


def find(connection: Connection, account: str, response: str, oldest: float) -> Stored:
    if not (found := find_all(connection, account, [response], oldest)):
        raise not_found(response)
    return found[0]


def not_found(response: str) -> RequestError:
    return RequestError(Problem.NO_RESPONSE, f"There is no response {response[:100]!r}. {GONE}")


def status_of(response: bytes) -> str:
    return msgspec.json.decode(response, type=_Status).status


def with_fields(response: bytes, **fields: Any) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(response, type=dict[str, msgspec.Raw]) | fields)


def read_object(connection: Connection, response: str) -> bytes:
    if not (found := connection.scalar(select(contents.c.object).filter_by(id=response))):
        raise not_found(response)
    return found


def read_outputs(connection: Connection, ids: Collection[str]) -> list[bytes]:
    return list(connection.scalars(select(contents.c.output).where(contents.c.id.in_(ids))))


def read_history(connection: Connection, response: str, has_last_output: bool) -> bytes:
    """Returns the items of the conversation that ends with the response, in one statement.

    Each step is a subquery rather than a join, which PostgreSQL could plan as a scan for each turn.
    """
    last = select(responses.c.id, literal_column("0", Integer).label("age")).filter_by(id=response)
    chain = last.cte("chain", recursive=True)
    previous = select(responses.c.previous).where(responses.c.id == chain.c.id).scalar_subquery()
    chain = chain.union_all(select(previous, chain.c.age + 1).where(chain.c.id.is_not(None)))
    items = (
        select(column).where(contents.c.id == chain.c.id).scalar_subquery()
        for column in (contents.c.input, contents.c.output)
    )
    turns = connection.execute(select(chain.c.age, *items).where(chain.c.id.is_not(None))).all()
    if not turns:
        raise not_found(response)
    arrays = [array for turn in sorted(turns, reverse=True) for array in turn[1:]]
    return joined(arrays if has_last_output else arrays[:-1])


def joined(arrays: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(memoryview(each)[1:-1] for each in arrays if each != NO_ITEMS)
