"""Lets accounts take turns at the database, so that one's flood delays another by a single job."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from router.store.database import Unavailable

_Result = TypeVar("_Result")

_WAIT_SECONDS = 20
# SQLite's waiters poll for its lock, up to 0.1 s apart. A rest lets in those of other processes.
_LONG_SECONDS, _REST_SECONDS = 0.1, 0.15


class Turns:
    """Runs `slots` jobs at a time, in order of arrival. An account has one in line at most."""

    def __init__(self, slots: int) -> None:
        self._slots = asyncio.Semaphore(slots)
        self._accounts: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(
        self,
        account: str,
        job: Callable[[], Coroutine[Any, Any, _Result]],
        *,
        rests: bool = False,
    ) -> _Result:
        """With `rests`, a long job is followed by a pause in its account's jobs."""
        own = self._accounts.setdefault(account, asyncio.Lock())
        await self._take(own)
        began, task = time.monotonic(), asyncio.create_task(job())

        def give_back(_: object) -> None:
            self._slots.release()
            if rests and time.monotonic() - began > _LONG_SECONDS:
                task.get_loop().call_later(_REST_SECONDS, own.release)
            else:
                own.release()
            if not task.cancelled():
                task.exception()  # or asyncio would log it, if the caller has left

        # A transaction goes on after its caller has left, so its turn must last as long.
        task.add_done_callback(give_back)
        return await asyncio.shield(task)

    async def _take(self, own: asyncio.Lock) -> None:
        try:
            with ExitStack() as undo:
                async with asyncio.timeout(_WAIT_SECONDS):
                    await own.acquire()
                    undo.callback(own.release)
                    await self._slots.acquire()
                    undo.pop_all()
        except TimeoutError:
            raise Unavailable("the queue's earlier transactions have not ended") from None
