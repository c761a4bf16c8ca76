"""A Ray node with only what a local cluster needs.

This file reaches into Ray's internals, which is one reason that Ray's version is pinned.
"""

import logging
import os
import socket
import time
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
import ray
from ray import serve
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port  # type: ignore[attr-defined]
from ray.serve._private import api, client
from ray.serve.context import _get_global_client

from baton.errors import SetupError
from cluster import hooks
from cluster.hardware.machine import hold_port
from cluster.launcher.environment import START_SECONDS
from cluster.launcher.watchdog import REPLACED_CHECKS, Part
from cluster.planning.launch import Launch

_OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray accepts; KV does not go through it
_ENDLESS_BYTES = 1 << 46  # the memory plan has checked the fit, so Ray must not refuse a replica
# The raylet waits a fixed 15 s for its agents to choose ports, which a busy machine may outlast.
_AGENT_PORTS = (
    "runtime_env_agent_port",
    "dashboard_agent_listen_port",
    "metrics_agent_port",
    "metrics_export_port",
)
_PROBE_SECONDS = 10
_HTTP_PROBE = b"GET / HTTP/1.0\r\n\r\n"

logger = logging.getLogger(__name__)
_nodes: list["_LeanNode"] = []  # the head node, once its raylet has been launched


class _LeanNode(Node):
    held_ports: dict[str, socket.socket]

    def start_api_server(self, **_: Any) -> None:
        """Leaves out the dashboard's process, which is also the one that reports usage."""

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        # No flag gives the raylet this one of the agents' ports. It reads it from a file.
        port = self._ray_params.dashboard_agent_listen_port
        persist_port(self._session_dir, self._node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, port)
        super().start_raylet(*arguments, **options)
        if self.head:
            _nodes.append(self)


def start_node(launch: Launch) -> None:
    """Starts the node, and connects this process to it."""
    os.environ[hooks.LOG_VARIABLE] = launch.log
    os.environ[hooks.LEVEL_VARIABLE] = launch.log_level.upper()
    os.environ[hooks.ADDRESS_VARIABLE] = launch.host
    node = _start(
        num_gpus=len(launch.gpus), temp_dir=launch.scratch, include_dashboard=False, no_monitor=True
    )
    hook = f"{hooks.__name__}.{hooks.prepare_local_worker.__name__}"
    ray.init(node.gcs_address, log_to_driver=False, runtime_env={"worker_process_setup_hook": hook})


def join_node() -> Node:
    """Starts another node beside the one that this process is connected to."""
    return _start(gcs_address=ray.get_runtime_context().gcs_address)


def vital_processes() -> dict[str, int]:
    """Returns the ids of the head node's processes that nothing restarts, even while it starts."""
    names = {"gcs_server": "Ray's control store (GCS)", "raylet": "the raylet"}
    return {names[n]: node.all_processes[n][0].process.pid for node in _nodes for n in names}


def agent_processes() -> dict[str, int]:
    found = {}
    for child in psutil.Process(vital_processes()["the raylet"]).children():
        with suppress(psutil.NoSuchProcess):
            title = " ".join(child.cmdline()[:4])
            if "RuntimeEnvAgent" in title or "runtime_env/agent" in title:
                found["Ray's runtime env agent"] = child.pid
            elif "DashboardAgent" in title or "dashboard/agent" in title:
                found["Ray's dashboard agent"] = child.pid
    return found


def await_agents() -> None:
    """Their silence means nothing until they have started."""
    deadline = time.monotonic() + START_SECONDS
    for name, port in _agent_ports().items():
        while time.monotonic() < deadline:
            with suppress(OSError):
                if _answers(port, _HTTP_PROBE):
                    break
            time.sleep(0.1)
        else:
            raise SetupError(f"Ray's {name} agent has not started in {START_SECONDS} s.")


def _agent_ports() -> dict[str, Any]:
    given = _nodes[0]._ray_params
    return {
        "runtime env": given.runtime_env_agent_port,
        "dashboard": given.dashboard_agent_listen_port,
    }


def vital_parts() -> list[Part]:
    ports, agents = _nodes[0]._ray_params, _agent_ports()
    return [
        Part("Ray's control store (GCS)", ray.nodes),
        Part("The raylet", partial(_answers, ports.node_manager_port, b"")),  # gRPC speaks first
        *(Part(f"Ray's {n} agent", partial(_answers, p, _HTTP_PROBE)) for n, p in agents.items()),
    ]


def _answers(port: Any, request: bytes) -> bytes:
    """Any reply will do, even one that asks for the token."""
    with socket.create_connection(("127.0.0.1", port), _PROBE_SECONDS) as connection:
        connection.sendall(request)
        return connection.recv(1 << 16)


def start_serve(port: int) -> Part:
    """Returns Serve's controller, which Ray restarts when it dies but not when it hangs."""
    api.HTTP_PROXY_TIMEOUT = client.HTTP_PROXY_TIMEOUT = START_SECONDS
    serve.start(
        http_options={"host": "127.0.0.1", "port": port}, logging_config={"log_level": "WARNING"}
    )
    controller: Any = _get_global_client()._controller  # type: ignore[union-attr]

    def probe() -> int:
        return ray.get(controller.get_pid.remote(), timeout=_PROBE_SECONDS)

    def restart() -> None:
        logger.warning("Serve's controller does not answer, and is being restarted.")
        ray.kill(controller, no_restart=False)

    return Part("Serve's controller", probe, REPLACED_CHECKS, restart)


def _start(**settings: Any) -> Node:
    held = {name: hold_port() for name in _AGENT_PORTS}
    settings |= {name: holder.getsockname()[1] for name, holder in held.items()}
    parameters = RayParams(
        num_cpus=0,
        memory=_ENDLESS_BYTES,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_log_monitor=False,  # type: ignore[arg-type]
        **settings,
    )
    is_head = "gcs_address" not in settings
    node = _LeanNode(parameters, head=is_head, shutdown_at_exit=False, spawn_reaper=False)
    node.held_ports = held
    return node
