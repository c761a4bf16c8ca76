"""Reads batches and their results. Nothing here takes the queue's lock."""

import re
import secrets
from dataclasses import dataclass
from operator import add
from typing import Literal, NamedTuple, TypeAlias

import msgspec
from sqlalchemy import Connection, case, func, select

from router.batch.formats import Endpoint, StagedApi
from router.errors import Problem, RequestError
from router.request import Usage
from router.store.tables import batches, items

Api: TypeAlias = Literal["http", "grpc", StagedApi]
Status: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]

_PAGE_RESULTS, _PAGE_BYTES = 256, 1 << 20  # a larger result is a page of its own
_PAGE_COPIES = 3  # as it is read, as it is encoded, and in the connection's buffer
_DAY = 86_400
DEFAULT_LIST, MAX_LIST = 100, 1000
LANE_SEPARATOR = "\n"
_ID = re.compile(r"[0-9a-f-]{36}|(msg)?batch_[0-9a-f]{32}")
_PROBLEMS = {problem.code: problem for problem in Problem}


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
    endpoint: Endpoint | None = None  # None unless it was staged
    details: bytes | None = None
    has_files_due: bool | None = None

    @property
    def usage(self) -> Usage:
        return Usage(
            self.input_tokens, self.cached_tokens, self.output_tokens, self.reasoning_tokens
        )

    @property
    def cancelled(self) -> int:
        return self.total - self.succeeded - self.failed if self.ended else 0

    def window_end(self, now: float) -> float:
        """For APIs that report an expiry. A batch gets another day whenever it needs one."""
        days = max((self.ended or now) - self.created, 0) // _DAY + 1
        return self.created + days * _DAY


class Result(NamedTuple):
    position: int
    reference: bytes | None
    error_code: int | None
    data: bytes  # in the form of the batch's API, or the error's message
    error: bytes | None = None

    @property
    def is_cancelled(self) -> bool:
        return self.error_code == Problem.CANCELLED.number

    def failure(self) -> RequestError:
        """Routers of release 0d9b204 store no `error` when they give an item up."""
        code, field = msgspec.json.decode(self.error) if self.error else (Problem.FAILED.code, None)
        return RequestError(_PROBLEMS[code], self.data.decode(), field)


class Page(NamedTuple):
    positions: range
    size: int  # in bytes


def sortable_id(prefix: str, time: float, unique: str = "") -> str:
    """Such ids sort by age, so one can mark a place in a list even after it has been deleted."""
    return f"{prefix}{round(time * 1e6):014x}{unique or secrets.token_hex(9)}"


def own_lane(model: str, first: int) -> str:
    """What a staged batch's tasks have in place of their model."""
    return f"{model}{LANE_SEPARATOR}{first}"


def oldest_batches(connection: Connection) -> dict[tuple[str, str], float]:
    """For each model and account, when its oldest unfinished batch was submitted."""
    lane = batches.c.model, batches.c.account
    oldest = select(*lane, func.min(batches.c.created)).where(batches.c.ended.is_(None))
    rows = connection.execute(oldest.group_by(*lane))
    return {(model, account): created for model, account, created in rows}


def batch_at(connection: Connection, first: int) -> Batch | None:
    row = connection.execute(select(batches).filter_by(first=first)).first()
    return Batch(**row._asdict()) if row else None


def find_batch(
    connection: Connection, account: str | None, batch: str, api: Api | None = None
) -> Batch:
    """Another account's batch gets the same error as one that does not exist. None is any."""
    name, row = batch.lower(), None
    if _ID.fullmatch(name):
        row = connection.execute(select(batches).where(batches.c.id == name)).first()
    if row is None or account not in (None, row.account) or api not in (None, row.api):
        message = f"There is no batch {batch[:80]!r}, or its results have expired."
        raise RequestError(Problem.NO_BATCH, message, "batch_id" if api else "request_id")
    return Batch(**row._asdict())


def is_repeat(connection: Connection, account: str, idempotency: bytes | None) -> bool:
    same = select(batches.c.id).filter_by(account=account, idempotency=idempotency)
    return bool(idempotency and connection.scalar(same))


def list_batches(
    connection: Connection, account: str | None, before: str | None, limit: int
) -> list[Batch]:
    """Returns the newest batches first. With no account, those of all."""
    own = select(batches) if account is None else select(batches).filter_by(account=account)
    if before:
        own = own.where(batches.c.first < find_batch(connection, account, before).first)
    rows = connection.execute(own.order_by(batches.c.first.desc()).limit(limit))
    return [Batch(**row._asdict()) for row in rows]


def list_staged(
    connection: Connection,
    account: str,
    api: StagedApi,
    start: str | None,
    limit: int,
    is_ascending: bool = False,
) -> list[Batch]:
    """Returns the batches that follow the id `start`, by default from newer to older."""
    own = select(batches).filter_by(account=account, api=api).where(batches.c.endpoint.is_not(None))
    if start:
        own = own.where(batches.c.id > start if is_ascending else batches.c.id < start)
    own = own.order_by(batches.c.id if is_ascending else batches.c.id.desc())
    return [Batch(**row._asdict()) for row in connection.execute(own.limit(limit))]


def succeeded_bytes(connection: Connection, batch: Batch) -> int:
    """The size of the results and references of the items that succeeded, without reading them."""
    size = func.sum(func.length(items.c.reference) + func.length(items.c.result))
    own = items.c.number.between(batch.first, batch.first + batch.total - 1)
    return connection.scalar(select(size).where(own, items.c.error_code.is_(None))) or 0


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


def read_results(
    connection: Connection, batch: Batch, positions: range, needs_replies: bool = True
) -> list[Result]:
    """Unless it `needs_replies`, an item that succeeded has no `data`."""
    start, end = positions.start, positions.stop
    has_reply = items.c.error_code.is_(None) & (func.length(items.c.result) > 0)
    data = items.c.result if needs_replies else case((has_reply, b""), else_=items.c.result)
    rows = connection.execute(
        select(items.c.reference, items.c.error_code, data, items.c.error)
        .where(items.c.number.between(batch.first + start, batch.first + end - 1))
        .order_by(items.c.number)
    ).all()
    if len(rows) < end - start:
        raise RequestError(Problem.NO_BATCH, f"The results of {batch.id} have expired.")
    cancelled = Problem.CANCELLED.number, b"The batch was cancelled before this request ended."
    return [
        Result(position, reference, *(cancelled if result is None else (code, result, error)))
        for position, (reference, code, result, error) in enumerate(rows, start)
    ]
