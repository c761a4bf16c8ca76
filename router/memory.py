"""A router's memory budget, from which each request reserves what it will hold.

An account may hold at most some multiple of the memory that is still free, as a port of a network
switch does of its shared buffers. So one account alone can use most of the budget, and yet some is
always left for the next.
"""

import asyncio
from collections import Counter
from contextlib import suppress

from router.errors import Problem, RequestError
from router.limits import MAX_BODY_BYTES

# The multiples. Alone, these get three quarters, two thirds, a half and a fifth of the budget.
# Room for gRPC messages of unknown size is mostly unused, so it must not fill an account's share.
INTERACTIVE, UNREAD, BACKGROUND, KEYLESS = 3, 2, 1, 1 / 4
WAIT_SECONDS = 5

_CALL_BYTES = 256 << 10  # a connection's buffers, and a reply
_BODY_COPIES = 5  # the bytes, and their text: one emoji gives a string 4 bytes for each character
_VALUE_BYTES = 128  # a decoded list, object or number
_TOKEN_BYTES = 48  # an `int` in a list, and a part of a block's hash
_LOGPROB_BYTES = 256  # about 75 of JSON, in its slices, in the reply and in the socket's buffer


def body_cost(size: int, values: int = 0) -> int:
    return _CALL_BYTES + _BODY_COPIES * size + _VALUE_BYTES * values


def prompt_cost(tokens: int, attached: int) -> int:
    """`attached` is the bytes of pixels, grammar and compiled schemas."""
    return _TOKEN_BYTES * tokens + attached


def shown_cost(logprobs: int, text: int, tokens: int) -> int:
    """For what a reply shows of its prompts: log-probabilities, bytes of text, and token ids."""
    return _LOGPROB_BYTES * logprobs + _BODY_COPIES * text + _TOKEN_BYTES * tokens


class MemoryBudget:
    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self.max_body = min(MAX_BODY_BYTES, size // 8)
        self._held: Counter[str] = Counter()  # by account
        self._waiting: dict[str, dict[Reservation, tuple[int, asyncio.Event]]] = {}

    def try_resize(self, reservation: "Reservation", size: int) -> bool:
        account, multiple, more = reservation.account, reservation.multiple, size - reservation.size
        if size > multiple * (self.size - size):
            message = (
                f"The request needs {size >> 20} MiB, which is more than one account may use of "
                f"the router's {self.size >> 20} MiB (`router_memory`)."
            )
            raise RequestError(Problem.TOO_LARGE, message, "body")
        if more > 0 and self._held[account] + more > multiple * (self.free - more):
            return False
        reservation.size, self.free = size, self.free - more
        self._held[account] += more
        if not self._held[account]:
            del self._held[account]
        if more < 0:
            self._grant()
        return True

    async def resize(self, reservation: "Reservation", size: int) -> bool:
        """Waits up to `WAIT_SECONDS`. A request that fits at once passes those that wait."""
        if self.try_resize(reservation, size):
            return True
        account, granted = reservation.account, asyncio.Event()
        self._waiting.setdefault(account, {})[reservation] = size, granted
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(WAIT_SECONDS):
                    await granted.wait()
        finally:
            if not granted.is_set():
                self._stop_waiting(reservation)
                self._grant()
        return granted.is_set()

    def _grant(self) -> None:
        """Serves the accounts that hold least first, and each one's requests in order."""
        for account in sorted(self._waiting, key=self._held.__getitem__):
            while waiting := self._waiting.get(account):
                reservation, (size, granted) = next(iter(waiting.items()))
                if not self.try_resize(reservation, size):
                    break
                self._stop_waiting(reservation)
                granted.set()

    def _stop_waiting(self, reservation: "Reservation") -> None:
        waiting = self._waiting[reservation.account]
        del waiting[reservation]
        if not waiting:
            del self._waiting[reservation.account]


class Reservation:
    """Starts empty. Its owner must `release` it."""

    def __init__(self, budget: MemoryBudget, account: str, multiple: float = INTERACTIVE) -> None:
        self.budget, self.account, self.multiple, self.size = budget, account, multiple, 0

    def resize_now(self, size: int) -> None:
        """For memory that is in use already, and so cannot wait. Raises the 429 error."""
        if not self.budget.try_resize(self, size):
            raise _short()

    async def resize(self, size: int) -> None:
        """Raises the 429 error after a brief wait."""
        if not await self.budget.resize(self, size):
            raise _short()

    def release(self) -> None:
        self.resize_now(0)


def _short() -> RequestError:
    message = "The account's requests hold their share of the router's memory. Try again."
    return RequestError(Problem.BUSY, message)
