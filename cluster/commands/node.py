"""`baton node`: starts Ray on one machine of several, with Baton's settings."""

import os
import re
import resource
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Argument, Option

from baton.errors import SetupError
from cluster.config import Config, Model
from cluster.config.group import NODES_PATTERN
from cluster.config.sizes import show_size
from cluster.hardware import network
from cluster.hardware.machine import free_memory, usable_cores
from cluster.hardware.nodes import NAME_LABEL, Node
from cluster.launcher.attach import has_joined
from cluster.launcher.head_monitor import is_monitored, start_head
from cluster.launcher.head_store import HeadStore, Start
from cluster.launcher.node_environment import control_folder, launched_labels, node_environment
from cluster.output import display
from cluster.planning.devices import choose_devices
from cluster.routers import drain_routers, probe_routers

_PROBE_SECONDS = 10
# The raylet waits a fixed 15 s for its agents to choose ports, which a busy machine may outlast.
_AGENT_PORTS = ("--runtime-env-agent-port", "--dashboard-agent-grpc-port", "--metrics-export-port")


def node(
    command: Annotated[
        list[str] | None, Argument(help="After `--`: ray start, with its flags.")
    ] = None,
    name: Annotated[
        list[str] | None,
        Option(help="The name that groups select. NAME=HOST,HOST names only those machines."),
    ] = None,
    address: Annotated[
        str | None, Option(help="This node's IP address.", show_default="from its routes")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Start a lost head again, and take its workers back.")
    ] = False,
    drain: Annotated[
        bool, Option("--drain", help="Let this node's routers finish, before it is stopped.")
    ] = False,
    joined: Annotated[
        str | None,
        Option(help="Exit with 0 only if this node is in the cluster of this HOST:PORT."),
    ] = None,
) -> None:
    """Run `ray start` with the settings that a node of a Baton cluster needs."""
    if sum(map(bool, (command, resume, drain, joined))) != 1:
        raise SetupError("Give one of --resume, --drain, --joined and `-- ray start ...`.")
    if command:
        _start(command, name or [], _choose_address(address))
    elif joined:
        raise SystemExit(0 if has_joined(joined, _choose_address(address)) else 1)
    elif resume:
        _resume()
    else:
        _drain()


def _start(command: list[str], names: list[str], address: str) -> NoReturn:
    gpus = choose_devices(Config(models=[Model(source="any")]), display.say, serving=True)
    this = Node(
        name=launched_labels().get(NAME_LABEL) or choose_name(names),
        cores=usable_cores(),
        memory=free_memory(),
        gpus=len(gpus),
        gpu_kind=gpus[0].name if gpus else "",
        gpu_memory=min((gpu.memory for gpu in gpus), default=0),
        takes_routers=True,
    )
    interface, uuids = network.interfaces()[address], [gpu.uuid for gpu in gpus]
    environment = node_environment(this, uuids, interface, network.rdma_ports(), _prepare_home())
    display.say(
        f"Starting the node {this.name or '(unnamed)'} at {address}, with {this.cores} cores, "
        f"{show_size(this.memory)} and {this.gpus} GPUs. "
        f"KV moves over {environment['UCX_NET_DEVICES']}."
    )
    _raise_limits()
    if command[1:2] == ["start"]:
        flags = {"--node-ip-address": address} | dict(
            zip(_AGENT_PORTS, _spare_ports(), strict=False)
        )
        given = {word.partition("=")[0] for word in command}
        command = [*command, *(f"{f}={value}" for f, value in flags.items() if f not in given)]
    if _is_own_head(command):
        store = _head_store()
        try:
            store.reset(Start(command, environment | store.variables, str(Path.cwd())))
        except OSError as error:
            display.say(
                f"Cannot write {store.folder}: {error.strerror}. Ray's control store stays in "
                "memory, so this cluster will not survive its head."
            )
        else:
            raise SystemExit(start_head(store))
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise SetupError(f"Cannot run {command[0]}: {error.strerror}.") from None


def _spare_ports() -> Iterator[str]:
    """Yields free ports, from a range that neither the kernel, Ray nor Serve hands out."""
    for port in range(20_000, 30_000):
        with suppress(OSError):
            socket.create_server(("", port)).close()
            yield str(port)


def _is_own_head(command: list[str]) -> bool:
    """Otherwise a supervisor such as KubeRay restarts the head, or the operator chose its store."""
    is_managed = "--block" in command or {"RAY_REDIS_ADDRESS", "RAY_gcs_storage"} & {*os.environ}
    is_head = command[1:2] == ["start"] and "--head" in command and shutil.which(command[0])
    return bool(is_head and not is_managed)


def _head_store() -> HeadStore:
    return HeadStore(Config(models=[]).state_folder / "head")


def _resume() -> NoReturn:
    store = _head_store()
    store.load()
    if is_monitored(store):
        display.say("The head is running, and restarts by itself if it fails.")
        raise SystemExit(0)
    store.kill_processes()
    control_folder()
    _raise_limits()
    raise SystemExit(start_head(store))


def _drain() -> None:
    """A drain has its own deadline, so this gives up only on routers that answer no probe."""
    folder = control_folder()
    while answering := probe_routers(folder, _PROBE_SECONDS):
        display.say(f"Draining {sum(router.requests for router in answering)} requests.")
        began = time.monotonic()
        drained = drain_routers(folder, _PROBE_SECONDS)
        if len(drained) >= len(answering) or time.monotonic() - began < _PROBE_SECONDS:
            return


def choose_name(flags: list[str]) -> str:
    """Returns the first `--name` that applies to this machine."""
    pairs = [flag.partition("=")[::2] for flag in flags]
    for name, _ in pairs:
        if not re.match(NODES_PATTERN, name):
            raise SetupError(
                f"{name!r} cannot be a node's name, which has up to 63 letters, digits, `_`, `.` "
                "and `-`, and begins and ends with a letter or digit."
            )
    for name, hosts in pairs:
        if not hosts or any(network.own_address(host.strip()) for host in hosts.split(",")):
            return name
    return ""


def _choose_address(asked: str | None) -> str:
    if asked:
        if (address := network.own_address(asked)) not in network.interfaces():
            known = ", ".join(network.interfaces())
            raise SetupError(f"--address {asked} is not one of this machine's: {known}.")
        return str(address)
    # For a fixed list of machines, `ray up` sets this variable to the listed address.
    listed = os.environ.get("RAY_CLOUD_INSTANCE_ID", "")
    if listed in network.interfaces():
        return listed
    return network.address_towards(os.environ.get("RAY_HEAD_IP"))


def _raise_limits() -> None:
    """Each connection needs a file descriptor, and RDMA locks the KV pools in memory."""
    for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        _, hard_limit = resource.getrlimit(kind)
        resource.setrlimit(kind, (hard_limit, hard_limit))


def _prepare_home() -> Path:
    """Creates the files that Ray and Baton need, and returns the path of the node's log."""
    folder, bootstrap = Config(models=[]).state_folder, Path.home() / "ray_bootstrap_config.yaml"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not bootstrap.exists():  # without it, Ray's head queries cloud metadata addresses
            bootstrap.write_text("{}\n")
    except OSError as error:
        raise SetupError(f"Cannot write {error.filename}: {error.strerror}.") from None
    return folder / "node.log"
