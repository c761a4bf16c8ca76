"""`baton status`: fetches a cluster's status, once or repeatedly."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text
from typer import Option

from baton.errors import SetupError
from cluster.client import DEFAULT_URL, Client, Denied
from cluster.commands.options import ApiKey, AsJson, Url
from cluster.commands.status.screen import USAGE_DAYS, screen
from cluster.commands.status.traffic import History, Json
from cluster.output.printing import show_bytes, show_json
from cluster.output.terminal import escape_controls


def status(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    watch: Annotated[bool, Option("--watch", "-w", help="Refresh until Ctrl-C.")] = False,
    interval: Annotated[float, Option(help="Seconds between refreshes.", min=0.1, max=10)] = 2,
    as_json: AsJson = False,
) -> None:
    """Show a running cluster: its workers, KV, latency, batch queue and usage."""
    client = Client(url, api_key, timeout=5)
    if watch:
        with suppress(KeyboardInterrupt):
            (_watch_json if as_json else _watch)(_reports(client, interval))
    elif as_json:
        show_json(_fetch(client))
    else:
        Console().print(_draw(_fetch(client), History()))


def _fetch(client: Client) -> Json:
    report = client.call("/admin/status")
    if not (isinstance(report, dict) and "totals" in report):
        raise SetupError("The server is not a Baton cluster, or runs another version.")
    first = datetime.now(UTC).date() - timedelta(USAGE_DAYS - 1)
    for name, path in {"queue": "/admin/queue", "usage": f"/admin/usage?since={first}"}.items():
        try:
            report[name] = client.call(path)
        except SetupError as error:  # these need the database, and the rest does not
            report[name] = {"error": str(error)}
    return report


def _reports(client: Client, interval: float) -> Iterator[Json]:
    """Yields only an `error` while the cluster is unreachable. A refused key is fatal."""
    while True:
        try:
            yield _fetch(client)
        except Denied:
            raise
        except SetupError as error:
            yield {"error": str(error)}
        time.sleep(interval)


def _watch_json(reports: Iterator[Json]) -> None:
    for report in reports:
        show_bytes(msgspec.json.encode(report) + b"\n")


def _watch(reports: Iterator[Json]) -> None:
    console, history = Console(), History()
    frames = (Group(_clock(), _draw(report, history)) for report in reports)
    if not console.is_interactive:
        for frame in frames:
            console.print(frame, "")
        return
    with Live(console=console, screen=True, auto_refresh=False) as live:
        for frame in frames:
            live.update(frame, refresh=True)


def _clock() -> Text:
    return Text(time.strftime("%H:%M:%S. Ctrl-C ends this."), "dim")


def _draw(report: Json, history: History) -> RenderableType:
    if "error" in report:
        return Text(f"{escape_controls(report['error'])} Trying again.", "red")
    history.add(time.monotonic(), report)
    return screen(report, history)
