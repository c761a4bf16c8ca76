"""How many replicas each group of a model should have. Pure: pressure and the time in, counts out.

docs/scaling.md gives the rules, and the simulations that chose the constants.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping

from baton.directory import Pressure
from baton.specs import Bounds, GroupSpec

_SLACK = 0.1  # of a replica, by which the need may pass the count
_KEEP = 0.8  # those that would be left must be no fuller than this, or they would soon want more
_WAKE, _SLEEP = 0.25, 0.02  # the need at which a prefill group gets its first and loses its last
_INCUMBENCY = 1.5  # how much fuller than a replica's holder a group must be, to take it


class _Scaled:
    def __init__(self, spec: GroupSpec, bounds: Bounds, replicas: int, now: float) -> None:
        self.spec, self.bounds, self.replicas = spec, bounds, replicas
        self.need = 0.0  # smoothed, in replicas
        self.is_settled = True  # none of its replicas is still starting
        self._peaks: deque[tuple[float, float]] = deque()  # falling needs, each with its time
        self._seen = self._grown = self._wanted = now

    def observe(self, reports: list[Pressure], now: float) -> None:
        """All routers hear the same workers, but each knows only of its own waiting requests."""
        scaling, workers = self.spec.model.scaling, self.spec.layout.dp
        ready = max(report.workers for report in reports) / workers
        self.is_settled = ready >= self.replicas
        # A queue grows for as long as replicas load, and soon overstates the load that made it.
        need = min(max(report.need for report in reports) / workers, 2 * ready + 1)
        self.need += (need - self.need) * -math.expm1((self._seen - now) / scaling.up_seconds)
        self._seen = now
        while self._peaks and self._peaks[-1][0] <= self.need:
            self._peaks.pop()
        self._peaks.append((self.need, now))
        while self._peaks[0][1] < now - scaling.down_seconds:
            self._peaks.popleft()
        if not self.is_settled:
            self._grown = now
        if any(report.is_wanted for report in reports) or self._is_busy(need):
            self._wanted = now

    def wish(self, now: float) -> int:
        patience = self.spec.model.scaling.down_seconds
        count = max(self.replicas, math.ceil(self.need - _SLACK) if self.replicas else 0)
        if now - self._grown >= patience:
            count = min(count, math.ceil(self._peaks[0][0] / _KEEP))
        is_awake = now - self._wanted < patience if self.replicas else self._wanted == now
        return min(max(count, self.bounds.awake), self.bounds.max) if is_awake else self.bounds.min

    def claim(self, held: int) -> float:
        """How full it would be without one more."""
        return self.need / held * (_INCUMBENCY if held < self.replicas else 1)

    def resize(self, count: int, now: float) -> None:
        if count > self.replicas:
            self._grown = now
        self.replicas = count

    def _is_busy(self, need: float) -> bool:
        if self.spec.role == "decode":
            return need > 0
        return self.need > (_SLEEP if self.replicas else _WAKE)


class ScalingPolicy:
    def __init__(self, groups: list[GroupSpec], replicas: Mapping[str, int], now: float) -> None:
        """Takes all groups of one model, and their present counts by name."""
        self._model = groups[0].model
        self._scaled = [_Scaled(g, g.bounds, replicas[g.name], now) for g in groups if g.bounds]
        fixed = sum(group.replicas * group.layout.ranks for group in groups if not group.bounds)
        self._budget = (self._model.scaling.accelerators or math.inf) - fixed

    def decide(self, pressures: Iterable[Pressure], now: float) -> dict[str, int]:
        """The count of each group that scales. Without news from a router, nothing changes."""
        own = [pressure for pressure in pressures if pressure.model == self._model.name]
        reports = {g: [p for p in own if p.group == g.spec.name] for g in self._scaled}
        if all(reports.values()):
            for group, found in reports.items():
                group.observe(found, now)
            for group, count in self._within_budget({g: g.wish(now) for g in reports}).items():
                group.resize(count, now)
        return {group.spec.name: group.replicas for group in self._scaled}

    def _within_budget(self, wishes: dict[_Scaled, int]) -> dict[_Scaled, int]:
        """A group that sleeps keeps its right to one replica, so that waking needs no drain."""
        if self._ranks({g: max(n, g.bounds.awake) for g, n in wishes.items()}) <= self._budget:
            return wishes
        if not all(group.is_settled for group in wishes):  # the last shift has yet to show
            return {g: min(n, max(g.replicas, g.bounds.awake)) for g, n in wishes.items()}
        counts = {group: group.bounds.awake for group in wishes}
        while True:
            left = self._budget - self._ranks(counts)
            able = [g for g in wishes if counts[g] < wishes[g] and g.spec.layout.ranks <= left]
            if not able:
                return {group: min(count, wishes[group]) for group, count in counts.items()}
            counts[max(able, key=lambda group: group.claim(counts[group]))] += 1

    @staticmethod
    def _ranks(counts: dict[_Scaled, int]) -> int:
        return sum(count * group.spec.layout.ranks for group, count in counts.items())
