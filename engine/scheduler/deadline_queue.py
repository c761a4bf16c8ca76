"""Orders a worker's prompts by their deadlines. Pure.

Prompts that can meet their TTFT target go first, earliest deadline first. Those that will miss it
anyway get the time that is left, and a fixed share once they are overdue, so that none starves.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from baton.blocks import BLOCK_TOKENS
from baton.deadlines import OVERDUE_SHARE, Deadline, PromptQueue, QueuedPrompt, on_time
from baton.pauses import LEAST_SPARE
from baton.rates import pairs
from engine.scheduler.background import Shares
from engine.scheduler.fairness import FairQueue
from engine.scheduler.sequence import BaseSequence, Sequence, State
from engine.scheduler.step_limit import StepLimit

S = TypeVar("S", bound=BaseSequence)

_SCHEDULED = 64  # of the waiting prompts. The rest keep their order, so a long queue costs little
_FETCHED, _STREAMING, _OWED, _ON_TIME, _LATE, _BACKGROUND = range(6)
_BANDS = 0, 1, 1, 1, 2, 3  # for each of those. Accounts take turns within a band


@dataclass(slots=True)
class Entry:
    """A request that has no token yet."""

    first: Sequence  # its first choice, which computes the prompt
    deadline: Deadline  # on the worker's clock
    is_late: bool = False
    is_overdue: bool = False
    place: float = math.inf  # among the prompts that are on time
    seconds: float = 0.0  # of compute that no step has begun
    added: float = 0.0  # by its stream to each step, while it waits for others to end


class DeadlineQueue:
    def __init__(
        self,
        limit: StepLimit,
        fair_queue: FairQueue,
        tokens: tuple[int, int],
        now: Callable[[], float],
    ) -> None:
        """`tokens` has the most prompt tokens in a step without decodes, and in one with them."""
        self._limit, self._fair_queue, self._tokens, self.now = limit, fair_queue, tokens, now
        self.entries: dict[str, Entry] = {}
        # The seconds of the latest step's decodes, and those that it could spare for prompts.
        self.decodes, self.spare = 0.0, math.inf
        self.prompt_seconds = 0.0  # the sum over all steps
        self._busy_from = self._busy_until = self._busy_compute = 0.0
        self._debt = 0.0  # the seconds of compute that overdue prompts are owed

    def add(self, first: Sequence) -> None:
        if deadline := first.submit.deadline:
            self.entries[first.submit.request] = Entry(first, deadline.shifted(self.now()))

    def update(self) -> PromptQueue | None:
        """Decides which prompts are late, and the order of the others."""
        if not self.entries:
            return None
        now, rates, queue = self.now(), self._limit.calibration.rates, PromptQueue()
        self.entries = {name: e for name, e in self.entries.items() if _awaits_token(e.first)}
        admitted, waiting = list[Entry](), list[Entry]()
        for entry in self.entries.values():
            sequence, deadline = entry.first, entry.deadline
            start, end = sequence.num_computed_tokens, len(sequence.tokens)
            if sequence.state is not State.RUNNING:
                start, entry.added = min(sequence.submit.found_blocks * BLOCK_TOKENS, end), 0
            entry.is_late, entry.is_overdue = deadline.limit < now, deadline.overdue <= now
            if end - start <= BLOCK_TOKENS:  # what a transfer leaves, which delays no other prompt
                entry.seconds, entry.place = 0, -1
                continue
            entry.seconds, entry.place = (
                rates.work_seconds(end - start, pairs(start, end)),
                math.inf,
            )
            if not (entry.is_late or entry.added):
                (waiting if sequence.state is State.WAITING else admitted).append(entry)
        waiting.sort(key=lambda entry: entry.deadline.due)
        self._schedule(admitted + waiting[:_SCHEDULED], queue, now)
        self._sum_others(queue)
        return queue if self.entries else None

    def order(self, sequences: list[S], admitted: Iterable[S] = ()) -> list[S]:
        """Accounts take turns as `FairQueue.order` has it, but late prompts go behind the rest."""
        if not self.entries or len(sequences) < 2:
            return self._fair_queue.order(sequences, admitted)
        ranks = {sequence: self._rank(sequence) for sequence in sequences}
        in_turns = self._fair_queue.order(sorted(sequences, key=ranks.__getitem__), admitted)
        return sorted(in_turns, key=lambda sequence: _BANDS[ranks[sequence][0]])

    def cut(self, shares: Shares) -> Shares:
        """A prompt is done only when its step is, so later ones get half of its spare time."""
        if len(self.entries) < 2:
            return shares
        rates, kept = self._limit.calibration.rates, []
        end, latest = self.now() + self.step_seconds, math.inf
        for sequence, share in shares:
            if share > 1 and (entry := self.entries.get(sequence.submit.request)):
                start = sequence.num_computed_tokens
                if latest < math.inf:
                    share = rates.tokens_within(start, share, latest - end, latest - end)
                end += rates.prompt_seconds(start, start + share)
                if share == sequence.num_pending and not entry.is_late:
                    latest = min(latest, (end + entry.deadline.limit) / 2)
            kept += [(sequence, share)] if share else []
        return kept

    def record(self, shares: Shares) -> float:
        """Takes the interactive part of a step that is about to run. Returns its prompts' time."""
        rates, compute = self._limit.calibration.rates, 0.0
        for sequence, share in shares:
            if share > 1:
                start = sequence.num_computed_tokens
                compute += (own := rates.prompt_seconds(start, start + share))
                self.charge(self.entries.get(sequence.submit.request), own)
        if compute:
            # Without decodes, the step's fixed cost is the prompts' too.
            self.prompt_seconds += compute + (0 if self.decodes else self.step_seconds)
            self._busy_from, self._busy_compute = self.now(), compute
            self._busy_until = self._busy_from + compute + self.step_seconds
        return compute

    def is_owed(self, entry: Entry) -> bool:
        return entry.is_overdue and self._debt > 0

    def charge(self, entry: Entry | None, seconds: float) -> None:
        """Overdue prompts pay only for the turns that they were owed, and cannot save turns up."""
        if entry and self.is_owed(entry):
            self._debt -= seconds
        elif self._debt <= 0 and not (entry and entry.is_overdue):
            self._debt += seconds * OVERDUE_SHARE / (1 - OVERDUE_SHARE)

    @property
    def step_seconds(self) -> float:
        """Of a step without its prompts."""
        return self.decodes or self._limit.calibration.rates.seconds_per_step

    def _schedule(self, entries: list[Entry], queue: PromptQueue, now: float) -> None:
        if start := max(self._busy_until - now, 0):
            queue.elapsed = self._busy_compute * (1 - start / (self._busy_until - self._busy_from))
        if not entries:
            return
        prompts = [_queued(entry, now) for entry in entries]
        for entry in entries:
            entry.is_late = True
        for place, index in enumerate(on_time(prompts, start, self._stretch(entries))):
            entries[index].is_late, entries[index].place = False, place
            queue.on_time.append(prompts[index])

    def _sum_others(self, queue: PromptQueue) -> None:
        for entry in self.entries.values():
            if entry.added:
                (queue.late_ready if entry.is_late else queue.ready).append(entry.added)
            elif entry.is_late:
                queue.late_seconds += entry.seconds
                queue.longest_late = max(queue.longest_late, entry.seconds)
                queue.late_waiting += entry.first.state is State.WAITING

    def _rank(self, sequence: BaseSequence) -> tuple[int, float, float]:
        if not (entry := self.entries.get(sequence.submit.request)):
            return _BACKGROUND if sequence.is_background else _STREAMING, 0, 0
        if sequence.state is State.WAITING and sequence.epoch and not sequence.has_started:
            return _FETCHED, 0, 0  # its KV has just come, and another could evict it
        if not entry.is_late:
            return _ON_TIME, entry.place, entry.deadline.due
        return _OWED if self.is_owed(entry) else _LATE, 0, entry.deadline.overdue

    def _stretch(self, entries: list[Entry]) -> float:
        """Each chunk of a prompt also waits for its step's fixed cost, and for any decodes."""
        context = len(max(entries, key=lambda entry: entry.seconds).first.tokens)
        per_token, decodes = self._limit.calibration.rates.work_seconds(1, context), self.decodes
        chunk = self._tokens[bool(decodes)] * per_token
        if decodes:
            chunk = min(chunk, self._limit.room(decodes), max(self.spare, LEAST_SPARE * decodes))
        return 1 + self.step_seconds / chunk if chunk else 1


def _awaits_token(sequence: Sequence) -> bool:
    return sequence.state is not State.FINISHED and not sequence.num_generated


def _queued(entry: Entry, now: float) -> QueuedPrompt:
    due, limit = entry.deadline.due - now, entry.deadline.limit - now
    return QueuedPrompt(entry.seconds, due, limit, owner=entry.first.tenant[0])
