"""The `baton bench report` command."""

import json
import math
import re
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from typer import Argument, Option

from baton.errors import SetupError
from bench.common.load import Target
from bench.report.table import headings, rows
from cluster.config import Model
from cluster.hardware.machine import usable_cores
from cluster.planning.models import resolve_model

_WORKS = "free", "edit", "prompt", "streams", "agents"
_NAMED = re.compile(r"(?s)([^=/]+)=(.*)")


def report(
    servers: Annotated[
        list[str] | None,
        Argument(
            help="Each is URL or NAME=URL. The first is compared with the others.",
            show_default="baton=http://127.0.0.1:8000",
        ),
    ] = None,
    out: Annotated[Path, Option(help="The folder for report.json and report.html.")] = Path(),
    work: Annotated[str, Option(help="Which workloads, with commas between.")] = ",".join(_WORKS),
    runs: Annotated[int, Option(min=1, help="For each server.")] = 5,
    model: Annotated[str | None, Option(help="By default, each server's first.")] = None,
    api_key: Annotated[
        str | None, Option(envvar="BATON_API_KEY", help="Sent to the first server only.")
    ] = None,
    limits: Annotated[
        str | None,
        Option(help="The model's folder or hub id, to compare with this machine's CPU limits."),
    ] = None,
    quantize: Annotated[
        Literal["none", "int8"], Option(help="As the servers' weights are, for --limits.")
    ] = "none",
    most_sessions: Annotated[int, Option(min=1, help="Of the agent workload.")] = 64,
    hourly_cost: Annotated[float, Option(min=0, help="Of a server's machines, in USD.")] = 0.1,
    seed: Annotated[
        str | None, Option(help="By default a new one, so that prompts are cold.")
    ] = None,
) -> None:
    """Run fixed workloads against several servers in turn, and write JSON and a page of plots."""
    # These import numpy and matplotlib, which would slow the start of every other command.
    from bench.common.limits import Limits
    from bench.report.page import render
    from bench.report.runs import Comparison

    works = _works(work)
    if not math.isfinite(hourly_cost):
        raise SetupError(f"--hourly-cost should be a number of dollars, not {hourly_cost}.")
    targets = _targets(servers or ["baton=http://127.0.0.1:8000"], model, api_key)
    served = Model(source=limits, quantize=quantize) if limits else None
    spec = resolve_model(served, with_weights=False) if served else None
    results: dict[str, Any] = {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "servers": {name: target.url for name, target in targets.items()},
        "runs": runs,
        "seed": seed or secrets.token_hex(4),
        "hourly_cost": hourly_cost,
        "works": {},
    }
    with _progress() as bar:
        task = bar.add_task("Starting", total=len(works) * runs * len(targets), completed=-1)

        def on_run(title: str) -> None:
            bar.update(task, description=title, advance=1, refresh=True)

        comparison = Comparison(targets, runs, results["seed"], most_sessions, on_run)
        comparison.warm_up()
        comparison.roofline = (Limits(usable_cores()), spec) if spec else None
        _make_folder(out)
        for name in works:  # saved after each, so that a failure keeps the earlier results
            results["works"][name] = comparison.measure(name)
            _write(out / "report.json", json.dumps(results, indent=1))
            _write(out / "report.html", render(results))
    _show(results)
    print(f"Wrote {out / 'report.json'} and {out / 'report.html'}")


def _works(given: str) -> list[str]:
    names = list(dict.fromkeys(given.lower().replace(",", " ").split()))
    if not names or set(names) - set(_WORKS):
        raise SetupError(f"--work takes some of {', '.join(_WORKS)}, not {given!r}.")
    return names


def _targets(servers: list[str], model: str | None, key: str | None) -> dict[str, Target]:
    targets: dict[str, Target] = {}
    for server in servers:
        name, url = found.groups() if (found := _NAMED.fullmatch(server)) else (server, server)
        if "@" in url:
            raise SetupError("A URL is written into the report, so it may not hold a password.")
        if name in targets:
            raise SetupError(f"Two servers are called {name}. Name them, as NAME=URL.")
        targets[name] = Target(url, model=model, key=None if targets else key)
    return targets


def _progress() -> Progress:
    """Redraws only between runs, since a refresh thread would take CPU from the servers."""
    console, title = Console(stderr=True), TextColumn("{task.description}", markup=False)
    columns = title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    is_off = not console.is_terminal
    return Progress(*columns, console=console, auto_refresh=False, transient=True, disable=is_off)


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        (path / "report.json").touch()
    except OSError as error:
        raise SetupError(f"Cannot write to {path}: {error.strerror}.") from None


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8", "replace")
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None


def _show(results: dict[str, Any]) -> None:
    table = Table(*headings(results), box=None)
    for row in rows(results):
        table.add_row(*row)
    Console(markup=False, emoji=False).print(table)
