"""Orders a worker's prompts by their deadlines. Pure.

Prompts that can meet their TTFT target go first, earliest deadline first. Those that will miss it
anyway get the time that is left, and a fixed share once they are overdue, so that none starves.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeVar

from baton.blocks import BLOCK_TOKENS
from baton.deadlines import Deadline, PromptQueue, QueuedPrompt, on_time
from baton.rates import pairs
from engine.scheduler.background import Shares
from engine.scheduler.fairness import FairQueue
from engine.scheduler.sequence import BaseSequence, Sequence, State
from engine.scheduler.step_limit import MIN_TOKENS, StepLimit

S = TypeVar("S", bound=BaseSequence)

_OVERDUE_SHARE = 0.25  # of the time spent on prompts, while any is overdue
_SCHEDULED = 64  # of the waiting prompts. The rest keep their order, so a long queue costs little
_FIRST, _OWED, _ON_TIME, _LATE, _BACKGROUND = range(5)


@dataclass(slots=True)
class _Entry:
    """A request that has no token yet."""

    first: Sequence  # its first choice, which computes the prompt
    deadline: Deadline  # on the worker's clock
    is_late: bool = False
    place: float = math.inf  # among the prompts that are on time
    seconds: float = 0.0


class DeadlineQueue:
    def __init__(
        self,
        limit: StepLimit,
        fair_queue: FairQueue,
        tokens: tuple[int, int],
        now: Callable[[], float],
    ) -> None:
        """`tokens` has the most prompt tokens in a step without decodes, and in one with them."""
        self._limit, self._fair_queue, self._tokens, self._now = limit, fair_queue, tokens, now
        self._entries: dict[str, _Entry] = {}
        self._busy_from = self._busy_until = self._busy_compute = 0.0
        self._debt = 0.0  # the seconds of compute that overdue prompts are owed
        self._updated_at = 0.0
        self.prompt_seconds = 0.0  # the sum over all steps

    def add(self, first: Sequence) -> None:
        if deadline := first.submit.deadline:
            self._entries[first.submit.request] = _Entry(first, deadline.shifted(self._now()))

    def update(self) -> PromptQueue | None:
        """Decides which prompts are late, and the order of the others."""
        self._entries = {name: e for name, e in self._entries.items() if _awaits_token(e.first)}
        if not self._entries:
            self._debt = 0
            return None
        self._updated_at = now = self._now()
        rates, queue = self._limit.calibration.rates, PromptQueue()
        admitted, waiting = list[_Entry](), list[_Entry]()
        for entry in self._entries.values():
            sequence = entry.first
            start, end = sequence.num_computed_tokens, len(sequence.tokens)
            if sequence.state is not State.RUNNING:
                start = min(sequence.submit.found_blocks * BLOCK_TOKENS, end)
            entry.seconds = rates.work_seconds(end - start, pairs(start, end))
            entry.is_late, entry.place = entry.deadline.limit < now, math.inf
            if end - start <= BLOCK_TOKENS:  # what a transfer leaves, which delays no other prompt
                entry.place = -1
            elif not entry.is_late:
                (waiting if sequence.state is State.WAITING else admitted).append(entry)
        self._schedule(list(chain(admitted, islice(sorted(waiting, key=_due), _SCHEDULED))), queue)
        for entry in self._entries.values():
            if entry.is_late:
                queue.late_seconds += entry.seconds
                queue.late_waiting += entry.first.state is State.WAITING
        return queue

    def order(self, sequences: list[S], admitted: Iterable[S] = ()) -> list[S]:
        """Within each class, accounts take turns as `FairQueue.order` has it."""
        if not self._entries:
            return self._fair_queue.order(sequences, admitted)
        ranks = {sequence: self._rank(sequence) for sequence in sequences}
        in_turns = self._fair_queue.order(sorted(sequences, key=ranks.__getitem__), admitted)
        return sorted(in_turns, key=lambda sequence: ranks[sequence][0])

    def can_wait(self, sequence: BaseSequence) -> bool:
        """Whether its prompt may make do with the time that streams can spare."""
        entry = self._entries.get(sequence.submit.request)
        return bool(entry and entry.deadline.overdue > self._updated_at)

    def cut(self, shares: Shares) -> Shares:
        """A prompt is done only when its step is, so later ones get half of its spare time."""
        if len(self._entries) < 2:
            return shares
        rates, kept = self._limit.calibration.rates, []
        end, latest = self._updated_at + self._step_seconds, math.inf
        for sequence, share in shares:
            start, entry = sequence.num_computed_tokens, self._entries.get(sequence.submit.request)
            if entry and share > 1:
                if latest < math.inf:
                    share = rates.tokens_within(start, share, latest - end, latest - end)
                end += rates.prompt_seconds(start, start + share)
                if share == sequence.num_pending and not entry.is_late:
                    latest = min(latest, (end + entry.deadline.limit) / 2)
            kept += [(sequence, share)] if share else []
        return kept

    def record(self, shares: Shares) -> None:
        """Takes the interactive part of a step that is about to run."""
        rates, compute, owed = self._limit.calibration.rates, 0.0, self._debt > 0
        for sequence, share in shares:
            if share > 1:
                start = sequence.num_computed_tokens
                compute += (own := rates.work_seconds(share, pairs(start, start + share)))
                entry = self._entries.get(sequence.submit.request)
                if entry and self._is_overdue(entry):
                    self._debt -= own if owed else 0
                elif not owed:
                    self._debt += own * _OVERDUE_SHARE / (1 - _OVERDUE_SHARE)
        if not any(map(self._is_overdue, self._entries.values())):
            self._debt = 0
        if compute:
            # Without decodes, the step's fixed cost is the prompts' too.
            self.prompt_seconds += compute + (0 if self._limit.last_room[0] else self._step_seconds)
            self._busy_from, self._busy_compute = self._now(), compute
            self._busy_until = self._busy_from + compute + self._step_seconds

    @property
    def _step_seconds(self) -> float:
        """Of a step without its prompts."""
        return self._limit.last_room[0] or self._limit.calibration.rates.seconds_per_step

    def _schedule(self, entries: list[_Entry], queue: PromptQueue) -> None:
        prompts = [_queued(entry, self._updated_at) for entry in entries]
        if start := max(self._busy_until - self._updated_at, 0):
            queue.elapsed = self._busy_compute * (1 - start / (self._busy_until - self._busy_from))
        for entry in entries:
            entry.is_late = True
        for place, index in enumerate(
            on_time(prompts, start, self._stretch(entries)) if entries else ()
        ):
            entries[index].is_late, entries[index].place = False, place
            queue.on_time.append(prompts[index])

    def _is_overdue(self, entry: _Entry) -> bool:
        return entry.deadline.overdue <= self._updated_at

    def _rank(self, sequence: BaseSequence) -> tuple[int, float, float]:
        if not (entry := self._entries.get(sequence.submit.request)):
            return _BACKGROUND if sequence.is_background else _FIRST, 0, 0
        if not entry.is_late:
            return _ON_TIME, entry.place, entry.deadline.due
        is_owed = self._debt > 0 and self._is_overdue(entry)
        return _OWED if is_owed else _LATE, 0, entry.deadline.overdue

    def _stretch(self, entries: list[_Entry]) -> float:
        """Each chunk of a prompt also waits for its step's fixed cost, and for any decodes."""
        rates, room = self._limit.calibration.rates, self._limit.last_room[1]
        context = len(max(entries, key=lambda entry: entry.seconds).first.tokens)
        per_token = rates.work_seconds(1, context)
        chunk = min(self._tokens[room < math.inf] * per_token, room)
        return 1 + self._step_seconds / max(chunk, MIN_TOKENS * per_token) if per_token else 1


def _awaits_token(sequence: Sequence) -> bool:
    return sequence.state is not State.FINISHED and not sequence.num_generated


def _due(entry: _Entry) -> float:
    return entry.deadline.due


def _queued(entry: _Entry, now: float) -> QueuedPrompt:
    deadline = entry.deadline
    return QueuedPrompt(
        entry.seconds, deadline.due - now, deadline.limit - now, entry.first.tenant[0]
    )
