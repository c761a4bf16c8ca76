"""What transfers need from the worker around them."""

from collections.abc import Sequence
from typing import Protocol

from baton.messages import Fetched


class Store(Protocol):
    def find(self, block_hash: bytes) -> int | None: ...

    def pin(self, blocks: Sequence[int]) -> None: ...

    def unpin(self, blocks: Sequence[int]) -> None: ...


class Attachments(Protocol):
    def attachment(self, key: bytes) -> bytes | None: ...

    def attach(self, key: bytes, data: bytes) -> None: ...


class Requests(Protocol):
    def has(self, request: str) -> bool:
        """Whether the request is live here, so that its blocks are promised."""

    def has_ended(self, request: str) -> bool:
        """Whether it was here a short while ago, and so is not still on its way."""

    def is_background(self, request: str) -> bool: ...

    def is_fetching(self, request: str) -> bool: ...

    def fetched(self, request: str, blocks: int) -> None: ...

    def end_fetch(self, request: str, summary: Fetched) -> None: ...
