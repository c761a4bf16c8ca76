"""Goodput: the highest request rate at which 90% of requests meet both latency targets."""

from dataclasses import dataclass
from statistics import median
from typing import NamedTuple, Self

from bench.common.figures import GOOD_SHARE, measure
from bench.common.load import Sample, seconds_of

SLACK = 5  # the targets are this many times the unloaded medians
SCALES = {"half": 0.5, "targets": 1, "double": 2}


class Latency(NamedTuple):
    ttft: float
    inter_token: float  # a request's mean

    def times(self, factor: float) -> "Latency":
        return Latency(self.ttft * factor, self.inter_token * factor)


@dataclass
class Level:
    """The results at one load level, which is a number of concurrent sessions."""

    sessions: int
    seconds: float
    latencies: list[Latency]  # of the requests that did not fail
    failed: int
    tokens: float  # of prompts and output
    cached_share: float | None

    @classmethod
    def of(cls, sessions: int, samples: list[Sample]) -> Self:
        good = [sample for sample in samples if sample.error is None]
        latencies = [Latency(sample.ttft, sample.mean_itl) for sample in good]
        tokens = sum(s.usage.get("prompt_tokens", 0) + s.output_tokens for s in good)
        cached, failed = measure(samples)["cached_share"], len(samples) - len(good)
        return cls(sessions, seconds_of(samples), latencies, failed, tokens, cached)

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    def attainment(self, targets: Latency) -> float:
        met = sum(a <= targets.ttft and b <= targets.inter_token for a, b in self.latencies)
        return met / (len(self.latencies) + self.failed)


def targets_from(unloaded: list[Level]) -> Latency:
    latencies = [latency for level in unloaded for latency in level.latencies]
    return Latency(*map(median, zip(*latencies, strict=True))).times(SLACK)


def goodput(levels: list[Level], targets: Latency) -> float:
    """Interpolates between the last level that meets the targets and the next."""
    points = [(level.rate, level.attainment(targets)) for level in levels]
    if not (good := [index for index, (_, share) in enumerate(points) if share >= GOOD_SHARE]):
        return 0
    last, best = good[-1], max(points[index][0] for index in good)
    if last + 1 == len(points):
        return best
    (rate, share), (next_rate, next_share) = points[last : last + 2]
    return max(best, rate + (next_rate - rate) * (share - GOOD_SHARE) / (share - next_share))
