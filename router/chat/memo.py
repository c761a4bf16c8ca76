"""Remembers work that every turn of a conversation would otherwise repeat."""

import copy
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from cachetools import LRUCache

_Result = TypeVar("_Result")

_ENTRY_BYTES = 300


class Memo:
    """For any thread. Only keys count towards `capacity`. Results must not be changed."""

    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[tuple[str, str | bytes], tuple[Any, int]] = LRUCache(
            capacity, lambda entry: entry[1]
        )
        self._lock, self._owner = threading.Lock(), ""

    def of(self, owner: str) -> "Memo":
        """Shares this one's capacity and none of its entries, so no time shows what others sent."""
        own = copy.copy(self)
        own._owner = owner
        return own

    def get(self, key: str | tuple, compute: Callable[[], _Result]) -> _Result:
        """`key` is a string, or a tuple of what JSON can hold."""
        name = key if isinstance(key, str) else msgspec.json.encode(key)
        size = len(name) + _ENTRY_BYTES
        with self._lock:
            entry = self._entries.get((self._owner, name))
        if entry is None:
            entry = compute(), size
            with self._lock:
                if size <= self._entries.maxsize:
                    self._entries[self._owner, name] = entry
        return entry[0]
