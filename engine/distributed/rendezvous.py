"""The key-value store through which the ranks of one replica find each other."""

from typing import Protocol


class RendezvousStore(Protocol):
    """Where the ranks of one replica leave their addresses for each other. The calls block."""

    def put(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes | None: ...
