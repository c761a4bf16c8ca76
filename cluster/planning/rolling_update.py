"""The stages that lead from one set of replicas to another without an outage. Pure."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from baton.specs import GroupSpec

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Part:
    """One version of one group."""

    name: str
    spec: GroupSpec = field(compare=False)


Counts: TypeAlias = dict[Part, int]


class Room(NamedTuple):
    gpus: float
    memory: float
    named: Mapping[str, "Room"] = {}  # its parts, for the groups that are kept to some nodes

    def holds(self, counts: Mapping[Part, int]) -> bool:
        for name, room in self.named.items():
            if not room.holds({part: n for part, n in counts.items() if part.spec.nodes == name}):
                return False
        gpus = sum(part.spec.gpus * count for part, count in counts.items())
        memory = sum(part.spec.host_bytes * count for part, count in counts.items())
        return gpus <= self.gpus + _ROUNDING and memory <= self.memory


class Stage(NamedTuple):
    counts: Counts
    has_new_routers: bool
    outage: list[str] = []  # the models that it leaves without a decode worker


def plan_roll(running: Counts, served: list[GroupSpec], wanted: Counts, room: Room) -> list[Stage]:
    """`served` has the groups as the present routers know them."""
    return _Roll(running, served, wanted, room).stages()


class _Roll:
    def __init__(
        self, running: Counts, served: list[GroupSpec], wanted: Counts, room: Room
    ) -> None:
        self._counts, self._wanted, self._room = dict(running), wanted, room
        self._new = [part.spec for part in wanted]
        kept = {group.model.name for group in self._new}
        self._served = [group for group in served if group.model.name in kept]
        self._has_switched = False
        self._stages: list[Stage] = []

    def stages(self) -> list[Stage]:
        if _uncovered(self._served, self._counts):  # its requests should wait at the new routers
            self._switch()
        while self._missing():
            if self._grow():
                if _workers(self._new, self._counts) > _workers(self._served, self._counts):
                    self._switch()
            elif not (self._shrink() or self._switch()):
                self._cut()
        self._switch()
        self._add(dict(self._wanted))
        return self._stages

    def _missing(self) -> list[Part]:
        return [part for part, count in self._wanted.items() if self._counts.get(part, 0) < count]

    def _surplus(self) -> list[Part]:
        """Prefill first, since decode workers can stand in for it."""
        parts = [part for part, count in self._counts.items() if count > self._wanted.get(part, 0)]
        return sorted(
            parts, key=lambda part: (part.spec.role == "decode", part not in self._wanted)
        )

    def _grow(self) -> bool:
        """Unless all fits, room goes to each decode group's first replica, and only then on."""
        counts, missing = dict(self._counts), self._missing()
        whole = counts | {part: self._wanted[part] for part in missing}
        # What is wanted has been found to fit by itself.
        if self._room.holds(whole) or not self._surplus():
            return self._add(whole)
        firsts = [part for part in missing if part.spec.role == "decode" and not counts.get(part)]
        for part in firsts or sorted(missing, key=lambda part: part.spec.role != "decode"):
            for count in range(counts.get(part, 0), 1 if firsts else self._wanted[part]):
                if self._room.holds(counts | {part: count + 1}):
                    counts[part] = count + 1
        return self._add(counts)

    def _shrink(self) -> bool:
        fewer = map(self._without_one, self._surplus())
        return any(not self._outage(counts) and self._add(counts) for counts in fewer)

    def _cut(self) -> None:
        """The routers go first, since the old ones may be unable to use the new workers."""
        if self._has_switched:
            counts = self._without_one(self._surplus()[0])
            self._add(counts, self._outage(counts))
        else:
            self._take_new_routers()

    def _switch(self) -> bool:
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

    def _without_one(self, part: Part) -> Counts:
        return self._counts | {part: self._counts[part] - 1}

    def _outage(self, counts: Counts) -> list[str]:
        lost = _uncovered(self._served, counts) - _uncovered(self._served, self._counts)
        return sorted({model for model, _ in lost})

    def _add(self, counts: Counts, outage: Iterable[str] = ()) -> bool:
        if counts == self._counts:
            return False
        self._counts = counts
        self._stages.append(Stage(counts, self._has_switched, list(outage)))
        return True


def _key(group: GroupSpec) -> tuple[str, str, str, str]:
    """A router uses the workers that have the key of one of its groups."""
    return group.model.name, group.model.edition, group.name, group.role


def _workers(groups: list[GroupSpec], counts: Counts) -> int:
    """The decode workers that the routers of `groups` can use."""
    keys = {_key(group) for group in groups if group.role == "decode"}
    return sum(n * part.spec.layout.dp for part, n in counts.items() if _key(part.spec) in keys)


def _uncovered(groups: list[GroupSpec], counts: Counts) -> set[tuple[str, str]]:
    """The models and accounts that have decode groups, and no worker in any."""

    def users(own: Iterable[GroupSpec]) -> set[tuple[str, str]]:
        return {(group.model.name, account) for group in own for account in group.accounts or [""]}

    decoders = [group for group in groups if group.role == "decode"]
    return users(decoders) - users(group for group in decoders if _workers([group], counts))
