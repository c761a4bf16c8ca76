"""The `baton bench sweep` command."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Struct
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from baton.errors import SetupError
from bench.simulator.choices import (
    PEERS_NOTE,
    ProfileName,
    check_workload,
    choose_policies,
    choose_profile,
    choose_workload,
    rate_of,
    scaled_targets,
    shares_of_bounds,
)
from bench.simulator.compare import Report, Trial, in_processes
from bench.simulator.family import HALVES, WORKERS
from bench.simulator.jobs import read_trace
from bench.simulator.policies import Policy
from bench.simulator.profiles import Profile

# The likeliest winner comes first, so that the others need only a few short runs each.
_PEERS = "mooncake", "dynamo", "llm-d", "smg", "round_robin"


class Row(Struct):
    """`ours` and `best_peer` are as `baton bench simulate --json` gives them."""

    workload: str
    scale: float
    workers: int
    profile: str
    ratio: float | None
    ours: Report
    peer: str
    best_peer: Report


def sweep(
    workloads: Annotated[
        list[str] | None,
        Argument(help="Generated workloads, or the halves `tuning` (the default) and `held-out`."),
    ] = None,
    trace: Annotated[
        list[Path] | None, Option(help="In Mooncake's format. May be repeated.")
    ] = None,
    requests: Annotated[int | None, Option(min=2, help="Only this many of each trace.")] = None,
    workers: Annotated[int, Option(min=1, max=1024)] = WORKERS,
    profile: ProfileName = "kimi-h200",
    scale: Annotated[
        list[float] | None,
        Option(min=0.01, max=100, help="Of both latency targets; by default, 0.5, 1 and 2."),
    ] = None,
    policy: Annotated[str, Option(help="The one to set against the peers.")] = "baton",
    peers: Annotated[
        Path | None, Option(help="Earlier --json output, whose peers' results are reused.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a list of rows.")] = False,
) -> None:
    """Simulate Baton and the best peer, at its best split and settings, on many workloads."""
    machine, (ours, *others) = choose_profile(profile, workers), choose_policies([policy]).values()
    if others:
        raise SetupError("--policy takes the name of one policy.")
    asked = workloads or ([] if trace else ["tuning"])
    names = [name for each in asked for name in HALVES.get(each, [each])]
    for name in names:
        check_workload(name, machine)
    for path in trace or []:
        read_trace(path)  # a bad file is refused now, and not after minutes of work
    compare = partial(_row, machine, workers, requests, ours, _read_rows(peers) if peers else [])
    sources: list[Path | str] = [*(trace or []), *names]
    rows = in_processes([partial(compare, s, by) for s in sources for by in scale or (0.5, 1, 2)])
    if as_json:
        print(json.dumps(msgspec.to_builtins(rows), indent=2))
    else:
        Console(markup=False).print(_table(rows, policy))


def _read_rows(path: Path) -> list[Row]:
    try:
        rows = msgspec.convert(json.loads(path.read_bytes()), list[Row])
        for row in rows:
            msgspec.convert(row.best_peer, _Shown)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise SetupError(f"{path} is not the output of `sweep --json`: {error}.") from None
    return rows


class _Shown(Struct):
    """The fields of a saved report that are read again."""

    goodput: float
    steady_rate: float
    is_search_capped: bool
    mean_prefill: float


def _row(
    profile: Profile,
    workers: int,
    requests: int | None,
    policy: Policy,
    saved: list[Row],
    source: Path | str,
    scale: float,
) -> Row:
    workload = choose_workload(source, profile, workers, requests=requests)
    trial = Trial(profile, workload, workers, scaled_targets(profile, scale))
    case = Path(source).name, scale, workers, f"simulated: {profile.label}"
    for row in saved:
        is_same = (row.workload, row.scale, row.workers, row.profile) == case
        # The bound changes with the workload or the profile, and then the saved row is stale.
        if is_same and math.isclose(row.best_peer["steady_rate"], trial.bounds.steady_rate):
            peer, theirs = row.peer, row.best_peer
            break
    else:
        peer, theirs = trial.best_of(choose_policies(list(_PEERS)))
    ours = trial.report(policy)
    ratio = ours["goodput"] / theirs["goodput"] if theirs["goodput"] else None
    return Row(*case, ratio, ours, peer, theirs)


def _table(rows: list[Row], policy: str) -> Table:
    caption = f"Requests a second (and prefill workers) on {rows[0].workers} workers, all "
    caption += f"{rows[0].profile}. The bounds are sustained, for the run, and with shedding. "
    caption += PEERS_NOTE
    columns = "Workload", "Targets", policy, "Best peer", "Ratio", "Of the bounds"
    table = Table(*columns, box=None, caption=caption)
    for row in rows:
        table.add_row(
            row.workload,
            f"{row.scale:g}x",
            _goodput(row.ours),
            f"{row.peer} {_goodput(row.best_peer)}" if row.best_peer["goodput"] else "0",
            "-" if row.ratio is None else f"{row.ratio:.2f}",
            shares_of_bounds(row.ours),
        )
    return table


def _goodput(report: Report) -> str:
    return f"{rate_of(report, report['goodput'])} ({round(report['mean_prefill'], 1):g})"
