"""The environment of `ray start` on one machine of several."""

import json
import os
import stat
from pathlib import Path

from baton.errors import SetupError
from cluster import hooks
from cluster.hardware.nodes import Node
from cluster.hooks import node as node_hooks
from cluster.launcher.environment import START_SECONDS, driver_environment
from router.settings import CONTROL_VARIABLE

_HEADLESS_SECONDS = 3600  # how long a node goes on without the head. Ray's default is a minute


def node_environment(
    node: Node, gpus: list[str], interface: str, rdma: list[str], log: Path
) -> dict[str, str]:
    """The environment of `ray start` on one node. The operator's network settings take priority."""
    defaults = {
        # By default UCX and NCCL would also try bridges and tunnels that reach no other node.
        "UCX_NET_DEVICES": ",".join([*rdma, interface]),
        "NCCL_SOCKET_IFNAME": f"={interface}",
        "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(256 << 20),  # KV does not go through it
        # Nothing listens there. By default each request's line would go to UDP port 514.
        "RAY_SERVE_HAPROXY_LOG_TARGET": "/tmp/haproxy-serve/log.sock",
        "RAY_gcs_rpc_server_reconnect_timeout_s": str(_HEADLESS_SECONDS),
        "RAY_gcs_server_port_wait_time_s": str(START_SECONDS),
        CONTROL_VARIABLE: str(control_folder()),
        hooks.LOG_VARIABLE: str(log),
    }
    labels = node.labels | launched_labels()
    own = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        # Given a fixed list of machines, Ray's autoscaler v2 never starts the last one.
        "RAY_enable_autoscaler_v2": "0",
        "RAY_OVERRIDE_LABELS": json.dumps(labels),
        # A job's own hook would not reach a Serve controller that KubeRay starts.
        "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": f"{node_hooks.__name__}.prepare_worker",
    }
    return defaults | driver_environment() | own


def control_folder() -> Path:
    """Creates the folder of routers' control sockets. A home may be shared, or have a long path."""
    folder = Path(os.environ.get(CONTROL_VARIABLE) or f"/tmp/baton-{os.getuid()}")
    try:
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise SetupError(f"Cannot create {folder}: {error.strerror}.") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise SetupError(
            f"{folder} should be a folder that only this user can open, since whoever can is able "
            f"to stop the routers. Remove it, or set {CONTROL_VARIABLE} to another."
        )
    return folder


def launched_labels() -> dict[str, str]:
    """Returns the labels that a cloud's launch file gives this node, which may include its name."""
    return json.loads(os.environ.get("RAY_OVERRIDE_LABELS") or "{}")
