"""The setup hook that runs first in each Ray worker process.

This file reaches into Serve's internals, which is one reason that Ray's version is pinned.
"""

import asyncio
import logging
import os
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from baton.memfd import memfd_create
from cluster.hooks.ingress_errors import with_error_replies
from cluster.hooks.ingress_limits import shortage, with_limits
from cluster.hooks.logs import LINE_FORMAT, log_to, prune_ray_logs
from cluster.hooks.uploads import end_refused_uploads
from cluster.processes import end_with_parent, raise_open_files

LOG_VARIABLE, LEVEL_VARIABLE = "BATON_LOG_FILE", "BATON_LOG_LEVEL"
ADDRESS_VARIABLE = "BATON_LISTEN_ADDRESS"

logger = logging.getLogger(__name__)


def prepare_worker() -> None:
    _log_to(os.environ[LOG_VARIABLE])
    _keep_temporary_folder()
    _skip_name_servers()
    _skip_fallback_proxy()
    _end_haproxy_with_its_manager()
    _limit_clients(raise_open_files())
    _keep_haproxy_off_the_disk()
    end_refused_uploads()
    if address := os.environ.get(ADDRESS_VARIABLE):
        _listen_on(address)


def prepare_local_worker() -> None:
    prepare_worker()
    _keep_to_loopback()
    # Serve warns that other nodes could not reach the routers, but there are none.
    logging.getLogger("ray.serve").addFilter(lambda line: "HTTPOptions.host=" not in str(line.msg))


def _log_to(path: str) -> None:
    from ray._private.worker import _global_node

    log_to(Path(path))
    if _global_node:  # a new process is what adds files there
        prune_ray_logs(Path(_global_node.get_logs_dir_path()))
    logging.basicConfig(format=LINE_FORMAT)
    for package in ("baton", "cluster", "engine", "kvtransfer", "router"):
        logging.getLogger(package).setLevel(os.environ.get(LEVEL_VARIABLE, "INFO"))


def _keep_temporary_folder() -> None:
    """Libraries ask for it when they are imported, and Python raises if every candidate is full."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        tempfile.tempdir = os.environ.get("TMPDIR") or "/tmp"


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


def _limit_clients(descriptors: int) -> None:
    from ray.serve._private import haproxy

    template = with_error_replies(haproxy.HAPROXY_CONFIG_TEMPLATE)
    haproxy.HAPROXY_CONFIG_TEMPLATE = with_limits(template, descriptors)
    start = haproxy.HAProxyApi.start

    async def warn_and_start(self: Any) -> None:
        if warning := shortage(descriptors):
            logger.warning(warning)
        await start(self)

    haproxy.HAProxyApi.start = warn_and_start  # type: ignore[method-assign]


def _keep_haproxy_off_the_disk() -> None:
    """Each new router rewrites HAProxy's files, so they become links to the manager's memory."""
    from ray.serve._private.haproxy import HAProxyApi

    initialize = HAProxyApi._initialize_directories_and_error_files

    def link_and_initialize(self: Any) -> None:
        config = Path(self.config_file_path)
        for path in (config, config.with_name("500.http"), Path(self.cfg.server_state_file)):
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                path.symlink_to(f"/proc/{os.getpid()}/fd/{memfd_create(path.name)}")
        initialize(self)

    HAProxyApi._initialize_directories_and_error_files = link_and_initialize  # type: ignore[method-assign]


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
