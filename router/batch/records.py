"""Reads batches and their results. Nothing here takes the queue's lock."""

import re
from dataclasses import dataclass
from operator import add
from typing import Literal, NamedTuple, TypeAlias

from sqlalchemy import Connection, func, select

from router.errors import Problem, RequestError
from router.request import Usage
from router.store.tables import batches, items

Api: TypeAlias = Literal["http", "grpc"]
Status: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]

_PAGE_RESULTS, _PAGE_BYTES = 256, 1 << 20  # a larger result is a page of its own
_PAGE_COPIES = 3  # as it is read, as it is encoded, and in the connection's buffer
DEFAULT_LIST, MAX_LIST = 100, 1000
_ID = re.compile(r"[0-9a-f-]{36}")


@dataclass(frozen=True)
class Batch:
    first: int  # the number of its first item, and its primary key
    id: str
    account: str
    model: str
    key: str
    api: Api
    status: Status
    total: int
    created: float
    succeeded: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    ended: float | None = None
    idempotency: bytes | None = None
    contents: bytes | None = None

    @property
    def usage(self) -> Usage:
        return Usage(
            self.input_tokens, self.cached_tokens, self.output_tokens, self.reasoning_tokens
        )

    @property
    def cancelled(self) -> int:
        return self.total - self.succeeded - self.failed if self.ended else 0


class Result(NamedTuple):
    position: int
    reference: bytes | None
    error_code: int | None
    data: bytes  # in the form of the batch's API, or the error's message


class Page(NamedTuple):
    positions: range
    size: int  # in bytes


def oldest_batches(connection: Connection) -> dict[tuple[str, str], float]:
    """For each model and account, when its oldest unfinished batch was submitted."""
    lane = batches.c.model, batches.c.account
    oldest = select(*lane, func.min(batches.c.created)).where(batches.c.ended.is_(None))
    rows = connection.execute(oldest.group_by(*lane))
    return {(model, account): created for model, account, created in rows}


def batch_at(connection: Connection, first: int) -> Batch | None:
    row = connection.execute(select(batches).filter_by(first=first)).first()
    return Batch(**row._asdict()) if row else None


def find_batch(connection: Connection, account: str | None, batch: str) -> Batch:
    """Another account's batch gets the same error as one that does not exist. None is any."""
    name, row = batch.lower(), None
    if _ID.fullmatch(name):
        row = connection.execute(select(batches).where(batches.c.id == name)).first()
    if row is None or account not in (None, row.account):
        message = f"There is no batch {batch[:80]!r}, or its results have expired."
        raise RequestError(Problem.NO_BATCH, message, "request_id")
    return Batch(**row._asdict())


def list_batches(
    connection: Connection, account: str | None, before: str | None, limit: int
) -> list[Batch]:
    """Returns the newest batches first. With no account, those of all."""
    own = select(batches) if account is None else select(batches).filter_by(account=account)
    if before:
        own = own.where(batches.c.first < find_batch(connection, account, before).first)
    rows = connection.execute(own.order_by(batches.c.first.desc()).limit(limit))
    return [Batch(**row._asdict()) for row in rows]


def result_pages(connection: Connection, batch: Batch) -> list[Page]:
    """Divides an ended batch's results into pages, without reading them."""
    lengths = (func.coalesce(func.length(column), 0) for column in items.c["reference", "result"])
    own = items.c.number.between(batch.first, batch.first + batch.total - 1)
    sizes = connection.scalars(select(add(*lengths)).where(own).order_by(items.c.number))
    pages, start, total = [], 0, 0
    for position, size in enumerate(sizes):
        if position - start == _PAGE_RESULTS or (total and total + size > _PAGE_BYTES):
            pages.append(Page(range(start, position), total))
            start, total = position, 0
        total += size
    return [*pages, Page(range(start, batch.total), total)]


def reading_cost(pages: list[Page]) -> int:
    """The bytes that a reply holds while its client is slow to read it."""
    return _PAGE_COPIES * max(page.size for page in pages)


def read_results(connection: Connection, batch: Batch, positions: range) -> list[Result]:
    start, end = positions.start, positions.stop
    rows = connection.execute(
        select(items.c.reference, items.c.error_code, items.c.result)
        .where(items.c.number.between(batch.first + start, batch.first + end - 1))
        .order_by(items.c.number)
    ).all()
    if len(rows) < end - start:
        raise RequestError(Problem.NO_BATCH, f"The results of {batch.id} have expired.")
    cancelled = Problem.CANCELLED.number, b"The batch was cancelled before this request ended."
    return [
        Result(position, reference, *(cancelled if result is None else (code, result)))
        for position, (reference, code, result) in enumerate(rows, start)
    ]
