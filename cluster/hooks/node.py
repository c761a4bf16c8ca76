"""The setup hook on a cluster of several machines, which adds routers on other nodes than the head.

Serve can only leave a replica's node to Ray, so a router that was lost with the head might come
back anywhere. This file reaches into Serve's internals, which is one reason that Ray is pinned.
"""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import json

from cluster import hooks
from cluster.hooks.templates import edit
from router.settings import CONTROL_VARIABLE

NAMES_VARIABLE = "BATON_ROUTER_NODES"  # in a router's options: the names of the routers' nodes
HEAD = "head"  # among those names, Ray's head, whatever its own name is
HEAD_RESOURCE, NAME_LABEL = "node:__internal_head__", "baton/name"
HEARTBEAT_PREFIX = "controller-"  # of a file in the control folder, before the process's id

_NAMESPACE = b"baton-router-places"


class Place(NamedTuple):
    name: str
    node: str | None  # Ray's id, or None if no node of this name has joined


def prepare_worker() -> None:
    hooks.prepare_worker()
    _place_routers()
    _keep_old_routers_until_all_are_replaced()
    _prefer_own_routers()
    _show_controller_is_running()
    if hooks.ADDRESS_VARIABLE in os.environ:  # KubeRay needs a proxy in each pod, to call it ready
        _keep_proxies_with_routers()


def choose_place(names: list[str], nodes: list[Place], taken: list[Place]) -> Place:
    """Takes the first name with the fewest routers, and then its first node with the fewest."""
    by_name, by_node = Counter(place.name for place in taken), Counter(taken)
    name = min(names, key=by_name.__getitem__)
    own = (place for place in nodes if place.name == name)
    return min(own, key=by_node.__getitem__, default=Place(name, None))


def with_backups(template: str, address: str) -> str:
    """Makes other nodes' routers the backups of this node's, so a stream depends on one node.

    Serve lists this node's routers at 127.0.0.1. If `host` is 0.0.0.0 they are at `address`.
    """
    server = "{{ server.host }}:{{ server.port }}"
    choice = (
        f"{{% if server.host != '127.0.0.1' %}}{server} backup"
        f"{{% elif config.http_options.host == '0.0.0.0' %}}{address}:{{{{ server.port }}}}"
        f"{{% else %}}{server}{{% endif %}}"
    )
    return edit(template, {server: choice, "\ndefaults\n": "\ndefaults\n    option allbackups\n"})


def _place_routers() -> None:
    """A controller without this hook keeps them all on the head, as their options say."""
    from ray.serve._private.deployment_scheduler import DeploymentScheduler

    schedule = DeploymentScheduler._schedule_replica

    def schedule_replica(self: Any, scheduling_request: Any, *args: Any, **kwargs: Any) -> bool:
        options = scheduling_request.actor_options
        if names := options.get("runtime_env", {}).get("env_vars", {}).get(NAMES_VARIABLE):
            place = _take_place(self, scheduling_request, names.split(","))
            if place.name != HEAD:
                # With a soft target, the router can still start if its node is lost meanwhile.
                selector = {"label_selector": {NAME_LABEL: place.name}} if place.name else {}
                scheduling_request.actor_options = options | {"resources": {}} | selector
                kwargs["target_node_id"] = place.node
        return schedule(self, scheduling_request, *args, **kwargs)

    DeploymentScheduler._schedule_replica = schedule_replica  # type: ignore[method-assign]


def _take_place(scheduler: Any, request: Any, names: list[str]) -> Place:
    """Places are kept in Ray's store, since a new controller learns them only later."""
    from ray.experimental import internal_kv
    from ray.serve._private.version import DeploymentVersion

    version = next(a for a in request.actor_init_args if isinstance(a, DeploymentVersion))
    key = request.replica_id.deployment_id
    states = "_launching_replicas", "_recovering_replicas", "_running_replicas"
    live = {replica.unique_id for state in states for replica in getattr(scheduler, state)[key]}
    saved = internal_kv._internal_kv_get(b"places", namespace=_NAMESPACE) or b"{}"
    places = json.decode(saved, type=dict[str, tuple[str, Place]])
    places = {replica: entry for replica, entry in places.items() if replica in live}
    taken = [place for own, place in places.values() if own == version.code_version]

    cache = scheduler._cluster_node_info_cache
    # In order of address, so that the routers of each deploy go to the same nodes.
    nodes = [
        Place(cache.get_node_labels(node).get(NAME_LABEL, ""), node)
        for node, *_ in sorted(cache.get_alive_nodes(), key=lambda entry: entry[1])
        if HEAD_RESOURCE not in cache.get_total_resources_per_node().get(node, {})
    ]
    place = choose_place(names, nodes, taken)
    places[request.replica_id.unique_id] = version.code_version, place
    internal_kv._internal_kv_put(b"places", json.encode(places), namespace=_NAMESPACE)
    return place


def _keep_old_routers_until_all_are_replaced() -> None:
    """Serve stops any old router once a new one runs, which could close a node's gRPC port."""
    from ray.serve._private.common import ReplicaState
    from ray.serve._private.deployment_state import DeploymentState

    choose = DeploymentState._surge_replicas_to_stop

    def replicas_to_stop(self: Any) -> list[Any]:
        version, starting = self._target_state.version, [ReplicaState.STARTING]
        return [] if self._replicas.count(version=version, states=starting) else choose(self)

    DeploymentState._surge_replicas_to_stop = replicas_to_stop  # type: ignore[method-assign]


def _prefer_own_routers() -> None:
    """Also keeps routers' private ports to the node's address, where Serve would take them all."""
    import ray
    from ray.serve._private import haproxy, replica

    address, start = ray.util.get_node_ip_address(), replica.start_asgi_http_server
    haproxy.HAPROXY_CONFIG_TEMPLATE = with_backups(haproxy.HAPROXY_CONFIG_TEMPLATE, address)

    def start_server(app: Any, options: Any, **kwargs: Any) -> Any:
        host = address if options.host == "0.0.0.0" else options.host
        return start(app, options.model_copy(update={"host": host}), **kwargs)

    replica.start_asgi_http_server = start_server  # type: ignore[assignment]


def _show_controller_is_running() -> None:
    """Ray restarts a controller that dies, but not one that hangs. The head's monitor does that."""
    from ray.serve._private.deployment_state import DeploymentStateManager

    update = DeploymentStateManager.update

    def touch_and_update(*args: Any, **kwargs: Any) -> bool:
        with suppress(OSError):
            Path(os.environ[CONTROL_VARIABLE], f"{HEARTBEAT_PREFIX}{os.getpid()}").touch()
        return update(*args, **kwargs)

    DeploymentStateManager.update = touch_and_update  # type: ignore[method-assign]


def _keep_proxies_with_routers() -> None:
    """Serve would also open the HTTP port on each node that has only workers."""
    from ray.serve._private.deployment_state import DeploymentStateManager

    def router_nodes(self: Any) -> set[str]:
        states = self._deployment_states.values()
        routers = (state for state in states if state.target_info and state.target_info.ingress)
        return {node for state in routers for node in state.get_active_node_ids()}

    DeploymentStateManager.get_active_node_ids = router_nodes  # type: ignore[method-assign]
