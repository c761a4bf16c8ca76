"""Deploys from the head of a cluster of several machines.

No Baton process supervises such a cluster, so each deploy resumes from the rollout state that the
previous deploy saved in Ray's key-value store.
"""

import fcntl
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import json
from ray import serve
from ray.experimental import internal_kv
from ray.serve._private import api, client

from baton.errors import SetupError
from cluster import hooks
from cluster.client import Client, url_for
from cluster.config import DEFAULT_GRPC_PORT, Config
from cluster.hardware.machine import check_port
from cluster.hardware.nodes import Node
from cluster.launcher import settings
from cluster.launcher.attach import await_nodes, launched_nodes, live_nodes
from cluster.launcher.downloads import fetch_on_nodes
from cluster.launcher.environment import START_SECONDS
from cluster.launcher.local import READY_SECONDS
from cluster.launcher.router_nodes import with_database
from cluster.output import display
from cluster.output.display import Report
from cluster.planning.launch import APPLICATION, Launch
from cluster.planning.planner import plan_for_nodes
from cluster.planning.router_plan import router_names, why_only_the_head
from cluster.serve import controller
from cluster.serve.application import ROUTER
from cluster.serve.rollout import OnReport, Rollout, RolloutState

_NAMESPACE, _KEY = b"baton-deploys", b"position"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _InterruptedError(SetupError):
    pass


def deploy_from(
    head: Node, config: Config, *, restart: bool, allows_downtime: bool, waits: bool
) -> list[str]:
    """Returns the URLs of the routers' nodes, with the head's first."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with _one_at_a_time():
        last = _load_state()
        if last and _is_stale(last, config):
            _undeploy()
            last = None
        has_started = bool(last and last.counts)
        if waits and not has_started:
            await_nodes()
        launch = _next_launch(config, last.launch if last else None, restart)
        fetch_on_nodes(launch.groups, launch.nodes)
        _prepare_keys(launch)
        with display.progress("Planning") as show, _interruptible(show) as report:
            if last and has_started:
                Rollout(last, _save_state).roll(launch, report, allows_downtime=allows_downtime)
            else:
                _start(launch, report, may_spread=not why_only_the_head(config, launch.nodes))
    return _await_answers(launch, head)


def _is_stale(last: RolloutState, config: Config) -> bool:
    """Whether Serve has been shut down, or never started and a fixed setting has changed."""
    if last.counts:
        return APPLICATION not in serve.status().applications
    return bool(settings.changes_needing_restart(last.launch, config))


def _next_launch(config: Config, last: Launch | None, restart: bool) -> Launch:
    listen, grpc_port = config.listen, config.listen.grpc_port or DEFAULT_GRPC_PORT
    if last and (changed := settings.changes_needing_restart(last, config)):
        raise SetupError(f"Only a restart by `ray up` can change {changed}.")
    if grpc_port == listen.port:
        raise SetupError(f"`listen.port` and `listen.grpc_port` are both {grpc_port}.")
    host = last.host if last else check_port(listen.host, listen.port, "`listen.port`")
    if not last:
        check_port(host, grpc_port, "`listen.grpc_port`")
    nodes, (_, max_nodes) = live_nodes(), launched_nodes()
    may_grow = len(nodes) < (max_nodes or 0)
    groups = plan_for_nodes(config, nodes, may_grow=may_grow)
    names = with_database(router_names(config, groups, nodes, may_grow=may_grow), config, nodes)
    launch = settings.build_launch(config, groups, host).with_routers(names, config.routers)
    launch.nodes = nodes
    launch.environment = settings.router_environment(config, last.environment if last else {})
    launch.epoch = last.epoch + restart if last else 0
    del launch.fixed["log_level"]  # here it is part of the routers' environment, which may change
    # Versions are hashes, so hash what the next deploy will read back: 120 comes back as 120.0.
    return json.decode(json.encode(launch), type=Launch)


def _prepare_keys(launch: Launch) -> None:
    if key := settings.first_key(launch.settings):
        display.say(f"This is the cluster's admin key. It cannot be shown again:\n\n  {key}\n")
    settings.prepare_database(launch.settings)


def _start(launch: Launch, report: OnReport, *, may_spread: bool) -> None:
    """If an earlier start with the same file was interrupted, its loading workers are reused."""
    _save_state(RolloutState(launch))
    api.HTTP_PROXY_TIMEOUT = client.HTTP_PROXY_TIMEOUT = START_SECONDS  # for a busy machine
    serve.start(
        proxy_location="EveryNode" if may_spread else "HeadOnly",
        # This host is for the routers' private ports. The hook narrows 0.0.0.0 to a node's address.
        http_options={"host": "0.0.0.0" if may_spread else "127.0.0.1", "port": launch.port},
        controller_options={"runtime_env": {"env_vars": {hooks.ADDRESS_VARIABLE: launch.host}}},
    )
    try:
        Rollout(RolloutState(launch), _save_state).start(report)
    except _InterruptedError as error:
        raise SetupError(f"{error} The workers go on loading; deploy again to finish.") from None
    except SetupError as error:
        _undeploy()
        raise SetupError(f"{error} Nothing is deployed; each node's log is node.log.") from None


def _undeploy() -> None:
    serve.shutdown()
    internal_kv._internal_kv_del(_KEY, namespace=_NAMESPACE)


def _load_state() -> RolloutState | None:
    saved = internal_kv._internal_kv_get(_KEY, namespace=_NAMESPACE)
    return json.decode(saved, type=RolloutState) if saved else None


def _save_state(state: RolloutState) -> None:
    internal_kv._internal_kv_put(_KEY, json.encode(state), namespace=_NAMESPACE)


def _await_answers(launch: Launch, head: Node) -> list[str]:
    is_everywhere = launch.host in ("0.0.0.0", "::")
    hosts = controller.addresses(ROUTER) if is_everywhere else [launch.host]
    hosts.sort(key=lambda host: host != head.address)
    deadline = time.monotonic() + READY_SECONDS
    for host in hosts:
        if host in (head.address, launch.host):
            _await_answer(url_for(launch.host, launch.port), deadline)
            continue
        try:
            _await_answer(url_for(host, launch.port), deadline)
        except SetupError as error:  # a firewall may keep the head out, and still let clients in
            display.say(f"{error} Check the firewall and node.log of {host}.")
    return [url_for(host, launch.port) for host in hosts]


def _await_answer(url: str, deadline: float) -> None:
    while True:
        try:
            Client(url, timeout=5).request("/health")
        except SetupError as error:
            if time.monotonic() > deadline:
                raise SetupError(f"The cluster is running, but is not ready. {error}") from None
            time.sleep(0.25)
        else:
            return


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    with Path.home().joinpath(".baton-deploy.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError("Another deploy is under way, or is rolling back.") from None
        yield


@contextmanager
def _interruptible(show: OnReport) -> Iterator[OnReport]:
    """Defers stop signals to the next progress report, where an update can safely roll back."""
    caught: list[int] = []

    def report(update: Report) -> None:
        if caught:
            raise _InterruptedError("The deploy was interrupted.")
        with suppress(OSError):  # the terminal has gone
            show(update)

    before = [signal.signal(n, lambda number, _: caught.append(number)) for n in _STOP_SIGNALS]
    if before[-1] == signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        yield report
    finally:
        for number, handler in zip(_STOP_SIGNALS, before, strict=True):
            signal.signal(number, handler)
