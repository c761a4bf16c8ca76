"""The key-value store through which a replica's ranks find each other. Its calls block."""

from typing import Protocol


class RendezvousStore(Protocol):
    def put(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes | None: ...
