"""Reduces samples to figures, and runs to medians and ratios."""

from itertools import pairwise
from statistics import median
from typing import Any, TypeAlias

from rich.table import Table

from bench.common.load import Sample, seconds_of

Figures: TypeAlias = dict[str, float | None]

GOOD_SHARE = 0.9  # the share of requests that must meet their targets, for goodput

_LABELS = {
    "output_tokens_per_second": "Output tokens/s",
    "ttft_p50_ms": "TTFT p50, ms",
    "ttft_p99_ms": "TTFT p99, ms",
    "inter_token_p50_ms": "Inter-token p50, ms",
    "inter_token_p99_ms": "Inter-token p99, ms",
    "prompt_tokens": "Prompt tokens, mean",
    "output_tokens": "Output tokens, mean",
    "cached_share": "Cached share",
    "failed": "Failed requests",
}


def measure(samples: list[Sample]) -> Figures:
    """Throughput is over the whole run, prefill included. A figure that is unknown is None."""
    good = [sample for sample in samples if sample.error is None]
    output = sum(s.output_tokens for s in good)
    prompt = sum(s.usage.get("prompt_tokens", 0) for s in good)
    details = [detail for s in good if (detail := s.usage.get("prompt_tokens_details"))]
    cached = sum(detail.get("cached_tokens") or 0 for detail in details)
    ttfts = [1000 * s.ttft for s in good]
    gaps = [1000 * (later - earlier) for s in good for earlier, later in pairwise(s.arrivals)]
    return {
        "output_tokens_per_second": output / seconds_of(samples),
        "ttft_p50_ms": percentile(ttfts, 0.5),
        "ttft_p99_ms": percentile(ttfts, 0.99),
        "inter_token_p50_ms": percentile(gaps, 0.5),
        "inter_token_p99_ms": percentile(gaps, 0.99),
        "prompt_tokens": prompt / len(good) if prompt else None,
        "output_tokens": output / len(good) if good else None,
        "cached_share": cached / prompt if details and prompt else None,
        "failed": len(samples) - len(good),
    }


def summarize(runs: list[Figures]) -> dict[str, Any]:
    return {name: spread([run.get(name) for run in runs]) for name in _LABELS}


def speedups(first: list[Figures], second: list[Figures]) -> dict[str, Any]:
    """How many times faster the first server was, with ratios taken run by run."""

    def ratios(name: str) -> list[float | None]:
        pairs = [(a[name], b[name]) for a, b in zip(first, second, strict=True)]
        return [(b / a if name.endswith("_ms") else a / b) if a and b else None for a, b in pairs]

    return {name: spread(ratios(name)) for name in _LABELS if name.endswith(("_ms", "_second"))}


def as_table(columns: list[tuple[str, dict[str, Any]]]) -> Table:
    table = Table("Median (range)", *(title for title, _ in columns), box=None)
    for name, label in _LABELS.items():
        table.add_row(label, *(cell(summary.get(name)) for _, summary in columns))
    return table


def percentile(values: list[float], share: float) -> float | None:
    if not values:
        return None
    ordered, at = sorted(values), share * (len(values) - 1)
    low, high = ordered[int(at)], ordered[min(int(at) + 1, len(values) - 1)]
    return low + (high - low) * (at % 1)


def spread(values: list[float | None]) -> dict[str, float] | None:
    known = [value for value in values if value is not None]
    return {"median": median(known), "min": min(known), "max": max(known)} if known else None


def cell(figure: dict[str, float] | None) -> str:
    if figure is None:
        return "-"
    middle, low, high = (f"{v:.0f}" if v >= 100 else f"{v:.3g}" for v in figure.values())
    return middle if low == high else f"{middle} ({low}-{high})"
