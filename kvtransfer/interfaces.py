"""The interfaces through which KV transfers use the worker's block pool and scheduler."""

from collections.abc import Sequence
from typing import Protocol

from baton.messages import Fetched


class BlockStore(Protocol):
    def find(self, block_hash: bytes) -> int | None: ...

    def pin(self, blocks: Sequence[int]) -> None: ...

    def unpin(self, blocks: Sequence[int]) -> None: ...


class StateStore(BlockStore, Protocol):
    def __contains__(self, block_hash: object) -> bool: ...

    def take(self, count: int) -> list[int] | None: ...

    def promote(self, blocks: Sequence[int]) -> None: ...

    def publish(self, block: int, block_hash: bytes) -> int: ...


class Attachments(Protocol):
    def attachment(self, key: bytes) -> bytes | None: ...

    def attach(self, key: bytes, data: bytes) -> None: ...


class Requests(Protocol):
    def has(self, request: str) -> bool:
        """Whether the request is live on this worker, and so may still compute blocks."""

    def has_ended(self, request: str) -> bool:
        """Whether the request ended here recently, which rules out that it has yet to arrive."""

    def is_background(self, request: str) -> bool: ...

    def is_fetching(self, request: str) -> bool: ...

    def fetched(self, request: str, blocks: int) -> None: ...

    def end_fetch(self, request: str, summary: Fetched) -> None: ...
