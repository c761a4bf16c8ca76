"""Accounts' files. An upload is kept in chunks, and an output file is a view of a batch's items."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select, update

from router.batch.controls import lock_queue
from router.batch.leftovers import discard
from router.batch.records import Batch, batch_at
from router.errors import Problem, RequestError
from router.settings import QueueSettings
from router.store.database import add_to
from router.store.tables import batches, chunks, files, stored_bytes

CHUNK_BYTES = 1 << 20
FILE_ID = "^file-[0-9a-f]{32}$"
_AT_ONCE = 100  # files or batches in one transaction


@dataclass(frozen=True)
class File:
    id: str  # ids sort by age
    account: str
    name: str
    purpose: str
    first: int  # the key of its first chunk, or of its batch
    size: int
    created: float
    expires: float | None

    @property
    def is_output(self) -> bool:
        return self.purpose == "batch_output"

    @property
    def chunks(self) -> int:
        return -(-self.size // CHUNK_BYTES)


def check_room(settings: QueueSettings, account: str, connection: Connection, size: int) -> None:
    held = connection.scalar(select(stored_bytes.c.size).filter_by(account=account)) or 0
    if held + size > (most := int(settings.max_stored_size)):
        message = (
            f"An account may store {most:,} bytes of files, and this one has {held:,} already, "
            "apart from its unfinished uploads. Delete some files."
        )
        raise RequestError(Problem.STORAGE_FULL, message, "file")


def add_upload(connection: Connection, file: File, settings: QueueSettings) -> File:
    check_room(settings, file.account, connection, file.size)
    add_to(connection, stored_bytes, [{"account": file.account, "size": file.size}])
    connection.execute(insert(files).values(vars(file)))
    return file


def find_file(connection: Connection, account: str, name: str, now: float) -> File:
    """Another account's file gets the same error as one that does not exist."""
    own = select(files).filter_by(account=account, id=name)
    row = connection.execute(own).first() if re.fullmatch(FILE_ID, name) else None
    if row is None or (row.expires and row.expires <= now):
        raise _missing(name)
    return File(**row._asdict())


def list_files(
    connection: Connection,
    account: str,
    purpose: str | None,
    after: str | None,
    limit: int,
    is_ascending: bool,
    now: float,
) -> list[File]:
    """The file `after` need not exist any more."""
    own = select(files).filter_by(account=account, **{"purpose": purpose} if purpose else {})
    own = own.where(files.c.expires.is_(None) | (files.c.expires > now))
    if after:
        own = own.where(files.c.id > after if is_ascending else files.c.id < after)
    own = own.order_by(files.c.id if is_ascending else files.c.id.desc())
    return [File(**row._asdict()) for row in connection.execute(own.limit(limit))]


def read_chunk(connection: Connection, file: File, index: int) -> bytes:
    data = connection.scalar(select(chunks.c.data).filter_by(number=file.first + index))
    if data is None:
        raise _missing(file.id)
    return data


def batch_of(connection: Connection, file: File) -> Batch:
    if not (batch := batch_at(connection, file.first)):
        raise _missing(file.id)
    return batch


def batches_with_files_due(connection: Connection, account: str) -> list[Batch]:
    """Some of the ended batches whose output files are not listed yet."""
    due = batches.c.has_files_due.is_not(None), batches.c.ended.is_not(None)
    rows = connection.execute(
        select(batches).filter_by(account=account).where(*due).limit(_AT_ONCE)
    )
    return [Batch(**row._asdict()) for row in rows]


def add_outputs(connection: Connection, batch: Batch, outputs: Sequence[File], now: float) -> None:
    lock_queue(connection)
    due = update(batches).filter_by(first=batch.first).where(batches.c.has_files_due.is_not(None))
    if connection.execute(due.values(has_files_due=None)).rowcount and outputs:
        connection.execute(insert(files), [vars(file) for file in outputs])


def delete_file(connection: Connection, account: str, name: str, now: float) -> None:
    lock_queue(connection)
    _remove(connection, find_file(connection, account, name, now))


def expire_files(connection: Connection, now: float) -> int:
    expired = connection.execute(select(files).where(files.c.expires <= now).limit(_AT_ONCE)).all()
    for row in expired:
        _remove(connection, File(**row._asdict()))
    return len(expired)


def _remove(connection: Connection, file: File) -> None:
    """A batch's results go with the last of its output files."""
    connection.execute(delete(files).filter_by(account=file.account, id=file.id))
    if not file.is_output:
        add_to(connection, stored_bytes, [{"account": file.account, "size": -file.size}])
        discard(connection, "file", file.first, file.chunks)
        return
    has_sibling = connection.scalar(select(files.c.id).filter_by(first=file.first))
    if not has_sibling and (batch := batch_at(connection, file.first)):
        discard(connection, "batch", batch.first, batch.total)


def _missing(name: str) -> RequestError:
    return RequestError(Problem.NO_FILE, f"There is no file {name[:80]!r}, or it has expired.")
