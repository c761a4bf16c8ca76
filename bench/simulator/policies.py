"""The policies that are compared, and the settings among which each one's best was found."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from baton.deadlines import Deadline
from baton.specs import Targets
from bench.simulator.cluster import Placer
from bench.simulator.peers import Dynamo, Llmd, Mooncake, RoundRobin, Smg
from bench.simulator.profiles import Profile
from router.placement.cost import CostModel, Estimate
from router.placement.plans import PlacementRequest
from router.placement.view import WorkerView

_CONTEXT_RATES = {f"seconds_per_{unit}": 0 for unit in ("pair", "short_pair", "context_token")}


@dataclass
class _Ablated(CostModel):
    """The router's cost model, in which each switch turns off one feature."""

    computes_locally: bool = True
    sees_context: bool = True
    sees_promises: bool = True
    has_deadlines: bool = True

    def deadline(self, cold: float, uncached: float, waited: float) -> Deadline | None:
        return super().deadline(cold, uncached, waited) if self.has_deadlines else None

    def estimates(
        self, request: PlacementRequest, workers: Sequence[WorkerView], now: float
    ) -> list[Estimate]:
        true = [(worker.load, worker.promised) for worker in workers]
        for worker in workers:
            if not self.sees_context:
                worker.load = replace(
                    worker.load, rates=replace(worker.load.rates, **_CONTEXT_RATES)
                )
            worker.promised = worker.promised if self.sees_promises else Counter()
        plans = super().estimates(request, workers, now)
        for worker, (load, promised) in zip(workers, true, strict=True):
            worker.load, worker.promised = load, promised
        remote = [plan for plan in plans if plan.placement.prefill]
        return plans if self.computes_locally else remote or plans


def _baton(profile: Profile, targets: Targets, **switches: Any) -> CostModel:
    return (_Ablated if switches else CostModel)(targets, **switches)


def _refusing(profile: Profile, targets: Targets) -> CostModel:
    return _baton(profile, replace(targets, deadline=targets.ttft))


class Policy(NamedTuple):
    label: str
    make: Callable[..., Placer]
    settings: dict[str, Any] = {}
    choices: dict[str, tuple] = {}  # the values that `--tune` tries for each setting
    is_auto: bool = False  # its workers have `role: auto`, and so it needs no split


_OURS = "our implementation of the formula of "
POLICIES = {
    "baton": Policy("Baton's router", _baton, is_auto=True),
    "round_robin": Policy("round robin", RoundRobin),
    "dynamo": Policy(
        _OURS + "Dynamo",
        Dynamo,
        choices={"weight": (1, 4, 16), "local_tokens": (0, 2048, 8192)},
    ),
    "llm-d": Policy(
        _OURS + "llm-d",
        Llmd,
        settings={"weight": 0.5},
        choices={"weight": (0.5, 3, 10), "local_tokens": (8, 2048, 8192)},
    ),
    "mooncake": Policy(
        _OURS + "Mooncake",
        Mooncake,
        settings={"threshold": 2},
        choices={"threshold": (1, 2), "refuses": (False, True), "slack": (1, 1.1, 1.25)},
    ),
    "smg": Policy(_OURS + "smg", Smg, choices={"threshold": (0.1, 0.3, 0.6), "spread": (2, 8, 64)}),
}
ABLATIONS = {
    f"baton_without_{name}": POLICIES["baton"]._replace(label=label, settings={switch: False})
    for name, label, switch in (
        ("fetch", "Baton without fetching from peers", "fetches"),
        ("local", "Baton with long prompts kept off decode workers", "computes_locally"),
        ("context", "Baton without attention's cost", "sees_context"),
        ("promises", "Baton without credit for blocks being computed", "sees_promises"),
        ("keeping", "Baton without keeping paused sessions", "keeps"),
        ("deadlines", "Baton with prompts in order of arrival", "has_deadlines"),
    )
} | {
    "baton_without_roles": Policy("Baton with a fixed split", _baton),
    "baton_refusing": Policy("Baton with `deadline` at the TTFT target", _refusing, is_auto=True),
}
