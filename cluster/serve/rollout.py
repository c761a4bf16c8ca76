"""Applies a `Launch` to Ray Serve, as a first start or as a rolling update with rollback."""

import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from ray.exceptions import GetTimeoutError, RayActorError
from ray.serve._private.exceptions import DeploymentIsBeingDeletedError

from baton.errors import SetupError
from baton.protocol import PROTOCOL_VERSION
from baton.specs import GroupSpec
from cluster.output.display import Report
from cluster.planning.launch import Launch
from cluster.planning.node_plan import capacity_of
from cluster.planning.rolling_update import Capacity, Counts, GroupVersion, Stage, plan_update
from cluster.planning.sizing import control_bytes
from cluster.serve import controller
from cluster.serve.application import ROUTER, SCALER, build_application
from cluster.serve.directory import RayDirectory
from cluster.serve.versions import group_versions, initial_counts, router_version, scaler_version

_POLL_SECONDS = 0.25
_STALE_FAILURE_SECONDS = 60  # for this long, errors may come from replicas that are being removed
_CONTROLLER_SECONDS = 180  # for it to answer on a busy machine, or to be restarted

OnReport = Callable[[Report], None]


class RolloutState(Struct):
    """The saved progress of a rollout, from which another process can resume."""

    launch: Launch  # the launch that the running routers were started with
    counts: list[tuple[GroupVersion, int]] = []  # from the last completed stage, if any
    is_halfway: bool = False  # an update has neither finished nor been rolled back


class Rollout:
    def __init__(
        self, state: RolloutState, save: Callable[[RolloutState], None] | None = None
    ) -> None:
        self.launch, self._counts = state.launch, dict(state.counts)
        self._is_halfway, self._save = state.is_halfway, save
        self._directory = RayDirectory()
        self._has_stopped_replicas = False

    def start(self, report: OnReport) -> None:
        self._apply_stage(self.launch, initial_counts(self.launch), "Starting workers", report)
        self._start_scaler()

    def roll(self, launch: Launch, report: OnReport, *, allows_downtime: bool) -> None:
        """Rolls back to the old launch if a stage fails, or if `report` raises `SetupError`."""
        old = self.launch
        if self._is_halfway:
            self._undo_partial_stage(report)
        elif _versions(old) == _versions(launch):
            return report(Report(stage="Nothing has changed", is_news=True))
        targets = _state().deployments
        self._counts = {p: targets[p.name].target if p.name in targets else 0 for p in self._counts}
        before = self._counts
        running = before if allows_downtime else _with_old_decoders(before, launch)
        stages = self._plan(launch, before, running)
        if (outage := sorted({m for s in stages for m in s.outage})) and not allows_downtime:
            resource = "GPU" if _has_gpus(launch) else "memory"
            raise SetupError(
                f"There is no spare {resource} for a new decode worker of {', '.join(outage)}, so "
                "its last old one must stop first. Requests would wait until the new one has "
                "loaded. Nothing was changed; --allow-downtime goes ahead."
            )
        try:
            self._run_stages(stages, launch, report)
        except SetupError as error:
            raise SetupError(f"{error} {self._roll_back(old, before)}") from None

    def _plan(self, launch: Launch, sizes: Counts, running: Counts) -> list[Stage]:
        routers = self.launch.routers + launch.routers
        capacity = Capacity(len(launch.gpus), launch.free_memory - control_bytes(routers))
        if launch.nodes:
            capacity = capacity_of(launch.nodes, routers)
        return plan_update(running, self.launch.groups, _target_counts(launch, sizes), capacity)

    def _roll_back(self, old: Launch, sizes: Counts) -> str:
        """Returns a sentence on the outcome, for the error message.

        A process of an earlier release cannot be started again, since its code is gone. So once an
        upgrade has stopped one, the old settings come back on processes of this release alone.
        """
        is_upgrade = old.protocol != PROTOCOL_VERSION

        def report(update: Report) -> None:
            """Discards progress, because the caller may have disconnected."""

        try:
            if is_upgrade and not self._has_stopped_replicas:
                # A plan would replace the old workers, since this release hashes other names.
                self._is_halfway = False
                self._apply_stage(old, sizes, "Rolling back", report, _STALE_FAILURE_SECONDS)
                return "The cluster was rolled back. It will not autoscale until a deploy succeeds."
            old = old.with_protocol(PROTOCOL_VERSION)
            self._undo_partial_stage(report)
            self._run_stages(self._plan(old, sizes, self._counts), old, report)
        except SetupError as error:
            return f"Rolling back failed too: {error} Fix that, and deploy again."
        return f"The cluster was rolled back{', on the new release' if is_upgrade else ''}."

    def _undo_partial_stage(self, report: OnReport) -> None:
        """Returns to the last completed stage."""
        stage = "Stopping what an unfinished deploy had started"
        self._apply_stage(self.launch, self._counts, stage, report, _STALE_FAILURE_SECONDS)

    def _run_stages(self, stages: list[Stage], launch: Launch, report: OnReport) -> None:
        self._is_halfway = True
        self._record()
        for stage in stages:
            routers = launch if stage.has_new_routers else self.launch
            description = self._describe(routers, stage.counts)
            is_shrinking = any(stage.counts.get(v, 0) < n for v, n in self._counts.items())
            self._has_stopped_replicas |= is_shrinking or stage.has_new_routers
            if routers.protocol != self.launch.protocol:
                # Undoing this stage cannot bring the earlier release's routers back.
                self.launch = self.launch.with_protocol(routers.protocol)
                self._record()
            self._apply_stage(routers, stage.counts, description, report)
        self._counts = _target_counts(launch, self._counts)
        self._start_scaler()
        self._is_halfway = False
        self._record()

    def _record(self) -> None:
        if self._save:
            self._save(RolloutState(self.launch, list(self._counts.items()), self._is_halfway))

    def _describe(self, launch: Launch, counts: Counts) -> str:
        changes = {p: counts.get(p, 0) - self._counts.get(p, 0) for p in self._counts | counts}
        steps = [
            f"{'starting' if change > 0 else 'draining'} {abs(change)} x {version.spec.name} "
            f"of {version.spec.model.name}"
            for version, change in changes.items()
            if change
        ]
        if router_version(launch) != router_version(self.launch):
            steps.append("replacing the routers, once they have answered their requests")
        text = ", ".join(steps) or "checking the routers"
        return text[0].upper() + text[1:]

    def _apply_stage(
        self, launch: Launch, counts: Counts, stage: str, report: OnReport, grace: float = 0
    ) -> None:
        """Applies one stage and waits for it, ignoring failures for the first `grace` seconds.

        The autoscaler is left out of the application, because it would fight over the counts.
        """
        report(Report(stage=stage))
        self._take_errors()
        controller.apply(build_application(launch, counts))
        targets = {version.name: count for version, count in counts.items() if count}
        targets[ROUTER] = launch.routers
        starting = sum(max(n - self._counts.get(version, 0), 0) for version, n in counts.items())
        known = {listing.id for listing in self._directory.listings()}
        strict_from = time.monotonic() + grace
        while not self._is_reached(state := _state(), targets):
            may_fail = time.monotonic() >= strict_from
            if (errors := self._take_errors()) and may_fail:
                raise SetupError(errors[0])
            if may_fail and state.failure:
                raise SetupError(f"The cluster failed: {state.failure.strip().splitlines()[-1]}")
            loaded = sum(listing.progress for listing in self._directory.listings(known))
            if unplaced := [v.spec.name for v in counts if v.name in state.unplaced]:
                report(Report(stage=f"Waiting for nodes with room for {', '.join(unplaced)}"))
            else:
                report(_progress(stage, loaded / starting if starting else 0, _has_gpus(launch)))
            time.sleep(_POLL_SECONDS)
        self.launch, self._counts = launch, counts
        self._record()

    def _is_reached(self, state: controller.State, targets: dict[str, int]) -> bool:
        for name, replicas in state.deployments.items():
            # Serve ignores an unchanged `num_replicas`, even if the autoscaler has since resized.
            if replicas.target != targets.get(name, replicas.target):
                # A rollback may want a deployment that is being deleted. Serve then recreates it.
                with suppress(DeploymentIsBeingDeletedError):
                    controller.resize(name, targets[name])
        expected = {name: (count,) * 3 for name, count in targets.items()}
        return state.is_running and not state.has_leftovers and state.deployments == expected

    def _take_errors(self) -> list[str]:
        """Returns the workers' load errors, and removes them from the directory."""
        failed = [listing for listing in self._directory.listings() if listing.error]
        for listing in failed:
            self._directory.withdraw(listing.id)
        return [listing.error for listing in failed if listing.error]

    def _start_scaler(self) -> None:
        if any(group.bounds for group in self.launch.groups):
            controller.apply(build_application(self.launch, self._counts, scales=True))
            while SCALER not in _state().deployments:
                time.sleep(_POLL_SECONDS)


def _state() -> controller.State:
    deadline = time.monotonic() + _CONTROLLER_SECONDS
    while time.monotonic() < deadline:
        with suppress(GetTimeoutError, RayActorError):
            return controller.state()
        time.sleep(_POLL_SECONDS)
    raise SetupError(f"Serve's controller has not answered for {_CONTROLLER_SECONDS} s.")


def _has_gpus(launch: Launch) -> bool:
    return any(group.gpus for group in launch.groups)


def _versions(launch: Launch) -> tuple[str, str, int]:
    return scaler_version(launch), router_version(launch), launch.routers


def _with_old_decoders(counts: Counts, launch: Launch) -> Counts:
    """Keeps one old decode replica for each model that has scaled to zero and becomes incompatible.

    A request may still reach the old routers, which could not use any new worker. Routers of
    another protocol could not use this one either, so then none is started.
    """
    hashes = {group.model.name: group.model.compatibility_hash for group in launch.groups}

    def is_needed(spec: GroupSpec) -> bool:
        old = spec.model.compatibility_hash
        is_usable = spec.can_decode and spec.model.protocol == PROTOCOL_VERSION
        return is_usable and hashes.get(spec.model.name, old) != old

    return {version: max(count, int(is_needed(version.spec))) for version, count in counts.items()}


def _target_counts(launch: Launch, sizes: Counts) -> Counts:
    """An autoscaled group keeps its current size, if its new bounds and budget allow."""
    wanted = {}
    for version in group_versions(launch):
        spec, key = version.spec, (version.spec.model.name, version.spec.name)
        current = sum(n for old, n in sizes.items() if (old.spec.model.name, old.spec.name) == key)
        limit = spec.bounds.max if spec.bounds else spec.replicas
        wanted[version] = min(max(current, spec.replicas), limit)
    for version in wanted:
        model = version.spec.model
        own = [other for other in wanted if other.spec.model.name == model.name]
        budget = model.scaling.accelerators
        if budget and sum(wanted[other] * other.spec.layout.ranks for other in own) > budget:
            wanted[version] = version.spec.replicas
    return wanted


def _progress(stage: str, loaded: float, has_gpus: bool) -> Report:
    if has_gpus and loaded >= 1:
        return Report(stage="Compiling kernels, which takes minutes the first time")
    return Report(stage="Loading weights" if loaded else stage, progress=min(loaded, 1))
