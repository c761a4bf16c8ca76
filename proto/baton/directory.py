"""How routers find workers. The cluster supplies the implementation."""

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


class Directory(Protocol):
    """Live workers repeat their listing, so anyone may withdraw one that seems dead.

    The calls block for a round trip.
    """

    def publish(self, listing: Listing) -> None: ...

    def withdraw(self, worker: str) -> None: ...

    def listings(self, known: Container[str] = ()) -> list[Listing]:
        """All but those of `known` workers."""
