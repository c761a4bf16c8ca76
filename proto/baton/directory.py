"""How routers find workers, share their counts, and report load to the autoscaler."""

from collections.abc import Container
from typing import Protocol, TypeAlias

from msgspec import Struct

from baton.messages import WorkerInfo

Counts: TypeAlias = dict[tuple[str, str, str], int | float]  # by model, name and label


class Listing(Struct):
    """A worker that is loading, has failed to load, or is ready and has `info`."""

    id: str
    progress: float = 1.0
    error: str | None = None
    info: WorkerInfo | None = None


class Pressure(Struct, array_like=True):
    """What one router sees of one group's load."""

    model: str
    group: str
    workers: int  # that are not draining
    need: float  # the workers that this load needs to meet the latency targets
    is_wanted: bool  # by a request or a batch item, since the last report


class Snapshot(Struct):
    """One router's counts. The times are Unix times."""

    since: float  # when the router began to count
    at: float  # when it wrote this snapshot, or 0 if it has shut down
    counts: Counts
    absorbed: dict[str, float] = {}  # in the archive, the `at` of each key whose counts it has


class Directory(Protocol):
    """The cluster's shared key-value store. Each call blocks for a round trip.

    Live workers publish their listings repeatedly, so anyone may withdraw one that seems dead.
    """

    def publish(self, listing: Listing) -> None: ...

    def withdraw(self, worker: str) -> None: ...

    def listings(self, known: Container[str] = ()) -> list[Listing]:
        """Returns all listings except those of the `known` workers."""

    def report(self, router: str, pressures: list[Pressure]) -> None:
        """Replaces this router's report to the autoscaler."""

    def post(self, key: str, snapshot: Snapshot, *, may_replace: bool = True) -> None:
        """Does nothing if the key exists and may not be replaced."""

    def snapshot_keys(self) -> list[str]: ...

    def snapshot(self, key: str) -> Snapshot | None: ...

    def delete_snapshot(self, key: str) -> None: ...
