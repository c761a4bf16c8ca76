"""Remembers work that every turn of a conversation would otherwise repeat."""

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
        self._entries: LRUCache[str | bytes, tuple[Any, int]] = LRUCache(
            capacity, lambda entry: entry[1]
        )
        self._lock = threading.Lock()

    def get(self, key: str | tuple, compute: Callable[[], _Result]) -> _Result:
        """`key` is a string, or a tuple of what JSON can hold."""
        name = key if isinstance(key, str) else msgspec.json.encode(key)
        size = len(name) + _ENTRY_BYTES
        with self._lock:
            entry = self._entries.get(name)
        if entry is None:
            entry = compute(), size
            with self._lock:
                if size <= self._entries.maxsize:
                    self._entries[name] = entry
        return entry[0]
