"""Simulated time."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any


class Clock:
    """An event queue. Simultaneous events run in the order of scheduling, so runs repeat."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., object], tuple]] = []
        self._numbers = count()

    def after(self, seconds: float, action: Callable[..., object], *arguments: Any) -> None:
        self.at(self.now + seconds, action, *arguments)

    def at(self, time: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._events, (max(time, self.now), next(self._numbers), action, arguments))

    def run(self, until: float) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = until
