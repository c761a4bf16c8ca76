"""How deep a simulated worker's streams draft. The engine's own pricing decides."""

from dataclasses import dataclass
from typing import NamedTuple, cast

from bench.simulator.profiles import Profile
from engine.scheduler.calibration import Calibration, Work
from engine.scheduler.draft_pricing import DraftPricing, Offer
from engine.scheduler.sequence import Sequence


class Drafts(NamedTuple):
    depth: int = 0  # for each stream
    tokens: float = 1  # that a step is expected to give each stream


@dataclass(frozen=True)
class _Stream:
    num_computed_tokens: int


class DraftPlanner:
    """Prices one stream of the mean context, as a worker in lockstep does that has only one."""

    def __init__(self, profile: Profile) -> None:
        self._profile, self._calibration = profile, Calibration(profile.rates)
        self._calibration.shortest_step = profile.rates.seconds_per_step
        self._probs = [profile.draft_acceptance ** (n + 1) for n in range(profile.draft_tokens)]

    def choose(self, streams: int, context: float, seconds: float) -> Drafts:
        """`context` is of all the streams, in simulated tokens. `seconds` is the step's room."""
        total = round(context * self._profile.grain)
        stream = cast(Sequence, _Stream(total // streams))
        pricing = DraftPricing(self._calibration, [stream], 0, Work(context=total, streams=streams))
        slots = self._profile.max_running - streams
        picks = pricing.choose([Offer(stream, True, self._probs)], slots, seconds)
        depth = picks[stream].tokens if picks else 0
        return Drafts(depth, 1 + sum(self._probs[:depth]))
