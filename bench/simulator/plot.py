"""Draws each policy's share of requests that met the targets, against the rate of requests."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bench.common.figures import GOOD_SHARE


def plot(results: dict[str, dict[str, Any]], title: str, path: Path) -> None:
    figure = Figure((9, 3.8), layout="constrained")
    curves, bars = figure.subplots(1, 2, width_ratios=(3, 2))
    for name, own in results.items():
        (line,) = curves.plot(*zip(*own["attainment_by_rate"], strict=True), "o-", markersize=4)
        bars.bar_label(
            bars.barh(name, own["goodput"], color=line.get_color()), fmt="%.3g", padding=2
        )
    for name, style in (("bound", "--"), ("bound_with_shedding", ":")):
        if bound := next(iter(results.values()))[name]:
            bars.axvline(bound, color="grey", linestyle=style, label=name.replace("_", " "))
            bars.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    curves.axhline(GOOD_SHARE, color="grey", linewidth=0.8, linestyle="--")
    curves.set(xlabel="Requests a second", ylabel="Met both targets")
    curves.yaxis.set_major_formatter(PercentFormatter(1))
    bars.set(xlabel="Goodput, requests a second")
    bars.invert_yaxis()
    for axes in (curves, bars):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path)
