"""What the command line prints."""

import json
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

from msgspec.structs import asdict
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from baton.specs import BLOCK_TOKENS, GroupSpec
from cluster.launch import Report
from cluster.local import LocalCluster
from cluster.sizing import show_size


def say(text: str) -> None:
    print(text, flush=True)


def show_plan(groups: list[GroupSpec]) -> None:
    for group in groups:
        model, layout, tokens = group.model, group.layout, group.kv_blocks * BLOCK_TOKENS
        settings = ", ".join(f"{key} {value}" for key, value in asdict(layout).items() if value > 1)
        experts = model.architecture.experts
        kinds = "INT8" if model.int8 else str(model.dtype)
        kinds += " and INT4" if experts and experts.int4 else ""
        pool = show_size(group.kv_blocks * model.kv.shard(layout).block_bytes)
        say(
            f"{model.name}: {_count(group)} x {group.name}{f' ({settings})' if settings else ''}, "
            f"{_holder(group)} with {show_size(group.rank_bytes)} of {kinds} weights and "
            f"{pool} of {'FP8 ' if model.fp8_kv else ''}KV "
            f"({tokens:,} tokens a worker, {tokens * group.workers:,} in all); "
            f"{_tiers(group)}context {model.max_context:,}"
        )
    if any(group.measures_pool for group in groups):
        say("KV on a GPU is an estimate: each worker measures what is free once it has loaded.")


def _count(group: GroupSpec) -> str:
    return f"{group.bounds.min} to {group.bounds.max}" if group.bounds else str(group.replicas)


def _tiers(group: GroupSpec) -> str:
    places = {"in host memory": group.host_blocks, f"in {group.disk_folder}": group.disk_blocks}
    return "".join(
        f"{n * BLOCK_TOKENS:,} more a worker {where}; " for where, n in places.items() if n
    )


def _holder(group: GroupSpec) -> str:
    if group.layout.ranks > 1:
        return f"{group.layout.ranks} x {group.accelerator or 'rank'}, each"
    if group.device == "cpu":
        return "each"
    share = f"{group.gpu_share:.0%} of " if group.gpu_share < 1 else ""
    return f"each on {share}one {group.accelerator}"


@contextmanager
def progress(first_stage: str) -> Iterator[Callable[[Report], None]]:
    """A bar on a terminal, and a line for each stage elsewhere."""
    console = Console()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def show(report: Report) -> None:
            if report.is_news:
                say(f"{report.stage}.")
            elif not console.is_terminal and report.stage != bar.tasks[0].description:
                say(f"{report.stage}...")
            total = 1 if report.progress else None
            bar.update(task, description=report.stage, completed=report.progress, total=total)

        show(Report(stage=first_stage))
        yield show


def show_ready(cluster: LocalCluster, seconds: float) -> None:
    name = quote(cluster.launch.groups[0].model.name, safe="/@")
    body = {"messages": [{"role": "user", "content": "What is prefix caching?"}], "stream": True}
    target = shlex.quote(f"{cluster.url}/client/v4/accounts/me/ai/run/{name}")
    if cluster.needs_keys:
        target = shlex.quote(f"{cluster.url}/v1/chat/completions")  # which names no account
        target += ' -H "authorization: Bearer $BATON_API_KEY"'
        body["model"] = cluster.launch.groups[0].model.name
    say(
        f"Ready at {cluster.url} after {seconds:.0f} s (gRPC port {cluster.launch.grpc_port}, "
        f"log {cluster.launch.log}). Ctrl-C stops it. Try:\n\n"
        f"  curl {target} -H 'x-session-affinity: ses_1' -d {shlex.quote(json.dumps(body))}\n"
    )
