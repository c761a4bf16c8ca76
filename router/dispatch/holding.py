"""Holds back new requests for which no worker is ready yet. Pure.

A request that is sent to a worker takes KV blocks there, and is bound to that worker. So workers
get only enough to keep them busy, and the rest wait here, where they take nothing and can go to
whichever worker is free first. Those that will miss their target anyway go last.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from baton.deadlines import OVERDUE_SHARE, Deadline
from router.dispatch.request_state import ModelRouting, RequestState
from router.placement.cost import Estimate
from router.placement.roles import Backlog
from router.placement.view import in_role

_TRIES = 2  # that may fail in one tick, in each order
_PASSES = round(1 / OVERDUE_SHARE) - 1  # the requests that may start before an overdue one does
_CROWDED_WAIT = 0.5  # of its longest wait, for which a late request leaves room for new streams
_RECENT = 0.8  # the oldest held request's wait, as a share of a new one's


@dataclass
class _Held:
    deadline: Deadline  # on the router's clock
    seconds: float  # that serving it adds to the wait of those behind it
    work: float  # its prompt's compute time
    retry_at: float = 0.0  # while it only waits for another request to compute its prefix


class Holding:
    """Accounts with workers of their own have a queue of their own."""

    def __init__(self) -> None:
        self.queues: dict[tuple[ModelRouting, frozenset[str]], HeldQueue] = {}

    def of(self, state: RequestState) -> "HeldQueue":
        if (key := (state.routing, state.groups)) not in self.queues:
            self.queues[key] = HeldQueue(state.routing)
        return self.queues[key]

    def backlog(self, routing: ModelRouting, group: str, now: float = -math.inf) -> Backlog:
        """Of the requests that the group's workers may serve, and that are not overdue by `now`."""
        prompts, seconds, streams = 0, 0.0, 0
        for (own, groups), queue in self.queues.items():
            held = queue.backlog(now) if own is routing else Backlog()
            if groups & {group, in_role(group, "prefill")}:
                prompts, seconds = prompts + held.prompts, seconds + held.prompt_seconds
            if groups & {group, in_role(group, "decode")}:
                streams += held.streams
        return Backlog(prompts, seconds, streams)


class HeldQueue:
    """The held requests that the same workers may serve."""

    def __init__(self, routing: ModelRouting) -> None:
        self._routing = routing
        self._held: dict[RequestState, _Held] = {}  # in order of arrival
        self._open = Counter[str]()  # each account's interactive requests, held or not
        self._passed = 0  # the requests that have passed held ones since an overdue one left
        self._arrivals = -math.inf, -math.inf  # the last two, as one may be a late request's own
        self._awaits_streams = False  # the last one that was held needs a stream to end

    def __contains__(self, state: RequestState) -> bool:
        return state in self._held

    def __len__(self) -> int:
        return len(self._held)

    def opened(self, state: RequestState) -> None:
        self._open[state.account] += not state.is_background
        if not state.is_background:
            self._arrivals = self._arrivals[1], state.arrived

    def closed(self, state: RequestState) -> None:
        self._open[state.account] -= not state.is_background
        if not self._open[state.account]:
            del self._open[state.account]

    def remove(self, state: RequestState) -> None:
        self._held.pop(state, None)

    def is_full(self, state: RequestState, decode_workers: int) -> bool:
        """Held requests count towards the workers' `max_queued`, of which accounts have shares."""
        limit, total = decode_workers * self._routing.max_waiting, self._open.total()
        is_over_share = self._open[state.account] * len(self._open) > limit
        return total > limit and (is_over_share or total > 2 * limit)

    def backlog(self, now: float) -> Backlog:
        """Leaves out the requests that only wait for another's prefix."""
        held = self._held.values()
        work = [own.work for own in held if not own.retry_at and now < own.deadline.overdue]
        if self._awaits_streams:
            return Backlog(streams=len(work))
        return Backlog(prompts=len(work), prompt_seconds=sum(work))

    def wait(self, now: float) -> float:
        """How long a late request would be held, if it were to join the others now.

        Requests that are on time keep passing, so the oldest one's wait may show that it is longer.
        """
        waited = now - oldest.arrived if (oldest := self._oldest_late(now)) else 0
        return max(sum(held.seconds for held in self._held.values()), waited / _RECENT)

    def admit(self, state: RequestState, plans: list[Estimate], now: float) -> bool:
        """Returns whether the first plan may be carried out now. If not, holds the request."""
        best, held = plans[0], self._held.get(state)
        if not (deadline := best.placement.deadline) or state.pin or not state.submit.may_queue:
            return True
        is_owed = bool(held and held.deadline.overdue <= now and self._passed >= _PASSES)
        is_behind = best.is_late and not held and self._oldest_late(now) is not None
        gives_way = self._gives_way(state, best, now)
        is_ready = best.excess <= (1 / OVERDUE_SHARE if is_owed else 1)
        if (is_ready and not (is_behind or gives_way)) or self._is_light(state):
            self._passed = 0 if is_owed or not self._held else self._passed + 1
            return True
        held = self._held[state] = held or _Held(deadline.shifted(now), _seconds(plans), best.work)
        if (prefix := best.placement.prefix.seconds) > self._routing.costs.targets.ttft:
            held.retry_at = now + min(prefix / 2, self._routing.costs.targets.ttft)
        else:
            held.retry_at, self._awaits_streams = 0, best.awaits_streams or gives_way
        return False

    def expired(self, now: float) -> list[RequestState]:
        """The requests that are late, and have been held for as long as they may wait."""
        late = (state for state, held in self._held.items() if now > held.deadline.limit)
        return [s for s in late if now - s.arrived > self._longest_wait(s)]

    def release(self, place: Callable[[RequestState], None], now: float) -> None:
        """Calls `place` for the next requests. Late ones go last, unless they are owed a turn."""
        deadlines = {s: held.deadline for s, held in self._held.items() if held.retry_at <= now}
        on_time = [state for state, deadline in deadlines.items() if deadline.limit > now]
        late = _in_turns([state for state, deadline in deadlines.items() if deadline.limit <= now])
        # A long prompt may have no worker, while a short turn with a later limit has.
        queues = [
            sorted(on_time, key=lambda state: deadlines[state].limit),
            sorted(on_time, key=lambda state: self._held[state].work),
        ]
        tried = set()
        owed = [s for s in late if deadlines[s].overdue <= now and self._passed >= _PASSES]
        for queue in (owed, *queues, late):
            failures = 0
            for state in queue:
                if state not in tried:
                    tried.add(state)
                    place(state)
                failures += state in self._held and self._held[state].retry_at <= now
                if failures == _TRIES or (queue is owed and self._passed < _PASSES):
                    break

    def _gives_way(self, state: RequestState, best: Estimate, now: float) -> bool:
        """A late request leaves the last room for streams to new ones, while those keep coming."""
        is_patient = now - state.arrived < _CROWDED_WAIT * self._longest_wait(state)
        expects_more = now - self._arrivals[0] < best.reply_seconds
        return best.is_late and best.is_crowded and is_patient and expects_more

    def _longest_wait(self, state: RequestState) -> float:
        return min(self._routing.costs.targets.deadline, state.timeout or math.inf)

    def _oldest_late(self, now: float) -> RequestState | None:
        return next((s for s, held in self._held.items() if held.deadline.limit <= now), None)

    def _is_light(self, state: RequestState) -> bool:
        """Workers let accounts take turns, so one with few requests need not wait for a flood."""
        return 2 * self._open[state.account] * len(self._open) < self._open.total()


def _seconds(plans: list[Estimate]) -> float:
    """The time in which the workers get through one more such request."""
    best = plans[0]
    seconds = best.work / best.prefill_workers
    if best.awaits_streams:
        decodes = {plan.placement.decode for plan in plans}
        streams = sum(worker.load.streams[0] for worker in decodes)
        seconds = max(seconds, best.reply_seconds / max(streams, 1))
    return seconds


def _in_turns(states: list[RequestState]) -> list[RequestState]:
    """Accounts take turns, and each one's requests keep their order."""
    counts, rounds = Counter[str](), {}
    for state in states:
        rounds[state] = counts[state.account] = counts[state.account] + 1
    return sorted(states, key=rounds.__getitem__)
