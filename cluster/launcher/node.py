"""A Ray node with only what a local cluster needs.

This file reaches into Ray's internals, which is one reason that Ray's version is pinned.
"""

import os
from typing import Any

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from cluster import hooks
from cluster.planning.launch import Launch

_OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray accepts; KV does not go through it
_ENDLESS_BYTES = 1 << 46  # the memory plan has checked the fit, so Ray must not refuse a replica


class _LeanNode(Node):
    def start_api_server(self, **_: Any) -> None:
        """Leaves out the dashboard's process, which is also the one that reports usage."""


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


def _start(**settings: Any) -> Node:
    parameters = RayParams(
        num_cpus=0,
        memory=_ENDLESS_BYTES,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_log_monitor=False,  # type: ignore[arg-type]
        dashboard_agent_listen_port=0,
        **settings,
    )
    is_head = "gcs_address" not in settings
    return _LeanNode(parameters, head=is_head, shutdown_at_exit=False, spawn_reaper=False)
