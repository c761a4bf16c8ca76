"""Writes a file or a batch in many short transactions, of which the last makes it visible."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias, TypeVar

from sqlalchemy import Column, Connection, delete, func, insert, select, update

from router.batch.controls import lock_queue, take_numbers
from router.batch.leftovers import DISCARDED, Kind
from router.batch.queue import Queue
from router.batch.submissions import check_key
from router.request import Caller
from router.store.database import Unavailable, insert_many
from router.store.tables import leftovers

_Result = TypeVar("_Result")
# Raises an error if the account has no room for this many more bytes.
CheckRoom: TypeAlias = Callable[[Connection, int], None]

_IDLE_SECONDS = 600  # the slowest upload that is allowed writes several times as often


class Staging:
    """Owns the keys from `first` on."""

    def __init__(self, queue: Queue, caller: Caller, kind: Kind, check_room: CheckRoom) -> None:
        self.queue, self.caller, self._kind, self._check_room = queue, caller, kind, check_room
        self.first = self.size = self._writes = 0

    @asynccontextmanager
    async def holding(self, keys: int) -> AsyncIterator[None]:
        """What is not committed within the block is deleted."""
        self.first = await self._run(self._begin, keys)
        try:
            yield
        except BaseException:
            with suppress(Unavailable):  # it is due after a while anyway
                await self._run(self.abandon)
            raise

    async def write(self, columns: Iterable[Column], rows: list[tuple], size: int = 0) -> None:
        """`size` counts towards the account's quota."""
        await self._run(self._write, columns, rows, size)
        self.size, self._writes = self.size + size, self._writes + 1

    async def commit(self, job: Callable[[Connection, float], _Result]) -> _Result:
        """Runs `job` in the last transaction, which also flushes the earlier ones to disk."""

        def last(connection: Connection, now: float) -> _Result:
            lock_queue(connection)
            check_key(connection, self.caller)
            self._change(connection, delete(leftovers))
            return job(connection, now)

        return await self.queue.write(last, account=self.caller.account)

    def abandon(self, connection: Connection, now: float) -> None:
        connection.execute(update(leftovers).filter_by(first=self.first).values(due=DISCARDED))

    async def _run(self, job: Callable[..., _Result], *arguments: Any) -> _Result:
        return await self.queue.write(job, *arguments, durable=False, account=self.caller.account)

    def _begin(self, connection: Connection, keys: int, now: float) -> int:
        first = take_numbers(connection, keys)
        counts = {"first": first, "last": first + keys - 1, "size": 0, "writes": 0}
        owner = {"kind": self._kind, "account": self.caller.account}
        connection.execute(insert(leftovers).values(due=now + _IDLE_SECONDS, **owner, **counts))
        return first

    def _write(
        self,
        connection: Connection,
        columns: Iterable[Column],
        rows: list[tuple],
        size: int,
        now: float,
    ) -> None:
        grown = {"due": now + _IDLE_SECONDS, "size": self.size + size, "writes": self._writes + 1}
        self._change(connection, update(leftovers).values(grown))
        if size:
            own = select(func.sum(leftovers.c.size)).where(leftovers.c.due > now)
            staged = connection.scalar(own.filter_by(account=self.caller.account, kind=self._kind))
            self._check_room(connection, int(staged or 0))
        if rows:
            insert_many(connection, columns, rows)

    def _change(self, connection: Connection, statement: Any) -> None:
        """Counts the writes, since a database that crashes loses those that were not flushed."""
        intact = statement.filter_by(first=self.first, writes=self._writes)
        if not connection.execute(intact.where(leftovers.c.due > DISCARDED)).rowcount:
            raise Unavailable("a part of an upload was lost")
