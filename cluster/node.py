"""A Ray node with only what a local cluster needs.

This file reaches into Ray's internals, which is one reason that Ray's version is pinned.
"""

import logging
import os
import sys
from functools import partial
from typing import Any

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from cluster.launch import Launch

_OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray accepts; KV does not go through it
_ENDLESS_BYTES = 1 << 46  # the launcher has checked that all fits, and Ray must not think otherwise
_LOG_VARIABLE, _ADDRESS_VARIABLE = "BATON_LOG_FILE", "BATON_LISTEN_ADDRESS"
_LEVEL_VARIABLE = "BATON_LOG_LEVEL"


class _LeanNode(Node):
    def start_api_server(self, **_: Any) -> None:
        """Leaves out the dashboard's process, which is also the one that reports usage."""


def start_node(launch: Launch) -> None:
    """Starts the node, and connects this process to it."""
    os.environ[_LOG_VARIABLE] = launch.log
    os.environ[_LEVEL_VARIABLE] = launch.log_level.upper()
    os.environ[_ADDRESS_VARIABLE] = launch.host
    node = _start(
        num_gpus=len(launch.gpus), temp_dir=launch.scratch, include_dashboard=False, no_monitor=True
    )
    hook = f"{__name__}.{prepare_worker.__name__}"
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


def prepare_worker() -> None:
    """Runs first in each of Ray's worker processes."""
    _log_to(os.environ[_LOG_VARIABLE])
    _keep_to_loopback()
    _skip_fallback_proxy()
    _listen_on(os.environ[_ADDRESS_VARIABLE])


def _log_to(path: str) -> None:
    log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, sys.stderr.fileno())
    os.close(log)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(process)d %(name)s: %(message)s")
    for package in ("cluster", "engine", "kvtransfer", "router"):
        logging.getLogger(package).setLevel(os.environ[_LEVEL_VARIABLE])


def _keep_to_loopback() -> None:
    """Serve has no setting for any of these. The first two are ports on all interfaces."""
    from ray.serve._private import haproxy, replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )
    haproxy.start_metrics_wsgi_server = partial(haproxy.start_metrics_wsgi_server, addr="127.0.0.1")
    # Unless it is given resolvers, HAProxy opens a socket to each of the system's name servers.
    haproxy.HAPROXY_CONFIG_TEMPLATE += "\nresolvers default\n"


def _listen_on(address: str) -> None:
    """Moves HAProxy's front end alone.

    Serve's own `host` would move the routers' private ports too, to where HAProxy does not look.
    """
    from ray.serve._private import haproxy

    template = haproxy.HAPROXY_CONFIG_TEMPLATE
    haproxy.HAPROXY_CONFIG_TEMPLATE = template.replace("{{ config.frontend_host }}", address)


def _skip_fallback_proxy() -> None:
    """That process is for an ingress which scales to zero, and routers never do."""
    from ray.serve._private.proxy_state import ProxyStateManager

    ProxyStateManager._start_fallback_proxy_if_needed = lambda *_, **__: None  # type: ignore[method-assign]
