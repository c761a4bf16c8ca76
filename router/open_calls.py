"""The HTTP requests and gRPC calls that a router is serving, so that any of them can be stopped."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Container
from contextlib import asynccontextmanager, suppress

from router.dispatch.dispatcher import Dispatcher
from router.errors import Problem, RequestError, stopping
from router.memory import MemoryBudget, Reservation
from router.pacing import Pacer
from router.request import Caller
from router.telemetry.record import Record

# For each account. An upload that stalls costs little memory, but holds a connection.
MAX_UPLOADS = 1024
_LAST_WRITE_SECONDS = 1.5  # for a stopped reply to send its error


class OpenCall:
    def __init__(self, calls: "OpenCalls", record: Record, caller: Caller) -> None:
        self.caller, self.memory = caller, Reservation(calls.budget, caller.account)
        self.error: RequestError | None = None
        self.scope, self.is_revocable = asyncio.timeout(None), True
        self._calls, self._record, self.pacer = calls, record, calls.pacer
        self.dispatcher = calls.dispatcher
        self.on_stop: Callable[[RequestError], None] | None = None  # if it has several generations

    def stop(self, error: RequestError) -> None:
        """A generation ends with the error, which its API then formats. Other work is cancelled."""
        if self.error:
            return
        self.error, state = error, self._record.state
        if self.on_stop:
            self.on_stop(error)
        elif state:
            self.dispatcher.fail(state, error)
        self._cancel_after(_LAST_WRITE_SECONDS if state else 0)

    def abandon(self) -> None:
        """Cancels the work of a call whose client has left."""
        self._cancel_after(0)

    @asynccontextmanager
    async def uploading(self) -> AsyncIterator[None]:
        uploads, account = self._calls.uploads, self.caller.account
        if uploads[account] >= MAX_UPLOADS:
            message = f"The account has {MAX_UPLOADS:,} unfinished uploads. Try again."
            raise RequestError(Problem.BUSY, message)
        uploads[account] += 1
        try:
            yield
        finally:
            uploads[account] -= 1

    def _cancel_after(self, seconds: float) -> None:
        if not self.scope.expired():
            self.scope.reschedule(asyncio.get_running_loop().time() + seconds)


class OpenCalls:
    def __init__(self, budget: MemoryBudget, dispatcher: Dispatcher) -> None:
        self.budget, self.dispatcher = budget, dispatcher
        self.uploads: Counter[str] = Counter()  # by account
        self.pacer, self.is_draining = Pacer(), False
        self._open: set[OpenCall] = set()
        self._none_open = asyncio.Event()

    @asynccontextmanager
    async def open(
        self, record: Record, caller: Caller, *, has_body: bool = True
    ) -> AsyncIterator[OpenCall]:
        """Raises the error that stopped the call. An abandoned call just ends.

        A call that has no body starts no work, so it is served even during a drain.
        """
        if self.is_draining and has_body:
            raise stopping()
        call = OpenCall(self, record, caller)
        if has_body:
            self.pacer.see(caller.account)
        try:
            async with call.scope:
                self._open.add(call)
                self._none_open.clear()
                await self.pacer.admit(caller.account)
                yield call
        except TimeoutError:
            if not call.scope.expired():
                raise
            if call.error:
                raise call.error from None
        finally:
            self._open.discard(call)
            call.memory.release()
            if not self._open:
                self._none_open.set()

    def revoke(self, keys: Container[str]) -> None:
        for call in self._open:
            if call.caller.key in keys and call.is_revocable:
                call.stop(RequestError(Problem.NO_KEY, "The API key has been revoked."))

    async def drain(self, seconds: float) -> None:
        """Refuses new calls, and stops those that are still open after `seconds`."""
        self.is_draining = True
        await self._await_none(seconds)
        for call in self._open:
            call.stop(stopping())
        await self._await_none(2 * _LAST_WRITE_SECONDS)

    async def _await_none(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if self._open:
                    await self._none_open.wait()
