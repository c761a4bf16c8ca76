"""What SIGTERM, Ctrl-C and SIGHUP do to `baton serve`: the first drains, and the second hurries."""

import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

# `timeout` and other wrappers signal both the process and its group, which is one request to stop.
_ECHO_SECONDS = 0.1


class _Hurry(BaseException):
    pass


class StopSignals:
    """Until `draining` begins, the first signal raises SystemExit. After it, signals do nothing."""

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self._first: float | None = None
        self._is_stopping = self._is_draining = self.is_hurried = False
        for number in numbers:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._handle)

    @contextmanager
    def draining(self) -> Iterator[None]:
        """A second signal leaves the block."""
        with suppress(_Hurry):
            self._is_stopping = self._is_draining = True
            try:
                yield
            finally:
                self._is_draining = False

    def _handle(self, number: int, frame: object) -> None:
        if self._first is None:
            self._first = time.monotonic()
            if not self._is_stopping:
                raise SystemExit(0)
        # A closing terminal and its shell each send a SIGHUP.
        elif number != signal.SIGHUP and time.monotonic() - self._first > _ECHO_SECONDS:
            self.is_hurried = True
            if self._is_draining:
                self._is_draining = False
                raise _Hurry
