"""Prints the memory plan, and the progress of a start or a deploy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import asdict
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from baton.blocks import BLOCK_TOKENS
from baton.models.architecture import Architecture
from baton.models.cache import KVSpec
from baton.specs import DraftSpec, GroupSpec
from cluster.config.sizes import show_size


class Report(Struct, kw_only=True):
    stage: str = ""
    is_news: bool = False  # printed as a permanent line, unlike other stages on a terminal
    progress: float = 0.0
    error: str | None = None
    ready: bool = False


def say(text: str) -> None:
    print(text, flush=True)


def show_plan(groups: list[GroupSpec]) -> None:
    for group in groups:
        model, layout, tokens = group.model, group.layout, group.worker_blocks * BLOCK_TOKENS
        settings = ", ".join(f"{key} {value}" for key, value in asdict(layout).items() if value > 1)
        kinds = _formats(model.architecture, model.dtype, int8=model.int8)
        pool = show_size(group.kv_blocks * model.kv.shard(layout).block_bytes)
        say(
            f"{model.name}: {_count(group)} x {group.name}{f' ({settings})' if settings else ''}, "
            f"{_hardware(group)} with {show_size(group.rank_bytes)} of {kinds} weights and "
            f"{pool} of {'FP8 ' if model.fp8_kv else ''}KV "
            f"({tokens:,} tokens a worker, {tokens * group.workers:,} in all); "
            f"{_tiers(group, group.host_blocks * BLOCK_TOKENS, group.disk_blocks * BLOCK_TOKENS)}"
            f"context {model.max_context:,}"
        )
        if model.draft:
            say(f"  {_draft(model.draft, group)}")
        if model.state:
            say(f"  {_states(model.state, group)}")
    if any(group.measures_pool for group in groups):
        say("KV on a GPU is an estimate: each worker measures what is free once it has loaded.")


def _draft(draft: DraftSpec, group: GroupSpec) -> str:
    model, layers = group.model, ", ".join(map(str, draft.architecture.state_layers))
    kinds = {"eagle3": f"EAGLE-3 on the inputs of layers {layers}", "model": "a whole model"}
    kind = kinds.get(draft.architecture.kind, "the model's own layer")
    fixed = f"; always {draft.fixed_tokens} a step" if draft.fixed_tokens else ""
    kv = model.kv.shard(group.layout)
    share = sum(part.block_bytes for part in kv.parts if part.draft) / kv.block_bytes
    return (
        f"of which the draft {draft.name} ({kind}{fixed}) has {show_size(group.draft_bytes)} of "
        f"{_formats(draft.architecture.shape, model.dtype, int8=draft.int8)} weights and "
        f"{share:.1%} of the KV"
    )


def _formats(shape: Architecture, dtype: str, *, int8: bool) -> str:
    plain = "INT8" if int8 else dtype
    return f"{plain} and {shape.quantization.label}" if shape.quantization else plain


def _states(state: KVSpec, group: GroupSpec) -> str:
    names = {"window": "window", "delta": "recurrent"}
    layers = " and ".join(names[part.kind] for part in state.parts)
    size = show_size(group.state_slots * state.shard(group.layout).block_bytes)
    tiers = _tiers(group, group.host_states, group.disk_states)
    return (
        f"and {size} for the states of its {layers} layers ({group.state_slots:,} slots a worker); "
        f"{tiers}a running sequence or a cached checkpoint takes one"
    )


def _count(group: GroupSpec) -> str:
    return f"{group.bounds.min} to {group.bounds.max}" if group.bounds else str(group.replicas)


def _tiers(group: GroupSpec, host: int, disk: int) -> str:
    places = {"in host memory": host, f"in {group.disk_folder}": disk}
    return "".join(f"{n:,} more a worker {where}; " for where, n in places.items() if n)


def _hardware(group: GroupSpec) -> str:
    if group.layout.ranks > 1:
        return f"{group.layout.ranks} x {group.accelerator or 'rank'}, each"
    if group.device == "cpu":
        return "each"
    share = f"{group.gpu_share:.0%} of " if group.gpu_share < 1 else ""
    return f"each on {share}one {group.accelerator}"


@contextmanager
def progress(first_stage: str) -> Iterator[Callable[[Report], None]]:
    """Shows a progress bar on a terminal, and otherwise prints a line for each stage."""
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
