"""Spaces out an account's very large bodies while other accounts are using the router.

Copying and decoding a body hold the GIL for about a millisecond a megabyte, and cannot be paused.
"""

import asyncio
import math
import time

from router.errors import Problem, RequestError

# The first `FREE_BYTES` of each body are not counted, and the rest are rate-limited.
FREE_BYTES, BYTES_PER_SECOND = 16 << 20, 8 << 20
_ACTIVE_SECONDS, _WAIT_SECONDS = 10, 5


class Pacer:
    def __init__(self) -> None:
        self._last_account, self._seen_at = "", -math.inf  # of the latest request
        self._shared_at = -math.inf  # when any other account last sent one
        self._free_at: dict[str, float] = {}  # when each account may send its next large body

    def see(self, account: str) -> None:
        if account != self._last_account:
            self._last_account, self._shared_at = account, self._seen_at
        self._seen_at = time.monotonic()

    async def wait(self, account: str, size: int = 0) -> None:
        """Waits until the account's earlier bodies are paid for, or raises the 429 error."""
        if (seconds := self._free_at.get(account, 0) - time.monotonic()) > _WAIT_SECONDS:
            message = f"The account's bodies of over {FREE_BYTES >> 20} MiB come too fast."
            raise RequestError(Problem.BUSY, message, retry_after=math.ceil(seconds))
        self.charge(account, size)
        if seconds > 0:
            await asyncio.sleep(seconds)

    def charge(self, account: str, size: int) -> None:
        now = time.monotonic()
        if size > FREE_BYTES and now < self._shared_at + _ACTIVE_SECONDS:
            start = max(self._free_at.get(account, 0), now)
            self._free_at[account] = start + (size - FREE_BYTES) / BYTES_PER_SECOND
