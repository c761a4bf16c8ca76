"""The `baton bench simulate` command."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from rich.console import Console
from rich.progress import track
from rich.table import Table
from typer import Option

from baton.errors import SetupError
from baton.specs import Targets
from bench.simulator.compare import Trial
from bench.simulator.jobs import Workload, from_agents, from_trace, read_trace
from bench.simulator.policies import ABLATIONS, POLICIES, Policy
from bench.simulator.profiles import PROFILES, Profile

_PEERS = "Other routers are our implementations of their formulas."
_Part = Literal["all", "first", "second"]


def simulate(
    trace: Annotated[
        Path | None, Option(help="In Mooncake's format; by default, the agent workload.")
    ] = None,
    workers: Annotated[int, Option(min=1, max=1024)] = 16,
    profile: Annotated[Literal["kimi-h200", "smollm-cpu"], Option()] = "kimi-h200",
    policy: Annotated[
        list[str] | None, Option(help="May be repeated; by default, all. Or `ablations`.")
    ] = None,
    part: Annotated[_Part, Option(help="Which half of the trace.")] = "all",
    requests: Annotated[int | None, Option(min=2, help="Only this many of that part.")] = None,
    rate: Annotated[
        float | None, Option(min=0.001, max=1e6, help="Requests a second, in place of a search.")
    ] = None,
    prefill: Annotated[int | None, Option(min=0, help="By default, each policy's best.")] = None,
    scale: Annotated[float, Option(min=0.01, max=100, help="Of both latency targets.")] = 1,
    host_tokens: Annotated[
        int | None, Option(min=0, max=10**9, help="In each worker's host tier.")
    ] = None,
    tune: Annotated[bool, Option("--tune", help="First find the best settings at --rate.")] = False,
    plot: Annotated[Path | None, Option(help="Also draw the goodputs, as SVG or PNG.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one object, by policy.")] = False,
) -> None:
    """Simulate a cluster, and compare Baton's placement with other routers' formulas."""
    if prefill is not None and prefill >= workers:
        raise SetupError("--prefill must leave at least one of the --workers to decode.")
    if tune and not rate:
        raise SetupError("--tune needs a --rate, near the goodput.")
    if plot and not (plot.suffix.lower() in (".svg", ".png") and os.access(plot.parent, os.W_OK)):
        raise SetupError(f"--plot needs an .svg or .png file in a writable folder, not {plot}.")
    if plot and rate:
        raise SetupError("--plot shows a search for goodput, so it takes no --rate.")
    machine, policies = PROFILES[profile], _policies(policy or list(POLICIES))
    machine = machine if host_tokens is None else replace(machine, host_tokens=host_tokens)
    workload = _workload(machine, workers, trace, part, requests)
    own = machine.targets
    targets = Targets(ttft=own.ttft * scale, inter_token=(own.inter_token or 0) * scale)
    results = _compare(Trial(machine, workload, workers, targets, prefill), policies, rate, tune)
    about = {"profile": f"simulated: {machine.label}", "ideal_hit_rate": workload.ideal_hit_rate}
    if as_json:
        print(json.dumps({name: own | about for name, own in results.items()}, indent=2))
    else:
        Console(markup=False).print(_table(results, about))
    if plot:
        from bench.simulator.plot import plot as draw  # matplotlib takes a second to load

        draw(results, f"Simulated: {machine.label}.\n{_PEERS}", plot)


def _policies(names: list[str]) -> dict[str, Policy]:
    known = POLICIES | ABLATIONS
    names = [own for name in names for own in (ABLATIONS if name == "ablations" else [name])]
    if unknown := [name for name in names if name not in known]:
        raise SetupError(f"There is no policy {unknown[0]!r}. There are {', '.join(known)}.")
    return {name: known[name] for name in names}


def _workload(
    profile: Profile, workers: int, trace: Path | None, part: _Part, requests: int | None
) -> Workload:
    if trace is None:
        return from_agents(profile.agents, workers, profile.grain, seed=part)
    entries = read_trace(trace)
    middle = len(entries) // 2
    entries = {"all": entries, "first": entries[:middle], "second": entries[middle:]}[part]
    return from_trace(entries[:requests], profile.grain)


def _compare(
    trial: Trial, policies: dict[str, Policy], rate: float | None, tune: bool
) -> dict[str, dict[str, Any]]:
    count, console = min(len(policies), len(os.sched_getaffinity(0))), Console(stderr=True)
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as processes:
        jobs = [processes.submit(_report, trial, own, rate, tune) for own in policies.values()]
        shown = track(jobs, "Simulating", console=console, disable=not console.is_terminal)
        return dict(zip(policies, [job.result() for job in shown], strict=True))


def _report(trial: Trial, policy: Policy, rate: float | None, tune: bool) -> dict[str, Any]:
    return trial.report(trial.tuned(policy, rate) if tune and rate else policy, rate)


def _table(results: dict[str, dict[str, Any]], about: dict[str, Any]) -> Table:
    columns = "Policy", "Prefill\nworkers", "Requests/s", "Met both\ntargets", "Refused"
    latencies = "TTFT, s\np50, p90", "Inter-token,\nms, p90"
    caption = f"All {about['profile']}. The ideal hit rate is {about['ideal_hit_rate']:.1%}."
    caption += f" {_PEERS}"
    table = Table(*columns, "Hit rate", *latencies, box=None, caption=caption)
    for name, own in results.items():
        table.add_row(
            name,
            str(own["settings"]["prefill"]),
            f"{own['rate']:.3g}",
            f"{own['attainment']:.1%}",
            f"{own['refused']:.1%}",
            f"{own['hit_rate']:.1%}",
            f"{own['ttft']['p50']:.2f}, {own['ttft']['p90']:.2f}",
            f"{own['inter_token']['p90'] * 1e3:.1f}",
        )
    return table
