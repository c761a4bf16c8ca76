"""The threads that run jobs, and the timer that moves the turn between them."""

import asyncio
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from router.errors import busy
from router.thread_pool.checkpoints import checkpoint, current
from router.thread_pool.turns import ACCOUNTS, TICK, Job, Turns

_Result = TypeVar("_Result")

_CAPACITY = 1024  # for each account; a job counts as one, and one more for each 256 KiB of input
# After each system call, the event loop waits this long for the GIL if a job has it. A request
# makes dozens of such calls, so Python's default of 5 ms would multiply its latency.
_SWITCH_SECONDS = 0.0002
_FEW_CORES = 4  # with no more, even a helper of low priority delays the processes that wake


class _Stopped(BaseException):
    """Unwinds a job. It is no `Exception`, so that a job does not take it for bad input."""


class _Task(Job):
    def __init__(self, pool: "ThreadPool", call: Callable[[], Any], account: str, size: int):
        super().__init__(account, size)
        self.pool, self.call = pool, call
        self.outcome: Future[Any] = Future()
        self.resumed = threading.Event()
        self.is_cancelled = False
        self.must_yield = False  # the one flag that a checkpoint usually reads

    def give_way(self) -> None:
        with self.pool._changing():
            if self.is_overdue and not self.pool._turns.lengthen(self):
                raise _Stopped
            self.is_paused = True
            self.resumed.clear()
        self.resumed.wait()
        if self.is_cancelled:
            raise _Stopped


@contextmanager
def waiting_for_helper() -> Iterator[str]:
    """Makes the calling job a long one that needs no turn. Yields its account."""
    if not isinstance(task := current.job, _Task):
        yield ""
        return
    with task.pool._changing():
        if not task.pool._turns.lengthen(task):
            raise _Stopped
        task.is_in_helper = True
    try:
        yield task.account
    finally:
        with task.pool._changing():
            task.is_in_helper = False


class ThreadPool:
    def __init__(self, threads: int) -> None:
        """An account may use `threads` threads: half for long jobs, and at least one of each."""
        each = max(1, threads // 2)
        self._turns: Turns[_Task] = Turns(
            each, has_spare_cores=len(os.sched_getaffinity(0)) > _FEW_CORES
        )
        self._threads = ThreadPoolExecutor(2 * each * ACCOUNTS, "baton-offload")
        self._lock = threading.Lock()
        self._backlogs: Counter[str] = Counter()
        self._timer: asyncio.TimerHandle | None = None
        self.goes_after: ThreadPool | None = None
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))

    async def run(
        self, job: Callable[[], _Result], account: str, size: int = 0, *, may_refuse: bool = True
    ) -> _Result:
        """Raises the 429 error if the account has too much waiting already.

        If it is cancelled, it stops the job at its next checkpoint, and waits for that.
        """
        weight = 1 + (size >> 18)
        if may_refuse and self._backlogs[account] + weight > _CAPACITY:
            raise busy()
        self._backlogs[account] += weight
        task = _Task(self, job, account, size)
        ended = asyncio.wrap_future(task.outcome)
        try:
            with self._changing():
                self._turns.add(task)
            self._timer = self._timer or asyncio.get_running_loop().call_later(TICK, self._tick)
            result, error = await asyncio.shield(ended)
            if error:
                raise error
            return result
        except asyncio.CancelledError:
            self._cancel(task)
            await asyncio.shield(ended)
            raise
        finally:
            # An error's traceback has this frame. A cycle would keep the request until the next GC.
            task = ended = error = None  # type: ignore[assignment]
            self._backlogs -= Counter({account: weight})
            if self._timer and not self._backlogs:
                self._timer.cancel()
                self._timer = None

    def _tick(self) -> None:
        with self._changing():
            self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)

    def _cancel(self, task: _Task) -> None:
        with self._changing():
            task.is_cancelled = True
            if not (task in self._turns.started or task.outcome.done()):
                self._turns.remove(task)
                task.outcome.set_result((None, None))

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Any thread may change the jobs, so that the next one need not wait for the event loop."""
        with self._lock:
            self._turns.advance(time.monotonic())
            yield
            senior = self.goes_after
            for task in self._turns.plan(senior._turns.served_at if senior else float("-inf")):
                self._threads.submit(self._work, [task])
            for task in self._turns.started:
                task.must_yield = task.is_cancelled or task.is_overdue or not task.may_run
                if task.is_paused and (task.may_run or task.is_cancelled):
                    task.is_paused = False
                    task.resumed.set()

    def _work(self, handed: list[_Task]) -> None:
        """An error's traceback has this frame and its callers, which must not keep the task."""
        task = current.job = handed.pop()
        outcome: tuple[Any, BaseException | None] | None = None
        try:
            checkpoint()
            outcome = task.call(), None
        except _Stopped:
            pass
        except BaseException as error:
            outcome = None, error
        with self._changing():
            self._turns.remove(task)
            if outcome or task.is_cancelled:
                task.outcome.set_result(outcome or (None, None))
            else:  # it proved long, and waits for room without a thread or its memory
                task.is_long, task.used = True, 0
                self._turns.add(task)
        current.job = None
        del task, outcome


@dataclass(frozen=True)
class ThreadPools:
    """Separate pools, so that interactive requests never queue behind batch items."""

    interactive: ThreadPool
    background: ThreadPool

    def __post_init__(self) -> None:
        self.background.goes_after = self.interactive
