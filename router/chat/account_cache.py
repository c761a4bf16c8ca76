"""An LRU cache for work that every turn of a conversation would otherwise repeat."""

import copy
import gc
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import msgspec
from blake3 import blake3

from router.thread_pool.checkpoints import checked

_Result = TypeVar("_Result")

_ENTRY_BYTES = 400  # for its key, and its places in the tables
_SLICE = 1 << 18


def deep_size(value: Any) -> int:
    """The bytes of all the Python objects that `value` keeps alive, other than code."""
    found = {id(value): value}
    total = 0
    for each in checked(queue := [value]):
        total += sys.getsizeof(each)
        keys = each if isinstance(each, dict) else ()  # the collector skips keys that are strings
        for inner in checked([*gc.get_referents(each), *keys]):
            if id(inner) not in found and not isinstance(inner, type | FunctionType | ModuleType):
                found[id(inner)] = inner
                queue.append(inner)
    return total


class _Entries(OrderedDict[bytes, tuple[Any, int]]):
    """One account's results and their sizes, with the least recently used first."""

    def __init__(self) -> None:
        super().__init__()
        self.size = self.requests = 0  # that have added entries
        self.never_hit: OrderedDict[bytes, int] = OrderedDict()  # with their requests' numbers

    def drop_first(self, of: OrderedDict[bytes, Any]) -> int:
        """Returns the bytes that this frees."""
        _, size = self.pop(name := next(iter(of)))
        self.never_hit.pop(name, None)
        self.size -= size
        return size


class AccountCache:
    """Thread-safe, and holds at most `capacity` bytes. Callers must not mutate results."""

    def __init__(self, capacity: int, patience: int = 8192) -> None:
        """An entry that has had no hit goes once `patience` more requests of its account have
        added entries, so that one-off requests do not fill the cache.
        """
        self._capacity, self._patience, self._lock = capacity, patience, threading.Lock()
        self._accounts: dict[str, _Entries] = {}
        self._account, self._secret = "", bytes(32)
        self._has_added = False

    def for_account(self, scope: str) -> "AccountCache":
        """One request's view. Entries are the scope's own, so timing cannot reveal others'."""
        view = copy.copy(self)
        view._account, view._secret = scope.partition("\0")[0], blake3(scope.encode()).digest()
        return view

    def get(
        self,
        key: str | tuple,
        compute: Callable[[], _Result],
        measure: Callable[[_Result], int] = deep_size,
    ) -> _Result:
        """`key` is a string, or a tuple of values that can be encoded as JSON."""
        name = self._digest(key)
        with self._lock:
            if (entries := self._accounts.get(self._account)) and name in entries:
                entries.move_to_end(name)
                entries.never_hit.pop(name, None)
                return entries[name][0]
        result = compute()
        size = measure(result) + _ENTRY_BYTES
        if size <= self._capacity:
            with self._lock:
                self._add(name, result, size)
        return result

    def _digest(self, key: str | tuple) -> bytes:
        if not isinstance(key, str):  # no UTF-8 text has this first byte
            return blake3(b"\xff", key=self._secret).update(msgspec.json.encode(key)).digest()
        if len(key) <= _SLICE:
            return blake3(key.encode(errors="surrogatepass"), key=self._secret).digest()
        hasher = blake3(key=self._secret)
        for at in checked(range(0, len(key), _SLICE)):
            hasher.update(key[at : at + _SLICE].encode(errors="surrogatepass"))
        return hasher.digest()

    def _add(self, name: bytes, result: Any, size: int) -> None:
        """Evicts from the account that holds most, so that no account can flush the others."""
        accounts = self._accounts
        entries = accounts.setdefault(self._account, _Entries())
        entries.requests += not self._has_added
        self._has_added, never_hit = True, entries.never_hit
        if name not in entries:
            entries[name], entries.size = (result, size), entries.size + size
            never_hit[name] = entries.requests
        while never_hit and next(iter(never_hit.values())) < entries.requests - self._patience:
            entries.drop_first(never_hit)
        excess = sum(each.size for each in accounts.values()) - self._capacity
        while excess > 0:
            account, entries = max(accounts.items(), key=lambda pair: pair[1].size)
            excess -= entries.drop_first(entries)
            if not entries:
                del accounts[account]
