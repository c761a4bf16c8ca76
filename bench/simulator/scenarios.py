"""The `baton bench faults` and `baton bench scaling` commands."""

import json
from collections import Counter
from dataclasses import asdict
from typing import Annotated, Literal

from rich.console import Console
from rich.progress import track
from rich.table import Table
from typer import Option

from baton.errors import SetupError
from baton.specs import Bounds, Role, Scaling
from bench.simulator.elastic import SHAPES, Elastic, Scenario
from bench.simulator.faults import run_faults
from bench.simulator.profiles import PROFILES

_DEFAULT = Scaling()
_Seconds = Annotated[float, Option(min=1, max=86_400, help="As in the cluster file's `scaling`.")]


def faults(
    seeds: Annotated[int, Option(min=1, help="How many runs.")] = 300,
    first: Annotated[int, Option(min=0, help="The first one's seed.")] = 0,
) -> None:
    """Simulate crashes, freezes, partitions and bad transfers, and check what is left."""
    console, counts, failed = Console(markup=False), Counter[str](), []
    runs = range(first, first + seeds)
    for seed in track(runs, "Simulating", console=console, disable=not console.is_terminal):
        verdict = run_faults(seed)
        counts += verdict.counts
        if verdict.problems or seeds == 1:
            console.print(f"Seed {seed}, run {verdict.digest}:")
            console.print(*(f"  {line}" for line in verdict.faults + verdict.problems), sep="\n")
        failed += [seed] if verdict.problems else []
    table = Table("Simulated", "Count", box=None)
    for name, count in sorted(counts.items()):
        table.add_row(name, str(count))
    console.print(table)
    if failed:
        raise SetupError(f"{len(failed)} runs failed. Replay one: --first {failed[0]} --seeds 1")


def scaling(
    shape: Annotated[Literal["day", "bursts", "steady"], Option(help="Of the load.")] = "day",
    peak: Annotated[float, Option(min=0.01, max=1000, help="Requests a second.")] = 20,
    minutes: Annotated[float, Option(min=1, max=10_080)] = 60,
    profile: Annotated[Literal["kimi-h200", "smollm-cpu"], Option()] = "kimi-h200",
    start_seconds: Annotated[float, Option(min=0, max=3600, help="Of a new worker.")] = 60,
    up_seconds: _Seconds = _DEFAULT.up_seconds,
    down_seconds: _Seconds = _DEFAULT.down_seconds,
    budget: Annotated[int | None, Option(min=2, help="Of workers, in both roles.")] = None,
    prefill: Annotated[int | None, Option(min=1, max=64, help="A fixed count.")] = None,
    decode: Annotated[int | None, Option(min=1, max=64, help="A fixed count.")] = None,
    seed: int = 0,
) -> None:
    """Simulate autoscaling under a load of agents that changes, and print the result as JSON."""
    if budget and (prefill or 1) + (decode or 1) > budget:
        raise SetupError("--prefill and --decode need more workers than --budget has.")
    fixed: dict[Role, int | None] = {"prefill": prefill, "decode": decode}
    scenario = Scenario(
        profile=PROFILES[profile],
        shape=SHAPES[shape],
        peak=peak,
        seconds=60 * minutes,
        start_seconds=start_seconds,
        bounds={role: Bounds(min=count or 1, max=count or 64) for role, count in fixed.items()},
        scaling=Scaling(accelerators=budget, up_seconds=up_seconds, down_seconds=down_seconds),
        seed=seed,
    )
    about = {"profile": f"simulated: {scenario.profile.label}"}
    print(json.dumps(about | asdict(Elastic(scenario).run())))
