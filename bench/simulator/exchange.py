"""A simulated worker's real leases and pulls, on simulated links."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from baton.messages import Peer
from baton.specs import GroupRole, Targets
from bench.simulator.grain import PartialBlocks
from bench.simulator.network import End, Network, Process
from bench.simulator.profiles import Profile
from bench.simulator.runners import Runner
from bench.simulator.stepping import Replica
from engine.scheduler.batch import Policy
from engine.worker.core import EngineCore
from kvtransfer.leases import Leases
from kvtransfer.messages import Close, Confirm, Confirmed, Expired, Grant, Open, Renew, ToHolder
from kvtransfer.pulls import Pulls, Read
from prefill.policy import PrefillPolicy

_READ_BLOCKS = 1 << 20


@dataclass
class Site:
    """What the workers of one run have in common."""

    profile: Profile
    network: Network
    transfer_timeout: float = float("inf")
    max_queued: int = 1 << 20
    targets: Targets | None = None  # in place of the profile's
    has_heartbeats: bool = False  # a run without faults needs none
    coasts: bool = True  # otherwise every step is planned, as it always is with `Exact`
    prefill_policy: Callable[[int, int, int], Policy] = PrefillPolicy  # made in real tokens
    partial_blocks: dict[str, PartialBlocks] = field(default_factory=dict)
    replicas: list[Replica] = field(default_factory=list)  # if their steps slow each other
    newest_replicas: dict[GroupRole, Replica] = field(default_factory=dict)
    exchanges: dict[str, "Exchange"] = field(default_factory=dict)


class Exchange:
    """Stands in for `kvtransfer.exchange.Exchange`."""

    def __init__(
        self,
        core: EngineCore,
        process: Process,
        site: Site,
        runner: Runner,
        on_change: Callable[[], None],
    ) -> None:
        self._process, self._network, self._peers = process, site.network, site.exchanges
        self._pool, self._runner = core.scheduler.pool, runner
        self._is_fetching = core.scheduler.is_fetching
        self._rates, self._clock = site.profile.grained_rates, site.network.clock
        self._on_change, self._on_read = on_change, core.calibration.record_fetch
        self.leases: Leases[End] = Leases(self._pool, core.scheduler, site.transfer_timeout)
        self.pulls = Pulls(self._pool, core.scheduler, site.transfer_timeout, _READ_BLOCKS)
        self.failures: list[str] = []
        self._holders: dict[str, End] = {}
        self._free_at = 0.0  # when its network card is next idle

    def pull(self, holder: Peer, lease: Open, attachment: bytes | None) -> None:
        if holder.id not in self._holders:
            peer = self._peers[holder.id]
            ours, theirs = self._network.connect(self._process, peer._process)
            ours.on_message, ours.on_close = self._hear, partial(self._lose_holder, holder.id)
            theirs.on_message = partial(peer._serve, theirs)
            theirs.on_close = partial(peer._lose_reader, theirs)
            self._holders[holder.id] = ours
        self.pulls.open(holder.id, lease, self._clock.now)

    def advance(self, *, stepped: bool = False) -> None:
        now = self._clock.now
        if self.leases:
            for reader, reply in self.leases.advance(now, stepped=stepped):
                reader.send(reply)
        if self.pulls or self.pulls.messages:
            self.pulls.advance(now)
            self._flush()

    def _flush(self) -> None:
        now, pulls, rates = self._clock.now, self.pulls, self._rates
        for holder, message in pulls.messages:
            if link := self._holders.get(holder):
                link.send(message)
        for read in pulls.reads:
            seconds = rates.seconds_per_read + len(read.local) * rates.seconds_per_peer_block
            self._free_at = max(self._free_at, now) + seconds
            self._clock.at(self._free_at + self._network.lateness(), self._land, read, now)
        self.failures += [reason for _, reason in pulls.failures]
        pulls.messages, pulls.reads, pulls.failures = [], [], []

    def _land(self, read: Read, began: float) -> None:
        """Copies the holder's current contents, even if the reader gave up on the read long ago."""
        holder, now = self._peers[read.holder], self._clock.now
        if holder._process.is_dead:
            return self._process.run(self._end_read, (read, None))
        due = max(self._network.open_at(self._process, holder._process), holder._process.thaws)
        if due > now:
            return self._clock.at(due, self._land, read, began)
        contents = holder._runner.read(read.remote)
        if self._network.corrupts():
            contents[0] = contents[0][::-1]
        self._runner.write(read.local, contents)
        return self._process.run(self._end_read, (read, now - began))

    def _end_read(self, read: Read, seconds: float | None) -> None:
        if seconds is not None:
            self._on_read(len(read.local), seconds)
        is_awaited, before = self._is_fetching(read.request), len(self.pulls)
        self.pulls.read_ended(read, None if seconds is None else self._checksums(read.local))
        self._go_on(has_changed=not is_awaited or len(self.pulls) < before)

    def _go_on(self, *, has_changed: bool) -> None:
        """Most messages only take a transfer to its next stage, so the worker need not look."""
        if has_changed:
            self._on_change()
        else:
            self._flush()

    def _checksums(self, blocks: list[int]) -> list[bytes]:
        return [b"%d" % hash(content) for content in self._runner.read(blocks)]

    def _hear(self, reply: Grant | Confirmed | Expired) -> None:
        before = len(self.pulls)
        self.pulls.receive(reply, self._clock.now)
        self._go_on(has_changed=isinstance(reply, Confirmed) or len(self.pulls) < before)

    def _serve(self, reader: End, message: ToHolder) -> None:
        match message:
            case Open():
                self.leases.open(reader, message, self._clock.now)
            case Renew():
                self.leases.renew(reader, message.request, self._clock.now)
            case Close():
                self.leases.close(reader, message.request)
            case Confirm() if blocks := self.leases.confirm(reader, message):
                reader.send(Confirmed(message.request, self._checksums(blocks)))
                self._pool.unpin(blocks)
            case Confirm():
                reader.send(Expired(message.request))
        self._go_on(has_changed=isinstance(message, Open | Close))

    def _lose_holder(self, holder: str) -> None:
        del self._holders[holder]
        self.pulls.holder_lost(holder)
        self._on_change()

    def _lose_reader(self, reader: End) -> None:
        self.leases.close(reader)
        self._on_change()
