"""Which account's items a router claims next. Pure."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import count
from typing import NamedTuple, TypeAlias

Lane: TypeAlias = tuple[str, str]  # a model and an account

ROUND = 16  # an item's size is not known until it is claimed, so loads are looked at in between
_LONGEST_RUN = 256  # of items with one prefix, before the oldest get their turn again


class Turn(NamedTuple):
    lane: Lane
    items: int
    prefix: int | None


class FairQueue:
    def __init__(self) -> None:
        self._clock = count(1)
        self._served: dict[Lane, int] = {}
        self._runs: dict[Lane, tuple[int, int]] = {}  # the last prefix, and how many had it

    def next(
        self, lanes: Iterable[Lane], running: Counter[Lane], room: Callable[[Lane], int]
    ) -> Turn | None:
        """For the lane with room that has fewest running, and has then waited longest."""
        ranked = sorted(lanes, key=lambda lane: (running[lane], self._served.get(lane, 0)))
        for lane in ranked:
            if (free := room(lane)) > 0:
                prefix, run = self._runs.get(lane, (None, 0))
                rivals = sum(model == lane[0] for model, _ in ranked)
                items = min(max(free // rivals, 1), ROUND)
                return Turn(lane, items, prefix if run < _LONGEST_RUN else None)
        return None

    def took(self, turn: Turn, prefixes: list[int]) -> None:
        self._served[turn.lane] = next(self._clock)
        run = self._runs[turn.lane][1] if prefixes[-1] == turn.prefix else 0
        self._runs[turn.lane] = prefixes[-1], run + prefixes.count(prefixes[-1])
