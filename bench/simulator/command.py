"""The `baton bench simulate` command."""

import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Option

from baton.errors import SetupError
from bench.simulator.bound import Bounds
from bench.simulator.choices import (
    PEERS_NOTE,
    Part,
    ProfileName,
    choose_policies,
    choose_profile,
    choose_workload,
    rate_of,
    scaled_targets,
    shares_of_bounds,
)
from bench.simulator.compare import Report, Trial, in_processes
from bench.simulator.family import RECIPES
from bench.simulator.policies import POLICIES


def simulate(
    trace: Annotated[
        Path | None, Option(help="In Mooncake's format; by default, the agent workload.")
    ] = None,
    workload: Annotated[
        str | None, Option(help=f"A generated one, in place of a trace: {', '.join(RECIPES)}.")
    ] = None,
    workers: Annotated[int, Option(min=1, max=1024)] = 16,
    profile: ProfileName = "kimi-h200",
    policy: Annotated[
        list[str] | None, Option(help="May be repeated; by default, all. Or `ablations`.")
    ] = None,
    part: Annotated[Part, Option(help="Which half of the trace.")] = "all",
    requests: Annotated[int | None, Option(min=2, help="Only this many of that part.")] = None,
    rate: Annotated[
        float | None, Option(min=0.001, max=1e6, help="Requests a second, in place of a search.")
    ] = None,
    prefill: Annotated[int | None, Option(min=0, help="By default, each policy's best.")] = None,
    scale: Annotated[float, Option(min=0.01, max=100, help="Of both latency targets.")] = 1,
    host_tokens: Annotated[
        int | None, Option(min=0, max=10**9, help="In each worker's host tier.")
    ] = None,
    tune: Annotated[bool, Option("--tune", help="Also find each policy's best settings.")] = False,
    plot: Annotated[Path | None, Option(help="Also draw the goodputs, as SVG or PNG.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one object, by policy.")] = False,
) -> None:
    """Simulate a cluster, and compare Baton's placement with other routers' formulas."""
    if prefill is not None and prefill >= workers:
        raise SetupError("--prefill must leave at least one of the --workers to decode.")
    if workload and (trace or requests or part != "all"):
        raise SetupError("--workload takes no --trace, --part or --requests.")
    if plot and not (plot.suffix.lower() in (".svg", ".png") and os.access(plot.parent, os.W_OK)):
        raise SetupError(f"--plot needs an .svg or .png file in a writable folder, not {plot}.")
    if plot and rate:
        raise SetupError("--plot shows a search for goodput, so it takes no --rate.")
    machine = choose_profile(profile, workers, prefill)
    policies = choose_policies(policy or list(POLICIES))
    machine = machine if host_tokens is None else replace(machine, host_tokens=host_tokens)
    jobs = choose_workload(trace or workload, machine, workers, part, requests)
    trial = Trial(machine, jobs, workers, scaled_targets(machine, scale), prefill)
    bounds = trial.bounds  # found once, before the trial is copied to other processes
    reports = in_processes([partial(trial.report, own, rate, tune) for own in policies.values()])
    results = dict(zip(policies, reports, strict=True))
    about = {"profile": f"simulated: {machine.label}", "ideal_hit_rate": jobs.ideal_hit_rate}
    if as_json:
        print(json.dumps({name: own | about for name, own in results.items()}, indent=2))
    else:
        Console(markup=False).print(_table(results, about, bounds, tune))
    if plot:
        from bench.simulator.plot import plot as draw  # matplotlib takes a second to load

        draw(results, f"Simulated: {machine.label}.\n{PEERS_NOTE}", plot)


def _table(
    results: dict[str, Report], about: dict[str, Any], bounds: Bounds, is_tuned: bool
) -> Table:
    columns = "Policy", "Pre-\nfill", "Req.\n/s", "Of the\nbounds"
    shares = "Met\nboth", "Refused", "Hit\nrate"
    latencies = "TTFT, s\np50, p90", "ITL, ms\np90"
    caption = f"All {about['profile']}. The ideal hit rate is {about['ideal_hit_rate']:.1%}."
    caption += f" The bounds are {bounds.steady_rate:.3g} requests a second sustained,"
    caption += f" {bounds.bound:.3g} for this run, and {bounds.bound_with_shedding:.3g}"
    caption += f" with shedding. {PEERS_NOTE}"
    if any(own["rate"] > bounds.steady_rate for own in results.values()):
        caption += " A rate above the first bound relies on refusals, or on a backlog at the end."
    caption += "" if is_tuned else " --tune also finds their best settings."
    table = Table(*columns, *shares, *latencies, box=None, padding=(0, 1, 0, 0), caption=caption)
    for name, own in results.items():
        table.add_row(
            name,
            f"{round(own['mean_prefill'], 1):g}",
            rate_of(own, own["rate"]),
            shares_of_bounds(own),
            f"{own['attainment']:.1%}",
            f"{own['refused']:.1%}",
            f"{own['hit_rate']:.1%}",
            f"{own['ttft']['p50']:.2f}, {own['ttft']['p90']:.2f}",
            f"{own['inter_token']['p90'] * 1e3:.1f}",
        )
    return table
