"""Holds back new requests that would make others miss their targets. Pure.

A request that is sent to a worker takes KV blocks and a batch slot there. So under overload each
worker gets just enough late requests to fill the time that the others leave, and the rest wait
here, where they take nothing and can still go to whichever worker is free first.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from router.dispatch.request_state import ModelRouting, RequestState
from router.placement.cost import Estimate

_MIN_LATE_SECONDS = 0.5  # two ticks, so that no worker runs dry between them
_TRIES = 4  # that may fail in one tick, for requests that are on time, and for late ones
# Small requests could take all the room that ending streams leave. So after this many have passed,
# an overdue request goes first, and may start although it does not quite fit.
_PASSES = 3
_RECENT = 0.8  # the oldest held request's wait, as a share of a new one's


@dataclass
class _Held:
    limit: float  # when it misses its TTFT target
    overdue: float
    work: float  # its prompt's compute time
    seconds: float  # that serving it adds to the wait of those behind it


class Holding:
    """The held requests of one model."""

    def __init__(self, routing: ModelRouting) -> None:
        self._routing = routing
        self._held: dict[RequestState, _Held] = {}  # in order of arrival
        self._open = Counter[str]()  # each account's interactive requests, held or not
        self._passed = 0  # the requests that have passed held ones since an overdue one left

    def __contains__(self, state: RequestState) -> bool:
        return state in self._held

    def opened(self, state: RequestState) -> None:
        self._open[state.account] += not state.is_background

    def closed(self, state: RequestState) -> None:
        self._open[state.account] -= not state.is_background
        if not self._open[state.account]:
            del self._open[state.account]

    def compute_seconds(self, group: str) -> float:
        """Of the held prompts that the group's workers may serve."""
        return sum(held.work for state, held in self._held.items() if group in state.groups)

    def wait(self, now: float) -> float:
        """How long a request would be held, if it were to join the others now.

        Requests that are on time keep passing, so the oldest one's wait may show that it is longer.
        """
        if not self._held:
            return 0
        oldest = now - next(iter(self._held)).arrived
        return max(sum(held.seconds for held in self._held.values()), oldest / _RECENT)

    def admit(self, state: RequestState, plans: list[Estimate], now: float) -> list[Estimate]:
        """Returns the plans that may be carried out now. If there is none, holds the request."""
        targets, held = self._routing.costs.targets, self._held.get(state)
        if not plans[0].placement.deadline or state.pin or not state.submit.may_queue:
            return plans
        most = max(targets.ttft, _MIN_LATE_SECONDS)
        is_owed = bool(held and held.overdue <= now and self._passed >= _PASSES)
        is_behind = not held and self._has_late(state, now)
        allowed = [
            plan
            for plan in plans
            if (not plan.slows_streams or (is_owed and plan.streams_are_on_time))
            and (not plan.is_late or (plan.late_ahead <= most and not is_behind))
        ]
        if not allowed and (self._is_light(state) or now - state.arrived >= targets.deadline):
            allowed = plans
        if allowed:
            self._passed = 0 if is_owed or not self._held else self._passed + 1
        elif not held:
            self._held[state] = _held(state, plans, now)
        return allowed

    def is_full(self, decode_workers: int) -> bool:
        """Held requests count towards the workers' `max_queued`."""
        return self._open.total() > decode_workers * self._routing.max_waiting

    def remove(self, state: RequestState) -> None:
        self._held.pop(state, None)

    def release(self, place: Callable[[RequestState], None], now: float) -> None:
        """Calls `place` for the next requests: those that can still be on time, and then others."""
        limits = {state: held.limit for state, held in self._held.items()}
        on_time = sorted((s for s in limits if limits[s] > now), key=limits.__getitem__)
        late = _in_turns([state for state, limit in limits.items() if limit <= now])
        for queue in (late, on_time) if self._passed >= _PASSES else (on_time, late):
            failures = 0
            for state in queue:
                place(state)
                failures += state in self._held
                if failures == _TRIES:
                    break

    def _has_late(self, state: RequestState, now: float) -> bool:
        """Whether a held request that the same workers may serve is late already."""
        return any(h.limit <= now and s.groups == state.groups for s, h in self._held.items())

    def _is_light(self, state: RequestState) -> bool:
        """Workers let accounts take turns, so one with few requests need not wait for a flood."""
        return 2 * self._open[state.account] * len(self._open) < self._open.total()


def _held(state: RequestState, plans: list[Estimate], now: float) -> _Held:
    best, deadline = plans[0], plans[0].placement.deadline
    assert deadline
    seconds = best.work / best.prefill_workers
    if best.slows_streams or best.wait:  # it needs a stream to end
        running = sum(worker.load.running for worker in {plan.placement.decode for plan in plans})
        reply = state.routing.costs.traffic.output_tokens * best.inter_token
        seconds = max(seconds, reply / max(running, 1))
    return _Held(now + deadline.limit, now + deadline.overdue, best.work, seconds)


def _in_turns(states: list[RequestState]) -> list[RequestState]:
    """Accounts take turns, and each one's requests keep their order."""
    counts, rounds = Counter[str](), {}
    for state in states:
        rounds[state] = counts[state.account] = counts[state.account] + 1
    return sorted(states, key=rounds.__getitem__)
