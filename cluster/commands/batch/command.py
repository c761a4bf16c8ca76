"""`baton batch`: submits batches, collects their results and controls the queue."""

import json
import os
import secrets
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO
from urllib.parse import quote

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from typer import Argument, Option

from baton.errors import SetupError
from cluster.client import DEFAULT_URL, Client
from cluster.commands.batch.client import BatchClient
from cluster.commands.batch.request_file import named_model, pack, read_entries
from cluster.commands.options import ApiKey, AsJson, Url, check_account
from cluster.output.printing import note, show_json, show_table

app = typer.Typer(name="batch", help="Run requests on idle capacity.", no_args_is_help=True)

_COUNTS = ("succeeded", "failed", "cancelled")
_POLL_SECONDS, _LINE_SECONDS = 0.5, 10
_Id = Annotated[str, Argument(help="A batch's request_id.")]
_Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]


@app.command()
def submit(
    file: Annotated[Path, Argument(help="JSON Lines of requests, or - for standard input.")],
    model: Annotated[str | None, Option(help="Defaults to the file's or cluster's model.")] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A file, or - to print.", show_default="NAME.results.jsonl"),
    ] = None,
    force: _Force = False,
    wait: Annotated[bool, Option(help="With --no-wait, print the batch ids and exit.")] = True,
    idempotency_key: Annotated[str | None, Option(help="Resume the run that had this key.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Submit a file of requests, show their progress, and write their results in its shape."""
    if output and not wait:
        raise SetupError("--no-wait writes no output. `baton batch results` writes it later.")
    entries = read_entries(file)
    output = output or (file if str(file) == "-" else file.with_suffix(".results.jsonl"))
    client, key = BatchClient(url, api_key), idempotency_key or secrets.token_hex(8)
    model = model or named_model(entries) or client.only_model()
    limits = (
        client.account[f"max_{name}"] for name in ("batch_items", "batch_bytes", "file_bytes")
    )
    parts = pack(entries, model, *limits)
    with _writing(output if wait else Path("-"), force) as sink:
        note(f"{len(entries):,} requests. If this stops, add --idempotency-key {key} to resume.")
        batches = []
        for index, part in enumerate(parts):
            batches.append(client.submit(model, part, f"{quote(key, errors='replace')}/{index}"))
            if wait:
                note(f"Queued the batch {batches[-1]}.")
            else:
                print(batches[-1], flush=True)
        if not wait:
            return
        counts = _collect(client, batches, len(entries), sink)
    _print_summary(counts, output)


@app.command()
def results(
    batches: Annotated[list[str], Argument(help="One or more request_ids.")],
    output: Annotated[Path, Option("--output", "-o", help="A file, or - to print.")] = Path("-"),
    force: _Force = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Wait for batches to end, and write their results."""
    client = BatchClient(url, api_key)
    total = sum(client.progress(batch)["total"] for batch in batches)
    with _writing(output, force) as sink:
        counts = _collect(client, batches, total, sink)
    _print_summary(counts, output)


@app.command("list")
def list_(
    limit: Annotated[int, Option(min=1, max=1000)] = 20,
    before: Annotated[str | None, Option(help="Only batches older than this one.")] = None,
    account: Annotated[str | None, Option(help="Only this account's batches.")] = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """List the account's batches, the newest first. An admin key lists every account's."""
    if account is not None:
        check_account(account)
    found = BatchClient(url, api_key).newest(limit, before, account)
    show_json(found) if as_json else _show_batches(found)


@app.command()
def status(
    batch: _Id, as_json: AsJson = False, url: Url = DEFAULT_URL, api_key: ApiKey = None
) -> None:
    """Show a batch's progress."""
    found = BatchClient(url, api_key).find(batch)
    show_json(found) if as_json else _show_batches([found])


@app.command()
def cancel(batch: _Id, url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """Drop the requests that have not ended. The others keep their results."""
    _show_batches([BatchClient(url, api_key).cancel(batch)])


@app.command()
def queue(
    pause: Annotated[bool | None, Option("--pause/--resume", help="Running items finish.")] = None,
    busy_threshold: Annotated[
        float | None, Option(min=0, max=1, help="A worker that is busier takes no items.")
    ] = None,
    items_per_second: Annotated[float | None, Option(min=0, help="0 is no limit.")] = None,
    reset: Annotated[
        bool, Option("--reset", help="Reset both numbers to the cluster file's values.")
    ] = False,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Show or set the queue's controls. Needs an admin key."""
    numbers = {"busy_threshold": busy_threshold, "items_per_second": items_per_second}
    changes: dict[str, Any] = {k: v for k, v in numbers.items() if reset or v is not None}
    changes |= {} if pause is None else {"paused": pause}
    state = Client(url, api_key).call("/admin/queue", changes or None, "PATCH" if changes else None)
    if as_json:
        return show_json(state)
    rate, threshold = state["items_per_second"], state["busy_threshold"]
    print(
        f"{'Paused' if state['paused'] else 'Running'}; busy threshold {threshold:g}; "
        f"{f'{rate:g} items a second' if rate else 'no rate limit'}; "
        f"{state['undelivered_events']:,} undelivered events."
    )
    titles = ("account", "model", "requests")
    return show_table(titles, ([each[title] for title in titles] for each in state["backlogs"]), 2)


def _show_batches(batches: list[dict[str, Any]]) -> None:
    owner = ("account", "key_id") if any(batch.get("key_id") for batch in batches) else ()
    texts, counts = ("request_id", *owner, "model", "created_at", "status"), ("total", *_COUNTS)
    rows = ([*(b[text] or "" for text in texts), *(b[count] for count in counts)] for b in batches)
    show_table((*texts, *counts), rows, len(texts))


@contextmanager
def _writing(path: Path, force: bool) -> Iterator[BinaryIO]:
    """Writes the file atomically, and fails before any work is submitted if it is unwritable."""
    if str(path) == "-":
        yield sys.stdout.buffer
        return
    try:
        if path.is_dir():
            raise SetupError(f"{path} is a folder. Name a file with --output.")
        if path.is_file() and not force:
            raise SetupError(f"{path} exists. Name another with --output, or add --force.")
        is_special = path.exists() and not path.is_file()  # a pipe, or /dev/null
        real = path if is_special else path.resolve()
        partial = real if is_special else real.with_name(f".baton-{os.getpid()}.partial")
        try:
            with partial.open("wb") as sink:
                yield sink
            partial.replace(real)
        finally:
            if not is_special:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None


def _collect(client: BatchClient, batches: list[str], total: int, sink: BinaryIO) -> Counter[str]:
    """Waits for each batch and writes its results, numbered consecutively across batches."""
    counts, console, last_line_at = Counter[str](), Console(stderr=True), time.monotonic()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # Results may be going to standard output, which the bar must then leave alone.
    quiet = not console.is_terminal
    with Progress(*columns, console=console, disable=quiet, redirect_stdout=False) as bar:
        task = bar.add_task("Requests", total=total)
        for batch in batches:
            while not (found := client.progress(batch))["ended_at"]:
                done = counts.total() + sum(found[name] for name in _COUNTS)
                bar.update(task, completed=done)
                if quiet and time.monotonic() - last_line_at > _LINE_SECONDS:
                    last_line_at = time.monotonic()
                    note(f"{done:,} of {total:,} requests have ended.")
                time.sleep(_POLL_SECONDS)
            lines = client.result_lines(found, counts.total())
            sink.writelines(line + b"\n" for line in lines)
            if found["failed"] and not counts["failed"]:
                number, message = next(_errors(lines, counts.total() + 1))
                note(f"The first error is in result {number:,}: {message}")
            counts.update({name: found[name] for name in _COUNTS})
            bar.update(task, completed=counts.total())
    return counts


def _errors(lines: list[bytes], first: int) -> Iterator[tuple[int, str]]:
    """The numbers and messages of the lines that have an error, where any API puts it."""
    for number, line in enumerate(map(json.loads, lines), first):
        openai, anthropic = line.get("response") or {}, line.get("result") or {}
        for holder in (line, openai.get("body", {}), anthropic.get("error") or {}):
            if error := holder.get("error"):
                yield number, error["message"]


def _print_summary(counts: Counter[str], output: Path) -> None:
    summary = ", ".join(f"{counts[name]:,} {name}" for name in _COUNTS if counts[name])
    note(f"{summary}." if str(output) == "-" else f"{summary}. The results are in {output}.")
    if not counts["succeeded"]:
        raise typer.Exit(1)
