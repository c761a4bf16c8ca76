"""How routers find workers, and tell the scaler of their load. The cluster implements it."""

from collections.abc import Container
from typing import Protocol

from msgspec import Struct

from baton.messages import WorkerInfo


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
    workers: int  # that take work
    need: float  # how many would carry that load within the targets
    is_wanted: bool  # by a request or a queued item, since the last report


class Directory(Protocol):
    """Live workers repeat their listing, so anyone may withdraw one that seems dead.

    The calls block for a round trip.
    """

    def publish(self, listing: Listing) -> None: ...

    def withdraw(self, worker: str) -> None: ...

    def listings(self, known: Container[str] = ()) -> list[Listing]:
        """All but those of `known` workers."""

    def report(self, router: str, pressures: list[Pressure]) -> None:
        """For the scaler."""
