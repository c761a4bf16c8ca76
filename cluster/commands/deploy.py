"""`baton deploy`: applies a cluster file to a running cluster."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedRWPair
from pathlib import Path
from typing import Annotated

from msgspec import json
from msgspec.structs import replace
from typer import Argument, Option

from baton.errors import SetupError
from baton.protocol import PROTOCOL_VERSION
from cluster.commands.options import LaunchFile, StateDir, Waits
from cluster.config import Config, load_config
from cluster.launcher.attach import attached, running_address
from cluster.launcher.local import socket_link
from cluster.launcher.remote import run_on_head
from cluster.launcher.settings import build_launch, changes_needing_restart, prepare_database
from cluster.output import display
from cluster.output.display import Report
from cluster.planning.launch import Deploy, Launch
from cluster.planning.planner import plan_cluster


def deploy(
    file: Annotated[Path, Argument(help="A cluster file.")],
    allow_downtime: Annotated[
        bool,
        Option("--allow-downtime", help="Proceed even if a model's last worker must stop first."),
    ] = False,
    restart: Annotated[
        bool, Option("--restart", help="Replace every process, for new code or weights.")
    ] = False,
    port: Annotated[
        int | None,
        Option(help="The port of a `baton serve`.", show_default="the file's", min=1),
    ] = None,
    state_dir: StateDir = None,
    on: LaunchFile = None,
    wait: Waits = True,
) -> None:
    """Apply a cluster file to a cluster from `ray up` or `baton serve`, as a rolling update."""
    if on and (port or state_dir):
        raise SetupError("--port and --state-dir find a `baton serve`, and do not go with --on.")
    if on:
        flags = {"--allow-downtime": allow_downtime, "--restart": restart, "--no-wait": not wait}
        return run_on_head(on, "deploy", file, [flag for flag, is_set in flags.items() if is_set])
    began, config = time.monotonic(), load_config(file)
    folder = replace(config, state_dir=state_dir or config.state_dir).state_folder
    link = socket_link(folder, port or config.listen.port)
    if port or state_dir or link.exists() or not (address := running_address()):
        _roll_local(link, config, restart=restart, allow_downtime=allow_downtime)
        return display.say(f"Deployed after {time.monotonic() - began:.0f} s.")
    with attached(address) as head:
        from cluster.launcher.head_deploy import deploy_from  # imports Ray, so it must be late

        urls = deploy_from(
            head, config, restart=restart, allows_downtime=allow_downtime, waits=wait
        )
    where = " and ".join(urls)
    return display.say(f"Deployed after {time.monotonic() - began:.0f} s. It answers at {where}.")


def _roll_local(link: Path, config: Config, *, restart: bool, allow_downtime: bool) -> None:
    with _connect(link) as head:
        _read_report(head)
        running = json.decode(head.readline(), type=Launch)
        if running.protocol != PROTOCOL_VERSION:
            raise SetupError("Another Baton release started this cluster. Restart `baton serve`.")
        launch = replace(_next_launch(config, running), epoch=running.epoch + restart)
        head.write(json.encode(Deploy(launch=launch, allows_downtime=allow_downtime)) + b"\n")
        head.flush()
        try:
            with display.progress("Planning the rolling update") as show:
                while not (report := _read_report(head)).ready:
                    show(report)
        except KeyboardInterrupt:
            raise SetupError("Interrupted. The cluster is rolling back.") from None


def _next_launch(file: Config, running: Launch) -> Launch:
    config = running.flags.apply(file)
    if changed := changes_needing_restart(running, config):
        raise SetupError(f"Only a restart of `baton serve` can change {changed}.")
    if names := running.flags.names:
        display.say(f"These flags of `baton serve` still override the file: {', '.join(names)}.")
    default_prefill = [model.has_default_groups for model in file.models]
    plan = plan_cluster(config, default_prefill, serving=True, running=running)
    new = build_launch(config, plan.groups, running.host)
    prepare_database(new.settings)
    return replace(running, routers=new.routers, groups=new.groups, settings=new.settings)


@contextmanager
def _connect(link: Path) -> Iterator[BufferedRWPair]:
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(str(link.readlink()))  # the link's own path may be too long
        except OSError as error:
            raise SetupError(
                f"No cluster is ready for a deploy at {link}: {error.strerror}. Start one with "
                "`baton serve`, give its --port and --state-dir, or name a `ray up` file with --on."
            ) from None
        with connection.makefile("rwb") as head:
            yield head


def _read_report(head: BufferedRWPair) -> Report:
    if not (line := head.readline()):
        raise SetupError("The cluster has stopped.")
    report = json.decode(line, type=Report)
    if report.error:
        raise SetupError(report.error)
    return report
