"""`baton node`: starts Ray on one machine of several, with Baton's settings."""

import os
import re
import resource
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
from cluster.launcher.node_environment import launched_labels, node_environment
from cluster.output import display
from cluster.planning.devices import choose_devices


def node(
    command: Annotated[list[str], Argument(help="After `--`: ray start, with its flags.")],
    name: Annotated[
        list[str] | None,
        Option(help="The name that groups select. NAME=HOST,HOST names only those machines."),
    ] = None,
    address: Annotated[
        str | None, Option(help="This node's IP address.", show_default="from its routes")
    ] = None,
) -> NoReturn:
    """Run `ray start` with the settings that a node of a Baton cluster needs."""
    address = _choose_address(address)
    gpus = choose_devices(Config(models=[Model(source="any")]), display.say, serving=True)
    this = Node(
        name=launched_labels().get(NAME_LABEL) or choose_name(name or []),
        cores=usable_cores(),
        memory=free_memory(),
        gpus=len(gpus),
        gpu_kind=gpus[0].name if gpus else "",
        gpu_memory=min((gpu.memory for gpu in gpus), default=0),
    )
    interface, uuids = network.interfaces()[address], [gpu.uuid for gpu in gpus]
    environment = node_environment(this, uuids, interface, network.rdma_ports(), _prepare_home())
    display.say(
        f"Starting the node {this.name or '(unnamed)'} at {address}, with {this.cores} cores, "
        f"{show_size(this.memory)} and {this.gpus} GPUs. "
        f"KV moves over {environment['UCX_NET_DEVICES']}."
    )
    _raise_limits()
    if command[1:2] == ["start"] and not any(w.startswith("--node-ip-address") for w in command):
        command = [*command, f"--node-ip-address={address}"]
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise SetupError(f"Cannot run {command[0]}: {error.strerror}.") from None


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
