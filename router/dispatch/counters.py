"""What one router has counted of one model, in a form that adds up over routers. Pure."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from typing import Any

from baton.directory import Counts
from baton.messages import Fetched

OUTCOMES = "completed", "aborted", "failed", "refused"
TOKEN_KINDS = "input", "cached_input", "output"
CACHE_TIERS = "device", "host", "disk", "peer"
UNDER_WAY = "under_way"  # the name of the only counts that fall: the requests that are open now

_GAPS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.035, 0.05),
    *(0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0, 2.5, 10.0),
)
_WAITS = (
    *(0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 1.5, 2.0, 3.0, 5.0, 7.5, 10.0, 20.0, 40.0, 120.0),
)
_DURATIONS = tuple(0.01 * 2**power for power in range(18))
BOUNDS: dict[str, tuple[float, ...]] = {
    "ttft": _WAITS,
    "inter_token": _GAPS,
    "time_per_token": _GAPS,
    "duration": _DURATIONS,
}


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        """`count` values that come to `seconds` together."""
        self.counts[bisect_left(self._bounds, seconds / count)] += count
        self.sum += seconds


class Counters:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()  # by name and label
        self.histograms = {name: Histogram(bounds) for name, bounds in BOUNDS.items()}
        self.inter_token = self.histograms["inter_token"]
        self.output_tokens = 0
        self._read_seconds = 0.0

    def fetched(self, notice: Fetched, block_bytes: int) -> None:
        self.counts["transfers", "failed" if notice.failure else "completed"] += 1
        self.counts["transfer", "bytes"] += notice.blocks * block_bytes
        self._read_seconds += notice.read_seconds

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
            total[key] = total.get(key, 0) + count
    return total


def only_counters(counts: Counts) -> Counts:
    """What still holds of a router's counts once it has gone."""
    return {key: count for key, count in counts.items() if key[1] != UNDER_WAY}


def by_label(counts: Counts, model: str, name: str, labels: Iterable[str]) -> dict[Any, Any]:
    return {label: counts.get((model, name, label), 0) for label in labels}


def histogram_of(counts: Counts, model: str, name: str) -> dict[str, Any]:
    return {
        "bounds": BOUNDS[name],
        "counts": list(by_label(counts, model, name, _buckets(name)).values()),
        "sum": counts.get((model, name, "sum"), 0.0),
    }


def _buckets(name: str) -> list[str]:
    """Named by their bounds, so that counts left by another version are never misread."""
    return [*map(str, BOUNDS[name]), "inf"]
