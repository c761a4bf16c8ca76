"""The report's plots, each as a caption and an SVG."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, TypeAlias

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.common.figures import GOOD_SHARE, percentile

_Level: TypeAlias = dict[str, Any]
_Reading: TypeAlias = Callable[[_Level], float | None]
_RATE = "Requests a second"


def plots(results: dict[str, Any]) -> Iterator[tuple[str, bytes]]:
    dollars = results["hourly_cost"] / 3600 * 1e6  # the cost of a million tokens at 1 token/s
    works = dict(results["works"])
    if agents := works.pop("agents", None):
        yield from _agent_plots(agents, dollars)
    if works:
        speeds = {n: {k: s["speed"] for k, s in w["summary"].items()} for n, w in works.items()}
        costs = {
            work: {name: {k: dollars / v for k, v in own.items()} for name, own in servers.items()}
            for work, servers in speeds.items()
        }
        yield "Speed in each workload", _drawn(_bars, speeds, "Tokens a second")
        yield "Cost in each workload", _drawn(_bars, costs, "USD for a million tokens")


def _agent_plots(agents: dict[str, Any], dollars: float) -> Iterator[tuple[str, bytes]]:
    def tail(index: int, unit: float) -> _Reading:
        return lambda level: percentile([unit * own[index] for own in level["latencies"]], 0.9)

    def cost(level: _Level) -> float | None:
        return dollars * level["seconds"] / level["tokens"] if level["tokens"] else None

    targets, summaries = agents["targets"], agents["summary"].items()
    scales = "half", "targets", "double"
    goodputs = {scale: {name: own[scale] for name, own in summaries} for scale in scales}
    yield "Agents: goodput, by latency targets", _drawn(_bars, goodputs, _RATE)
    curves: dict[str, tuple[_Reading, str, float | None]] = {
        "first token against throughput": (tail(0, 1), "p90, seconds", targets["ttft"]),
        "time between tokens against throughput": (
            tail(1, 1000),
            "p90 of requests' means, ms",
            1000 * targets["inter_token"],
        ),
        "requests that met both targets": (lambda level: level["attainment"], "Share", GOOD_SHARE),
        "hit rate": (lambda level: level["cached_share"], "Cached share of prompt tokens", None),
        "cost": (cost, "USD for a million tokens, in and out", None),
    }
    for caption, curve in curves.items():
        yield f"Agents: {caption}", _drawn(_curves, agents["levels"], *curve)


def _curves(
    axes: Axes, servers: dict[str, list[_Level]], read: _Reading, label: str, target: float | None
) -> list[Any]:
    """A point for each number of sessions, at its medians."""
    lines = []
    for levels in servers.values():
        found = defaultdict(list)
        for level in levels:
            if (value := read(level)) is not None:
                found[level["sessions"]].append((level["rate"], value))
        rates, values = ([median(p[i] for p in own) for own in found.values()] for i in (0, 1))
        lines += axes.plot(rates, values, "o-", markersize=4)
    if target is not None:
        axes.axhline(target, color="grey", linewidth=0.8, linestyle="--")
    axes.set(xlabel=_RATE, ylabel=label, xlim=(0, None), ylim=(0, 1.05 * axes.get_ylim()[1]))
    return list(zip(lines, servers, strict=True))


def _bars(axes: Axes, groups: dict[str, dict[str, dict[str, float]]], label: str) -> list[Any]:
    names, bars = list(next(iter(groups.values()))), []
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        places = [place - 0.4 + (index + 0.5) * width for place in range(len(groups))]
        heights = [group[name]["median"] for group in groups.values()]
        bars.append(axes.bar(places, heights, width))
        labels = [f"{height:.0f}" if height >= 100 else f"{height:.3g}" for height in heights]
        axes.bar_label(bars[-1], labels, fontsize=8)
    axes.set_xticks(range(len(groups)), list(groups))
    axes.set(ylabel=label)
    return list(zip(bars, names, strict=True))


def _drawn(draw: Callable[..., list[Any]], *arguments: Any) -> bytes:
    with rc_context({"text.parse_math": False, "font.size": 9}):  # a server's name is just text
        figure, svg = Figure((4.8, 3.2), layout="constrained"), io.BytesIO()
        axes = figure.subplots()
        handles, names = zip(*draw(axes, *arguments), strict=True)
        figure.legend(handles, names, loc="outside upper center", ncols=3, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(svg, format="svg")
    return svg.getvalue()
