"""The reader's side of a KV transfer, as a state machine without I/O or a clock of its own."""

from dataclasses import dataclass, field

from baton.hashing import last_checkpoint
from baton.messages import Fetched
from kvtransfer.interfaces import BlockStore, Requests, StateStore
from kvtransfer.messages import Close, Confirm, Confirmed, Expired, Grant, Open, Renew, ToHolder

_ACTIVE_SECONDS = 3  # how long a holder counts as computing after it reports a step


@dataclass
class Read:
    """Asks the caller to copy the holder's `remote` blocks to `local`, then call `read_ended`."""

    holder: str
    request: str
    start: int
    remote: list[int]
    local: list[int]
    is_state: bool = False  # they are slots, of the checkpoint after `start` blocks
    seconds: float = 0.0  # the copy's duration, which the caller sets


@dataclass
class _Pull:
    holder: str
    lease: Open
    renewed_at: float
    attachment: bytes | None
    is_early: bool  # the lease is opened before local blocks are allocated
    remote: list[int] = field(default_factory=list)
    final: bool = False
    checkpoint: tuple[int, int] | None = None  # as granted, until it is read
    local: list[int] | None = None  # None until the scheduler allocates blocks
    num_ready: int = 0  # leading blocks that were cached here or have been verified
    progressed_at: float = 0.0
    read: Read | None = None  # in flight, or waiting to be confirmed
    checksums: list[bytes] | None = None
    began_at: float | None = None  # the start of the first read
    received: int = 0
    read_seconds: float = 0.0

    @property
    def num_blocks(self) -> int:
        return len(self.lease.hashes)


class Pulls:
    """A pull fetches one request's blocks, in rounds of read, confirm, verify and cache.

    A checkpoint is the last round. A pull ends at the first failure, or after `timeout` seconds
    without progress. The request then recomputes what is missing.
    """

    def __init__(
        self,
        store: BlockStore,
        requests: Requests,
        timeout: float,
        read_blocks: int,
        states: StateStore | None = None,
    ) -> None:
        self._store, self._states = store, states
        self._requests = requests
        self._timeout = timeout
        self._read_blocks = read_blocks
        self._pulls: dict[str, _Pull] = {}
        self.messages: list[tuple[str, ToHolder]] = []  # the caller drains these three lists
        self.reads: list[Read] = []
        self.failures: list[tuple[str, str]] = []
        self.blocks_received, self.states_received, self.read_seconds = 0, 0, 0.0
        self._now = 0.0  # the latest `now` that was passed in

    def __len__(self) -> int:
        return len(self._pulls)

    def awaited_holders(self, now: float) -> list[str]:
        """Returns the holder of each interactive pull that waits only for it to compute blocks."""
        pulls = (p for name, p in self._pulls.items() if not self._requests.is_background(name))
        waiting = (pull for pull in pulls if pull.local and not pull.final)
        return [pull.holder for pull in waiting if now - pull.progressed_at < _ACTIVE_SECONDS]

    def open(self, holder: str, lease: Open, now: float, attachment: bytes | None = None) -> None:
        """A remote prefill is leased at once, so its blocks survive while the request is queued.

        Other pulls wait for local blocks, or two workers could each pin what the other must free.
        Background requests wait too, or they would keep the holder's blocks from interactive ones.
        """
        is_early = lease.is_remote_prefill and not self._requests.is_background(lease.request)
        self._pulls[lease.request] = _Pull(holder, lease, now, attachment, is_early)
        if is_early:
            self.messages.append((holder, lease))

    def reserved(self, request: str, first: int, local: list[int], now: float) -> None:
        pull, self._now = self._pulls[request], now
        pull.local, pull.num_ready, pull.progressed_at = local, first, now
        if not pull.is_early:
            self.messages.append((pull.holder, pull.lease))
        self._read_next(request, pull)

    def receive(self, message: Grant | Confirmed | Expired, now: float) -> None:
        request, self._now = message.request, now
        if (pull := self._pulls.get(request)) is None or not self._requests.is_fetching(request):
            return
        if isinstance(message, Expired):
            self._end(request, "the lease expired")
        elif isinstance(message, Grant):
            pull.remote += message.blocks
            pull.final, pull.checkpoint = message.final, message.checkpoint
            if pull.read is None:  # otherwise a busy holder's grants would hide a stuck read
                pull.progressed_at = now
            self._read_next(request, pull)
        elif pull.read and pull.checksums is not None:
            pull.progressed_at = now
            self._verify(request, pull, pull.checksums, message.checksums)

    def read_ended(self, read: Read, checksums: list[bytes] | None) -> None:
        """Called once the read can write no more. `checksums` is None if it failed."""
        self._store_of(read).unpin(read.local)
        pull = self._pulls.get(read.request)
        if pull is None or pull.read is not read:
            return
        if checksums is None:
            self._end(read.request, "the read failed")
        else:
            pull.checksums = checksums
            end = read.start + (0 if read.is_state else len(read.local))
            attachment = pull.attachment if end == pull.num_blocks else None
            confirm = Confirm(read.request, read.start, end, attachment, read.is_state)
            self.messages.append((pull.holder, confirm))

    def holder_lost(self, holder: str) -> None:
        for request in [name for name, pull in self._pulls.items() if pull.holder == holder]:
            self._end(request, "the holder was lost")

    def advance(self, now: float) -> None:
        self._now = now
        for request, pull in list(self._pulls.items()):
            if not self._requests.is_fetching(request):
                self._end(request)
            elif pull.local is not None and now - pull.progressed_at > self._timeout:
                self._end(request, f"no progress for {self._timeout:g} s")
            elif now - pull.renewed_at > self._timeout / 4:
                pull.renewed_at = now
                self.messages.append((pull.holder, Renew(request)))

    def _read_next(self, request: str, pull: _Pull) -> None:
        if pull.local is None or pull.read:
            return
        start, end = pull.num_ready, min(len(pull.remote), pull.num_ready + self._read_blocks)
        if end > start:
            remote, local = pull.remote[start:end], pull.local[start:end]
            self._begin(pull, Read(pull.holder, request, start, remote, local))
        elif pull.final and self._states is not None:
            self._read_checkpoint(request, pull, self._states)
        elif pull.final:
            self._end(request, None if start >= pull.num_blocks else "the holder lacks the blocks")

    def _read_checkpoint(self, request: str, pull: _Pull, states: StateStore) -> None:
        usable = last_checkpoint(pull.lease.hashes, min(pull.num_ready, pull.num_blocks), states)
        (count, slot), pull.checkpoint = pull.checkpoint or (0, 0), None
        if count <= usable:
            self._end(request, None if usable == pull.num_blocks else "the holder lacks the state")
        elif local := states.take(1):  # pinned until it is verified, or the pull ends
            self._begin(pull, Read(pull.holder, request, count, [slot], local, is_state=True))
        else:
            self._end(request, "no slot was free for the state")

    def _begin(self, pull: _Pull, read: Read) -> None:
        # The read has its own pin, so the destination is not reused even after an abort.
        self._store_of(read).pin(read.local)
        pull.read = read
        self.reads.append(read)
        pull.began_at = self._now if pull.began_at is None else pull.began_at

    def _store_of(self, read: Read) -> BlockStore:
        return self._states if read.is_state and self._states is not None else self._store

    def _verify(self, request: str, pull: _Pull, ours: list[bytes], theirs: list[bytes]) -> None:
        if ours != theirs:
            self._end(request, "a checksum did not match")
            return
        read, pull.read, pull.checksums = pull.read, None, None
        assert read
        self.read_seconds += read.seconds
        pull.read_seconds += read.seconds
        if read.is_state and self._states is not None:
            self._states.publish(read.local[0], pull.lease.hashes[read.start - 1])
            self._states.promote(read.local)  # so that it lasts until its request is admitted
            self._states.unpin(read.local)
            self.states_received += 1
            self._requests.fetched(request, read.start)
        else:
            pull.num_ready += len(ours)
            pull.received += len(ours)
            self.blocks_received += len(ours)
            self._requests.fetched(request, pull.num_ready)
        self._read_next(request, pull)

    def _end(self, request: str, failure: str | None = None) -> None:
        pull = self._pulls.pop(request)
        if pull.read and pull.read.is_state:
            self._store_of(pull.read).unpin(pull.read.local)
        self.messages.append((pull.holder, Close(request)))
        if self._requests.is_fetching(request):
            began_at = pull.progressed_at if pull.began_at is None else pull.began_at
            seconds = 0 if pull.local is None else self._now - began_at
            self._requests.end_fetch(
                request,
                Fetched(request, pull.holder, pull.received, seconds, pull.read_seconds, failure),
            )
            if failure:
                self.failures.append((request, failure))
