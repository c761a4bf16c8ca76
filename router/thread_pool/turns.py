"""Decides which jobs have a thread, and which one runs. Pure: it is told the time.

A job's cost is not known in advance, so each starts as a short one, and becomes long if it lasts.
An account has a few threads for each kind, so neither its short jobs nor another account's wait
for its long ones to end. Jobs share the GIL, so only one runs at a time, of the least served
account.
"""

import heapq
from dataclasses import dataclass, field
from typing import Generic, TypeVar

TICK = 0.005
_SHORT_SECONDS, _SHORT_BYTES = 0.02, 1 << 20
_BYTES_PER_SECOND = 4 << 20  # a smaller job passes a larger one that came this much earlier
ACCOUNTS = 8  # how many can use all of their threads at once

# A request that has just been preprocessed needs the event loop, and on CPUs a worker's cores, for
# its first token. Meanwhile an account that has used more than a burst gets a share of the time.
_FIRST_TOKEN_SECONDS, _BURST_SECONDS, _SHARE = 0.25, 0.1, 0.25
_MAX_DEBT = _BURST_SECONDS + _SHARE * _FIRST_TOKEN_SECONDS


@dataclass(eq=False)
class Job:
    account: str
    size: int
    is_long: bool = False
    is_paused: bool = False
    is_in_helper: bool = False
    may_run: bool = False
    used: float = 0  # seconds
    due: float = 0

    @property
    def is_overdue(self) -> bool:
        return not self.is_long and self.used > _SHORT_SECONDS

    @property
    def needs_turn(self) -> bool:
        """Cheap jobs are never handed about, and a helper process has a GIL of its own."""
        return self.used >= TICK and not self.is_in_helper

    def __lt__(self, other: "Job") -> bool:
        return self.due < other.due


_Job = TypeVar("_Job", bound=Job)


@dataclass
class _Account(Generic[_Job]):
    debt: float = 0  # the seconds that it has lately used beyond `_SHARE`
    waiting: tuple[list[_Job], list[_Job]] = field(default_factory=lambda: ([], []))  # short, long


class Turns(Generic[_Job]):
    def __init__(self, threads: int, *, has_spare_cores: bool = False) -> None:
        """An account may have `threads` jobs of each kind under way."""
        self._threads, self._has_spare_cores = threads, has_spare_cores
        self._accounts: dict[str, _Account[_Job]] = {}
        self._now = 0.0
        self._served_account, self.served_at = "", float("-inf")  # the last light user
        self.started: list[_Job] = []

    def advance(self, now: float) -> None:
        """Charges the jobs that are not paused. Call it before each change."""
        elapsed, self._now = now - self._now, now
        for job in self.started:
            if not job.is_paused:
                job.used += elapsed
                self._accounts[job.account].debt += elapsed
        busy = {job.account for job in self.started}
        for name, account in list(self._accounts.items()):
            account.debt = min(max(account.debt - _SHARE * elapsed, 0), _MAX_DEBT)
            if not (account.debt or name in busy or any(account.waiting)):
                del self._accounts[name]

    def add(self, job: _Job) -> None:
        job.is_long |= job.size > _SHORT_BYTES
        job.due = job.due or self._now + job.size / _BYTES_PER_SECOND
        heapq.heappush(self._accounts.setdefault(job.account, _Account()).waiting[job.is_long], job)

    def remove(self, job: _Job) -> None:
        account = self._accounts[job.account]
        if job not in self.started:
            account.waiting[job.is_long].remove(job)
            heapq.heapify(account.waiting[job.is_long])
            return
        self.started.remove(job)
        if account.debt < _BURST_SECONDS / 2:  # one that is held back stays near a whole burst
            self._served_account, self.served_at = job.account, self._now

    def lengthen(self, job: _Job) -> bool:
        """Makes a started job a long one, if there is room for another."""
        job.is_long = job.is_long or self._has_room(job.account, is_long=True)
        return job.is_long

    def plan(self, others_served_at: float = float("-inf")) -> list[_Job]:
        """Returns the jobs to start, and sets `may_run` on all that have started.

        `others_served_at` is the `served_at` of a pool that goes before this one.
        """
        starting = []
        for name, account in sorted(self._accounts.items(), key=lambda pair: pair[1].debt):
            for is_long, waiting in zip((False, True), account.waiting, strict=True):
                while waiting and self._has_room(name, is_long=is_long):
                    starting.append(heapq.heappop(waiting))
                    self.started.append(starting[-1])
        free = [job for job in self.started if not self._is_held_back(job, others_served_at)]
        wanting = (job for job in free if job.needs_turn)
        first = min(wanting, key=lambda j: (self._accounts[j.account].debt, j.used), default=None)
        for job in self.started:
            job.may_run = job is first or (not job.needs_turn and job in free)
        return starting

    def _has_room(self, account: str, *, is_long: bool) -> bool:
        accounts = [job.account for job in self.started if job.is_long == is_long]
        return accounts.count(account) < self._threads and len(accounts) < ACCOUNTS * self._threads

    def _is_held_back(self, job: _Job, others_served_at: float) -> bool:
        if self._has_spare_cores and not job.needs_turn:
            return False
        if job.account != self._served_account:
            others_served_at = max(others_served_at, self.served_at)
        is_contested = self._now < others_served_at + _FIRST_TOKEN_SECONDS
        return is_contested and self._accounts[job.account].debt > _BURST_SECONDS
