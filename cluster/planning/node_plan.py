"""Fits a cluster file's groups to the machines of a Ray cluster. Pure."""

from baton.errors import SetupError
from baton.specs import GroupSpec, ModelSpec
from cluster.config import Config, Model
from cluster.config.group import Group
from cluster.config.sizes import show_size
from cluster.hardware.gpus import is_of_kind
from cluster.hardware.nodes import Node, named
from cluster.planning.rolling_update import Part, Room
from cluster.planning.sizing import control_bytes, plan_groups

# Of the smallest node's memory. It does not depend on the counts, so that they can change freely.
_CPU_POOL_SHARE = 0.1
_ENDLESS_BYTES = 1 << 62


def assign_nodes(config: Config, nodes: list[Node], *, may_grow: bool) -> None:
    """Sets each group's `nodes` and `device`. Afterwards those on GPUs have an `accelerator`."""
    for model in config.models:
        groups = [group for group in model.groups if group.replicas]
        for group in groups:
            group.nodes = group.nodes or (group.role if named(nodes, group.role) else None)
            if not (may_grow or named(nodes, group.nodes)):
                names = ", ".join(sorted({node.name for node in nodes if node.name})) or "none"
                raise SetupError(
                    f"{_title(model, group)} is kept to the nodes named {group.nodes}, and none "
                    f"has joined. The names in this cluster: {names}."
                )
        cards = [[node for node in named(nodes, group.nodes) if node.gpus] for group in groups]
        wants_gpus = model.device == "cuda" or model.kv_dtype == "fp8"
        on_gpus = wants_gpus or (model.device is None and all(cards))
        for group, own in zip(groups, cards, strict=True):
            group.device = "cuda" if on_gpus else "cpu"
            if on_gpus and not (may_grow and group.accelerator and not own):
                _take_card(model, group, own)


def _take_card(model: Model, group: Group, nodes: list[Node]) -> None:
    """Ray may give a rank any of their GPUs."""
    if not nodes:
        raise SetupError(
            f"{_title(model, group)} needs GPUs, and no node for it has a usable one. "
            "`baton doctor` on a node says why."
        )
    for node in nodes:
        if group.accelerator and not is_of_kind(node.gpu_kind, group.accelerator):
            raise SetupError(
                f"{_title(model, group)} asks for the accelerator {group.accelerator}, but "
                f"{node.address} has the {node.gpu_kind}. Change `accelerator` or `nodes`."
            )
    if not group.accelerator_memory:
        group.accelerator_memory = min(node.gpu_memory for node in nodes)
    group.accelerator = group.accelerator or nodes[0].gpu_kind


def size_groups(config: Config, models: list[ModelSpec], nodes: list[Node]) -> list[GroupSpec]:
    kept_to = {group.nodes for model in config.models for group in model.groups if group.replicas}
    used = [node for name in kept_to for node in named(nodes, name)] or nodes
    # Rounded, since the memory that a node finds free differs a little at each start.
    pool = 1 << int(min(node.memory for node in used) * _CPU_POOL_SHARE).bit_length() - 1
    cores = min(node.cores for node in used)
    return plan_groups(config, models, _ENDLESS_BYTES, cores, kept=pool)


def room_on(nodes: list[Node], routers: int) -> Room:
    def total(own: list[Node]) -> Room:
        return Room(sum(node.gpus for node in own), sum(node.memory for node in own))

    parts = {node.name: total(named(nodes, node.name)) for node in nodes if node.name}
    return Room(total(nodes).gpus, total(nodes).memory - control_bytes(routers), parts)


def check_room(groups: list[GroupSpec], nodes: list[Node], routers: int) -> None:
    """For the replicas that start at once. An autoscaled one that finds no room waits."""
    whole = room_on(nodes, routers)
    for name, room in [*whole.named.items(), (None, whole)]:
        own = [group for group in groups if name in (None, group.nodes)]
        if not room.holds({Part(str(i), group): group.replicas for i, group in enumerate(own)}):
            gpus = sum(group.gpus * group.replicas for group in own)
            memory = sum(group.host_bytes * group.replicas for group in own)
            raise SetupError(
                f"The nodes{f' named {name}' if name else ''} have {room.gpus:g} GPUs and "
                f"{show_size(room.memory)} of memory, and their groups need {gpus:g} and "
                f"{show_size(memory)}. Add nodes, or try fewer replicas or ranks (tp, dp, ep)."
            )


def _title(model: Model, group: Group) -> str:
    return f"The group {group.name or group.role} of {model.title}"
