"""The `baton bench chaos` command."""

import asyncio
import json
import secrets
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from baton.errors import SetupError
from bench.chaos.faults import Survival, run_faults
from bench.chaos.overload import FACTOR, Round, run_overload
from bench.chaos.serve import COMMAND
from bench.chaos.soak import Soak, run_soak
from bench.chaos.subject import Subject, model_entry
from bench.common.launched import launched
from cluster.config import DEFAULT_MODEL

_RESUME_SECONDS, _MIN_THROUGHPUT, _GROWTH = 2, 0.9, 0.01


class Part(StrEnum):
    faults = "faults"
    overload = "overload"
    soak = "soak"


class _Check(NamedTuple):
    name: str
    found: str
    is_met: bool | None = None  # None if it does not affect the exit status


def chaos(
    model: Annotated[str, Argument(help="A hub id or a folder.")] = DEFAULT_MODEL,
    part: Annotated[list[Part] | None, Option(help="May be repeated; by default, all.")] = None,
    requests: Annotated[int, Option(min=1, help="At least this many, among the faults.")] = 1000,
    rounds: Annotated[int, Option(min=3, help="Of overload.")] = 5,
    round_seconds: Annotated[float, Option(min=4, help="Of each of a round's two loads.")] = 60,
    soak_minutes: Annotated[float, Option(min=0.2)] = 20,
    kv_memory: Annotated[str, Option(help="Of each worker.")] = "64MiB",
    seed: Annotated[str | None, Option(help="By default a new one.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
) -> None:
    """Start a cluster on this machine's CPU, and put it through faults, overload and a soak."""
    parts, seed = part or list(Part), seed or secrets.token_hex(4)
    results: dict[str, Any] = {"seed": seed}
    checks: list[_Check] = []
    with tempfile.TemporaryDirectory() as state, Console(stderr=True).status("Starting") as status:
        entry = model_entry(model, kv_memory)
        with launched([], COMMAND, state, model=entry, speculate=True) as (launcher, url):
            subject = Subject(url, launcher, Path(state))
            if Part.faults in parts:
                status.update("Killing and freezing workers")
                faults = asyncio.run(run_faults(subject, requests, seed))
                results["faults"] = asdict(faults)
                checks += _judge_faults(faults)
            if Part.overload in parts:
                status.update("Overloading")
                seeds = (f"{seed}/round {number}" for number in range(rounds))
                done = [asyncio.run(run_overload(subject, round_seconds, own)) for own in seeds]
                results["overload"] = [asdict(each) for each in done]
                checks += _judge_overload(done)
            if Part.soak in parts:
                status.update("Soaking")
                soak = asyncio.run(run_soak(subject, 60 * soak_minutes, seed))
                results["soak"] = asdict(soak) | {"quarters": [q._asdict() for q in soak.quarters]}
                checks += _judge_soak(soak)
    if as_json:
        print(json.dumps(results | {"checks": [check._asdict() for check in checks]}, indent=2))
    else:
        Console(markup=False).print(_table(checks, seed))
    if failed := [check.name for check in checks if check.is_met is False]:
        raise SetupError(f"Failed: {'; '.join(failed)}.")


def _judge_faults(run: Survival) -> Iterator[_Check]:
    yield _Check("Faults", ", ".join(f"{name} {count}" for name, count in run.faults.items()))
    yield _Check("Damaged transfers", str(run.damaged_transfers), run.damaged_transfers > 0)
    yield _none_failed("among faults", run.failed, run.requests)
    yield _Check("Outputs unlike the undisturbed run's", str(run.different), not run.different)
    if pauses := run.resume_seconds:
        found = f"median {median(pauses):.2f} s, longest {pauses[-1]:.2f} s, of {len(pauses)}"
        yield _Check("A stream's pause after a kill", found, pauses[-1] <= _RESUME_SECONDS)
    else:
        yield _Check("A stream's pause after a kill", "none was caught; raise --requests", False)


def _judge_overload(rounds: list[Round]) -> Iterator[_Check]:
    ratios = sorted(each.overloaded / each.peak for each in rounds)
    found = f"{median(ratios):.2f} of its peak ({ratios[0]:.2f}-{ratios[-1]:.2f})"
    yield _Check(f"Throughput at {FACTOR} x", found, median(ratios) >= _MIN_THROUGHPUT)
    yield _Check("Refused with 429", f"{median(each.refused for each in rounds):.0%}")
    yield _none_failed("in overload", [error for each in rounds for error in each.failed])
    yield _is_flat("MiB in each overload", [each.mebibytes for each in rounds])


def _judge_soak(run: Soak) -> Iterator[_Check]:
    yield _none_failed("in the soak", run.failed, run.requests)
    yield _Check("Clients that hung up", str(run.hang_ups))
    names = "MiB", "Threads", "File descriptors"
    for name, values in zip(names, zip(*run.quarters, strict=True), strict=True):
        yield _is_flat(f"{name} in each quarter", list(values))


def _none_failed(when: str, errors: list[str], total: int | None = None) -> _Check:
    found = f"{len(errors)} of {total}" if total else str(len(errors))
    return _Check(f"Failed {when}", f"{found}: {errors[0]}" if errors else found, not errors)


def _is_flat(name: str, values: list[float]) -> _Check:
    """Ignores the first value, since pools and caches are still filling then."""
    is_flat = values[-1] <= values[1] * (1 + _GROWTH)
    return _Check(name, ", ".join(f"{value:.0f}" for value in values), is_flat)


def _table(checks: list[_Check], seed: str) -> Table:
    table = Table("", "Found", "Check", box=None, caption=f"Seed {seed}")
    for name, found, is_met in checks:
        table.add_row(name, found, {True: "pass", False: "FAIL", None: ""}[is_met])
    return table
