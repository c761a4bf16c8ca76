"""The setup hook that runs first in each Ray worker process.

This file reaches into Serve's internals, which is one reason that Ray's version is pinned.
"""

import asyncio
import logging
import os
import sys
from functools import partial
from types import SimpleNamespace

from cluster.hooks.ingress_errors import with_error_replies
from cluster.processes import end_with_parent

LOG_VARIABLE, LEVEL_VARIABLE = "BATON_LOG_FILE", "BATON_LOG_LEVEL"
ADDRESS_VARIABLE = "BATON_LISTEN_ADDRESS"


def prepare_worker() -> None:
    _log_to(os.environ[LOG_VARIABLE])
    _skip_name_servers()
    _skip_fallback_proxy()
    _end_haproxy_with_its_manager()
    _explain_outages()
    if address := os.environ.get(ADDRESS_VARIABLE):
        _listen_on(address)


def prepare_local_worker() -> None:
    prepare_worker()
    _keep_to_loopback()


def _log_to(path: str) -> None:
    log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    os.dup2(log, sys.stderr.fileno())
    os.close(log)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(process)d %(name)s: %(message)s")
    for package in ("baton", "cluster", "engine", "kvtransfer", "router"):
        logging.getLogger(package).setLevel(os.environ.get(LEVEL_VARIABLE, "INFO"))


def _keep_to_loopback() -> None:
    """Serve binds these two ports on all interfaces, and has no setting to change that."""
    from ray.serve._private import haproxy, replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )
    haproxy.start_metrics_wsgi_server = partial(haproxy.start_metrics_wsgi_server, addr="127.0.0.1")


def _skip_name_servers() -> None:
    """Unless it is given resolvers, HAProxy opens a socket to each of the system's."""
    from ray.serve._private import haproxy

    haproxy.HAPROXY_CONFIG_TEMPLATE += "\nresolvers default\n"


def _end_haproxy_with_its_manager() -> None:
    """`ray stop` does not stop HAProxy, which would keep the port after its node had died."""
    from ray.serve._private import haproxy

    start = partial(asyncio.create_subprocess_exec, preexec_fn=end_with_parent)
    haproxy.asyncio = SimpleNamespace(**vars(asyncio) | {"create_subprocess_exec": start})  # type: ignore[assignment]


def _explain_outages() -> None:
    from ray.serve._private import haproxy

    haproxy.HAPROXY_CONFIG_TEMPLATE = with_error_replies(haproxy.HAPROXY_CONFIG_TEMPLATE)


def _listen_on(address: str) -> None:
    """Changes the address of HAProxy's front end only.

    Serve's `host` setting would also move the routers' private ports, and HAProxy would lose them.
    """
    from ray.serve._private import haproxy

    template = haproxy.HAPROXY_CONFIG_TEMPLATE
    haproxy.HAPROXY_CONFIG_TEMPLATE = template.replace("{{ config.frontend_host }}", address)


def _skip_fallback_proxy() -> None:
    """Serve's fallback proxy is for an ingress that scales to zero, and routers never do."""
    from ray.serve._private.proxy_state import ProxyStateManager

    ProxyStateManager._start_fallback_proxy_if_needed = lambda *_, **__: None  # type: ignore[method-assign]
