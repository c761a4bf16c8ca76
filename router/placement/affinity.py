"""Which decode worker each session last used. Workers tell every router, so all agree."""

from collections import OrderedDict
from collections.abc import Mapping

from blake3 import blake3


def session_key(model: str, account: str, session: str) -> bytes:
    """A digest, so that long names cost no more."""
    return blake3(f"{model}\0{account}\0{session}".encode(errors="surrogatepass")).digest(16)


class Sessions:
    """Keeps the `limit` most recent."""

    def __init__(self, limit: int = 100_000) -> None:
        self._limit = limit
        self._workers: OrderedDict[bytes, tuple[float, str]] = OrderedDict()

    def home(self, *sessions: bytes | None) -> str | None:
        """That of the first which has one."""
        return next((self._workers[k][1] for k in sessions if k and k in self._workers), None)

    def settle(self, sessions: Mapping[bytes, float], worker: str) -> None:
        """Takes the time at which each came there. A snapshot also lists those that have left."""
        for key, time in sessions.items():
            self._workers[key] = max((time, worker), self._workers.get(key, (time, worker)))
            self._workers.move_to_end(key)
        while len(self._workers) > self._limit:
            self._workers.popitem(last=False)
