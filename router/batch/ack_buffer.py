"""Holds a router's acks until they are written, within a bound on their results' bytes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from router.batch.acks import Ack, Nack, settle
from router.batch.fairness import MAX_CLAIM, Shares
from router.batch.queue import Queue
from router.store.database import Unavailable

RESULT_BYTES = 128 << 20  # the last result that gets in may exceed this
_WRITE_ACKS, _WRITE_BYTES = 256, 8 << 20  # in one write, which has one ack at least
_GATHER_SECONDS = _RETRY_SECONDS = 0.5


class AckBuffer:
    def __init__(self, queue: Queue, expects_more: Callable[[], bool]) -> None:
        self._queue, self._expects_more = queue, expects_more
        self.pending: dict[int, tuple[Ack | Nack, str]] = {}  # by task id, each with its account
        self.bytes = Shares(RESULT_BYTES)
        self._added, self._freed = asyncio.Event(), asyncio.Event()
        self._writing, self._has_urgent = asyncio.Lock(), False

    def has_result(self, task_id: int) -> bool:
        return task_id in self.pending and isinstance(self.pending[task_id][0], Ack)

    def has_room(self, account: str) -> bool:
        return len(self.pending) < _WRITE_ACKS and self.bytes.room(account) > 0

    def add(self, ack: Ack | Nack, account: str = "", *, is_urgent: bool = False) -> None:
        """An urgent ack waits for no others, since a budget counts only what is written."""
        self._has_urgent |= is_urgent
        if not self.has_result(ack.task_id):
            self.pending[ack.task_id] = ack, account
            self.bytes.add(account, _size(ack))
            self._added.set()

    @asynccontextmanager
    async def room_for(self, account: str, size: int) -> AsyncIterator[None]:
        """Waits until the account may add a result, and holds `size` bytes while that is made."""
        while self.bytes.room(account) <= 0:
            self._freed.clear()
            await self._freed.wait()
        self.bytes.add(account, size)
        try:
            yield
        finally:
            self._free(account, size)

    async def run(self) -> None:
        while await self._added.wait():
            await self._gather()
            await self._write_some()
            if not self._expects_more():  # a task on its last try may be waiting to run alone
                self._queue.changed.set()

    async def flush(self) -> None:
        """Goes on trying while the database is down."""
        while self.pending:
            await self._write_some()

    async def _gather(self) -> None:
        """Batches acks, since a write has a high fixed cost and may use the workers' cores."""
        until = time.monotonic() + _GATHER_SECONDS
        while self._expects_more() and not self._is_due() and time.monotonic() < until:
            self._added.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._added.wait(), until - time.monotonic())
        self._added.set()

    def _is_due(self) -> bool:
        return (
            self._has_urgent or len(self.pending) >= MAX_CLAIM or self.bytes.total >= _WRITE_BYTES
        )

    async def _write_some(self) -> None:
        async with self._writing:
            try:
                if acks := self._next_write():
                    await self._queue.write(settle, acks, self._queue.settings)
            except Unavailable:
                await asyncio.sleep(_RETRY_SECONDS)
                return
            for ack in acks:
                if self.pending[ack.task_id][0] is ack:
                    self._free(self.pending.pop(ack.task_id)[1], _size(ack))
            if not self.pending:
                self._has_urgent = False
                self._added.clear()

    def _next_write(self) -> list[Ack | Nack]:
        """The oldest ack, and the others that fit. So a small result passes large ones."""
        acks: list[Ack | Nack] = []
        room = _WRITE_BYTES
        for ack, _ in self.pending.values():
            if not acks:
                acks.append(ack)
            elif _size(ack) <= room and len(acks) < _WRITE_ACKS:
                acks.append(ack)
                room -= _size(ack)
        return acks

    def _free(self, account: str, size: int) -> None:
        self.bytes.add(account, -size)
        self._freed.set()


def _size(ack: Ack | Nack) -> int:
    return len(ack.result) if isinstance(ack, Ack) and isinstance(ack.result, bytes) else 0
