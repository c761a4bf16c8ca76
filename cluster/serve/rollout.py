"""Brings Ray Serve to a launch: from nothing, or stage by stage from the last one."""

import time
from collections.abc import Callable

from msgspec import Struct

from baton.errors import SetupError
from baton.specs import GroupSpec
from cluster.output.display import Report
from cluster.planning.launch import Launch
from cluster.planning.node_plan import room_on
from cluster.planning.rolling_update import Counts, Part, Room, Stage, plan_roll
from cluster.planning.sizing import control_bytes
from cluster.serve import controller
from cluster.serve.application import ROUTER, SCALER, build_application
from cluster.serve.directory import RayDirectory
from cluster.serve.versions import first_counts, parts_of, router_version, scaler_version

_POLL_SECONDS = 0.25
_STALE_FAILURE_SECONDS = 60  # in which replicas that are being removed may still fail

OnReport = Callable[[Report], None]


class Position(Struct):
    """How far a cluster has come: all that another process needs to go on from there."""

    launch: Launch  # the one that the routers have
    counts: list[tuple[Part, int]] = []  # of the last stage that was reached, if any was
    is_halfway: bool = False  # a roll has neither ended nor been rolled back


class Rollout:
    def __init__(self, position: Position, keep: Callable[[Position], None] | None = None) -> None:
        self.launch, self._counts = position.launch, dict(position.counts)
        self._is_halfway, self._keep = position.is_halfway, keep
        self._directory = RayDirectory()

    def start(self, report: OnReport) -> None:
        self._reach(self.launch, first_counts(self.launch), "Starting workers", report)
        self._start_scaler()

    def roll(self, launch: Launch, report: OnReport, *, allows_downtime: bool) -> None:
        """Goes back to the old launch if a stage fails, or if `report` raises `SetupError`."""
        old = self.launch
        if self._is_halfway:
            self._tidy(report)
        elif _versions(old) == _versions(launch):
            return report(Report(stage="Nothing has changed", is_news=True))
        targets = controller.state().deployments
        self._counts = {p: targets[p.name].target if p.name in targets else 0 for p in self._counts}
        before = self._counts
        stages = self._plan(launch, before, before if allows_downtime else _woken(before, launch))
        if (outage := sorted({m for s in stages for m in s.outage})) and not allows_downtime:
            spare = "GPU" if _has_gpus(launch) else "memory"
            raise SetupError(
                f"There is no spare {spare} for a new decode worker of {', '.join(outage)}, so its "
                "last old one must stop first. Requests would wait until the new one has loaded. "
                "Nothing was changed; --allow-downtime goes ahead."
            )
        try:
            self._follow(stages, launch, report)
        except SetupError as error:
            raise SetupError(f"{error} {self._go_back(old, before)}") from None

    def _plan(self, launch: Launch, sizes: Counts, running: Counts) -> list[Stage]:
        routers = self.launch.routers + launch.routers
        room = Room(len(launch.gpus), launch.free_memory - control_bytes(routers))
        if launch.nodes:
            room = room_on(launch.nodes, routers)
        return plan_roll(running, self.launch.groups, _wanted(launch, sizes), room)

    def _go_back(self, old: Launch, sizes: Counts) -> str:
        """Says how that went."""

        def report(update: Report) -> None:
            """Whoever asked may have left."""

        try:
            self._tidy(report)
            self._follow(self._plan(old, sizes, self._counts), old, report)
        except SetupError as error:
            return f"Rolling back failed too: {error} Mend that, and deploy again."
        return "The cluster was rolled back."

    def _tidy(self, report: OnReport) -> None:
        """Returns to the last stage that was reached."""
        stage = "Stopping what an unfinished deploy had started"
        self._reach(self.launch, self._counts, stage, report, _STALE_FAILURE_SECONDS)

    def _follow(self, stages: list[Stage], launch: Launch, report: OnReport) -> None:
        self._is_halfway = True
        self._record()
        for stage in stages:
            routers = launch if stage.has_new_routers else self.launch
            self._reach(routers, stage.counts, self._describe(routers, stage.counts), report)
        self._counts = _wanted(launch, self._counts)
        self._start_scaler()
        self._is_halfway = False
        self._record()

    def _record(self) -> None:
        if self._keep:
            self._keep(Position(self.launch, list(self._counts.items()), self._is_halfway))

    def _describe(self, launch: Launch, counts: Counts) -> str:
        changes = {p: counts.get(p, 0) - self._counts.get(p, 0) for p in self._counts | counts}
        steps = [
            f"{'starting' if change > 0 else 'draining'} {abs(change)} x {part.spec.name} "
            f"of {part.spec.model.name}"
            for part, change in changes.items()
            if change
        ]
        if router_version(launch) != router_version(self.launch):
            steps.append("replacing the routers, once they have answered their requests")
        text = ", ".join(steps) or "checking the routers"
        return text[0].upper() + text[1:]

    def _reach(
        self, launch: Launch, counts: Counts, stage: str, report: OnReport, grace: float = 0
    ) -> None:
        """Without the scaler, which would fight over the counts. Failures count after `grace`."""
        report(Report(stage=stage))
        self._errors()
        controller.apply(build_application(launch, counts))
        targets = {part.name: count for part, count in counts.items() if count}
        targets[ROUTER] = launch.routers
        starting = sum(max(n - self._counts.get(part, 0), 0) for part, n in counts.items())
        known = {listing.id for listing in self._directory.listings()}
        strict_from = time.monotonic() + grace
        while not self._is_reached(state := controller.state(), targets):
            may_fail = time.monotonic() >= strict_from
            if (errors := self._errors()) and may_fail:
                raise SetupError(errors[0])
            if may_fail and state.failure:
                raise SetupError(f"The cluster failed: {state.failure.strip().splitlines()[-1]}")
            loaded = sum(listing.progress for listing in self._directory.listings(known))
            if unplaced := [part.spec.name for part in counts if part.name in state.unplaced]:
                report(Report(stage=f"Waiting for nodes with room for {', '.join(unplaced)}"))
            else:
                report(_progress(stage, loaded / starting if starting else 0, _has_gpus(launch)))
            time.sleep(_POLL_SECONDS)
        self.launch, self._counts = launch, counts
        self._record()

    def _is_reached(self, state: controller.State, targets: dict[str, int]) -> bool:
        for name, replicas in state.deployments.items():
            # Serve ignores a count that it was given before, though the scaler has changed it.
            if replicas.target != targets.get(name, replicas.target):
                controller.resize(name, targets[name])
        expected = {name: (count,) * 3 for name, count in targets.items()}
        return state.is_running and not state.has_leftovers and state.deployments == expected

    def _errors(self) -> list[str]:
        """Each is given once."""
        failed = [listing for listing in self._directory.listings() if listing.error]
        for listing in failed:
            self._directory.withdraw(listing.id)
        return [listing.error for listing in failed if listing.error]

    def _start_scaler(self) -> None:
        if any(group.bounds for group in self.launch.groups):
            controller.apply(build_application(self.launch, self._counts, scales=True))
            while SCALER not in controller.state().deployments:
                time.sleep(_POLL_SECONDS)


def _has_gpus(launch: Launch) -> bool:
    return any(group.gpus for group in launch.groups)


def _versions(launch: Launch) -> tuple[str, str, int]:
    return scaler_version(launch), router_version(launch), launch.routers


def _woken(counts: Counts, launch: Launch) -> Counts:
    """A request may reach the old routers of a sleeping model, and no new worker would suit it."""
    editions = {group.model.name: group.model.edition for group in launch.groups}

    def is_needed(spec: GroupSpec) -> bool:
        model = spec.model
        return spec.role == "decode" and editions.get(model.name, model.edition) != model.edition

    return {part: max(count, int(is_needed(part.spec))) for part, count in counts.items()}


def _wanted(launch: Launch, sizes: Counts) -> Counts:
    """A group that scales keeps its size, if its new bounds and budget allow."""
    wanted = {}
    for part in parts_of(launch):
        spec, key = part.spec, (part.spec.model.name, part.spec.name)
        had = sum(n for old, n in sizes.items() if (old.spec.model.name, old.spec.name) == key)
        wanted[part] = min(
            max(had, spec.replicas), spec.bounds.max if spec.bounds else spec.replicas
        )
    for part in wanted:
        model = part.spec.model
        own = [other for other in wanted if other.spec.model.name == model.name]
        budget = model.scaling.accelerators
        if budget and sum(wanted[other] * other.spec.layout.ranks for other in own) > budget:
            wanted[part] = part.spec.replicas
    return wanted


def _progress(stage: str, loaded: float, has_gpus: bool) -> Report:
    if has_gpus and loaded >= 1:
        return Report(stage="Compiling kernels, which takes minutes the first time")
    return Report(stage="Loading weights" if loaded else stage, progress=min(loaded, 1))
