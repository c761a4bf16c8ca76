"""Joins, as a driver, the Ray cluster that `baton node` has started on this machine."""

import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml
from msgspec.structs import replace

from baton.errors import SetupError
from cluster.hardware.nodes import Node, read_labels
from cluster.hooks.node import HEAD_RESOURCE
from cluster.launcher.environment import driver_environment
from cluster.output import display
from cluster.output.display import Report

_POLL_SECONDS, _CALL_SECONDS = 1, 30


def ray_folder() -> Path:
    return Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp", "ray")


def running_address() -> str | None:
    """Reads the file from `ray start`, because importing Ray now would fix its settings early."""
    with suppress(OSError, ValueError):
        address = (ray_folder() / "ray_current_cluster").read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        return address
    return None


@contextmanager
def attached(address: str) -> Iterator[Node]:
    """Yields the head node. Raises unless this machine is the head."""
    os.environ.update(driver_environment())
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises several kinds, for a wrong token or version
        reason = (str(error).strip().splitlines() or [repr(error)])[0]
        raise SetupError(f"Cannot join the Ray cluster at {address}: {reason}") from None
    try:
        if not (head := next((node for node in live_nodes() if node.is_head), None)):
            raise SetupError("The head is not running. Wait, or run `baton node --resume` there.")
        if head.id != ray.get_runtime_context().get_node_id():
            raise SetupError(f"Run this on the head, {head.address}, or give --on.")
        yield head
    finally:
        ray.shutdown()


def has_joined(head: str, address: str) -> bool:
    """Whether the cluster at `head` has a live node at `address`."""
    os.environ.update(driver_environment())
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    try:
        nodes = GcsClient(address=head).get_all_node_info(timeout=_CALL_SECONDS).values()
    except Exception:  # Ray raises several kinds, for a wrong token or no answer
        return False
    return any(n.state == n.ALIVE and n.node_manager_address == address for n in nodes)


def live_nodes() -> list[Node]:
    import ray

    found = []
    for entry in filter(lambda entry: entry["Alive"], ray.nodes()):
        address = entry["NodeManagerAddress"]
        if not (node := read_labels(address, entry["NodeID"], entry["Labels"])):
            raise SetupError(
                f"The node {address} lacks Baton's settings. Start Ray there with "
                "`baton node -- ray start ...`."
            )
        found.append(replace(node, is_head=HEAD_RESOURCE in entry["Resources"]))
    return sorted(found, key=lambda node: node.address)


def launched_nodes() -> tuple[int, int | None]:
    """Returns `ray up`'s node limits, including the head. Without `ray up` there is no maximum."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    kinds = (yaml.safe_load(file.read_bytes()) if file.exists() else {}).get("available_node_types")
    if not kinds:
        return 1, None
    minimum, maximum = (
        1 + sum(kind.get(key, 0) for kind in kinds.values())
        for key in ("min_workers", "max_workers")
    )
    return minimum, maximum


def await_nodes() -> None:
    """`ray up` returns once the head runs, and the head then sets up the others."""
    expected, _ = launched_nodes()
    if len(live_nodes()) >= expected:
        return
    display.say("`ray monitor` shows how nodes are being set up; --no-wait goes on without them.")
    with display.progress("Waiting for nodes") as show:
        while (joined := len(live_nodes())) < expected:
            stage = f"Waiting for nodes: {joined} of {expected} have joined"
            show(Report(stage=stage, progress=joined / expected))
            time.sleep(_POLL_SECONDS)
