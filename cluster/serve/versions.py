"""Names that change exactly when a process must be replaced."""

import msgspec
from blake3 import blake3
from msgspec.structs import asdict

from baton.specs import GroupSpec
from cluster.planning.launch import Launch
from cluster.planning.rolling_update import Counts, Part

_COUNTS = {"replicas", "bounds", "host_bytes", "default_pool"}
_FOR_ROUTERS = {
    *("accounts", "aliases", "defaults", "instant_defaults", "image_hosts", "result_shape"),
    *("targets", "price", "failover", "scaling", "chat_template", "tool_format"),
}


def parts_of(launch: Launch) -> list[Part]:
    return [
        Part(f"{group.name}-{_digest(launch.epoch, _facts(group, _COUNTS | _FOR_ROUTERS))}", group)
        for group in launch.groups
    ]


def first_counts(launch: Launch) -> Counts:
    return {part: part.spec.replicas for part in parts_of(launch)}


def router_version(launch: Launch) -> str:
    groups = [(_facts(g, _COUNTS), bool(g.bounds), g.may_sleep) for g in launch.groups]
    return _digest(launch.epoch, groups, launch.settings, sorted(launch.environment.items()))


def scaler_version(launch: Launch) -> str:
    return _digest(launch.epoch, launch.groups)


def _facts(group: GroupSpec, ignored: set[str]) -> list[dict[str, object]]:
    parts = asdict(group) | {"model": None}, asdict(group.model)
    return [{name: value for name, value in part.items() if name not in ignored} for part in parts]


def _digest(*facts: object) -> str:
    return blake3(ascii(msgspec.to_builtins(facts)).encode()).hexdigest(4)
