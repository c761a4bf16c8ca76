"""The holder's side of a transfer. Pure: messages and the time in, messages out."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from kvtransfer.interfaces import Requests, Store
from kvtransfer.messages import Confirm, Expired, Grant, Open

Reader = TypeVar("Reader", bound=Hashable)

# The router tells both workers at once, so a lease may arrive before the request that it names.
PROMISE_GRACE = 2.0


@dataclass
class _Lease:
    hashes: list[bytes]
    promise: str | None
    renewed: float
    grace_ends: float
    blocks: list[int] = field(default_factory=list)
    final: bool = False


class Leases(Generic[Reader]):
    """A lease pins blocks until it is closed, or goes `lifetime` seconds without renewal."""

    def __init__(self, store: Store, requests: Requests, lifetime: float) -> None:
        self._store = store
        self._requests = requests
        self._lifetime = lifetime
        self._leases: dict[tuple[Reader, str], _Lease] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def open(self, reader: Reader, message: Open, now: float) -> None:
        self.close(reader, message.request)
        may_come = message.promise and not self._requests.has_ended(message.promise)
        grace = PROMISE_GRACE if may_come else 0
        lease = _Lease(message.hashes, message.promise, now, now + grace)
        self._leases[reader, message.request] = lease

    def renew(self, reader: Reader, request: str, now: float) -> None:
        if lease := self._leases.get((reader, request)):
            lease.renewed = now

    def confirm(self, reader: Reader, message: Confirm) -> list[int] | None:
        """The blocks that were read, pinned for the caller; None if the lease did not last."""
        lease = self._leases.get((reader, message.request))
        if not lease or not 0 <= message.start < message.end <= len(lease.blocks):
            return None
        self._store.pin(blocks := lease.blocks[message.start : message.end])
        return blocks

    def close(self, reader: Reader, request: str | None = None) -> None:
        """Ends one lease, or all of a reader's."""
        keys = [key for key in self._leases if key[0] == reader]
        for key in keys if request is None else [(reader, request)]:
            if lease := self._leases.pop(key, None):
                self._store.unpin(lease.blocks)  # together, or the head would be evicted first

    def advance(self, now: float, *, stepped: bool = False) -> list[tuple[Reader, Grant | Expired]]:
        """Call it after every step, before anything can evict what that step published."""
        replies: list[tuple[Reader, Grant | Expired]] = []
        for (reader, request), lease in list(self._leases.items()):
            if now - lease.renewed > self._lifetime:
                self.close(reader, request)
                replies.append((reader, Expired(request)))
            elif not lease.final:
                blocks = self._pin_new(lease)
                promised = bool(lease.promise and self._requests.has(lease.promise))
                if promised:
                    lease.grace_ends = now
                complete = len(lease.blocks) == len(lease.hashes)
                lease.final = complete or not (promised or now < lease.grace_ends)
                if blocks or lease.final or stepped:
                    replies.append((reader, Grant(request, blocks, lease.final)))
        return replies

    def _pin_new(self, lease: _Lease) -> list[int]:
        blocks = []
        for index in range(len(lease.blocks), len(lease.hashes)):
            if (block := self._store.find(lease.hashes[index])) is None:
                break
            blocks.append(block)
        self._store.pin(blocks)
        lease.blocks += blocks
        return blocks
