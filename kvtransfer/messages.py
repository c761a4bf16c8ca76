"""The messages of a KV transfer, between a reader, which wants blocks, and their holder.

The reader opens a lease, which pins the blocks at the holder. It reads them with NIXL as they are
granted, and uses them once the holder confirms the read. A lease is named by its request.
"""

from typing import TypeAlias

from msgspec import Struct

from kvtransfer.hello import Hello

PartChecksums: TypeAlias = list[list[bytes]]  # [part, block], for the parts that were asked for


class Open(Struct, tag=True):
    """Opens a lease: the holder pins these blocks in order, up to the first that it lacks.

    If the model has a state, it then pins the last checkpoint among them.
    """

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
    is_state: bool = False  # it is about the checkpoint after block `end`, and not about blocks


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
    checkpoint: tuple[int, int] | None = None  # if final: the blocks before it, and its slot


class Confirmed(Struct, tag=True):
    """Says that the lease outlived the read, and gives the blocks' checksums at the holder."""

    request: str
    checksums: list[bytes]


class Expired(Struct, tag=True):
    request: str


ToHolder: TypeAlias = Open | Renew | Confirm | Close
ToReader: TypeAlias = Hello | Attachment | Grant | Confirmed | Expired
