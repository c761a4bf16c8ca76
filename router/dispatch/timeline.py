"""When each part of a request happened, by its router's clock alone. Pure."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from baton.messages import Fetched, Notice, Prefilled, Refused, Started
from router.dispatch.counters import Counters

Departure: TypeAlias = Literal["refused", "lost", "moved"]


@dataclass
class Transfer:
    reader: str
    ended: float
    notice: Fetched
    size: int  # in bytes


@dataclass
class Leg:
    """One attempt."""

    name: str
    decode: str
    prefill: str | None
    placed: float
    starts: dict[str, tuple[float, Started]] = field(default_factory=dict)  # by worker
    transfers: list[Transfer] = field(default_factory=list)
    filled: float | None = None  # when the prefill worker was done
    first_token: float | None = None
    tokens: int = 0
    left: float | None = None
    departure: Departure | None = None  # why, unless the request ended here

    def cached_by_tier(self, cached: int) -> dict[str, int]:
        """Where the `cached` tokens that nobody computed were found."""
        own = (self.starts.get(worker or "") for worker in (self.decode, self.prefill))
        starts = [start for _, start in filter(None, own)]
        if not (start := max(starts, key=lambda each: each.cached_tokens, default=None)):
            return {"device": cached}
        held = min(start.cached_tokens, cached)
        loaded = min(start.loaded_tokens, held)
        found = {"device": held - loaded, "peer": cached - held}
        return found | {start.tier: loaded} if loaded else found


class Timeline:
    """Tokens and latencies go to `tally` as they happen, so that long streams show in it."""

    def __init__(self, tally: Counters, arrived: float = 0, *, is_timed: bool = True) -> None:
        self.tally, self._arrived, self._is_timed = tally, arrived, is_timed
        self.legs: list[Leg] = []
        self.ttft: float | None = None
        self._latest: dict[int, float] = {}  # each choice's last token
        self._gaps, self._gap_seconds = 0, 0.0

    @property
    def time_per_token(self) -> float | None:
        return self._gap_seconds / self._gaps if self._gaps else None

    def begin(self, name: str, decode: str, prefill: str | None, now: float) -> None:
        self.leave("moved", now)
        self.legs.append(Leg(name, decode, prefill, now))

    def leave(self, departure: Departure, now: float) -> None:
        if self.legs and not (leg := self.legs[-1]).departure:
            leg.departure, leg.left = departure, now

    def hear(self, worker: str, block_bytes: int, notice: Notice, now: float) -> None:
        if not self.legs or (leg := self.legs[-1]).name != notice.request or leg.departure:
            return
        if isinstance(notice, Started):
            leg.starts[worker] = now, notice
        elif isinstance(notice, Fetched):
            leg.transfers.append(Transfer(worker, now, notice, notice.blocks * block_bytes))
        elif isinstance(notice, Prefilled):
            leg.filled = now
        elif isinstance(notice, Refused) and worker == leg.decode:
            self.leave("refused", now)

    def generated(self, choice: int, count: int, now: float) -> None:
        leg, last = self.legs[-1], self._latest.get(choice)
        self._latest[choice] = now
        self.tally.output_tokens += count
        leg.tokens += count
        if leg.first_token is None:
            self._first_of(leg, now)
        if last is not None and self._is_timed:
            self.tally.inter_token.add(now - last, count)
            self._gaps += count
            self._gap_seconds += now - last

    def _first_of(self, leg: Leg, now: float) -> None:
        leg.first_token = now
        if self.ttft is None:
            self.ttft = now - self._arrived
            if self._is_timed:
                self.tally.histograms["ttft"].add(self.ttft)
