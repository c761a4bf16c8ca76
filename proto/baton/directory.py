"""How routers find workers, share their counts, and tell the scaler of their load."""

from collections.abc import Container
from typing import NamedTuple, Protocol, TypeAlias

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
    workers: int  # that take work
    need: float  # how many would carry that load within the targets
    is_wanted: bool  # by a request or a queued item, since the last report


class Seat(NamedTuple):
    """Where one router's counts are kept. Each router that has it in turn has a new name for it."""

    number: int
    turn: int


class Snapshot(Struct):
    """Times are of the day."""

    since: float  # when its seat was first taken
    at: float  # 0 once its router has left
    counts: Counts


class Directory(Protocol):
    """Live workers repeat their listing, so anyone may withdraw one that seems dead.

    The cluster implements it. The calls block for a round trip.
    """

    def publish(self, listing: Listing) -> None: ...

    def withdraw(self, worker: str) -> None: ...

    def listings(self, known: Container[str] = ()) -> list[Listing]:
        """All but those of `known` workers."""

    def report(self, router: str, pressures: list[Pressure]) -> None:
        """For the scaler."""

    def post(self, seat: Seat, snapshot: Snapshot, *, if_new: bool = False) -> bool:
        """Says whether the seat is new. Of several calls `if_new`, only the first has an effect."""

    def seats(self) -> list[Seat]: ...

    def snapshot(self, seat: Seat) -> Snapshot | None: ...

    def vacate(self, seat: Seat) -> None: ...
