"""The directory of workers, kept in Ray's key-value store.

The store needs no extra process, and Ray's auth token guards the workers' secret keys in it.
"""

from collections.abc import Container
from typing import Any

from msgspec import msgpack
from ray.experimental import internal_kv

from baton.directory import Listing, Pressure, Snapshot
from baton.protocol import PROTOCOL_VERSION

# Each protocol version has its own keys, so no process reads records that it cannot decode.
_NAMESPACE, _REPORTS, _COUNTS = (
    f"baton-{name}-{PROTOCOL_VERSION}".encode() for name in ("workers", "pressure", "counts")
)


class RayDirectory:
    _timeout: float | None = None  # also for the instances that an earlier release has pickled

    def __init__(self, timeout: float | None = None) -> None:
        """Without a `timeout`, in seconds, each call waits for a lost head to return."""
        self._timeout = timeout

    def publish(self, listing: Listing) -> None:
        self._put(_NAMESPACE, listing.id, listing)

    def withdraw(self, worker: str) -> None:
        self._delete(_NAMESPACE, worker)

    def listings(self, known: Container[str] = ()) -> list[Listing]:
        values = (self._get(_NAMESPACE, n) for n in self._names(_NAMESPACE) if n not in known)
        return [msgpack.decode(value, type=Listing) for value in values if value]

    def report(self, router: str, pressures: list[Pressure]) -> None:
        self._put(_REPORTS, router, pressures)

    def take_reports(self) -> list[Pressure]:
        """Deletes each report as it is read, so that a dead router's last report is not reused."""
        found = []
        for router in self._names(_REPORTS):
            if value := self._get(_REPORTS, router):
                self._delete(_REPORTS, router)
                found += msgpack.decode(value, type=list[Pressure])
        return found

    def post(self, key: str, snapshot: Snapshot, *, may_replace: bool = True) -> None:
        self._put(_COUNTS, key, snapshot, may_replace)

    def snapshot_keys(self) -> list[str]:
        return self._names(_COUNTS)

    def snapshot(self, key: str) -> Snapshot | None:
        value = self._get(_COUNTS, key)
        return msgpack.decode(value, type=Snapshot) if value else None

    def delete_snapshot(self, key: str) -> None:
        self._delete(_COUNTS, key)

    def _put(self, namespace: bytes, name: str, value: object, may_replace: bool = True) -> None:
        data = msgpack.encode(value)
        _store().internal_kv_put(name.encode(), data, may_replace, namespace, timeout=self._timeout)

    def _get(self, namespace: bytes, name: str) -> bytes | None:
        return _store().internal_kv_get(name.encode(), namespace, timeout=self._timeout)

    def _delete(self, namespace: bytes, name: str) -> None:
        _store().internal_kv_del(name.encode(), False, namespace, timeout=self._timeout)

    def _names(self, namespace: bytes) -> list[str]:
        return [
            n.decode() for n in _store().internal_kv_keys(b"", namespace, timeout=self._timeout)
        ]


def _store() -> Any:
    """The functions of `internal_kv` itself take no time-out."""
    return internal_kv.internal_kv_get_gcs_client()
