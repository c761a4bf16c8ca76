"""Finds each policy's goodput, and its best settings."""

import gc
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from baton.specs import Targets
from bench.common.figures import GOOD_SHARE
from bench.simulator.cluster import Cluster, Outcome
from bench.simulator.jobs import Workload
from bench.simulator.policies import Policy
from bench.simulator.profiles import Profile

_PRECISION = 1.03  # between the highest rate that passed and the lowest that failed
_WIDEST = 64  # a search gives up this many times above or below its first rate


@dataclass(frozen=True)
class Trial:
    profile: Profile
    workload: Workload
    workers: int
    targets: Targets
    prefill: int | None = None  # for every policy, in place of its own best number

    def prefill_of(self, policy: Policy) -> int | None:
        if policy.prefill is None:
            return self.prefill
        own = min(round(policy.prefill * self.workers), self.workers - 1)
        return own if self.prefill is None else self.prefill

    def run(self, policy: Policy, rate: float) -> Outcome:
        gc.collect()
        gc.disable()  # the collector would walk the workload's long lists again and again
        try:
            placer = policy.make(self.profile, self.targets, **policy.settings)
            cluster = Cluster(
                self.profile, self.workers, self.prefill_of(policy), placer, self.targets
            )
            return cluster.run(self.workload, rate, self.targets)
        finally:
            gc.enable()

    def report(self, policy: Policy, rate: float | None) -> dict[str, Any]:
        """Reports the run at `rate`, or else at the goodput, or if that is 0 the slowest run."""
        runs = [self.run(policy, rate)] if rate else self.search(policy)
        good = [run for run in runs if run.attainment >= GOOD_SHARE]
        shown = max(good, key=_rate) if good else min(runs, key=_rate)
        curve = [(run.rate, run.attainment) for run in sorted(runs, key=_rate)]
        return asdict(shown) | {
            "goodput": None if rate else shown.rate if good else 0,
            "is_search_capped": not rate and len(good) == len(runs),
            "devices": self.workers * self.profile.devices,
            "label": policy.label,
            "settings": {"prefill": self.prefill_of(policy)} | policy.settings,
            "attainment_by_rate": curve,
        }

    def search(self, policy: Policy) -> list[Outcome]:
        first = self.capacity()
        runs, passed, failed, stride = [], 0.0, math.inf, 1.06
        rate = first
        while failed > passed * _PRECISION and first / _WIDEST < rate < first * _WIDEST:
            runs.append(self.run(policy, rate))
            if runs[-1].attainment >= GOOD_SHARE:
                passed = rate
            else:
                failed = rate
            if passed and failed < math.inf:
                rate = math.sqrt(passed * failed)
            else:
                rate, stride = rate * stride if passed else rate / stride, stride**2
        return runs

    def capacity(self) -> float:
        """Roughly how many requests a second the workers can take, with the best possible cache."""
        rates, jobs, work = self.profile.rates, self.workload.jobs, 0.0
        # The share of a step that the target leaves for decodes.
        useful = max(1 - rates.seconds_per_step / (self.targets.inter_token or math.inf), 0.02)
        for job in jobs:
            decode = rates.step_seconds(1, job.prompt_tokens) - rates.seconds_per_step
            work += job.output_tokens * decode / useful
            work += rates.prompt_seconds(0, job.prompt_tokens) * (1 - self.workload.ideal_hit_rate)
        return 0.85 * self.workers * len(jobs) / work

    def tuned(self, policy: Policy, rate: float) -> Policy:
        """Changes one setting at a time, while that raises the share that meets the targets."""
        best, tried = policy, {_key(policy): self.run(policy, rate).attainment}
        while fresh := [p for p in self._neighbours(best) if _key(p) not in tried][:1]:
            tried[_key(fresh[0])] = self.run(fresh[0], rate).attainment
            if tried[_key(fresh[0])] > tried[_key(best)]:
                best = fresh[0]
        return best

    def _neighbours(self, policy: Policy) -> Iterator[Policy]:
        prefill = self.prefill_of(policy)
        for count in (prefill + 1, prefill - 1, 0) if self.prefill is None else ():
            if 0 <= count < self.workers:
                yield policy._replace(prefill=count / self.workers)
        for name, values in policy.choices.items():
            for value in values:
                yield policy._replace(settings=policy.settings | {name: value})


def _key(policy: Policy) -> tuple:
    return policy.prefill, *sorted(policy.settings.items())


def _rate(outcome: Outcome) -> float:
    return outcome.rate
