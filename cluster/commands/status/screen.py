"""Renders the screen of `baton status`."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from cluster.commands.status.traffic import History, Json, Recent, quantile
from cluster.config.sizes import show_size
from cluster.output.terminal import escape_controls, plural, show_dollars, show_duration

USAGE_DAYS = 7
_BAR_WIDTH = 10
_MAX_ROWS = 10
_ROLE_COLOURS = {"prefill": "yellow", "decode": "blue", "auto": "magenta"}


def screen(report: Json, history: History) -> Group:
    """`report` is the cluster's status, with its `queue` and `usage`."""
    parts: list[RenderableType] = [_headline(report), *map(_loading, report["loading"])]
    for model in dict.fromkeys(entry["model"] for entry in report["groups"] + report["workers"]):
        parts += ["", _text(model, "bold"), *_model(report, model, history.recent(model))]
    return Group(*parts, "", *_queue(report["queue"]), "", *_usage(report["usage"]))


def _headline(status: Json) -> Text:
    state = ("Ready", "bold green") if status["ready"] else ("Not ready", "bold yellow")
    workers, routers = plural(len(status["workers"]), "worker"), plural(status["routers"], "router")
    return Text.assemble(state, f": {workers}, {routers}")


def _loading(entry: Json) -> Text:
    if entry["error"]:
        return _text(f"{entry['id']} failed to load: {entry['error']}", "red")
    progress = entry["progress"]
    return _text(f"{entry['id']} is loading {_bar(progress)} {progress:.0%}", "yellow")


def _model(status: Json, model: str, recent: Recent | None) -> Iterator[RenderableType]:
    workers = [worker for worker in status["workers"] if worker["model"] == model]
    if totals := status["totals"].get(model):
        yield _traffic(totals, recent)
        outcomes = totals["requests"].items()
        if faults := [f"{n:,} {kind}" for kind, n in outcomes if n and kind != "completed"]:
            yield _text(f"Other requests: {', '.join(faults)}")
        yield from _drafts(totals.get("drafts", {}))  # the previous release's router has none
    yield _transfers(workers, recent)
    groups = {group["name"]: group for group in status["groups"] if group["model"] == model}
    has_nodes = len({worker["node"] for worker in status["workers"]}) > 1
    for name in dict.fromkeys([*groups, *(worker["group"] for worker in workers)]):
        yield from ("", _group_title(name, groups.get(name)))
        own = [worker for worker in workers if worker["group"] == name]
        if own:
            is_auto = name in groups and groups[name]["role"] == "auto"
            yield _workers(own, has_nodes, is_auto, max(len(worker["id"]) for worker in workers))
        else:
            scales_to_zero = groups[name]["replicas"]["min"] == 0
            yield _text("Asleep until there is work." if scales_to_zero else "No worker is ready.")


def _traffic(totals: Json, recent: Recent | None) -> Table:
    rows = [_traffic_row("since start", totals, f"{totals['tokens']['output']:,}")]
    if recent:
        speed = f"{recent.totals['tokens']['output'] / recent.seconds:,.1f}/s"
        rows.append(_traffic_row(f"last {recent.seconds:.0f} s", recent.totals, speed))
    latencies = "first token\np50 / p95", "between tokens\np50 / p95"
    return _table(["", "requests\ncompleted", "output\ntokens", "hit\nrate", *latencies], rows, 1)


def _traffic_row(span: str, totals: Json, output: str) -> list[Any]:
    latencies = [
        " / ".join(show_duration(quantile(totals[kind], share)) for share in (0.5, 0.95))
        for kind in ("ttft", "inter_token")
    ]
    hit_rate = _share(totals["tokens"]["cached_input"], totals["tokens"]["input"])
    return [span, totals["requests"]["completed"], output, hit_rate, *latencies]


def _drafts(drafts: Json) -> Iterator[Text]:
    shares = [
        f"{source} {_share(own['accepted'], own['drafted'])} of {own['drafted']:,}"
        for source, own in reversed(drafts.items())
        if own["drafted"]
    ]
    if shares:
        yield _text(f"Drafts accepted: {', '.join(shares)}")


def _transfers(workers: list[Json], recent: Recent | None) -> Text:
    names = "kv_bytes_received", "kv_read_seconds", "failed_transfers"
    size, seconds, failed = (sum(worker[name] for worker in workers) for name in names)
    speed = f" at {show_size(size / seconds)}/s" if seconds else ""
    lately = f"; lately {show_size(recent.kv_bytes / recent.seconds)}/s" if recent else ""
    return _text(f"KV transfers: {show_size(size)} read{speed}, {failed:,} failed{lately}")


def _group_title(name: str, group: Json | None) -> Text:
    if not group:  # during a deploy, a worker may outlast its group
        return _text(name, "bold")
    low, high = group["replicas"]["min"], group["replicas"]["max"]
    details = [group["role"]] if name != group["role"] else []
    details.append(plural(high, "replica") if low == high else f"{low} to {high} replicas")
    # During an upgrade, the previous release's router may answer, which reports no dcp.
    details += [f"{key} {group[key]}" for key in ("tp", "dcp", "dp", "ep") if group.get(key, 1) > 1]
    colour = _ROLE_COLOURS[group["role"]]
    return _text(name, colour) + _text(f": {', '.join([*details, group['device']])}", "default")


def _workers(workers: list[Json], has_nodes: bool, is_auto: bool, id_width: int) -> Table:
    titles = ["worker".ljust(id_width), "KV in use, cached", "run", "wait", "batch", "KV received"]
    return _table(titles, [_worker_row(worker, has_nodes, is_auto) for worker in workers], 2)


def _worker_row(worker: Json, has_nodes: bool, is_auto: bool) -> list[Any]:
    """Details go under the first cells, so that a row stays narrow."""
    total, background = worker["blocks_total"], worker["background"]
    used, cached = worker["blocks_in_use"] / total, worker["blocks_cached"] / total
    name = [worker["id"], *([f" on {worker['node']}"] if has_nodes else [])]
    name += [f" now {worker['role']}"] if is_auto else []
    name += [f" {worker['state']}"] if worker["state"] != "ready" else []
    pool = [f"{_bar(used, cached)} {used:4.0%} of {show_size(total * worker['block_bytes'])}"]
    pool += [_slot_use(worker["slots"])] if worker.get("slots") else []
    for tier, held in worker["tiers"].items():
        pool.append(f"{tier} tier {_share(held['blocks_cached'], held['blocks_total'])} full")
    pool += [_gpu_use(worker["gpu"])] if worker["gpu"] else []
    counts = worker["running"], worker["waiting"], background["running"] + background["waiting"]
    return ["\n".join(name), "\n".join(pool), *counts, show_size(worker["kv_bytes_received"])]


def _slot_use(slots: Json) -> str:
    total = slots["total"]
    used, cached = slots["in_use"] / total, slots["cached"] / total
    return f"{_bar(used, cached)} {used:4.0%} of {total:,} slots"


def _gpu_use(gpu: Json) -> str:
    used, total = (gpu[name] / (1 << 30) for name in ("memory_used", "memory_total"))
    return f"GPU {gpu['utilization']:.0%}, {used:.1f}/{total:.1f} GiB"


def _queue(queue: Json) -> Iterator[RenderableType]:
    if "error" in queue:
        yield _title("Batch queue", queue["error"])
        return
    backlogs = sorted(queue["backlogs"], key=lambda backlog: -backlog["requests"])
    details = [plural(sum(backlog["requests"] for backlog in backlogs), "item")]
    details += ["paused"] if queue["paused"] else []
    if events := queue["undelivered_events"]:
        details.append(plural(events, "undelivered webhook"))
    yield _title("Batch queue", ", ".join(details))
    rows = [
        [b["account"], _short(b["model"]), b["requests"], show_duration(b["oldest_seconds"])]
        for b in backlogs
    ]
    yield from _listing(["account", "model", "items", "oldest"], rows)


def _usage(report: Json) -> Iterator[RenderableType]:
    title = f"Usage in {USAGE_DAYS} days"
    if "error" in report:
        yield _title(title, report["error"])
        return
    cost, saved = (float(report["total"][name]) for name in ("cost", "saved"))
    money = f", {show_dollars(cost)}; caching saved {show_dollars(saved)}" if cost else ""
    yield _title(title, plural(report["total"]["requests"], "request") + money)
    totals: dict[tuple[str, str], list[Json]] = {}
    for line in report["usage"]:
        totals.setdefault((line["account"], line["model"]), []).append(line)
    ranked = sorted(totals.values(), key=lambda own: (-_sum(own, "cost"), -_sum(own, "requests")))
    titles = ["account", "model", "requests", "input", "cached", "output", "cost"]
    yield from _listing(titles, list(map(_usage_row, ranked)))


def _usage_row(lines: list[Json]) -> list[Any]:
    names = "requests", "input_tokens", "cached_tokens", "output_tokens"
    requests, prompts, cached, output = (int(_sum(lines, name)) for name in names)
    payer, cost = (lines[0]["account"], _short(lines[0]["model"])), _sum(lines, "cost")
    return [*payer, requests, prompts, _share(cached, prompts), output, show_dollars(cost)]


def _sum(lines: list[Json], name: str) -> float:
    return sum(float(line[name]) for line in lines)


def _listing(titles: list[str], rows: list[list[Any]]) -> Iterator[RenderableType]:
    if rows:
        yield _table(titles, rows[:_MAX_ROWS], 2)
    if len(rows) > _MAX_ROWS:
        yield _text(f"and {len(rows) - _MAX_ROWS:,} smaller", "dim")


def _table(titles: Sequence[str], rows: list[list[Any]], text_columns: int) -> Table:
    """In a narrow terminal, text wraps and numbers do not."""
    columns = [
        Column(title, overflow="fold")
        if index < text_columns
        else Column(title, justify="right", no_wrap=True)
        for index, title in enumerate(titles)
    ]
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(*(_text(f"{cell:,}" if isinstance(cell, int) else cell) for cell in row))
    return table


def _bar(full: float, shaded: float = 0) -> str:
    solid, filled = round(full * _BAR_WIDTH), round((full + shaded) * _BAR_WIDTH)
    return ("█" * solid + "▒" * (filled - solid)).ljust(_BAR_WIDTH, "·")


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def _short(model: str) -> str:
    return model.rpartition("/")[2]


def _title(title: str, details: str) -> Text:
    return Text.assemble((title, "bold"), f": {escape_controls(details)}")


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((escape_controls(text), style))
