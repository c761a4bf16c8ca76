"""Splits each request's TTFT into phases, from the workers' events."""

from collections import defaultdict
from typing import NamedTuple

from bench.common.tracing import Arrival, Event, Step
from bench.fidelity.recording import Turn


class Phases(NamedTuple):
    """In seconds, which add up to the TTFT."""

    router: float  # from the client to the first worker, and back
    queue: float  # until its prompt's first step, with any pull of a prefix
    prefill: float  # until its first token is sampled, with any hand-over


class Trace:
    def __init__(self, events: list[Event]) -> None:
        self.steps = sorted((e for e in events if isinstance(e, Step)), key=lambda e: e.began)
        self._arrivals: defaultdict[str, list[float]] = defaultdict(list)
        self._prompt_steps: defaultdict[str, list[Step]] = defaultdict(list)
        for event in events:
            if isinstance(event, Arrival):
                self._arrivals[event.request].append(event.time)
        for step in self.steps:
            for chunk in step.chunks:
                self._prompt_steps[chunk.request].append(step)

    def phases(self, turn: Turn) -> Phases:
        arrived, steps = min(self._arrivals[turn.request]), self._prompt_steps[turn.request]
        # A request that is preempted has more such steps after its first token.
        began, sampled = steps[0].began, max(s.ended for s in steps if s.began < turn.first)
        return Phases(arrived - turn.sent + turn.first - sampled, began - arrived, sampled - began)

    def steps_of(self, turns: list[Turn]) -> list[Step]:
        own = {turn.request for turn in turns}
        return [s for s in self.steps if own & {*s.decodes, *(c.request for c in s.chunks)}]
