"""Which decode worker each session last used."""

from collections import OrderedDict

from blake3 import blake3


class Sessions:
    """Keeps the `limit` most recent sessions, by digest, so long names cost no more."""

    def __init__(self, limit: int = 100_000) -> None:
        self._limit = limit
        self._workers: OrderedDict[bytes, str] = OrderedDict()

    def home(self, session: str | None) -> str | None:
        return self._workers.get(_key(session)) if session else None

    def settle(self, session: str | None, worker: str) -> None:
        if session:
            key = _key(session)
            self._workers[key] = worker
            self._workers.move_to_end(key)
            if len(self._workers) > self._limit:
                self._workers.popitem(last=False)


def _key(session: str) -> bytes:
    return blake3(session.encode()).digest(16)
