"""The `baton bench chaos` command."""

import asyncio
import json
import secrets
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from baton.errors import SetupError
from bench.chaos import checks, full_disk
from bench.chaos.checks import Check
from bench.chaos.clients import run_client
from bench.chaos.distinct import run_distinct
from bench.chaos.faults import run_faults
from bench.chaos.hostile.catalog import CLIENTS
from bench.chaos.losses import LOSSES
from bench.chaos.overload import run_overload
from bench.chaos.serve import COMMAND
from bench.chaos.soak import run_soak
from bench.chaos.subject import Subject, model_entry
from bench.chaos.tenants import two_tenants
from bench.common.launched import launched
from cluster.config import DEFAULT_MODEL, Model
from cluster.planning.models import resolve_model


class Part(StrEnum):
    faults = "faults"
    overload = "overload"
    soak = "soak"
    clients = "clients"
    distinct = "distinct"
    losses = "losses"


def chaos(
    model: Annotated[str, Argument(help="A hub id or a folder.")] = DEFAULT_MODEL,
    part: Annotated[list[Part] | None, Option(help="May be repeated; by default, all.")] = None,
    requests: Annotated[int, Option(min=1, help="At least this many, among the faults.")] = 1000,
    rounds: Annotated[int, Option(min=3, help="Of overload.")] = 5,
    round_seconds: Annotated[float, Option(min=4, help="Of each of a round's two loads.")] = 60,
    soak_minutes: Annotated[float, Option(min=0.2)] = 20,
    only: Annotated[
        list[str] | None, Option(help="Only the clients and losses whose name has this text.")
    ] = None,
    samples: Annotated[int, Option(min=2, help="Requests timed beside each client.")] = 200,
    distinct: Annotated[int, Option(min=10, help="The number of distinct requests.")] = 100_000,
    kv_memory: Annotated[str, Option(help="Of each worker, among the faults.")] = "64MiB",
    random_weights: Annotated[bool, Option("--random-weights", help="Load no weights.")] = False,
    seed: Annotated[str | None, Option(help="By default a new one.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
) -> None:
    """Start clusters on this machine's CPU, and put them through faults, load and bad clients."""
    parts, seed = set(part or Part), seed or secrets.token_hex(4)
    entry: dict[str, Any] = {"source": model, "random_weights": random_weights}
    known = [*CLIENTS, *LOSSES, full_disk.NAME]
    names = [name for name in known if any(text in name for text in only or [""])]
    if not names:
        raise SetupError(f"--only matches none of these: {'; '.join(known)}.")
    with tempfile.TemporaryDirectory() as state, Console(stderr=True).status("Starting") as status:
        run = _Run(parts, seed, Path(state), status.update)
        if parts & {Part.faults, Part.overload, Part.soak}:
            entry_with_pools = model_entry(model, kv_memory) | entry
            run.workers(entry_with_pools, requests, rounds, round_seconds, 60 * soak_minutes)
        if Part.clients in parts and (clients := [name for name in names if name in CLIENTS]):
            run.clients(entry, clients, samples)
        if Part.distinct in parts:
            run.distinct(entry, distinct)
        if Part.losses in parts:
            run.losses(entry, [name for name in names if name in LOSSES])
            if full_disk.NAME in names:
                run.full_disk(entry)
    if as_json:
        found = {"seed": seed} | run.results | {"checks": [c._asdict() for c in run.checks]}
        print(json.dumps(found, indent=2))
    else:
        Console(markup=False).print(_table(run.checks, seed))
    if failed := [check.name for check in run.checks if check.is_met is False]:
        raise SetupError(f"Failed: {'; '.join(failed)}.")


@dataclass
class _Run:
    parts: set[Part]
    seed: str
    folder: Path
    show: Callable[[str], None]
    results: dict[str, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)

    def workers(
        self, entry: dict[str, Any], requests: int, rounds: int, seconds: float, soak_seconds: float
    ) -> None:
        state, seed = self.folder / "workers", self.seed
        with launched([], COMMAND, str(state), model=entry, speculate=True) as (launcher, url):
            subject = Subject(url, launcher, state)
            if Part.faults in self.parts:
                self.show("Killing and freezing workers")
                faults = asyncio.run(run_faults(subject, requests, seed))
                self.results["faults"] = asdict(faults)
                self.checks += checks.judge_faults(faults)
            if Part.overload in self.parts:
                self.show("Overloading")
                seeds = (f"{seed}/round {number}" for number in range(rounds))
                done = [asyncio.run(run_overload(subject, seconds, own)) for own in seeds]
                self.results["overload"] = [asdict(each) for each in done]
                self.checks += checks.judge_overload(done)
            if Part.soak in self.parts:
                self.show("Soaking")
                soak = asyncio.run(run_soak(subject, soak_seconds, seed))
                quarters = [quarter._asdict() for quarter in soak.quarters]
                self.results["soak"] = asdict(soak) | {"quarters": quarters}
                self.checks += checks.judge_soak(soak)

    def clients(self, entry: dict[str, Any], names: list[str], samples: int) -> None:
        has_vision = resolve_model(Model(**entry), with_weights=False).architecture.vision
        skipped = [name for name in names if CLIENTS[name].needs_vision and not has_vision]
        done = []
        with two_tenants(entry, self.folder / "clients") as tenants:
            for name in (name for name in names if name not in skipped):
                self.show(name)
                done.append(asyncio.run(run_client(tenants, name, samples, self.seed)))
        self.results["clients"] = [asdict(each) for each in done]
        self.checks += checks.judge_clients(done)
        self.checks += [Check(name, "not run: the model has no vision") for name in skipped]

    def distinct(self, entry: dict[str, Any], requests: int) -> None:
        with two_tenants(entry, self.folder / "distinct") as tenants:
            self.show("Sending distinct requests")
            found = asyncio.run(run_distinct(tenants, requests, self.seed))
        self.results["distinct"] = asdict(found)
        self.checks += checks.judge_distinct(found)

    def losses(self, entry: dict[str, Any], names: list[str]) -> None:
        while names:
            with two_tenants(entry, Path(tempfile.mkdtemp(dir=self.folder))) as tenants:
                is_right = True
                while names and is_right and not tenants.has_exited:
                    self.show(name := names.pop(0))
                    found, is_right = asyncio.run(LOSSES[name](tenants))
                    self.checks.append(Check(name, found, is_right))

    def full_disk(self, entry: dict[str, Any]) -> None:
        self.show(full_disk.NAME)
        outcome = full_disk.run_on_full_disk(entry, self.folder / "full")
        found, is_right = outcome or ("not run: it needs user namespaces", None)
        self.checks.append(Check(full_disk.NAME, found, is_right))


def _table(rows: list[Check], seed: str) -> Table:
    table = Table("", "Found", "Check", box=None, caption=f"Seed {seed}")
    for name, found, is_met in rows:
        table.add_row(name, found, {True: "pass", False: "FAIL", None: ""}[is_met])
    return table
