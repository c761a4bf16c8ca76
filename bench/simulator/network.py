"""Simulated processes, which can freeze and die, and the links between them, which can be cut."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bench.simulator.clock import Clock

_KEEPALIVE_SECONDS = 20  # after which each end closes a silent link


class Process:
    def __init__(self, name: str, clock: Clock) -> None:
        self.name, self.clock = name, clock
        self.is_dead = False
        self.thaws = 0.0  # it is frozen until this time
        self.ends: dict[End, None] = {}  # of its open links
        self._backlog: list[tuple[Callable[..., None], tuple]] = []

    def after(self, seconds: float, action: Callable[..., None], *arguments: Any) -> None:
        self.clock.after(seconds, self.run, action, arguments)

    def run(self, action: Callable[..., None], arguments: tuple) -> None:
        if self.is_dead:
            return
        if self.clock.now < self.thaws or self._backlog:
            if not self._backlog:
                self.clock.at(self.thaws, self._thaw)
            self._backlog.append((action, arguments))
        else:
            action(*arguments)

    def kill(self) -> None:
        self.is_dead = True
        for end in list(self.ends):
            end.close()

    def _thaw(self) -> None:
        backlog, self._backlog = self._backlog, []
        for action, arguments in backlog:
            self.run(action, arguments)


@dataclass(eq=False)
class End:
    """One end of a link. Its owner sets the two handlers before any time passes."""

    network: "Network"
    process: Process
    peer: "End" = field(init=False)
    on_message: Callable[[Any], None] = field(init=False)
    on_close: Callable[[], None] = field(init=False)
    _arrival: float = 0.0  # of the last message sent, which later ones may not overtake

    def send(self, message: object) -> None:
        if self in self.process.ends:
            self._transmit(self.peer._deliver, message)

    def close(self) -> None:
        if self in self.process.ends:
            del self.process.ends[self]
            self._transmit(self.peer.close)
            self.process.run(self.on_close, ())

    def _deliver(self, message: object) -> None:
        if self in self.process.ends:
            self.on_message(message)

    def _transmit(self, action: Callable[..., None], *arguments: Any) -> None:
        network, target = self.network, self.peer.process
        self._arrival = max(self._arrival, network.open_at(self.process, target) + network.delay)
        network.clock.at(self._arrival, target.run, action, arguments)


@dataclass
class Network:
    clock: Clock
    delay: float  # of a message
    draw: random.Random = field(default_factory=lambda: random.Random(0))
    late_share: float = 0.0  # of reads, which take up to `late_seconds` more
    late_seconds: float = 0.0
    corrupt_share: float = 0.0
    _heals: dict[frozenset[Process], float] = field(default_factory=dict)

    def connect(self, caller: Process, callee: Process) -> tuple[End, End]:
        ours, theirs = End(self, caller), End(self, callee)
        ours.peer, theirs.peer = theirs, ours
        caller.ends[ours] = callee.ends[theirs] = None
        if callee.is_dead:
            theirs.on_close = lambda: None
            theirs.close()
        return ours, theirs

    def open_at(self, one: Process, other: Process) -> float:
        """Returns when a message can next pass between the two processes."""
        if not self._heals:
            return self.clock.now
        return max(self.clock.now, self._heals.get(frozenset((one, other)), 0))

    def freeze(self, process: Process, seconds: float) -> None:
        process.thaws = max(process.thaws, self.clock.now + seconds)
        self._time_out(list(process.ends), seconds)

    def partition(self, one: Process, other: Process, seconds: float) -> None:
        """As over TCP, what is sent meanwhile arrives afterwards, unless the link has timed out."""
        heals = max(self.open_at(one, other), self.clock.now + seconds)
        self._heals[frozenset((one, other))] = heals
        self._time_out([end for end in one.ends if end.peer.process is other], seconds)

    def lateness(self) -> float:
        is_late = self.draw.random() < self.late_share
        return self.draw.uniform(0, self.late_seconds) if is_late else 0

    def corrupts(self) -> bool:
        return self.draw.random() < self.corrupt_share

    def _time_out(self, ends: list[End], seconds: float) -> None:
        for end in ends if seconds > _KEEPALIVE_SECONDS else ():
            end.process.after(_KEEPALIVE_SECONDS, end.close)
            end.peer.process.after(_KEEPALIVE_SECONDS, end.peer.close)
