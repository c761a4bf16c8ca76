"""What `baton serve` and the head process that it starts say to each other."""

from msgspec import Struct

from baton.specs import GroupSpec
from router.settings import Settings


class Launch(Struct, kw_only=True):
    host: str  # an address, not a name
    port: int
    grpc_port: int
    routers: int
    groups: list[GroupSpec]
    settings: Settings
    gpus: list[str]  # UUIDs
    log: str
    log_level: str = "info"
    scratch: str  # a private folder, removed when the cluster stops


class Report(Struct, kw_only=True):
    stage: str = ""
    progress: float = 0.0
    error: str | None = None
    ready: bool = False
