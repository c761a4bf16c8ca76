"""An LRU cache for work that every turn of a conversation would otherwise repeat."""

import copy
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from cachetools import LRUCache

_Result = TypeVar("_Result")

_ENTRY_BYTES = 300


class AccountCache:
    """Thread-safe. Only keys count towards `capacity`. Callers must not mutate results."""

    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[tuple[str, str | bytes], tuple[Any, int]] = LRUCache(
            capacity, lambda entry: entry[1]
        )
        self._lock, self._account = threading.Lock(), ""

    def for_account(self, account: str) -> "AccountCache":
        """A view with entries of its own, so that timing cannot reveal other accounts' prompts."""
        view = copy.copy(self)
        view._account = account
        return view

    def get(self, key: str | tuple, compute: Callable[[], _Result]) -> _Result:
        """`key` is a string, or a tuple of values that can be encoded as JSON."""
        name = key if isinstance(key, str) else msgspec.json.encode(key)
        size = len(name) + _ENTRY_BYTES
        with self._lock:
            entry = self._entries.get((self._account, name))
        if entry is None:
            entry = compute(), size
            with self._lock:
                if size <= self._entries.maxsize:
                    self._entries[self._account, name] = entry
        return entry[0]
