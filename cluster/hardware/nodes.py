"""The machines of a cluster, as `baton node` records them in Ray's node labels at start."""

import re
from collections.abc import Iterable, Mapping

from msgspec import Struct

from cluster.hooks.node import NAME_LABEL

_MEMORY_LABEL = "baton/memory"


class Node(Struct, frozen=True, kw_only=True):
    address: str = ""
    id: str = ""  # Ray's node id
    name: str = ""
    cores: int
    memory: int  # the bytes that were free when the node started
    gpus: int = 0
    gpu_kind: str = ""
    gpu_memory: int = 0  # the memory of its smallest GPU
    is_head: bool = False
    takes_routers: bool = False  # whether its processes run the hook that routers off the head need

    @property
    def labels(self) -> dict[str, str]:
        kind = re.sub(r"[^A-Za-z0-9]+", "-", self.gpu_kind)[:63].strip("-")
        return {
            NAME_LABEL: self.name,
            _MEMORY_LABEL: str(self.memory),
            "baton/cores": str(self.cores),
            "baton/gpus": str(self.gpus),
            "baton/gpu-kind": kind,
            "baton/gpu-memory": str(self.gpu_memory),
            "baton/takes-routers": str(int(self.takes_routers)),
        }


def read_labels(address: str, ray_id: str, labels: Mapping[str, str]) -> Node | None:
    """Returns None for a node that `baton node` did not start."""
    if _MEMORY_LABEL not in labels:
        return None
    return Node(
        address=address,
        id=ray_id,
        name=labels[NAME_LABEL],
        cores=int(labels["baton/cores"]),
        memory=int(labels[_MEMORY_LABEL]),
        gpus=int(labels["baton/gpus"]),
        gpu_kind=labels["baton/gpu-kind"],
        gpu_memory=int(labels["baton/gpu-memory"]),
        takes_routers=labels.get("baton/takes-routers") == "1",
    )


def name_resource(name: str) -> str:
    """The Ray resource that a cloud's launch file gives the nodes of this name."""
    return f"{NAME_LABEL}:{name}"


def named(nodes: Iterable[Node], name: str | None) -> list[Node]:
    """Returns the nodes with this name, or all nodes if it is None."""
    return [node for node in nodes if name in (None, node.name)]
