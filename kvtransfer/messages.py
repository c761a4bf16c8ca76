"""The messages of a KV transfer, between a reader, which wants blocks, and their holder.

The reader opens a lease, which pins the blocks at the holder. It reads them with NIXL as they are
granted, and uses them once the holder confirms the read. A lease is named by its request.
"""

from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Struct

PartChecksums: TypeAlias = list[list[bytes]]  # [part, block], for the parts that were asked for


class Shard(Struct, frozen=True):
    """Says how to read one rank's KV pool, and which KV heads it holds of each part of a block."""

    agent: bytes  # NIXL's agent metadata
    address: int
    bounds: tuple[tuple[int, int], ...]  # the first head and the end of each part's range
    gpu: int | None = None  # the device index in the pool's own process; None for host memory

    @property
    def heads(self) -> list[range]:
        return [range(*own) for own in self.bounds]


def primary_parts(shards: Sequence[Shard]) -> list[list[int]]:
    """Returns, for each shard of a stripe, the parts whose heads no earlier shard holds."""
    return [
        [
            part
            for part, own in enumerate(shard.bounds)
            if all(earlier.bounds[part] != own for earlier in shards[:index])
        ]
        for index, shard in enumerate(shards)
    ]


class Hello(Struct, tag=True):
    """The holder's first message. It has a stripe for each `dcp` rank.

    Block `id` is in stripe `id % dcp`, at index `id // dcp`. A stripe's shards cover every KV
    head, and a head is read from the first that holds it.
    """

    stripes: list[list[Shard]]


class Open(Struct, tag=True):
    """Opens a lease: the holder pins these blocks in order, up to the first that it lacks."""

    request: str
    hashes: list[bytes]
    promise: str | None = None  # a request at the holder that may yet compute the missing blocks

    @property
    def is_remote_prefill(self) -> bool:
        """Whether the holder computes the blocks for this request, as in disaggregated prefill."""
        return self.promise == self.request


class Renew(Struct, tag=True):
    request: str


class Confirm(Struct, tag=True):
    """Says that the lease's blocks `start` to `end` have been read, and asks for `Confirmed`."""

    request: str
    start: int
    end: int
    attachment: bytes | None = None  # the key of an `Attachment` that the reader wants


class Attachment(Struct, tag=True):
    """Carries an image's last embeddings, to save encoding it again. It precedes `Confirmed`."""

    key: bytes
    data: bytes


class Close(Struct, tag=True):
    request: str


class Grant(Struct, tag=True):
    """Gives the ids of newly pinned blocks. An empty one shows that the holder still computes."""

    request: str
    blocks: list[int]
    final: bool


class Confirmed(Struct, tag=True):
    """Says that the lease outlived the read, and gives the blocks' checksums at the holder."""

    request: str
    checksums: list[bytes]


class Expired(Struct, tag=True):
    request: str


ToHolder: TypeAlias = Open | Renew | Confirm | Close
ToReader: TypeAlias = Hello | Attachment | Grant | Confirmed | Expired
