"""The Ray Serve application: routers, a deployment for each group of workers, and the scaler."""

from typing import Any

import ray
from ray.serve import Application

from baton.protocol import PROTOCOL_VERSION
from baton.specs import GroupSpec
from cluster.hardware.nodes import NAME_LABEL, name_resource
from cluster.hooks.node import HEAD_RESOURCE, NAMES_VARIABLE
from cluster.planning.launch import Launch
from cluster.planning.rolling_update import Counts
from cluster.serve import controller
from cluster.serve.directory import RayDirectory
from cluster.serve.scaler import Scaler
from cluster.serve.versions import group_versions, router_version, scaler_version
from decode.deployment import Auto, Decode
from engine.executor.actors import bundles
from prefill.deployment import Prefill
from router.deployment import DRAIN_SECONDS, Router

ROUTER, SCALER = "router", "scaler"

_DEPLOYMENTS: dict[str, Any] = {"prefill": Prefill, "decode": Decode, "auto": Auto}
_STOP_SECONDS = 10  # how long a worker may take to exit after draining
_DIRECTORY_SECONDS = 3  # without a time-out, a call would wait for as long as the head is away
_OPTIONS: dict[str, Any] = {
    # Workers share the cores through their own threads, so Ray has none to account for.
    "ray_actor_options": {"num_cpus": 0},
    "health_check_period_s": 5,
    "health_check_timeout_s": 10,
    "graceful_shutdown_wait_loop_s": 0.1,
    "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
    "_internal": True,  # allows `version`, without which every deploy would restart every replica
}
# By default glibc's heap keeps growing under a level load. The caches' entries fragment each
# thread's arena, and a large table leaves a hole whenever it is rebuilt.
_ROUTER_MALLOC = {
    "MALLOC_ARENA_MAX": "2",
    "MALLOC_MMAP_THRESHOLD_": str(2 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(16 << 20),
}


def _names_are_resources(nodes: list[dict[str, Any]]) -> bool:
    """Whether the launch file that started Ray gave every node type a resource for its name.

    The head shows it, since a cloud may have no worker yet. Asking for a resource that running
    nodes lack would leave replicas waiting for ever, and a node's resources are fixed at its start.
    """
    wanted = {HEAD_RESOURCE, name_resource("head")}
    return any(node["Alive"] and wanted <= node["Resources"].keys() for node in nodes)


def _group_options(group: GroupSpec, nodes: list[dict[str, Any]]) -> dict[str, Any]:
    """`nodes` is Ray's table of them."""
    options = _OPTIONS | {"graceful_shutdown_timeout_s": group.drain_timeout + _STOP_SECONDS}
    selector = {NAME_LABEL: group.nodes} if group.nodes else None
    # Ray's first autoscaler reads no selectors, and would launch any type of node that has room.
    # Its second reads them, but never sends new code to running nodes, as an upgrade must.
    name = {name_resource(group.nodes): 1} if group.nodes and _names_are_resources(nodes) else {}
    if group.layout.ranks > 1:
        return options | {
            "placement_group_bundles": [bundle | name for bundle in bundles(group)],
            "placement_group_bundle_label_selector": selector and [selector],
            # A replica outlives its ranks, and Serve replaces it only after three failed checks.
            "health_check_period_s": 1,
        }
    # A replica with one rank runs the model in its own process.
    actor = _OPTIONS["ray_actor_options"] | ({"label_selector": selector} if selector else {})
    actor |= {"resources": name} if name else {}
    needs = {"num_gpus": group.gpu_share} if group.gpus else {"memory": group.host_bytes}
    return options | {"ray_actor_options": actor | needs}


def build_application(launch: Launch, counts: Counts, *, scales: bool = False) -> Application:
    """Routers and the scaler come from `launch`. During an update, `counts` mixes two launches."""
    directory, nodes = RayDirectory(_DIRECTORY_SECONDS), ray.nodes()
    others = []
    for group, count in counts.items():
        if count:
            options = _group_options(group.spec, nodes)
            options |= {"name": group.name, "version": group.name, "num_replicas": count}
            options = _sparing(options, group.spec.model.protocol)
            deployment = _DEPLOYMENTS[group.spec.role].options(**options)
            others.append(deployment.bind(group.spec, directory))
    if scales:
        scaler = Scaler.options(name=SCALER, version=scaler_version(launch), **_OPTIONS)  # type: ignore[attr-defined]
        others.append(scaler.bind(group_versions(launch), directory))
    router = Router.options(**_sparing(_router_options(launch), launch.protocol))  # type: ignore[attr-defined]
    grpc_address = launch.host, launch.grpc_port
    return router.bind(launch.groups, directory, launch.settings, grpc_address, others)


def _sparing(options: dict[str, Any], protocol: int) -> dict[str, Any]:
    """Keeps Serve from restarting an earlier release's replicas before their replacements are up.

    Their code is gone, so they would come back as this release, which their peers refuse.
    """
    is_current = protocol == PROTOCOL_VERSION
    return options if is_current else options | controller.restart_options(options["name"])


def _router_options(launch: Launch) -> dict[str, Any]:
    # Routers run on the head, unless the controller's hook moves them to the nodes named here.
    names = {NAMES_VARIABLE: ",".join(launch.router_nodes)} if launch.router_nodes else {}
    actor: dict[str, Any] = {"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}}
    actor["runtime_env"] = {"env_vars": _ROUTER_MALLOC | launch.environment | names}
    return _OPTIONS | {
        "name": ROUTER,
        "ray_actor_options": actor,
        "version": router_version(launch),
        "num_replicas": launch.routers,
        # Serve must never queue: workers bound the queues, and the router refuses with a 429.
        "max_ongoing_requests": 100_000,
        "max_surge_percent": 100,
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
    }
