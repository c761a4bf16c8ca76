"""What a reader and a holder say to each other. A lease is named by the request that it serves."""

from typing import TypeAlias

from msgspec import Struct


class Shard(Struct, frozen=True):
    """How to read one rank's pool, and which KV heads of each block it holds."""

    agent: bytes
    address: int
    first_head: int
    end_head: int
    gpu: int | None = None  # as the pool's own process numbers it; None in host memory

    @property
    def heads(self) -> range:
        return range(self.first_head, self.end_head)


class Hello(Struct, tag=True):
    """The holder's first message: pools that have each head once between them."""

    shards: list[Shard]


class Open(Struct, tag=True):
    """Pin these blocks, in order. While the holder has the request `promise`, more may appear."""

    request: str
    hashes: list[bytes]
    promise: str | None = None

    @property
    def is_hand_over(self) -> bool:
        """Whether the holder computes the blocks for this very request."""
        return self.promise == self.request


class Renew(Struct, tag=True):
    request: str


class Confirm(Struct, tag=True):
    """Blocks `start` to `end` have been read."""

    request: str
    start: int
    end: int
    attachment: bytes | None = None  # the key of one that the reader would like


class Attachment(Struct, tag=True):
    """Something small that the reader would otherwise compute. It comes before `Confirmed`."""

    key: bytes
    data: bytes


class Close(Struct, tag=True):
    request: str


class Grant(Struct, tag=True):
    """Where the next blocks lie. With none, it says that the holder is still at work."""

    request: str
    blocks: list[int]
    final: bool


class Confirmed(Struct, tag=True):
    """The lease outlived the read, and these are the blocks' checksums."""

    request: str
    checksums: list[bytes]


class Expired(Struct, tag=True):
    request: str


ToHolder: TypeAlias = Open | Renew | Confirm | Close
ToReader: TypeAlias = Hello | Attachment | Grant | Confirmed | Expired
