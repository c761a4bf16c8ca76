"""The directory of workers, kept in Ray's key-value store.

That costs no process, and Ray's token already guards it, which the workers' keys need.
"""

from collections.abc import Container

from msgspec import msgpack
from ray.experimental import internal_kv

from baton.directory import Listing, Pressure, Seat, Snapshot
from baton.protocol import PROTOCOL_VERSION

# Each protocol version has its own keys, so no process reads records that it cannot decode.
_NAMESPACE, _REPORTS, _SEATS = (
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
        """Each once, so that a dead router's last word does not stand."""
        found = []
        for router in internal_kv._internal_kv_list(b"", namespace=_REPORTS):
            if value := internal_kv._internal_kv_get(router, namespace=_REPORTS):
                internal_kv._internal_kv_del(router, namespace=_REPORTS)
                found += msgpack.decode(value, type=list[Pressure])
        return found

    def post(self, seat: Seat, snapshot: Snapshot, *, if_new: bool = False) -> bool:
        key, value = _key(seat), msgpack.encode(snapshot)
        return not internal_kv._internal_kv_put(key, value, not if_new, namespace=_SEATS)

    def seats(self) -> list[Seat]:
        keys = internal_kv._internal_kv_list(b"", namespace=_SEATS)
        return [Seat(*map(int, key.split(b"."))) for key in keys]

    def snapshot(self, seat: Seat) -> Snapshot | None:
        value = internal_kv._internal_kv_get(_key(seat), namespace=_SEATS)
        return msgpack.decode(value, type=Snapshot) if value else None

    def vacate(self, seat: Seat) -> None:
        internal_kv._internal_kv_del(_key(seat), namespace=_SEATS)


def _key(seat: Seat) -> str:
    return f"{seat.number}.{seat.turn}"
