"""The report's figures as rows of text, for the terminal and the page."""

from collections.abc import Iterator
from typing import Any

from bench.common.figures import cell

_LABELS = {
    "speed": "{title}, tokens/s",
    "speed_with_prefill": "The same, with the time of their prefill",
    "cached_share": "Cached share of its prompts",
    "limit": "This machine's limit for it, tokens/s",
    "share_of_limit": "Share of that limit",
    "targets": "{title}, requests/s",
    "half": "The same, at half the latency targets",
    "double": "The same, at double",
    "last_attainment": "Within the targets at the most sessions; from 0.9, goodput may be higher",
}


def headings(results: dict[str, Any]) -> list[str]:
    first, *others = results["servers"]
    return ["Median (range)", first, *others, *(f"{first} / {other}" for other in others)]


def rows(results: dict[str, Any]) -> Iterator[list[str]]:
    for work in results["works"].values():
        summaries, speedups = list(work["summary"].values()), work["speedup"].values()
        for figure, label in _LABELS.items():
            if figure in summaries[0]:
                cells = (cell(own.get(figure)) for own in (*summaries, *speedups))
                yield [label.format(title=work["title"]), *cells]
