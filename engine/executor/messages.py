"""What a replica's ranks send to each other, and how the replica controls them."""

from typing import Protocol

from msgspec import Struct

from baton.messages import Peer, WorkerInfo
from engine.runner.drafting import DraftPass
from kvtransfer.hello import Shard


class RankInfo(Struct):
    """How to reach a rank that has allocated its KV pool."""

    peer: Peer
    pid: int
    pool: Shard
    states: Shard | None = None  # its state pool


class RankHandle(Protocol):
    """A rank, as its replica sees it: in the same process, or an actor."""

    async def prepare(self) -> None:
        """Imports the kernels and opens the device."""

    async def connect(self) -> None:
        """Joins the other ranks, which must all be prepared, and checks their collectives."""

    async def load(self) -> dict[int, int]:
        """Loads the rank's weights, and returns their checksums."""

    async def reserve(self) -> RankInfo:
        """Allocates the KV pool, together with the other ranks, which must all have loaded."""

    async def start(self, infos: list[RankInfo], weights: int) -> WorkerInfo | None:
        """The first rank of each worker starts that worker."""

    async def failure(self) -> str:
        """Waits until the rank can no longer work, and says why."""

    async def drain(self) -> None:
        """Returns once its worker, if it has one, has migrated its requests."""

    async def stop(self) -> None: ...


class Step(Struct, array_like=True):
    """From a worker's first shard to the others."""

    batch: list[bytes]  # the arrays of a `Batch`, in order
    rows: list[int]  # the tokens whose logits are needed, or for the draft model, its states
    draft_pass: DraftPass | None = None
