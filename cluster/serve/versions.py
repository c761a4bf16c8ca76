"""Version hashes of deployments. Each changes exactly when its processes must be replaced."""

import msgspec
from blake3 import blake3
from msgspec.structs import asdict

from baton.specs import GroupSpec
from cluster.planning.launch import Launch
from cluster.planning.rolling_update import Counts, GroupVersion

# These fields follow from replica counts, so changing them replaces no worker or router.
_COUNTS = {"replicas", "bounds", "host_bytes", "default_pool"}
# Only routers read these fields, so changing them replaces no worker.
_FOR_ROUTERS = {
    *("accounts", "aliases", "defaults", "instant_defaults", "image_hosts", "result_shape"),
    *("targets", "price", "failover", "scaling", "chat_template", "tool_format", "warm_up"),
}


def group_versions(launch: Launch) -> list[GroupVersion]:
    ignored = _COUNTS | _FOR_ROUTERS
    return [
        GroupVersion(f"{group.name}-{_digest(launch.epoch, _fields_of(group, ignored))}", group)
        for group in launch.groups
    ]


def initial_counts(launch: Launch) -> Counts:
    return {version: version.spec.replicas for version in group_versions(launch)}


def router_version(launch: Launch) -> str:
    groups = [(_fields_of(g, _COUNTS), bool(g.bounds), g.may_sleep) for g in launch.groups]
    # With fewer routers Serve would stop those off the head first, so all are placed afresh.
    places = [launch.router_nodes, launch.routers] if launch.router_nodes else []
    environment = sorted(launch.environment.items())
    return _digest(launch.epoch, groups, launch.settings, environment, *places)


def scaler_version(launch: Launch) -> str:
    return _digest(launch.epoch, launch.groups)


def _fields_of(group: GroupSpec, ignored: set[str]) -> list[dict[str, object]]:
    parts = asdict(group) | {"model": None}, asdict(group.model)
    return [{name: value for name, value in part.items() if name not in ignored} for part in parts]


def _digest(*values: object) -> str:
    return blake3(ascii(msgspec.to_builtins(values)).encode()).hexdigest(4)
