"""Runs C calls that have no checkpoints in helper processes, which can be killed.

A helper has its own GIL, so it can run at a low priority. A thread could not: while it waited for
a core with the GIL held, the event loop would wait too.
"""

import atexit
import copyreg
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil

from router.errors import RequestError
from router.thread_pool.checkpoints import checkpoint, current
from router.thread_pool.pool import waiting_for_helper
from router.thread_pool.turns import TICK

_Result = TypeVar("_Result")

# Small and large jobs have separate allowances, so that a schema never waits for a huge image.
# Each is for all jobs of a router, and for those of one account.
_SMALL_BYTES = 256 << 20
MAX_BYTES = 1024 << 20
_SMALL_ALLOWANCE, _LARGE_ALLOWANCE = (640 << 20, 384 << 20), (MAX_BYTES, 768 << 20)
_NICENESS = 10  # a tenth of a core that a worker also wants
_MAX_IDLE = 4
_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(4 << 20),  # so that glibc returns an image's memory at once
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # so that getting it again takes few page faults
    "OPENBLAS_NUM_THREADS": "1",
    "RUST_BACKTRACE": "0",
}


class OverLimit(Exception):
    """The call took more memory or CPU time than it was given, or crashed its helper."""

    def __init__(self, *, is_time: bool) -> None:
        self.is_time = is_time


class _KilledError(Exception):
    """By an operator, or by the kernel for memory. That is no fault of the request."""


@dataclass(eq=False)
class _Reservation:
    account: str
    size: int


_held: list[_Reservation] = []
_waiting: list[_Reservation] = []
_released = threading.Condition()
_idle: list["_Helper"] = []


@contextmanager
def reserved(size: int) -> Iterator[None]:
    """Waits until the job may use `size` bytes. Calls to helpers go inside it."""
    with waiting_for_helper() as account:
        own = _Reservation(account, min(size, MAX_BYTES))
        with _released:
            _waiting.append(own)
        try:
            while not _try_to_hold(own):
                checkpoint()
            yield
        finally:
            with _released:
                (_held if own in _held else _waiting).remove(own)
                _released.notify_all()


def _try_to_hold(own: _Reservation) -> bool:
    with _released:
        if next(filter(_fits, _waiting), None) is own:
            _waiting.remove(own)
            _held.append(own)
            return True
        _released.wait(TICK)
        return False


def _fits(wanted: _Reservation) -> bool:
    is_small = wanted.size <= _SMALL_BYTES
    for_router, for_account = _SMALL_ALLOWANCE if is_small else _LARGE_ALLOWANCE
    alike = [each for each in _held if (each.size <= _SMALL_BYTES) == is_small]
    of_account = sum(each.size for each in alike if each.account == wanted.account)
    if of_account and of_account + wanted.size > for_account:
        return False
    return sum(each.size for each in alike) + wanted.size <= for_router


def call_in_helper(call: Callable[[], _Result], memory: int, seconds: float) -> _Result:
    """Raises `OverLimit`, or what `call` raises. `call` and its result must be picklable."""
    with suppress(_KilledError):
        return _call_once(call, memory, seconds)
    return _call_once(call, memory, seconds)


def _call_once(call: Callable[[], _Result], memory: int, seconds: float) -> _Result:
    checkpoint()
    helper = _take()
    try:
        result, error = helper.call(pickle.dumps((call, memory, seconds)))
    except (EOFError, ConnectionError):
        if (status := helper.wait()) in (-signal.SIGKILL, -signal.SIGTERM):
            raise _KilledError("Something killed a helper process.") from None
        raise OverLimit(is_time=status == -signal.SIGPROF) from None
    except BaseException:
        helper.kill()
        raise
    _idle.append(helper)
    _kill_idle(keep=_MAX_IDLE)
    if error:
        try:
            raise error
        finally:
            del error  # its traceback has this frame
    return result


def _take() -> "_Helper":
    with suppress(IndexError):
        while (helper := _idle.pop()).has_ended():
            helper.kill()
        return helper
    return _Helper()


@atexit.register
def _kill_idle(keep: int = 0) -> None:
    with suppress(IndexError):
        while len(_idle) > keep:
            _idle.pop(0).kill()


class _Helper:
    def __init__(self) -> None:
        self._pipe, other = Pipe()
        self._is_ready = False
        with other:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=other.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS
        os.setpriority(os.PRIO_PROCESS, self._process.pid, niceness)

    def call(self, message: bytes) -> Any:
        if not self._is_ready:
            try:
                self._is_ready = self._receive()
            except EOFError:  # which is no fault of the request
                raise RuntimeError("A helper process could not start.") from None
        self._pipe.send_bytes(message)
        del message
        return self._receive()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        self._process.kill()
        self.wait()

    def wait(self) -> int:
        self._pipe.close()
        return self._process.wait()

    def _receive(self) -> Any:
        while not self._pipe.poll(TICK):
            if (job := current.job) and job.must_yield:
                self._process.send_signal(signal.SIGSTOP)
                job.give_way()
                self._process.send_signal(signal.SIGCONT)
        return self._pipe.recv()


def _serve() -> None:
    """A helper's main loop. It ends with the router, since that closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a router that drains still needs its helpers
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    copyreg.pickle(RequestError, lambda e: (RequestError, (e.problem, e.message, e.field)))
    pipe = Connection(sys.stdin.fileno())
    with suppress(EOFError, ConnectionError):
        pipe.send(True)
        while True:
            pipe.send(_limited(*pipe.recv()))


def _limited(call: Callable[[], Any], memory: int, seconds: float) -> tuple[Any, Exception | None]:
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(ValueError):  # the system's own limit is lower
        most = psutil.Process().memory_info().data + memory
        resource.setrlimit(resource.RLIMIT_DATA, (most, before[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)  # whose signal ends the process
    try:
        return call(), None
    except MemoryError:
        os._exit(1)
    except Exception as error:
        error.add_note(traceback.format_exc())  # a traceback cannot be pickled
        return None, error.with_traceback(None)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, before)


if __name__ == "__main__":
    _serve()
