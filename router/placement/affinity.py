"""Which decode worker each session last used. Workers tell every router, so all agree."""

from collections import OrderedDict
from collections.abc import Iterable

from blake3 import blake3


def session_key(name: str) -> bytes:
    """A digest, so that long names cost no more."""
    return blake3(name.encode(errors="surrogatepass")).digest(16)


class Sessions:
    """Keeps the `limit` most recent."""

    def __init__(self, limit: int = 100_000) -> None:
        self._limit = limit
        self._workers: OrderedDict[bytes, str] = OrderedDict()

    def home(self, *sessions: bytes | None) -> str | None:
        """That of the first which has one."""
        return next((self._workers[key] for key in sessions if key and key in self._workers), None)

    def settle(self, sessions: Iterable[bytes], worker: str) -> None:
        for key in sessions:
            self._workers[key] = worker
            self._workers.move_to_end(key)
        while len(self._workers) > self._limit:
            self._workers.popitem(last=False)
