"""The timing of a request's phases, measured on the router's clock alone."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from baton.messages import Fetched, Notice, Prefilled, Refused, Started
from router.dispatch.counters import Counters

EndReason: TypeAlias = Literal["refused", "lost", "moved"]


@dataclass
class Transfer:
    reader: str
    ended: float
    notice: Fetched
    size: int  # in bytes


@dataclass
class AttemptTimes:
    id: str
    decode: str
    prefill: str | None
    placed: float
    starts: dict[str, tuple[float, Started]] = field(default_factory=dict)  # by worker
    transfers: list[Transfer] = field(default_factory=list)
    prefilled: float | None = None  # when the prefill worker finished
    first_token: float | None = None
    tokens: int = 0
    ended: float | None = None  # both None if the request ended in this attempt
    end_reason: EndReason | None = None

    def cached_by_tier(self, cached: int) -> dict[str, int]:
        """Splits the request's `cached` prompt tokens by where their KV was found."""
        own = (self.starts.get(worker or "") for worker in (self.decode, self.prefill))
        starts = [start for _, start in filter(None, own)]
        if not (start := max(starts, key=lambda each: each.cached_tokens, default=None)):
            return {"device": cached}
        local = min(start.cached_tokens, cached)
        loaded = min(start.loaded_tokens, local)
        found = {"device": local - loaded, "peer": cached - local}
        return found | {start.tier: loaded} if loaded else found


class Timeline:
    """Records when each phase of a request happened, for its trace and the latency metrics.

    Tokens and latencies go to `counters` at once, so long requests show up while they run.
    """

    def __init__(self, counters: Counters, arrived: float = 0, *, is_timed: bool = True) -> None:
        self._counters, self._arrived, self._is_timed = counters, arrived, is_timed
        self.attempts: list[AttemptTimes] = []
        self.ttft: float | None = None
        self._latest: dict[int, float] = {}  # the time of each choice's last token
        self._intervals, self._interval_seconds = 0, 0.0

    @property
    def time_per_token(self) -> float | None:
        return self._interval_seconds / self._intervals if self._intervals else None

    def start_attempt(self, name: str, decode: str, prefill: str | None, now: float) -> None:
        self.end_attempt("moved", now)
        self.attempts.append(AttemptTimes(name, decode, prefill, now))

    def end_attempt(self, reason: EndReason, now: float) -> None:
        if self.attempts and not (last := self.attempts[-1]).end_reason:
            last.end_reason, last.ended = reason, now

    def add_notice(self, worker: str, block_bytes: int, notice: Notice, now: float) -> None:
        if not self.attempts or (last := self.attempts[-1]).id != notice.request or last.end_reason:
            return
        if isinstance(notice, Started):
            last.starts[worker] = now, notice
        elif isinstance(notice, Fetched):
            last.transfers.append(Transfer(worker, now, notice, notice.blocks * block_bytes))
        elif isinstance(notice, Prefilled):
            last.prefilled = now
        elif isinstance(notice, Refused) and worker == last.decode:
            self.end_attempt("refused", now)

    def add_tokens(self, choice: int, count: int, now: float) -> None:
        attempt, previous = self.attempts[-1], self._latest.get(choice)
        self._latest[choice] = now
        self._counters.output_tokens += count
        attempt.tokens += count
        if attempt.first_token is None:
            attempt.first_token = now
        if self.ttft is None:
            self.ttft = now - self._arrived
            if self._is_timed:
                self._counters.histograms["ttft"].add(self.ttft)
        if previous is not None and self._is_timed:
            self._counters.inter_token.add(now - previous, count)
            self._intervals += count
            self._interval_seconds += now - previous
