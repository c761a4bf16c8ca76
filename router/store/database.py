"""Transactions on SQLite or PostgreSQL. This file hides the differences between the two."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

from sqlalchemy import Column, Connection, Engine, Table, create_engine, exc
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.pool import NullPool, QueuePool

from router.errors import Problem, RequestError
from router.store import sqlite_file

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_THREADS, _POSTGRES_WRITERS = 6, 3
_LOCK_SECONDS, _TIMEOUT_SECONDS = 15, 20
_WARNING_SECONDS = 30  # between warnings in the log
_MALFORMED = "its URL is malformed; a password's special characters must be percent-encoded"
_POOL: dict[str, Any] = {"poolclass": QueuePool, "pool_size": _THREADS, "hide_parameters": True}
_POSTGRES_DEFAULTS = {
    "application_name": "baton",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "tcp_user_timeout": 20_000,
}
# The timeouts release a frozen router's locks. The planner settings force index scans, because
# the queue's size changes faster than its statistics.
_POSTGRES_SESSION = (
    f"SET lock_timeout = '{_LOCK_SECONDS}s'; SET idle_in_transaction_session_timeout = '10s'; "
    "SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; SET jit = off"
)


class Unavailable(RequestError):
    """`reason` is for the operator and not the client, since it may name hosts and files."""

    def __init__(self, reason: str) -> None:
        is_full = re.search("disk is full|No space left", reason)
        state = "has a full disk" if is_full else "is unavailable"
        super().__init__(Problem.NO_DATABASE, f"The cluster's database {state}. Try again later.")
        self.reason = reason


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))


def title_of(location: str) -> str:
    """The location without its user, password or options, which is safe to log."""
    return re.sub(r"(?<=//).*@|\?.*", "", location) if is_postgres(location) else location


class Database:
    """Every failure is raised as `Unavailable`. A write that raised it may still have committed."""

    def __init__(self, location: str) -> None:
        self.location, self.is_postgres = location, is_postgres(location)
        self._engine = (
            _postgres(location)
            if self.is_postgres
            else _sqlite(sqlite_file.connect, location, **_POOL)
        )
        # Writes may wait for a lock, so reads have threads of their own. SQLite has one lock, whose
        # waiters poll for it in no order; a single thread takes this process's writes in turn.
        writers = _POSTGRES_WRITERS if self.is_postgres else 1
        self._writers = ThreadPoolExecutor(writers, "baton-database-write")
        self._readers = ThreadPoolExecutor(_THREADS - writers, "baton-database-read")
        self._warned_at = -float("inf")

    @property
    def title(self) -> str:
        return title_of(self.location)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        try:
            with self._connect() as connection, connection.begin():
                yield connection
        except (exc.DBAPIError, exc.TimeoutError) as error:
            if sqlite_file.lacks_room(getattr(error, "orig", None), self.location):
                raise Unavailable("its disk is full") from None
            cause = str(getattr(error, "orig", error)).strip().splitlines() or [repr(error)]
            raise Unavailable(cause[0].rstrip(".")) from None

    @contextmanager
    def writing(self, *, durable: bool = True) -> Iterator[Connection]:
        """A write that is not `durable` is faster, and is lost only if the machine crashes."""
        with self.reading() as connection:
            if not self.is_postgres:
                level = "FULL" if durable else "NORMAL"
                connection.exec_driver_sql(f"PRAGMA synchronous = {level}")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif not durable:
                connection.exec_driver_sql("SET LOCAL synchronous_commit = off")
            yield connection

    async def read(
        self, job: Callable[..., _Result], *arguments: Any, seconds: float = _TIMEOUT_SECONDS
    ) -> _Result:
        """Calls `job(connection, *arguments)` on a thread, and waits for up to `seconds`."""
        return await self._run(self._readers, self.reading(), job, arguments, seconds)

    async def write(
        self,
        job: Callable[..., _Result],
        *arguments: Any,
        durable: bool = True,
        seconds: float = _TIMEOUT_SECONDS,
    ) -> _Result:
        return await self._run(
            self._writers, self.writing(durable=durable), job, arguments, seconds
        )

    def close(self) -> None:
        for threads in (self._readers, self._writers):
            threads.shutdown(wait=False, cancel_futures=True)
        self._engine.dispose()

    def _connect(self) -> Connection:
        try:
            return self._engine.connect()
        except exc.DBAPIError as error:
            if not sqlite_file.lacks_room(error.orig, self.location):
                raise
        return self._engine_without_room.connect()

    @cached_property
    def _engine_without_room(self) -> Engine:
        options = {"poolclass": NullPool, "hide_parameters": True}
        return _sqlite(sqlite_file.connect_alone, self.location, **options)

    async def _run(
        self,
        threads: ThreadPoolExecutor,
        transaction: Any,
        job: Callable[..., _Result],
        arguments: tuple,
        seconds: float,
    ) -> _Result:
        def work() -> _Result:
            with transaction as connection:
                return job(connection, *arguments)

        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(threads.submit(work))
        except TimeoutError:
            failure = Unavailable(f"it did not answer within {seconds:g} s")
        except Unavailable as error:
            failure = error
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning("The database %s failed: %s.", self.title, failure.reason)
        raise failure


def add_to(connection: Connection, table: Table, rows: Sequence[dict[str, Any]]) -> None:
    """Inserts each row, or adds its numbers to those of the row that has its primary key."""
    dialect: Any = postgresql if connection.dialect.name == "postgresql" else sqlite
    insert = dialect.insert(table)
    sums = {c.name: c + insert.excluded[c.name] for c in table.columns if not c.primary_key}
    upsert = insert.on_conflict_do_update(index_elements=table.primary_key, set_=sums)
    names = table.primary_key.columns.keys()
    # Rows are locked in a fixed order, so that two transactions cannot deadlock.
    connection.execute(upsert, sorted(rows, key=lambda row: [row[name] for name in names]))


def insert_many(connection: Connection, columns: Iterable[Column], rows: Iterable[tuple]) -> None:
    """Bulk-inserts through the driver, which is several times faster and frees the lock sooner."""
    names = [column.name for column in columns]
    target = f"{next(iter(columns)).table.name} ({', '.join(names)})"
    if connection.dialect.name == "sqlite":
        marks = ", ".join("?" * len(names))
        connection.exec_driver_sql(f"INSERT INTO {target} VALUES ({marks})", list(rows))
        return
    driver: Any = connection.connection.driver_connection
    try:
        with driver.cursor() as cursor, cursor.copy(f"COPY {target} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
    except driver.Error as error:
        raise exc.DBAPIError(None, None, error) from None


def _sqlite(connect: Callable[[str, float], Any], path: str, **options: Any) -> Engine:
    return create_engine("sqlite://", creator=partial(connect, path, _LOCK_SECONDS), **options)


def _postgres(url: str) -> Engine:
    import psycopg  # slow to import

    def connect() -> Any:
        try:
            settings: dict[str, Any] = _POSTGRES_DEFAULTS | psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:  # its message may contain the password
            raise Unavailable(_MALFORMED) from None
        if "@" in settings.get("host", "") or "@" in settings.get("dbname", ""):
            raise Unavailable(_MALFORMED)
        connection = psycopg.connect(**settings)
        connection.execute(_POSTGRES_SESSION)
        connection.commit()
        return connection

    return create_engine("postgresql+psycopg://", creator=connect, pool_pre_ping=True, **_POOL)
