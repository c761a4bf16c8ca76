"""Computes recent rates and quantiles from a cluster's cumulative counters."""

from collections import deque
from dataclasses import dataclass
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

WINDOW_SECONDS = 20


@dataclass
class Recent:
    """The change in one model's counters over `seconds`."""

    seconds: float
    totals: Json
    kv_bytes: int


class History:
    """The statuses of the last `WINDOW_SECONDS`."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, Json]] = deque()

    def add(self, now: float, status: Json) -> None:
        self._samples.append((now, status))
        while now - self._samples[0][0] > WINDOW_SECONDS:
            self._samples.popleft()

    def recent(self, model: str) -> Recent | None:
        """Covers the whole window, or the part of it since the counters were reset."""
        *earlier, (now, status) = self._samples
        for then, old in earlier:
            totals = _subtract(status["totals"].get(model, {}), old["totals"].get(model, {}))
            if totals and now > then:
                return Recent(now - then, totals, _bytes_moved(old, status, model))
        return None


def quantile(histogram: Json, share: float) -> float | None:
    """Interpolates within the bucket, as Prometheus does."""
    edges = [0, *histogram["bounds"], histogram["bounds"][-1]]
    rank = share * sum(histogram["counts"])
    for index, count in enumerate(histogram["counts"]):
        if count and rank <= count:
            return edges[index] + (edges[index + 1] - edges[index]) * rank / count
        rank -= count
    return None


def _subtract(now: Json, before: Json) -> Json | None:
    """Returns None if any counter has decreased, which means a reset."""
    if not (now and before):
        return None
    change: Json = {}
    for kind in ("requests", "tokens"):
        change[kind] = {name: count - before[kind][name] for name, count in now[kind].items()}
    amounts = [*change["requests"].values(), *change["tokens"].values()]
    for kind in ("ttft", "inter_token"):
        counts = [a - b for a, b in zip(now[kind]["counts"], before[kind]["counts"], strict=False)]
        change[kind] = {"bounds": now[kind]["bounds"], "counts": counts}
        amounts += counts
    return change if min(amounts) >= 0 else None


def _bytes_moved(before: Json, now: Json, model: str) -> int:
    """Only workers that were there at both times count."""
    had = {worker["id"]: worker["kv_bytes_received"] for worker in before["workers"]}
    own = [worker for worker in now["workers"] if worker["model"] == model and worker["id"] in had]
    return sum(max(0, worker["kv_bytes_received"] - had[worker["id"]]) for worker in own)
