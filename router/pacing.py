"""Spaces out an account's calls and very large bodies while other accounts are using the router.

All calls share one event loop, which serves them in order of arrival. Copying and decoding a body
hold the GIL for about a millisecond a megabyte, and cannot be paused.
"""

import asyncio
import math
import time

from cachetools import TTLCache

from router.errors import Problem, RequestError, TooManyCalls

# The first `FREE_BYTES` of each body are not counted, and the rest are rate-limited.
FREE_BYTES, BYTES_PER_SECOND = 16 << 20, 8 << 20
BRACKET_BYTES, COMMA_BYTES = 400, 20  # a container, or a value, decodes as slowly as this much text
CALLS_PER_SECOND, BURST_CALLS = 400, 32
_ACTIVE_SECONDS, _WAIT_SECONDS = 300, 5
_REFUSAL_SECONDS = 1  # so that a client that retries at once cannot keep the router busy


class Pacer:
    def __init__(self) -> None:
        self._last_account, self._seen_at = "", -math.inf  # of the latest request
        self._shared_at = -math.inf  # when any other account last sent one
        self._free_at: dict[str, float] = {}  # when each account may send its next large body
        self._call_at: TTLCache[str, float] = TTLCache(math.inf, 2 * _WAIT_SECONDS)  # or next call

    def see(self, account: str) -> None:
        if account != self._last_account:
            self._last_account, self._shared_at = account, self._seen_at
        self._seen_at = time.monotonic()

    async def admit(self, account: str) -> None:
        """Waits for the account's turn to start a call, or raises the 429 error."""
        now = time.monotonic()
        if not self._has_neighbours(account, now):
            return
        start = max(self._call_at.get(account, -math.inf), now - BURST_CALLS / CALLS_PER_SECOND)
        if start > now + _WAIT_SECONDS:
            await asyncio.sleep(_REFUSAL_SECONDS)
            raise TooManyCalls
        self._call_at[account] = start + 1 / CALLS_PER_SECOND
        if start > now:
            await asyncio.sleep(start - now)

    async def wait(self, account: str, size: int = 0) -> None:
        """Waits until the account's earlier bodies are paid for, or raises the 429 error."""
        if (seconds := self._free_at.get(account, 0) - time.monotonic()) > _WAIT_SECONDS:
            await asyncio.sleep(_REFUSAL_SECONDS)
            message = "The account's very large request bodies come too fast. Try again."
            raise RequestError(Problem.BUSY, message, retry_after=math.ceil(seconds))
        self.charge(account, size)
        if seconds > 0:
            await asyncio.sleep(seconds)

    async def wait_with(self, account: str, size: int) -> None:
        """For a body that has been read already, and so is charged even if it is refused."""
        try:
            await self.wait(account, size)
        except RequestError:
            self.charge(account, size)
            raise

    def charge(self, account: str, size: int) -> None:
        now = time.monotonic()
        if size > FREE_BYTES and self._has_neighbours(account, now):
            start = max(self._free_at.get(account, 0), now)
            self._free_at[account] = start + (size - FREE_BYTES) / BYTES_PER_SECOND

    def _has_neighbours(self, account: str, now: float) -> bool:
        other = self._shared_at if account == self._last_account else self._seen_at
        return now < other + _ACTIVE_SECONDS
