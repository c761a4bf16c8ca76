"""Fair queueing between accounts: which lane a router claims from, and how many bytes. Pure."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count
from typing import NamedTuple, TypeAlias

Lane: TypeAlias = tuple[str, str]  # a model and an account

MAX_CLAIM = 16  # items in one claim; their sizes are unknown, so loads are checked between claims
_MAX_PREFIX_RUN = 256  # consecutive items with one prefix, before the oldest items go first again


class Grant(NamedTuple):
    lane: Lane
    items: int
    prefix: int | None


class FairQueue:
    def __init__(self) -> None:
        self._clock = count(1)
        self._served: dict[Lane, int] = {}
        self._runs: dict[Lane, tuple[int, int]] = {}  # the last prefix, and its run length

    def next(
        self, lanes: Iterable[Lane], running: Counter[Lane], room: Callable[[Lane], int]
    ) -> Grant | None:
        """Among lanes with room, picks the one with fewest running, then least recently served."""
        ranked = sorted(lanes, key=lambda lane: (running[lane], self._served.get(lane, 0)))
        for lane in ranked:
            if (free := room(lane)) > 0:
                prefix, run = self._runs.get(lane, (None, 0))
                competing = sum(model == lane[0] for model, _ in ranked)
                items = min(max(free // competing, 1), MAX_CLAIM)
                return Grant(lane, items, prefix if run < _MAX_PREFIX_RUN else None)
        return None

    def record(self, grant: Grant, prefixes: list[int]) -> None:
        self._served[grant.lane] = next(self._clock)
        run = self._runs[grant.lane][1] if prefixes[-1] == grant.prefix else 0
        self._runs[grant.lane] = prefixes[-1], run + prefixes.count(prefixes[-1])


class Shares:
    """Divides some bytes between accounts. Each may hold half of what the others leave."""

    def __init__(self, size: int) -> None:
        self.size, self.total = size, 0
        self._held: Counter[str] = Counter()

    def room(self, account: str) -> int:
        own = self._held[account]
        return (self.size - self.total + own) // 2 - own

    def room_for_one(self, account: str) -> int:
        """An account that holds nothing may take all that is left, so that any item can run."""
        return self.room(account) if self._held[account] else self.size - self.total

    def add(self, account: str, size: int) -> None:
        self.total += size
        self._held[account] += size
        if not self._held[account]:
            del self._held[account]
