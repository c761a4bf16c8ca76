"""The `baton bench` command."""

import asyncio
import json
import secrets
from dataclasses import asdict, replace
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import track
from typer import Option

from baton.errors import SetupError
from bench.chaos.command import chaos
from bench.common.figures import Figures, as_table, measure, speedups, summarize
from bench.common.load import Target, run_load
from bench.common.workload import Workload
from bench.report.command import report
from bench.simulator.command import simulate
from bench.simulator.scenarios import faults, scaling
from bench.simulator.sweep import sweep

app = typer.Typer(name="bench")
for command in (report, simulate, sweep, faults, scaling, chaos):
    app.command()(command)


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    url: Annotated[str, Option(help="The server to measure.")] = "http://127.0.0.1:8000",
    against: Annotated[str | None, Option(help="A second server; runs alternate.")] = None,
    model: Annotated[str | None, Option(help="By default, each server's first.")] = None,
    api: Annotated[Literal["completions", "chat"], Option(help="The route.")] = "completions",
    api_key: Annotated[str | None, Option(help="Sent to --url only.")] = None,
    streams: Annotated[int, Option(min=1, help="Requests in flight.")] = 1,
    requests: Annotated[
        int | None, Option(min=1, help="In a run; by default, one a stream.")
    ] = None,
    prompt_tokens: Annotated[int, Option(min=1)] = 32,
    output_tokens: Annotated[int, Option(min=1)] = 128,
    shared_tokens: Annotated[int, Option(min=0, help="A prefix that a run's prompts share.")] = 0,
    temperature: Annotated[
        float, Option(min=0, max=2, help="At 0, text soon repeats, which flatters speculation.")
    ] = 1,
    warm: Annotated[
        bool, Option("--warm", help="Send each prompt once beforehand, to time generation alone.")
    ] = False,
    runs: Annotated[int, Option(min=1, help="For each server.")] = 5,
    seed: Annotated[
        str | None, Option(help="By default a new one, so that prompts are cold.")
    ] = None,
    timeout: Annotated[float, Option(min=1, help="Seconds allowed for one request.")] = 600,
    as_json: Annotated[bool, Option("--json", help="Print every run's figures as JSON.")] = False,
) -> None:
    """Measure any OpenAI-compatible server: TTFT, inter-token latency, throughput, cached share."""
    if context.invoked_subcommand:
        return
    if shared_tokens > prompt_tokens:
        raise SetupError("--shared-tokens cannot be more than --prompt-tokens.")
    workload = Workload(
        streams, requests or streams, prompt_tokens, output_tokens, shared_tokens, warm
    )
    targets = [Target(url, api, model, api_key, {"temperature": temperature})]
    targets += [replace(targets[0], url=against, key=None)] if against else []
    seed = seed or secrets.token_hex(4)
    figures, errors = _alternate(targets, workload, runs, seed, timeout)

    columns = [(t.url, summarize(runs)) for t, runs in zip(targets, figures, strict=True)]
    speedup = speedups(figures[0], figures[1]) if against else None
    if as_json:
        servers = [
            {"url": target.url, "model": target.model, "summary": summary, "runs": runs}
            for target, (_, summary), runs in zip(targets, columns, figures, strict=True)
        ]
        result = {"workload": asdict(workload), "seed": seed, "servers": servers}
        print(json.dumps(result | {"speedup": speedup}, indent=2))
    else:
        columns += [("Speed-up", speedup)] if speedup else []
        Console(markup=False).print(as_table(columns))
    if errors:
        raise SetupError(f"{len(errors)} requests failed. The first: {errors[0]}")


def _alternate(
    targets: list[Target], workload: Workload, runs: int, seed: str, timeout: float
) -> tuple[list[list[Figures]], list[str]]:
    """Each server's figures for each run, and the errors of failed requests."""
    warm_up = replace(workload, streams=1, requests=1, output_tokens=4)
    for target in targets:
        if error := asyncio.run(run_load(target, warm_up, f"{seed}/warm", timeout))[0].error:
            raise SetupError(f"{target.url} failed the first request: {error}")
    figures: list[list[Figures]] = [[] for _ in targets]
    errors = []
    order = [(run, index) for run in range(runs) for index in range(len(targets))]
    console = Console(stderr=True)
    for run, index in track(
        order, "Measuring", console=console, auto_refresh=False, disable=not console.is_terminal
    ):
        if workload.warm:
            fill = replace(workload, output_tokens=1)
            asyncio.run(run_load(targets[index], fill, f"{seed}/{run}", timeout))
        samples = asyncio.run(run_load(targets[index], workload, f"{seed}/{run}", timeout))
        figures[index].append(measure(samples))
        errors += [sample.error for sample in samples if sample.error]
    return figures, errors
