"""All that a cluster is to run, and what is said of it while it starts or rolls."""

from pathlib import Path

from msgspec import Struct

from baton.specs import GroupSpec
from cluster.config.flags import Flags
from cluster.hardware.gpus import Gpu
from cluster.hardware.nodes import Node
from router.settings import Settings

APPLICATION = "baton"  # its name in Serve


class Plan(Struct):
    groups: list[GroupSpec]
    gpus: list[Gpu]
    free_memory: int


class Launch(Struct, kw_only=True):
    host: str  # an address, not a name
    port: int
    grpc_port: int
    routers: int
    groups: list[GroupSpec]
    settings: Settings
    # These two as they were before the cluster started.
    gpus: list[Gpu] = []
    free_memory: int = 0
    nodes: list[Node] = []  # in their place, on a cluster of several machines
    environment: dict[str, str] = {}  # for the routers there
    log: str = ""
    log_level: str = "info"
    scratch: str = ""  # a private folder, removed when the cluster stops
    flags: Flags = Flags()
    fixed: dict[str, str] = {}  # the settings that only a restart can change
    epoch: int = 0  # raised to replace processes whose settings are the same

    @property
    def socket(self) -> Path:
        """Where the head takes deploys."""
        return Path(self.scratch, "deploy.sock")


class Deploy(Struct, kw_only=True):
    launch: Launch
    allows_downtime: bool = False
