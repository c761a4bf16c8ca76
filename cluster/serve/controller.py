"""Calls to Ray Serve's controller.

Serve offers its external scaling API only over the dashboard, which a local cluster does not run,
so this file calls the controller as the dashboard does. Ray's version is pinned.
"""

import json
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.serve._private.common import DeploymentID
from ray.serve.context import _get_global_client
from ray.serve.generated import serve_pb2

from cluster.planning.launch import APPLICATION

_CALL_SECONDS = 30
_PLACEMENT_OPTIONS = (
    "ray_actor_options",
    "placement_group_bundles",
    "placement_group_bundle_label_selector",
)


class Replicas(NamedTuple):
    target: int
    running: int
    present: int  # includes replicas that are starting or stopping


class State(NamedTuple):
    is_running: bool
    failure: str | None
    deployments: dict[str, Replicas]
    has_leftovers: bool  # whether any removed deployment is still stopping
    unplaced: list[str]  # deployments with a replica that no node has capacity for


def apply(application: serve.Application) -> None:
    target = serve.RunTarget(application, name=APPLICATION, external_scaler_enabled=True)
    serve.run_many([target], wait_for_applications_running=False)


def resize(deployment: str, replicas: int) -> None:
    _call("update_deployment_replicas", DeploymentID(deployment, APPLICATION), replicas)


def state() -> State:
    application = _call("get_serve_instance_details")["applications"][APPLICATION]
    own = application["deployments"]
    messages = [application["message"], *(each["message"] for each in own.values())]
    return State(
        is_running=application["status"] == "RUNNING",
        failure="\n".join(messages) if application["status"] == "DEPLOY_FAILED" else None,
        deployments={name: _replicas(details) for name, details in own.items()},
        has_leftovers=len(_call("get_all_deployment_statuses")) > len(own),
        unplaced=[name for name, each in own.items() if "to be scheduled" in each["message"]],
    )


def addresses(deployment: str) -> list[str]:
    """Returns the addresses of the nodes that run it."""
    details = _call("get_serve_instance_details")["applications"][APPLICATION]["deployments"]
    return sorted({replica["node_ip"] for replica in details[deployment]["replicas"]} - {None})


def restart_options(deployment: str) -> dict[str, Any]:
    """Returns its options whose change would restart its replicas, or none if it does not exist."""
    try:
        route = _call("get_deployment_info", deployment, APPLICATION)
    except KeyError:
        return {}
    info = serve_pb2.DeploymentRoute.FromString(route).deployment_info  # type: ignore[attr-defined]
    held = {name: getattr(info.replica_config, name) for name in _PLACEMENT_OPTIONS}
    return {"version": info.version} | {n: json.loads(text) for n, text in held.items() if text}


def _replicas(details: dict[str, Any]) -> Replicas:
    states = [replica["state"] for replica in details["replicas"]]
    return Replicas(details["target_num_replicas"], states.count("RUNNING"), len(states))


def _call(method: str, *arguments: object) -> Any:
    client: Any = _get_global_client()
    return ray.get(getattr(client._controller, method).remote(*arguments), timeout=_CALL_SECONDS)
