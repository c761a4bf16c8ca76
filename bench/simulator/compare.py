"""Reports a policy's goodput at its best split and settings, and as a share of the bounds."""

import gc
import math
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

from baton.specs import Targets
from bench.common.figures import GOOD_SHARE
from bench.simulator.bound import Bounds, bounds
from bench.simulator.cluster import Cluster, Outcome
from bench.simulator.jobs import Workload
from bench.simulator.policies import Policy
from bench.simulator.profiles import Profile
from bench.simulator.search import Search, Setup

Report = dict[str, Any]
BOUNDS = "steady_rate", "bound", "bound_with_shedding"
_Result = TypeVar("_Result")
_FIRST_SHARE = 0.9  # of the bound. A search starts high, since a run that fails ends early


@dataclass(frozen=True)
class Trial:
    profile: Profile
    workload: Workload
    workers: int
    targets: Targets
    prefill: int | None = None  # for every policy, in place of its own best number

    @cached_property
    def bounds(self) -> Bounds:
        return bounds(self.workload, self.profile, self.workers, self.targets)

    def run(
        self, policy: Policy, rate: float, setup: Setup | None = None, give_up: bool = False
    ) -> Outcome:
        setup = setup or self._first_setup(policy)
        gc.disable()  # the collector would walk the workload's long lists again and again
        try:
            placer = policy.make(self.profile, self.targets, **dict(setup.settings))
            cluster = Cluster(self.profile, self.workers, setup.prefill, placer, self.targets)
            outcome = cluster.run(self.workload, rate, give_up=give_up)
            del cluster, placer
            gc.collect(0)  # all that the run made is still in the youngest generation
            return outcome
        finally:
            gc.enable()

    def report(self, policy: Policy, rate: float | None = None, tune: bool = False) -> Report:
        """Reports the run at `rate`, or else at the goodput, or if that is 0 the slowest run."""
        setup = self._first_setup(policy)
        search = self._search(policy, tune, give_up=not rate)
        if rate:
            setup = search.best_at(setup, rate)
            report = self._report(policy, setup, search.runs(setup)[0])
            return report | dict.fromkeys(["goodput", *(f"share_of_{name}" for name in BOUNDS)])
        if not self.bounds.bound_with_shedding:
            return self._report(policy, setup, self.run(policy, self.bounds.steady_rate, setup))
        first = min(self.bounds.bound or math.inf, self.bounds.steady_rate) * _FIRST_SHARE
        return self._searched(policy, search, search.best(setup, first))

    def best_of(self, policies: dict[str, Policy]) -> tuple[str, Report]:
        """The policy with the highest goodput, each at its best split and settings.

        A later policy is searched in full only if it passes where the best so far has failed.
        """
        (name, first), *others = policies.items()
        best = self.report(first, tune=True)
        for other, policy in others if self.bounds.bound_with_shedding else ():
            failed = [rate for rate, share in best["attainment_by_rate"] if share < GOOD_SHARE]
            if not failed:
                break
            search, rate = self._search(policy, tune=True, give_up=True), min(failed)
            setup = search.best_at(self._first_setup(policy), rate, enough=GOOD_SHARE)
            if search.passes(setup, rate):
                name, best = other, self._searched(policy, search, search.best(setup, rate))
        return name, best

    def _splits(self, policy: Policy) -> list[int]:
        if self.prefill is not None:
            return [self.prefill]
        return [] if policy.is_auto else list(range(0, self.workers, self.profile.dp))

    def _first_setup(self, policy: Policy) -> Setup:
        """Its split is the one that the unavoidable work suggests."""
        defaults = {name: getattr(policy.make, name) for name in policy.choices}
        splits, settings = self._splits(policy), tuple(sorted((defaults | policy.settings).items()))
        if len(splits) < 2:
            return Setup(splits[0] if splits else None, settings)
        wanted = self.bounds.prefill_share * self.workers
        return Setup(min(splits[1:], key=lambda count: abs(count - wanted)), settings)

    def _search(self, policy: Policy, tune: bool, give_up: bool) -> Search:
        run = partial(self.run, policy, give_up=give_up)
        return Search(run, self._splits(policy), policy.choices if tune else {})

    def _searched(self, policy: Policy, search: Search, setup: Setup) -> Report:
        runs = search.runs(setup)
        good = [run for run in runs if run.attainment >= GOOD_SHARE]
        shown = good[-1] if good else self.run(policy, runs[0].rate, setup)
        return self._report(policy, setup, shown) | {
            "is_search_capped": len(good) == len(runs),
            "attainment_by_rate": [(run.rate, run.attainment) for run in runs],
        }

    def _report(self, policy: Policy, setup: Setup, shown: Outcome) -> Report:
        report = asdict(shown)
        mean_prefill = report.pop("prefill")
        goodput = shown.rate if shown.attainment >= GOOD_SHARE else 0
        report |= {
            "goodput": goodput,
            "is_search_capped": False,
            "devices": self.workers * self.profile.devices,
            "mean_prefill": mean_prefill,
            "label": policy.label,
            "settings": {"prefill": round(mean_prefill)} | dict(setup.settings),
            "attainment_by_rate": [(shown.rate, shown.attainment)],
        }
        for name in BOUNDS:
            bound = getattr(self.bounds, name)
            report[name] = bound if bound < math.inf else None
            report[f"share_of_{name}"] = goodput / bound if report[name] else None
        return report


def in_processes(tasks: list[Callable[[], _Result]]) -> list[_Result]:
    count, console = min(len(tasks), len(os.sched_getaffinity(0))), Console(stderr=True)
    if count == 1:
        return [task() for task in tasks]
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as processes:
        futures = [processes.submit(task) for task in tasks]
        shown = track(futures, "Simulating", console=console, disable=not console.is_terminal)
        return [future.result() for future in shown]
