"""Remembers work that every turn of a conversation would otherwise repeat."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from blake3 import blake3
from cachetools import LRUCache

_Result = TypeVar("_Result")

_ENTRY_BYTES = 300


class Memo:
    """For any thread. A result counts as being as large as its key, and must not be changed."""

    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[bytes, tuple[Any, int]] = LRUCache(capacity, lambda entry: entry[1])
        self._lock = threading.Lock()

    def get(self, key: object, compute: Callable[[], _Result]) -> _Result:
        """`key` is JSON, or bytes."""
        is_raw = isinstance(key, bytes)
        data = key if isinstance(key, bytes) else msgspec.json.encode(key)
        name, size = blake3(data).update(b"%d" % is_raw).digest(), len(data) + _ENTRY_BYTES
        with self._lock:
            entry = self._entries.get(name)
        if entry is None:
            entry = compute(), size
            with self._lock:
                if size <= self._entries.maxsize:
                    self._entries[name] = entry
        return entry[0]
