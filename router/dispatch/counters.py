"""One router's counters and histograms for one model, in a form that can be summed over routers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, get_args

from baton.directory import Counts
from baton.messages import DraftCount, DraftSource, Fetched, Load

OUTCOMES = "completed", "aborted", "failed", "refused"
TOKEN_KINDS = "input", "cached_input", "output"
CACHE_TIERS = "device", "host", "disk", "peer"
DRAFT_SOURCES: tuple[DraftSource, ...] = get_args(DraftSource)
WarmUpOutcome = Literal["completed", "overtaken", "dropped"]
WARM_UP_OUTCOMES: tuple[WarmUpOutcome, ...] = get_args(WarmUpOutcome)
IN_FLIGHT = "under_way"  # the only gauge among the counts: the requests that are open now
# These follow the workers' own totals, which every router sees. So each router counts for the whole
# cluster, and the largest count is taken in place of the sum.
_SHARED = "drafted", "accepted"

_ITL_BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.035, 0.05),
    *(0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0, 2.5, 10.0),
)
_TTFT_BOUNDS = (
    *(0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 1.5, 2.0, 3.0, 5.0, 7.5, 10.0, 20.0, 40.0, 120.0),
)
_DURATION_BOUNDS = tuple(0.01 * 2**power for power in range(18))
BOUNDS: dict[str, tuple[float, ...]] = {
    "ttft": _TTFT_BOUNDS,
    "inter_token": _ITL_BOUNDS,
    "time_per_token": _ITL_BOUNDS,
    "duration": _DURATION_BOUNDS,
}


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        """Adds `count` equal values whose sum is `seconds`."""
        self.counts[bisect_left(self._bounds, seconds / count)] += count
        self.sum += seconds


class Counters:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()  # by name and label
        self.histograms = {name: Histogram(bounds) for name, bounds in BOUNDS.items()}
        self.inter_token = self.histograms["inter_token"]
        self.output_tokens = 0
        self._read_seconds = 0.0

    def count_transfer(self, notice: Fetched, block_bytes: int) -> None:
        self.counts["transfers", "failed" if notice.failure else "completed"] += 1
        self.counts["transfer", "bytes"] += notice.blocks * block_bytes
        self._read_seconds += notice.read_seconds

    def count_warm_up(self, outcome: WarmUpOutcome) -> None:
        self.counts["warm_ups", outcome] += 1

    def count_drafts(self, before: Load, after: Load) -> None:
        for source, count in after.drafts.items():
            earlier = before.drafts.get(source, DraftCount())
            self.counts["drafted", source] += count.drafted - earlier.drafted
            self.counts["accepted", source] += count.accepted - earlier.accepted

    def snapshot(self, model: str) -> Counts:
        found: Counts = {(model, *key): count for key, count in self.counts.items()}
        found[model, "tokens", "output"] = self.output_tokens
        found[model, "transfer", "seconds"] = self._read_seconds
        for name, histogram in self.histograms.items():
            buckets = zip(_buckets(name), histogram.counts, strict=True)
            found |= {(model, name, bucket): count for bucket, count in buckets if count}
            found[model, name, "sum"] = histogram.sum
        return found


def add_up(parts: Iterable[Counts]) -> Counts:
    total: Counts = {}
    for part in parts:
        for key, count in part.items():
            so_far = total.get(key, 0)
            total[key] = max(so_far, count) if is_shared(key) else so_far + count
    return total


def is_shared(key: tuple[str, str, str]) -> bool:
    return key[1] in _SHARED


def without_gauges(counts: Counts) -> Counts:
    return {key: count for key, count in counts.items() if key[1] != IN_FLIGHT}


def by_label(counts: Counts, model: str, name: str, labels: Iterable[str]) -> dict[Any, Any]:
    return {label: counts.get((model, name, label), 0) for label in labels}


def histogram_of(counts: Counts, model: str, name: str) -> dict[str, Any]:
    return {
        "bounds": BOUNDS[name],
        "counts": list(by_label(counts, model, name, _buckets(name)).values()),
        "sum": counts.get((model, name, "sum"), 0.0),
    }


def _buckets(name: str) -> list[str]:
    """Buckets are named by their bounds, so counts from another release are never misread."""
    return [*map(str, BOUNDS[name]), "inf"]
