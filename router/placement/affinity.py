"""Tracks each session's home: the decode worker that it last used, as workers report it."""

from collections import OrderedDict
from collections.abc import Mapping

from blake3 import blake3


def session_key(model: str, account: str, session: str) -> bytes:
    """Returns a digest, so that a long session name takes no more memory."""
    return blake3(f"{model}\0{account}\0{session}".encode(errors="surrogatepass")).digest(16)


class Sessions:
    """Remembers the `limit` most recent sessions."""

    def __init__(self, limit: int = 32_768) -> None:
        self._limit = limit
        self._workers: OrderedDict[bytes, tuple[float, str]] = OrderedDict()

    def home(self, *sessions: bytes | None) -> str | None:
        """Returns the home of the first of `sessions` that has one."""
        return next((self._workers[k][1] for k in sessions if k and k in self._workers), None)

    def settle(self, sessions: Mapping[bytes, float], worker: str) -> None:
        """The latest arrival time wins, since a snapshot also lists sessions that have left."""
        for key, time in sessions.items():
            self._workers[key] = max((time, worker), self._workers.get(key, (time, worker)))
            self._workers.move_to_end(key)
        while len(self._workers) > self._limit:
            self._workers.popitem(last=False)
