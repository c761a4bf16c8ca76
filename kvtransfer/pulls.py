"""The reader's side of a transfer. Pure: events and the time in, messages and reads out."""

from dataclasses import dataclass, field

from baton.messages import Fetched
from kvtransfer.interfaces import Requests, Store
from kvtransfer.messages import Close, Confirm, Confirmed, Expired, Grant, Open, Renew, ToHolder

_AT_WORK_SECONDS = 3  # since a holder last reported a step


@dataclass
class Read:
    """Copy the holder's `remote` blocks into `local`, then call `Pulls.read_ended`."""

    holder: str
    request: str
    start: int
    remote: list[int]
    local: list[int]
    seconds: float = 0.0  # that it took; set by whoever copies


@dataclass
class _Pull:
    holder: str
    lease: Open
    renewed: float
    attachment: bytes | None
    is_early: bool  # it leases before it has room
    remote: list[int] = field(default_factory=list)
    final: bool = False
    local: list[int] | None = None  # None until room is reserved
    have: int = 0  # leading blocks that are here
    progressed: float = 0.0
    read: Read | None = None  # in flight, or waiting to be confirmed
    checksums: list[bytes] | None = None
    began: float | None = None  # its first read
    received: int = 0
    read_seconds: float = 0.0

    @property
    def wanted(self) -> int:
        return len(self.lease.hashes)


class Pulls:
    """Each pull repeats: read what is granted, have it confirmed, compare checksums, publish.

    It ends at the first thing that goes wrong, or after `timeout` seconds without progress, and
    the request computes what is missing.
    """

    def __init__(self, store: Store, requests: Requests, timeout: float, read_blocks: int) -> None:
        self._store = store
        self._requests = requests
        self._timeout = timeout
        self._read_blocks = read_blocks
        self._pulls: dict[str, _Pull] = {}
        self.messages: list[tuple[str, ToHolder]] = []  # the caller empties these three
        self.reads: list[Read] = []
        self.failures: list[tuple[str, str]] = []
        self.blocks_received, self.read_seconds = 0, 0.0
        self._now = 0.0  # the latest time that it has been told

    def __len__(self) -> int:
        return len(self._pulls)

    def awaited_holders(self, now: float) -> list[str]:
        """The holder of each person's pull that has room here, if it is at work on its blocks."""
        own = (pull for name, pull in self._pulls.items() if not self._requests.is_background(name))
        pulls = (pull for pull in own if pull.local and not pull.final)
        return [pull.holder for pull in pulls if now - pull.progressed < _AT_WORK_SECONDS]

    def open(
        self,
        holder: str,
        lease: Open,
        now: float,
        attachment: bytes | None = None,
    ) -> None:
        """A hand-over leases at once, so that its blocks are kept while the request waits for room.

        Other pulls wait for the room, or two workers could each pin what the other needs to free.
        So does background work, whose leases would keep the holder's blocks from people.
        """
        is_early = lease.is_hand_over and not self._requests.is_background(lease.request)
        self._pulls[lease.request] = _Pull(holder, lease, now, attachment, is_early)
        if is_early:
            self.messages.append((holder, lease))

    def reserved(self, request: str, first: int, local: list[int], now: float) -> None:
        pull, self._now = self._pulls[request], now
        pull.local, pull.have, pull.progressed = local, first, now
        if not pull.is_early:
            self.messages.append((pull.holder, pull.lease))
        self._continue(request, pull)

    def receive(self, message: Grant | Confirmed | Expired, now: float) -> None:
        request, self._now = message.request, now
        if (pull := self._pulls.get(request)) is None or not self._requests.is_fetching(request):
            return
        if isinstance(message, Expired):
            self._end(request, "the lease expired")
        elif isinstance(message, Grant):
            pull.remote += message.blocks
            pull.final = message.final
            if pull.read is None:  # or else a busy holder would hide a stuck read
                pull.progressed = now
            self._continue(request, pull)
        elif pull.read and pull.checksums is not None:
            pull.progressed = now
            self._verify(request, pull, pull.checksums, message.checksums)

    def read_ended(self, read: Read, checksums: list[bytes] | None) -> None:
        """No more bytes can land. `checksums` are those of what landed, or None on failure."""
        self._store.unpin(read.local)
        pull = self._pulls.get(read.request)
        if pull is None or pull.read is not read:
            return
        if checksums is None:
            self._end(read.request, "the read failed")
        else:
            pull.checksums = checksums
            end = read.start + len(read.local)
            attachment = pull.attachment if end == pull.wanted else None
            self.messages.append((pull.holder, Confirm(read.request, read.start, end, attachment)))

    def holder_lost(self, holder: str) -> None:
        for request in [name for name, pull in self._pulls.items() if pull.holder == holder]:
            self._end(request, "the holder was lost")

    def advance(self, now: float) -> None:
        self._now = now
        for request, pull in list(self._pulls.items()):
            if not self._requests.is_fetching(request):
                self._end(request)
            elif pull.local is not None and now - pull.progressed > self._timeout:
                self._end(request, f"no progress for {self._timeout:g} s")
            elif now - pull.renewed > self._timeout / 4:
                pull.renewed = now
                self.messages.append((pull.holder, Renew(request)))

    def _continue(self, request: str, pull: _Pull) -> None:
        if pull.local is None or pull.read:
            return
        end = min(len(pull.remote), pull.have + self._read_blocks)
        if end > pull.have:
            remote, local = pull.remote[pull.have : end], pull.local[pull.have : end]
            # Its own pin keeps the destination out of use even if the request gives up on it.
            self._store.pin(local)
            pull.read = Read(pull.holder, request, pull.have, remote, local)
            self.reads.append(pull.read)
            pull.began = self._now if pull.began is None else pull.began
        elif pull.final:
            self._end(request, None if pull.have >= pull.wanted else "the holder lacks the blocks")

    def _verify(self, request: str, pull: _Pull, ours: list[bytes], theirs: list[bytes]) -> None:
        if ours != theirs:
            self._end(request, "a checksum did not match")
            return
        assert pull.read
        self.read_seconds += pull.read.seconds
        pull.read_seconds += pull.read.seconds
        pull.have, pull.received = pull.have + len(ours), pull.received + len(ours)
        pull.read = pull.checksums = None
        self.blocks_received += len(ours)
        self._requests.fetched(request, pull.have)
        self._continue(request, pull)

    def _end(self, request: str, failure: str | None = None) -> None:
        pull = self._pulls.pop(request)
        self.messages.append((pull.holder, Close(request)))
        if self._requests.is_fetching(request):
            began = pull.progressed if pull.began is None else pull.began
            seconds = 0 if pull.local is None else self._now - began
            self._requests.end_fetch(
                request,
                Fetched(request, pull.holder, pull.received, seconds, pull.read_seconds, failure),
            )
            if failure:
                self.failures.append((request, failure))
