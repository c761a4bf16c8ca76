"""How much CPU time an account's grammars get at normal priority, and their turns for the rest."""

import asyncio
import time
from collections import defaultdict

_SHARE = 0.05  # of one core
_AT_ONCE = 2  # so that one hard grammar does not delay all of the account's others


class Credit:
    """A token bucket of CPU seconds. Its debt is limited to as much as it can save."""

    def __init__(self, most: float) -> None:
        self._most = self._seconds = most
        self._updated = time.monotonic()

    @property
    def seconds(self) -> float:
        return min(self._seconds + _SHARE * (time.monotonic() - self._updated), self._most)

    def spend(self, seconds: float) -> None:
        """A negative amount repays."""
        self._seconds = max(self.seconds - seconds, -self._most)
        self._updated = time.monotonic()


class AccountBudget:
    """Each account has turns of its own, and the OS shares the cores between the accounts."""

    def __init__(self) -> None:
        self.compiling, self.masking = Credit(0.5), Credit(0.1)
        # By `is_background`, so that an account's batches do not delay its other requests.
        self.compile_turns: dict[bool, asyncio.Semaphore] = defaultdict(_turns)
        self.slow_turns: dict[bool, asyncio.Semaphore] = defaultdict(_turns)


def _turns() -> asyncio.Semaphore:
    return asyncio.Semaphore(_AT_ONCE)
