"""Fits a cluster file's groups to the machines of a Ray cluster. Pure."""

from baton.errors import SetupError
from baton.specs import GroupSpec, ModelSpec
from cluster.config import Config, Model
from cluster.config.group import Group
from cluster.config.sizes import show_size
from cluster.hardware.gpus import is_of_kind
from cluster.hardware.nodes import Node, named
from cluster.planning.rolling_update import Capacity, GroupVersion
from cluster.planning.sizing import control_bytes, plan_groups

# A CPU rank's default KV pool, as a share of the smallest node's memory. It does not depend on the
# replica counts, so changing them restarts no worker.
_CPU_POOL_SHARE = 0.1
_UNLIMITED_BYTES = 1 << 62


def assign_nodes(config: Config, nodes: list[Node], *, may_grow: bool) -> None:
    """Sets each group's `nodes` and `device`, and the `accelerator` of each group on GPUs."""
    for model in config.models:
        groups = [group for group in model.groups if group.replicas]
        for group in groups:
            group.nodes = group.nodes or (group.role if named(nodes, group.role) else None)
            if not (may_grow or named(nodes, group.nodes)):
                names = ", ".join(sorted({node.name for node in nodes if node.name})) or "none"
                raise SetupError(
                    f"{_title(model, group)} is restricted to the nodes named {group.nodes}, and "
                    f"none has joined. The names in this cluster: {names}."
                )
        gpu_nodes = [[node for node in named(nodes, group.nodes) if node.gpus] for group in groups]
        wants_gpus = model.device == "cuda" or model.kv_dtype == "fp8"
        on_gpus = wants_gpus or (model.device is None and all(gpu_nodes))
        for group, own in zip(groups, gpu_nodes, strict=True):
            group.device = "cuda" if on_gpus else "cpu"
            if on_gpus and not (may_grow and group.accelerator and not own):
                _assign_accelerator(model, group, own)


def _assign_accelerator(model: Model, group: Group, nodes: list[Node]) -> None:
    """Plans for the smallest GPU, because Ray may give a rank any GPU of these nodes."""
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
    names = {group.nodes for model in config.models for group in model.groups if group.replicas}
    used = [node for name in names for node in named(nodes, name)] or nodes
    # Rounded down to a power of two, because a node's free memory differs a little at each start.
    pool = 1 << int(min(node.memory for node in used) * _CPU_POOL_SHARE).bit_length() - 1
    cores = min(node.cores for node in used)
    return plan_groups(config, models, _UNLIMITED_BYTES, cores, preferred_pool=pool)


def capacity_of(nodes: list[Node], routers: int) -> Capacity:
    def total(own: list[Node]) -> Capacity:
        return Capacity(sum(node.gpus for node in own), sum(node.memory for node in own))

    by_name = {node.name: total(named(nodes, node.name)) for node in nodes if node.name}
    return Capacity(total(nodes).gpus, total(nodes).memory - control_bytes(routers), by_name)


def check_capacity(groups: list[GroupSpec], nodes: list[Node], routers: int) -> None:
    """Checks the initial replicas only. One that the autoscaler adds later waits for capacity."""
    whole = capacity_of(nodes, routers)
    for name, capacity in [*whole.named.items(), (None, whole)]:
        own = [group for group in groups if name in (None, group.nodes)]
        counts = {GroupVersion(str(i), group): group.replicas for i, group in enumerate(own)}
        if not capacity.fits(counts):
            gpus = sum(group.gpus * group.replicas for group in own)
            memory = sum(group.host_bytes * group.replicas for group in own)
            raise SetupError(
                f"The nodes{f' named {name}' if name else ''} have {capacity.gpus:g} GPUs and "
                f"{show_size(capacity.memory)} of memory, and their groups need {gpus:g} and "
                f"{show_size(memory)}. Add nodes, or try fewer replicas or ranks (tp, dp, ep)."
            )


def _title(model: Model, group: Group) -> str:
    return f"The group {group.title} of {model.title}"
