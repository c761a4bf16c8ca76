"""Decides which request arrives when.

Except in a closed loop, arrivals do not depend on how the cluster does. Otherwise a policy could
lighten its own load by being slow, or put off a whole session by holding back one turn.
"""

import heapq
from collections.abc import Callable
from itertools import pairwise

from baton.specs import Targets
from bench.simulator.clock import Clock
from bench.simulator.jobs import Job, Workload
from bench.simulator.profiles import Profile


def schedule(
    workload: Workload, rate: float, profile: Profile, targets: Targets
) -> list[tuple[float, Job]]:
    """Gives each of the workload's starts to the turn that is due first, or to a new session.

    A turn is due once the replies that it waits for would have ended at the targets, and its pause
    has passed. So the rate is `rate` throughout, however long the sessions are.
    """
    unopened = iter(range(len(workload.sessions)))
    due: list[tuple[float, int, int]] = []  # a heap of times, sessions and places in them
    ends: dict[tuple[int, int], float] = {}
    scored = range(workload.lead_in, len(workload.starts) - workload.lead_out)
    arrivals: list[tuple[float, Job]] = []
    for start in workload.starts:
        now, place = start / rate, 0
        if (due and due[0][0] <= now) or (session := next(unopened, None)) is None:
            ready, session, place = heapq.heappop(due)
            now = max(now, ready)
        jobs = workload.sessions[session]
        job = jobs[place]
        arrivals.append((now, job if len(arrivals) in scored else job._replace(is_scored=False)))
        if len(jobs) == 1:
            continue
        known = jobs[min(job.after)].prompt_tokens if job.after else 0
        seconds = targets.ttft + profile.rates.prompt_seconds(known, job.prompt_tokens)
        ends[session, place] = now + seconds + job.output_tokens * (targets.inter_token or 0)
        for later, turn in enumerate(jobs):
            if place in turn.after and all((session, each) in ends for each in turn.after):
                ended = max(ends[session, each] for each in turn.after)
                heapq.heappush(due, (ended + turn.pause, session, later))
    return arrivals


class Arrivals:
    """Calls `on_arrival` for each job. The cluster must call `ended` for each, refused or not."""

    def __init__(
        self,
        workload: Workload,
        rate: float,
        profile: Profile,
        targets: Targets,
        clock: Clock,
        on_arrival: Callable[[Job], None],
    ) -> None:
        self._clock, self._on_arrival = clock, on_arrival
        self._next_turns: dict[int, Job] = {}  # by the `id` of the turn before
        if workload.is_closed_loop:
            sessions = zip(workload.starts, workload.sessions, strict=True)
            arrivals = [(start / rate, jobs[0]) for start, jobs in sessions]
            for jobs in workload.sessions:
                self._next_turns |= {id(job): following for job, following in pairwise(jobs)}
        else:
            arrivals = schedule(workload, rate, profile, targets)
        self.scored = self._open = sum(job.is_scored for _, job in arrivals) + len(self._next_turns)
        for time, job in arrivals:
            clock.after(time, on_arrival, job)

    @property
    def is_done(self) -> bool:
        """Whether every scored job has ended."""
        return not self._open

    def ended(self, job: Job) -> None:
        self._open -= job.is_scored
        if following := self._next_turns.get(id(job)):
            self._clock.after(following.pause, self._on_arrival, following)
