"""What `baton serve` and `baton deploy` say to the head process, and it to them."""

from pathlib import Path

from msgspec import Struct

from baton.specs import GroupSpec
from cluster.flags import Flags
from cluster.gpus import Gpu
from router.settings import Settings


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
    gpus: list[Gpu]
    free_memory: int = 0
    log: str
    log_level: str = "info"
    scratch: str  # a private folder, removed when the cluster stops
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


class Report(Struct, kw_only=True):
    stage: str = ""
    progress: float = 0.0
    error: str | None = None
    ready: bool = False
