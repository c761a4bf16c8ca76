"""`Launch`, the complete description of what a cluster runs. Deploys store and compare it."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from baton.specs import GroupSpec
from cluster.config.flags import Flags
from cluster.hardware.gpus import Gpu
from cluster.hardware.nodes import Node
from cluster.hooks.node import HEAD
from router.settings import Settings

APPLICATION = "baton"  # the Ray Serve application's name


class ClusterPlan(Struct):
    groups: list[GroupSpec]
    gpus: list[Gpu]
    free_memory: int


class Launch(Struct, kw_only=True):
    host: str  # an IP address, not a host name
    port: int
    grpc_port: int
    routers: int  # in all
    groups: list[GroupSpec]
    settings: Settings
    # For a local cluster: the GPUs and the free memory from before it started.
    gpus: list[Gpu] = []
    free_memory: int = 0
    # For a cluster of several machines: the nodes, and the routers' nodes and environment.
    nodes: list[Node] = []
    router_nodes: list[str] = []  # their names, or none if routers run only on the head
    environment: dict[str, str] = {}
    log: str = ""
    log_level: str = "info"
    scratch: str = ""  # a private directory, removed when the cluster stops
    flags: Flags = Flags()
    fixed: dict[str, str] = {}  # the settings that only a restart can change
    epoch: int = 0  # `--restart` increments it, which changes every version

    @property
    def protocol(self) -> int:
        """The protocol version of the release that planned this launch."""
        return self.groups[0].model.protocol

    def with_protocol(self, protocol: int) -> "Launch":
        groups = [replace(g, model=replace(g.model, protocol=protocol)) for g in self.groups]
        return replace(self, groups=groups)

    def with_routers(self, names: list[str], each: int) -> "Launch":
        others = [] if names == [HEAD] else names
        return replace(self, routers=each * len(names), router_nodes=others)

    @property
    def socket(self) -> Path:
        """The Unix socket on which a local cluster's head accepts deploys."""
        return Path(self.scratch, "deploy.sock")


class Deploy(Struct, kw_only=True):
    launch: Launch
    allows_downtime: bool = False
