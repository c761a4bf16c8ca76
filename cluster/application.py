"""The Ray Serve application: routers, and a deployment for each group of workers."""

from typing import Any

from ray.serve import Application

from baton.specs import GroupSpec
from cluster.directory import RayDirectory
from cluster.launch import Launch
from decode.deployment import Decode
from engine.parallel.actors import bundles
from prefill.deployment import Prefill
from router.deployment import Router
from router.store.database import is_postgres

_HEAD_NODE = "node:__internal_head__"
_DEPLOYMENTS: dict[str, Any] = {"prefill": Prefill, "decode": Decode}
_OPTIONS: dict[str, Any] = {
    # Workers share the cores through their own threads, so Ray has none to account for.
    "ray_actor_options": {"num_cpus": 0},
    "health_check_period_s": 5,
    "health_check_timeout_s": 10,
    "logging_config": {"enable_access_log": False},
}


def _group_options(group: GroupSpec) -> dict[str, Any]:
    options = _OPTIONS | {"num_replicas": group.replicas}
    if group.layout.ranks > 1:
        # A replica outlives its ranks, and Serve replaces it only after three failed checks.
        options |= {"placement_group_bundles": bundles(group), "health_check_period_s": 1}
    elif group.device == "cuda":  # the replica is its own rank
        options["ray_actor_options"] = _OPTIONS["ray_actor_options"] | {"num_gpus": group.gpu_share}
    return options


def build_application(launch: Launch) -> Application:
    directory = RayDirectory()
    workers = [
        _DEPLOYMENTS[group.role]
        .options(name=f"{group.name}-{index}", **_group_options(group))
        .bind(group, directory)
        for index, group in enumerate(launch.groups)
    ]
    options = _OPTIONS.copy()
    if not is_postgres(launch.settings.database):  # the file is on the head, and locks are local
        options["ray_actor_options"] = {"num_cpus": 0, "resources": {_HEAD_NODE: 0.001}}
    # Serve must never queue: workers bound the queues, and the router refuses with a 429.
    router = Router.options(  # type: ignore[attr-defined]
        name="router", num_replicas=launch.routers, max_ongoing_requests=100_000, **options
    )
    grpc_address = launch.host, launch.grpc_port
    return router.bind(launch.groups, directory, launch.settings, grpc_address, workers)
