"""The autoscaling policy: turns routers' demand reports into replica counts. Pure.

docs/scaling.md gives the rules.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping

from baton.directory import Pressure
from baton.specs import Bounds, GroupSpec

_SLACK = 0.1  # demand may exceed the count by this many replicas before the group grows
_SHRINK_LOAD = 0.8  # a group shrinks only if the remaining replicas would be no fuller than this
_FROM_ZERO, _TO_ZERO = 0.25, 0.02  # the demand at which a prefill group scales from and to zero
_INCUMBENCY = 1.5  # a group must be this much fuller than another to take one of its replicas


class _GroupState:
    def __init__(self, spec: GroupSpec, bounds: Bounds, replicas: int, now: float) -> None:
        self.spec, self.bounds, self.replicas = spec, bounds, replicas
        self.demand = 0.0  # smoothed, in replicas
        self.is_settled = True  # whether all of its replicas have finished starting
        self._peaks: deque[tuple[float, float]] = deque()  # (demand, time), for a sliding maximum
        self._observed_at = self._grown_at = self._used_at = now

    def observe(self, reports: list[Pressure], now: float) -> None:
        """Takes the maximum, because all routers see every worker but only their own queues."""
        scaling, workers = self.spec.model.scaling, self.spec.layout.dp
        ready = max(report.workers for report in reports) / workers
        self.is_settled = ready >= self.replicas
        # Demand is capped, because a queue keeps growing while replicas load and overstates it.
        demand = min(max(report.need for report in reports) / workers, 2 * ready + 1)
        weight = -math.expm1((self._observed_at - now) / scaling.up_seconds)
        self.demand += (demand - self.demand) * weight
        self._observed_at = now
        while self._peaks and self._peaks[-1][0] <= self.demand:
            self._peaks.pop()
        self._peaks.append((self.demand, now))
        while self._peaks[0][1] < now - scaling.down_seconds:
            self._peaks.popleft()
        if not self.is_settled:
            self._grown_at = now
        if any(report.is_wanted for report in reports) or self._is_busy(demand):
            self._used_at = now

    def desired_count(self, now: float) -> int:
        down_seconds = self.spec.model.scaling.down_seconds
        count = max(self.replicas, math.ceil(self.demand - _SLACK) if self.replicas else 0)
        if now - self._grown_at >= down_seconds:
            count = min(count, math.ceil(self._peaks[0][0] / _SHRINK_LOAD))
        is_in_use = now - self._used_at < down_seconds if self.replicas else self._used_at == now
        return min(max(count, self.bounds.awake), self.bounds.max) if is_in_use else self.bounds.min

    def priority(self, held: int) -> float:
        """The group's claim on one more replica: its load if it had only `held` replicas."""
        return self.demand / held * (_INCUMBENCY if held < self.replicas else 1)

    def resize(self, count: int, now: float) -> None:
        if count > self.replicas:
            self._grown_at = now
        self.replicas = count

    def _is_busy(self, demand: float) -> bool:
        if self.spec.can_decode:
            return demand > 0
        return self.demand > (_TO_ZERO if self.replicas else _FROM_ZERO)


class ScalingPolicy:
    def __init__(self, groups: list[GroupSpec], replicas: Mapping[str, int], now: float) -> None:
        """Takes all groups of one model, and their current replica counts by name."""
        self._model = groups[0].model
        self._scaled = [_GroupState(g, g.bounds, replicas[g.name], now) for g in groups if g.bounds]
        fixed = sum(group.replicas * group.layout.ranks for group in groups if not group.bounds)
        self._budget = (self._model.scaling.accelerators or math.inf) - fixed

    def decide(self, pressures: Iterable[Pressure], now: float) -> dict[str, int]:
        """Returns each autoscaled group's count. Nothing changes unless all have a report."""
        own = [pressure for pressure in pressures if pressure.model == self._model.name]
        reports = {g: [p for p in own if p.group == g.spec.name] for g in self._scaled}
        if all(reports.values()):
            for group, found in reports.items():
                group.observe(found, now)
            desired = {group: group.desired_count(now) for group in reports}
            for group, count in self._within_budget(desired).items():
                group.resize(count, now)
        return {group.spec.name: group.replicas for group in self._scaled}

    def _within_budget(self, desired: dict[_GroupState, int]) -> dict[_GroupState, int]:
        """Reserves one replica for a group at zero, so that it can start without a drain."""
        if self._ranks({g: max(n, g.bounds.awake) for g, n in desired.items()}) <= self._budget:
            return desired
        if not all(group.is_settled for group in desired):  # the last change has had no effect yet
            return {g: min(n, max(g.replicas, g.bounds.awake)) for g, n in desired.items()}
        counts = {group: group.bounds.awake for group in desired}
        while True:
            left = self._budget - self._ranks(counts)
            able = [g for g in desired if counts[g] < desired[g] and g.spec.layout.ranks <= left]
            if not able:
                return {group: min(count, desired[group]) for group, count in counts.items()}
            counts[max(able, key=lambda group: group.priority(counts[group]))] += 1

    @staticmethod
    def _ranks(counts: dict[_GroupState, int]) -> int:
        return sum(count * group.spec.layout.ranks for group, count in counts.items())
