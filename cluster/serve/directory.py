"""The directory of workers, kept in Ray's key-value store.

The store needs no extra process, and Ray's auth token guards the workers' secret keys in it.
"""

from collections.abc import Container

from msgspec import msgpack
from ray.experimental import internal_kv

from baton.directory import Listing, Pressure, Snapshot, SnapshotKey
from baton.protocol import PROTOCOL_VERSION

# Each protocol version has its own keys, so no process reads records that it cannot decode.
_NAMESPACE, _REPORTS, _COUNTS = (
    f"baton-{name}-{PROTOCOL_VERSION}".encode() for name in ("workers", "pressure", "counts")
)


class RayDirectory:
    def publish(self, listing: Listing) -> None:
        internal_kv._internal_kv_put(listing.id, msgpack.encode(listing), namespace=_NAMESPACE)

    def withdraw(self, worker: str) -> None:
        internal_kv._internal_kv_del(worker, namespace=_NAMESPACE)

    def listings(self, known: Container[str] = ()) -> list[Listing]:
        names = internal_kv._internal_kv_list(b"", namespace=_NAMESPACE)
        names = [name for name in names if name.decode() not in known]
        values = (internal_kv._internal_kv_get(name, namespace=_NAMESPACE) for name in names)
        return [msgpack.decode(value, type=Listing) for value in values if value]

    def report(self, router: str, pressures: list[Pressure]) -> None:
        internal_kv._internal_kv_put(router, msgpack.encode(pressures), namespace=_REPORTS)

    def take_reports(self) -> list[Pressure]:
        """Deletes each report as it is read, so that a dead router's last report is not reused."""
        found = []
        for router in internal_kv._internal_kv_list(b"", namespace=_REPORTS):
            if value := internal_kv._internal_kv_get(router, namespace=_REPORTS):
                internal_kv._internal_kv_del(router, namespace=_REPORTS)
                found += msgpack.decode(value, type=list[Pressure])
        return found

    def post(self, key: SnapshotKey, snapshot: Snapshot) -> None:
        internal_kv._internal_kv_put(_name(key), msgpack.encode(snapshot), namespace=_COUNTS)

    def snapshot_keys(self) -> list[SnapshotKey]:
        names = internal_kv._internal_kv_list(b"", namespace=_COUNTS)
        parts = (name.decode().split(".") for name in names)
        return [SnapshotKey(router, int(epoch)) for router, epoch in parts]

    def snapshot(self, key: SnapshotKey) -> Snapshot | None:
        value = internal_kv._internal_kv_get(_name(key), namespace=_COUNTS)
        return msgpack.decode(value, type=Snapshot) if value else None


def _name(key: SnapshotKey) -> str:
    return f"{key.router}.{key.epoch}"
