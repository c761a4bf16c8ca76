"""Plans a rolling update as a list of stages, avoiding an outage where capacity allows. Pure."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from baton.specs import GroupSpec

_ROUNDING = 1e-6


@dataclass(frozen=True)
class GroupVersion:
    """One version of one group. It runs as the Ray Serve deployment `name`."""

    name: str
    spec: GroupSpec = field(compare=False)


Counts: TypeAlias = dict[GroupVersion, int]


class Capacity(NamedTuple):
    gpus: float
    memory: float
    named: Mapping[str, "Capacity"] = {}  # by node name, for groups that are restricted to nodes

    def fits(self, counts: Mapping[GroupVersion, int]) -> bool:
        for name, capacity in self.named.items():
            if not capacity.fits({v: n for v, n in counts.items() if v.spec.nodes == name}):
                return False
        gpus = sum(version.spec.gpus * count for version, count in counts.items())
        memory = sum(version.spec.host_bytes * count for version, count in counts.items())
        return gpus <= self.gpus + _ROUNDING and memory <= self.memory


class Stage(NamedTuple):
    counts: Counts
    has_new_routers: bool
    outage: list[str] = []  # the models that have no decode worker during this stage


def plan_update(
    running: Counts, served: list[GroupSpec], wanted: Counts, capacity: Capacity
) -> list[Stage]:
    """`served` is the list of groups that the running routers were started with."""
    return _UpdatePlanner(running, served, wanted, capacity).stages()


class _UpdatePlanner:
    def __init__(
        self, running: Counts, served: list[GroupSpec], wanted: Counts, capacity: Capacity
    ) -> None:
        self._counts, self._wanted, self._capacity = dict(running), wanted, capacity
        self._new = [version.spec for version in wanted]
        remaining = {group.model.name for group in self._new}
        self._served = [group for group in served if group.model.name in remaining]
        self._has_switched = False
        self._stages: list[Stage] = []

    def stages(self) -> list[Stage]:
        # Requests for a model that has no decode worker should wait at the new routers.
        if _uncovered(self._served, self._counts):
            self._try_new_routers()
        while self._missing():
            if self._grow():
                usable_now = _decode_workers(self._served, self._counts)
                if _decode_workers(self._new, self._counts) > usable_now:
                    self._try_new_routers()
            elif not (self._shrink() or self._try_new_routers()):
                self._accept_outage()
        self._try_new_routers()
        self._add_stage(dict(self._wanted))
        return self._stages

    def _missing(self) -> list[GroupVersion]:
        return [v for v, count in self._wanted.items() if self._counts.get(v, 0) < count]

    def _surplus(self) -> list[GroupVersion]:
        """Lists prefill groups first, because decode workers can also prefill."""
        versions = [v for v, count in self._counts.items() if count > self._wanted.get(v, 0)]
        return sorted(versions, key=lambda v: (v.spec.can_decode, v not in self._wanted))

    def _grow(self) -> bool:
        """Starts what fits. If capacity is short, each decode group's first replica goes first."""
        counts, missing = dict(self._counts), self._missing()
        whole = counts | {version: self._wanted[version] for version in missing}
        # With no surplus replicas, the planner has already checked that the target fits.
        if self._capacity.fits(whole) or not self._surplus():
            return self._add_stage(whole)
        unstarted = [v for v in missing if v.spec.can_decode and not counts.get(v)]
        for version in unstarted or sorted(missing, key=lambda v: not v.spec.can_decode):
            for count in range(counts.get(version, 0), 1 if unstarted else self._wanted[version]):
                if self._capacity.fits(counts | {version: count + 1}):
                    counts[version] = count + 1
        return self._add_stage(counts)

    def _shrink(self) -> bool:
        """Stops one surplus replica, if that causes no outage."""
        fewer = map(self._without_one, self._surplus())
        return any(not self._outage(counts) and self._add_stage(counts) for counts in fewer)

    def _accept_outage(self) -> None:
        """Replaces the routers first, because the old ones may be unable to use the new workers."""
        if self._has_switched:
            counts = self._without_one(self._surplus()[0])
            self._add_stage(counts, self._outage(counts))
        else:
            self._take_new_routers()

    def _try_new_routers(self) -> bool:
        """Replaces the routers, if that causes no outage."""
        if self._has_switched or self._unserved_by_new_routers():
            return False
        self._take_new_routers()
        return True

    def _take_new_routers(self) -> None:
        served = {group.model.name for group in self._served}
        outage = sorted(self._unserved_by_new_routers() & served)
        self._has_switched, self._served = True, self._new
        self._stages.append(Stage(self._counts, True, outage))

    def _unserved_by_new_routers(self) -> set[str]:
        lost = _uncovered(self._new, self._counts) - _uncovered(self._served, self._counts)
        return {model for model, _ in lost}

    def _without_one(self, version: GroupVersion) -> Counts:
        return self._counts | {version: self._counts[version] - 1}

    def _outage(self, counts: Counts) -> list[str]:
        lost = _uncovered(self._served, counts) - _uncovered(self._served, self._counts)
        return sorted({model for model, _ in lost})

    def _add_stage(self, counts: Counts, outage: Iterable[str] = ()) -> bool:
        if counts == self._counts:
            return False
        self._counts = counts
        self._stages.append(Stage(counts, self._has_switched, list(outage)))
        return True


def _key(group: GroupSpec) -> tuple[str, str, str, str]:
    """A router can use a worker only if its key matches one of the router's groups."""
    return group.model.name, group.model.compatibility_hash, group.name, group.role


def _decode_workers(groups: list[GroupSpec], counts: Counts) -> int:
    """Counts the decode workers that routers configured with `groups` can use."""
    keys = {_key(group) for group in groups if group.can_decode}
    return sum(n * v.spec.layout.dp for v, n in counts.items() if _key(v.spec) in keys)


def _uncovered(groups: list[GroupSpec], counts: Counts) -> set[tuple[str, str]]:
    """Returns the (model, account) pairs that have decode groups, but no running decode worker."""

    def users(own: Iterable[GroupSpec]) -> set[tuple[str, str]]:
        return {(group.model.name, account) for group in own for account in group.accounts or [""]}

    decoders = [group for group in groups if group.can_decode]
    return users(decoders) - users(group for group in decoders if _decode_workers([group], counts))
