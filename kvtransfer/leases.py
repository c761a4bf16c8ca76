"""The holder's side of a KV transfer, as a state machine without I/O or a clock of its own."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from baton.hashing import last_checkpoint
from kvtransfer.interfaces import BlockStore, Requests, StateStore
from kvtransfer.messages import Confirm, Expired, Grant, Open

Reader = TypeVar("Reader", bound=Hashable)

# The router tells both workers at once, so a lease may arrive before the request that it names.
_PROMISE_GRACE_SECONDS = 2.0


@dataclass
class _Lease:
    hashes: list[bytes]
    promise: str | None
    renewed_at: float
    grace_ends_at: float
    blocks: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # the checkpoint's, if it has one
    final: bool = False  # no more blocks will be granted


class Leases(Generic[Reader]):
    """A lease pins blocks until it is closed, or goes `lifetime` seconds without renewal."""

    def __init__(
        self,
        store: BlockStore,
        requests: Requests,
        lifetime: float,
        states: StateStore | None = None,
    ) -> None:
        self._store, self._states = store, states
        self._requests = requests
        self._lifetime = lifetime
        self._leases: dict[tuple[Reader, str], _Lease] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def open(self, reader: Reader, message: Open, now: float) -> None:
        self.close(reader, message.request)
        may_arrive = message.promise and not self._requests.has_ended(message.promise)
        grace = _PROMISE_GRACE_SECONDS if may_arrive else 0
        lease = _Lease(message.hashes, message.promise, now, now + grace)
        self._leases[reader, message.request] = lease

    def renew(self, reader: Reader, request: str, now: float) -> None:
        if lease := self._leases.get((reader, request)):
            lease.renewed_at = now

    def confirm(self, reader: Reader, message: Confirm) -> list[int] | None:
        """Returns the blocks or slots read, pinned for the caller, or None if the lease ended."""
        lease = self._leases.get((reader, message.request))
        if lease and message.is_state:
            if self._states is None or not lease.slots:
                return None
            self._states.pin(lease.slots)
            return lease.slots
        if not lease or not 0 <= message.start < message.end <= len(lease.blocks):
            return None
        self._store.pin(blocks := lease.blocks[message.start : message.end])
        return blocks

    def close(self, reader: Reader, request: str | None = None) -> None:
        """Ends one lease, or all of the reader's leases if `request` is None."""
        keys = [key for key in self._leases if key[0] == reader]
        for key in keys if request is None else [(reader, request)]:
            if lease := self._leases.pop(key, None):
                self._store.unpin(lease.blocks)  # in one call, so the prefix's end is evicted first
                if self._states is not None:
                    self._states.unpin(lease.slots)

    def advance(self, now: float, *, stepped: bool = False) -> list[tuple[Reader, Grant | Expired]]:
        """Must be called after every step, before the blocks that it cached can be evicted."""
        replies: list[tuple[Reader, Grant | Expired]] = []
        for (reader, request), lease in list(self._leases.items()):
            if now - lease.renewed_at > self._lifetime:
                self.close(reader, request)
                replies.append((reader, Expired(request)))
            elif not lease.final:
                blocks = self._pin_new_blocks(lease)
                promised = bool(lease.promise and self._requests.has(lease.promise))
                if promised:
                    lease.grace_ends_at = now
                complete = len(lease.blocks) == len(lease.hashes) and (
                    self._states is None or not lease.hashes or lease.hashes[-1] in self._states
                )
                lease.final = complete or not (promised or now < lease.grace_ends_at)
                if blocks or lease.final or stepped:
                    checkpoint = self._pin_checkpoint(lease) if lease.final else None
                    replies.append((reader, Grant(request, blocks, lease.final, checkpoint)))
        return replies

    def _pin_checkpoint(self, lease: _Lease) -> tuple[int, int] | None:
        if (states := self._states) is None:
            return None
        count = last_checkpoint(lease.hashes, len(lease.blocks), states)
        if not (slot := count and states.find(lease.hashes[count - 1])):
            return None
        lease.slots = [slot]
        states.pin(lease.slots)
        return count, slot

    def _pin_new_blocks(self, lease: _Lease) -> list[int]:
        blocks = []
        for index in range(len(lease.blocks), len(lease.hashes)):
            if (block := self._store.find(lease.hashes[index])) is None:
                break
            blocks.append(block)
        self._store.pin(blocks)
        lease.blocks += blocks
        return blocks
