"""Times the steps of simulated workers.

A *run* is a series of steps that need no new plan: decodes that coast, perhaps beside the chunks of
one prompt. Each step takes a little longer than the last, so a run's time has a closed form. When
work arrives, the run is cut at the end of the step in progress.
"""

import math
from dataclasses import dataclass
from typing import Protocol

from bench.simulator.network import Process
from bench.simulator.profiles import Profile
from engine.scheduler.batch import Plan
from engine.scheduler.calibration import Work


class Member(Protocol):
    process: Process

    def begin(self) -> tuple[Plan, float]:
        """Plans a run. Returns its first step, and the most steps: infinite if it has no work."""

    def work_of(self, step: int) -> Work: ...

    def ballot(self, plan: Plan) -> list[int]: ...

    def record_vote(self, plan: Plan, largest: list[int]) -> None: ...

    def catch_up(self, ended: int, begun: int) -> None:
        """Takes how many of the run's steps have ended, and how many have begun."""

    def end(self, steps: int, first_seconds: float) -> float:
        """Commits the run. Returns how long to pause."""


@dataclass(slots=True)
class _Run:
    """Its seconds are those without contention, each of which takes `slowdown` real ones."""

    steps: int
    first: float
    growth: float  # from each step to the next
    began: float
    since: float  # when `slowdown` last changed
    done: float = 0.0  # by then
    slowdown: float = 1.0

    @property
    def seconds(self) -> float:
        return self.steps * (self.first + self.growth * (self.steps - 1) / 2)

    def done_by(self, now: float) -> float:
        return self.done + (now - self.since) / self.slowdown

    def steps_ended(self, now: float) -> int:
        done, linear = self.done_by(now), self.first - self.growth / 2
        steps = 2 * done / (linear + math.sqrt(linear * linear + 2 * self.growth * done))
        return min(int(steps), self.steps - 1)


class Replica:
    """Workers that step together. Without `dp` there is only one."""

    def __init__(self, profile: Profile, process: Process, neighbours: list["Replica"]) -> None:
        """`neighbours` are all the replicas whose steps slow each other."""
        self._profile, self._process, self._clock = profile, process, process.clock
        self.name, self.members = process.name, list[Member]()
        self._neighbours = neighbours if profile.contention else []
        self._neighbours.append(self)
        self._run: _Run | None = None
        self._running: list[Member] = []
        self._timer, self._is_paused = 0, False

    @property
    def is_stepping(self) -> bool:
        return self._run is not None or self._is_paused

    def cut(self) -> None:
        """Ends the run with the step in progress."""
        if (run := self._run) and run.steps > 1:
            ended = run.steps_ended(self._clock.now)
            for member in self._running:
                member.catch_up(ended, ended + 1)
            if run.steps > ended + 1:
                run.steps = ended + 1
                self._set_timer(run)

    def begin(self) -> None:
        self._is_paused, profile = False, self._profile
        self._running = members = [each for each in self.members if not each.process.is_dead]
        begun = [member.begin() for member in members]
        if profile.dp > 1:
            ballots = (m.ballot(plan) for m, (plan, _) in zip(members, begun, strict=True))
            largest = [max(amounts) for amounts in zip(*ballots, strict=True)]
            for member, (plan, _) in zip(members, begun, strict=True):
                member.record_vote(plan, largest)
        if (steps := min((most for _, most in begun), default=math.inf)) < math.inf:
            first = second = profile.step_seconds(begun[0][0].work)
            if steps > 1:
                works = [member.work_of(1) for member in members]
                work = Work(*map(max, *works)) if len(works) > 1 else works[0]
                second = profile.step_seconds(work)
            now, growth = self._clock.now, max(second - first, 0)
            self._run = _Run(int(steps), first + profile.step_overhead, growth, now, now)
            self._set_timer(self._run)
        self._contend()

    def _set_timer(self, run: _Run) -> None:
        self._timer += 1
        left = (run.seconds - run.done_by(self._clock.now)) * run.slowdown
        self._process.after(left, self._end, run, self._timer)

    def _end(self, run: _Run, timer: int) -> None:
        if timer != self._timer:
            return
        slowdown = (self._clock.now - run.began) / run.seconds if self._profile.contention else 1
        seconds = (run.first - self._profile.step_overhead) * slowdown
        alive = [member for member in self._running if not member.process.is_dead]
        pause = max([member.end(run.steps, seconds) for member in alive], default=0)
        self._run = None
        if pause:
            self._is_paused = True
            self._process.after(pause, self.begin)
            self._contend()
        else:
            self.begin()

    def _contend(self) -> None:
        if len(self._neighbours) == 1:
            return
        busy = [(r, r._run) for r in self._neighbours if r._run and not r._process.is_dead]
        now, slowdown = self._clock.now, 1 + self._profile.contention * (len(busy) - 1)
        for replica, run in busy:
            if run.slowdown != slowdown:
                run.done, run.since, run.slowdown = run.done_by(now), now, slowdown
                replica._set_timer(run)
