"""A simulated worker's real leases and pulls, on simulated links."""

from collections.abc import Callable, Mapping
from functools import partial

from baton.messages import Peer
from baton.rates import Rates
from bench.simulator.network import End, Network, Process
from bench.simulator.runners import Runner
from engine.scheduler.scheduler import Scheduler
from kvtransfer.leases import Leases
from kvtransfer.messages import Close, Confirm, Confirmed, Expired, Grant, Open, Renew, ToHolder
from kvtransfer.pulls import Pulls, Read

_READ_BLOCKS = 1 << 20


class Exchange:
    """As `kvtransfer.exchange.Exchange`."""

    def __init__(
        self,
        process: Process,
        network: Network,
        peers: Mapping[str, "Exchange"],
        scheduler: Scheduler,
        runner: Runner,
        *,
        rates: Rates,
        timeout: float,
        on_change: Callable[[], None],
        on_read: Callable[[int, float], None],
    ) -> None:
        self._process, self._network, self._peers = process, network, peers
        self._pool, self._runner, self._rates = scheduler.pool, runner, rates
        self._on_change, self._on_read, self._clock = on_change, on_read, network.clock
        self.leases: Leases[End] = Leases(self._pool, scheduler, timeout)
        self.pulls = Pulls(self._pool, scheduler, timeout, _READ_BLOCKS)
        self.failures: list[str] = []
        self._holders: dict[str, End] = {}
        self._free_at = 0.0  # of its network card

    def pull(self, holder: Peer, lease: Open, attachment: bytes | None) -> None:
        if holder.id not in self._holders:
            peer = self._peers[holder.id]
            ours, theirs = self._network.connect(self._process, peer._process)
            ours.on_message, ours.on_close = self._hear, partial(self._lose_holder, holder.id)
            theirs.on_message = partial(peer._serve, theirs)
            theirs.on_close = partial(peer._lose_reader, theirs)
            self._holders[holder.id] = ours
        self.pulls.open(holder.id, lease, self._clock.now)

    def give_up_on(self, holder: str) -> None:
        self.pulls.holder_lost(holder)

    def advance(self, *, stepped: bool = False) -> None:
        now, pulls = self._clock.now, self.pulls
        if self.leases:
            for reader, reply in self.leases.advance(now, stepped=stepped):
                reader.send(reply)
        if pulls or pulls.messages:
            pulls.advance(now)
            for holder, message in pulls.messages:
                if link := self._holders.get(holder):
                    link.send(message)
            for read in pulls.reads:
                seconds = (
                    self._rates.seconds_per_read
                    + len(read.local) * self._rates.seconds_per_peer_block
                )
                self._free_at = max(self._free_at, now) + seconds
                self._clock.at(self._free_at + self._network.lateness(), self._land, read, now)
            self.failures += [reason for _, reason in pulls.failures]
            pulls.messages, pulls.reads, pulls.failures = [], [], []

    def _land(self, read: Read, began: float) -> None:
        """What lands is what the holder has there now, however long ago the read was given up."""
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
        self.pulls.read_ended(read, None if seconds is None else self._checksums(read.local))
        self._on_change()

    def _checksums(self, blocks: list[int]) -> list[bytes]:
        return [b"%d" % hash(content) for content in self._runner.read(blocks)]

    def _hear(self, reply: Grant | Confirmed | Expired) -> None:
        self.pulls.receive(reply, self._clock.now)
        self._on_change()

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
        self._on_change()

    def _lose_holder(self, holder: str) -> None:
        del self._holders[holder]
        self.pulls.holder_lost(holder)
        self._on_change()

    def _lose_reader(self, reader: End) -> None:
        self.leases.close(reader)
        self._on_change()
