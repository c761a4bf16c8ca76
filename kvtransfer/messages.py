"""What a reader and a holder say to each other. A lease is named by the request that it serves."""

from typing import TypeAlias

from msgspec import Struct


class Hello(Struct, tag=True):
    """The holder's first message: how to read its pool."""

    agent: bytes
    address: int


class Open(Struct, tag=True):
    """Pin these blocks, in order, as they appear."""

    request: str
    hashes: list[bytes]


class Renew(Struct, tag=True):
    request: str


class Confirm(Struct, tag=True):
    """Blocks `start` to `end` have been read, and none before `end` is needed any longer."""

    request: str
    start: int
    end: int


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
ToReader: TypeAlias = Hello | Grant | Confirmed | Expired
