"""Runs a workload on simulated workers, behind Baton's router or another's formula."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from baton.messages import Resync
from baton.specs import GroupRole, Targets
from bench.common.figures import GOOD_SHARE
from bench.simulator.arrivals import Arrivals
from bench.simulator.clock import Clock
from bench.simulator.exchange import Site
from bench.simulator.jobs import Job, Workload
from bench.simulator.network import Network
from bench.simulator.peers import Baseline, SharedSteps, Target
from bench.simulator.profiles import Profile
from bench.simulator.routers import BatonRouter, FormulaRouter
from bench.simulator.runners import Counting, Progress
from bench.simulator.worker import Worker
from router.placement.cost import CostModel

Placer = CostModel | Baseline

_STUCK_SECONDS = 1e5  # after the last arrival


@dataclass(frozen=True)
class Outcome:
    """Latencies are in seconds, and cover only the requests that were served."""

    rate: float  # requests offered per second
    attainment: float  # the share of requests that met both latency targets
    refused: float
    hit_rate: float
    tokens_per_second: float  # of output
    ttft: dict[str, float]
    inter_token: dict[str, float]  # percentiles of each request's mean
    missed_ttft: float  # a share, like `attainment`, with those refused for it
    missed_inter_token: float
    prefill: float  # the mean number of prefill workers that a request found


class Cluster:
    """Without a number of `prefill` workers, all have the role `auto`."""

    def __init__(
        self,
        profile: Profile,
        workers: int,
        prefill: int | None,
        placer: Placer,
        targets: Targets | None = None,
        *,
        coasts: bool = True,
    ) -> None:
        self._profile, self._clock = profile, Clock()
        self.requests: dict[str, Progress] = {}
        self._targets = targets or profile.targets
        network = Network(self._clock, delay=profile.rates.seconds_per_read / 4)
        site = Site(profile, network, targets=targets, coasts=coasts)
        self.router: BatonRouter | FormulaRouter
        if isinstance(placer, Baseline):
            site.prefill_policy = SharedSteps
            self.router = FormulaRouter(placer, profile, self._clock, self._end)
        else:
            self.router = BatonRouter(placer, profile, self._clock, self._end)
        runner, self.workers = Counting(profile, self._clock, self.requests), dict[str, Worker]()
        for index in range(workers):
            role: GroupRole = "decode" if index >= (prefill or 0) else "prefill"
            worker = Worker(str(index), "auto" if prefill is None else role, site, runner)
            self.workers[str(index)] = worker
            worker.handle(self.router.connect(worker), Resync())
        self.views = [link.view for link in self.router.links.values()]
        self._verdicts: dict[str, bool] = {}  # of the scored requests, as soon as it is known
        self._refused: dict[str, Target] = {}
        self._misses, self._prefills = 0, list[int]()

    def run(self, workload: Workload, rate: float, *, give_up: bool = False) -> Outcome:
        """With `give_up`, it stops once too many have missed for the rate to count as goodput."""
        clock, targets = self._clock, self._targets
        self._arrivals = Arrivals(workload, rate, self._profile, targets, clock, self._arrive)
        allowed = self._arrivals.scored * (1 - GOOD_SHARE) + 1e-6
        while not (self._arrivals.is_done or (give_up and self._misses > allowed)):
            clock.run(until=clock.now + 1)
            if clock.now > workload.starts[-1] / rate + _STUCK_SECONDS:
                raise RuntimeError("some simulated requests never ended")
        return self._outcome(rate)

    def _arrive(self, job: Job) -> None:
        name = str(len(self.requests))
        self.requests[name] = Progress(job, self._clock.now)
        if job.is_scored:
            self._prefills.append(sum(view.role == "prefill" for view in self.views))
            allowed = self._profile.ttft_allowed(self._targets, job.prompt_tokens)
            self._clock.after(allowed, self._check, name)
        self.router.begin(name, job)

    def _check(self, name: str) -> None:
        if self.requests[name].first is None:
            self._judge(name, is_good=False)

    def _end(self, name: str, refused_for: Target | None) -> None:
        progress = self.requests[name]
        if progress.job.is_scored and refused_for:
            self._refused[name] = refused_for
            self._judge(name, is_good=False)
        elif progress.job.is_scored:
            self._judge(name, is_good=meets_targets(progress, self._profile, self._targets))
        self._arrivals.ended(progress.job)

    def _judge(self, name: str, *, is_good: bool) -> None:
        if name not in self._verdicts:
            self._verdicts[name] = is_good
            self._misses += not is_good

    def _outcome(self, rate: float) -> Outcome:
        judged, count = [self.requests[name] for name in self._verdicts], len(self._verdicts)
        served = [progress for progress in judged if progress.last is not None]
        times = np.array([_latencies(progress) for progress in served]).reshape(-1, 2)
        slow = sum(itl > (self._targets.inter_token or itl) for itl in times[:, 1].tolist())
        late = sum(
            p.first is None
            or p.first - p.arrived > self._profile.ttft_allowed(self._targets, p.job.prompt_tokens)
            for p in judged
        )
        for_itl = sum(target == "inter_token" for target in self._refused.values())
        prompts = sum(progress.job.prompt_tokens for progress in served)
        computed = sum(min(progress.computed, progress.job.prompt_tokens) for progress in served)
        ends = list(chain.from_iterable((p.arrived, p.last or p.arrived) for p in judged))
        return Outcome(
            rate=rate,
            attainment=1 - self._misses / count,
            refused=len(self._refused) / count,
            hit_rate=1 - computed / prompts if prompts else 0,
            tokens_per_second=sum(p.job.output_tokens for p in served)
            / (max(ends) - min(ends) or 1),
            ttft=_percentiles(times[:, 0]),
            inter_token=_percentiles(times[:, 1]),
            missed_ttft=(late - for_itl) / count,
            missed_inter_token=(slow + for_itl) / count,
            prefill=sum(self._prefills) / len(self._prefills),
        )


def meets_targets(progress: Progress, profile: Profile, targets: Targets) -> bool:
    ttft, itl = _latencies(progress)
    allowed = profile.ttft_allowed(targets, progress.job.prompt_tokens)
    return ttft <= allowed and itl <= (targets.inter_token or itl)


def _latencies(progress: Progress) -> tuple[float, float]:
    assert progress.first is not None
    assert progress.last is not None
    itl = (progress.last - progress.first) / max(progress.generated - 1, 1)
    return progress.first - progress.arrived, itl


def _percentiles(values: np.ndarray) -> dict[str, float]:
    return {f"p{p}": float(np.percentile(values, p)) if len(values) else 0 for p in (50, 90, 99)}
