"""What the ranks of a replica tell each other, and the replica that runs them."""

from typing import Protocol

from msgspec import Struct

from baton.messages import Peer, WorkerInfo
from kvtransfer.messages import Shard


class RankInfo(Struct):
    """How to reach a rank that has its pool."""

    peer: Peer
    pid: int
    pool: Shard


class Member(Protocol):
    """A rank, as its replica sees it: in the same process, or an actor."""

    async def load(self) -> dict[int, int]:
        """Gives the marks of the weights that it has read."""

    async def connect(self) -> RankInfo:
        """Joins the other ranks, which must all have loaded, and takes its pool."""

    async def start(self, cards: list[RankInfo], weights: int) -> WorkerInfo | None:
        """The first rank of each worker starts that worker."""

    async def failure(self) -> str:
        """Waits until the rank can no longer work, and says why."""

    async def drain(self) -> None:
        """Returns once its worker, if it has one, has handed over its work."""

    async def stop(self) -> None: ...


class Step(Struct, array_like=True):
    """From a worker's first shard to the others."""

    batch: list[bytes]  # its arrays, in order
    rows: list[int]  # whose logits are wanted
