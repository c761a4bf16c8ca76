"""Keeps the mean ITL of a worker's streams within a target that the operator has set. Pure.

A new stream starts only once a step has time for it. Prompts get the time that steps spare, saved
up until it is worth a chunk, since each chunk reads its whole context. They never borrow, as a
stream may end at any time. Resumed streams have no deadline, and wait for neither.
"""

import math

from baton.blocks import BLOCK_TOKENS
from engine.scheduler.background import Shares
from engine.scheduler.deadline_queue import DeadlineQueue, Entry
from engine.scheduler.sequence import Sequence
from engine.scheduler.step_limit import MIN_TOKENS, StepLimit

_STREAM_STEPS = 128  # for which a new stream is charged, as its length is unknown


class StreamGuard:
    def __init__(self, limit: StepLimit, queue: DeadlineQueue) -> None:
        self._limit, self._queue = limit, queue
        self.spare = math.inf  # what the target leaves for prompts in the mean step
        self.resting_steps = 0.0  # until enough has been saved for the next chunk
        self._saved = self._saved_until = 0.0  # by the newest stream, and so by all
        self._started_at = 0.0  # of that stream

    def cut(self, shares: Shares) -> Shares:
        self.resting_steps = 0
        starting = self._starting(shares)
        if not starting and all(share == 1 for _, share in shares):
            return shares
        others = [pair for pair in shares if pair[0] not in starting]
        has_streams = self._limit.replica_work or any(s.has_sampled and n == 1 for s, n in others)
        self.update(decodes := self._limit.decode_seconds(others) if has_streams else 0)
        if self._ceiling == math.inf:
            return shares
        held = self._held(starting, decodes)
        shares = [pair for pair in shares if pair[0] not in held]
        # A new stream has no savings, so the others' are spent in the step before its first token.
        return self._within_savings(shares, len(held) < len(starting)) if decodes else shares

    def update(self, decodes: float) -> None:
        """Takes the time of the next step's decodes, and counts the steps since the last chunk."""
        now = self._queue.now()
        self.spare = max(self._ceiling - decodes, 0) if decodes else math.inf
        self._queue.decodes, self._queue.spare = decodes, self.spare
        if self.spare < math.inf and now > self._saved_until:
            saved = self._saved + (now - self._saved_until) / (decodes + self._between) * self.spare
            self._saved, self._saved_until = min(saved, self._limit.room(decodes)), now

    def record(self, shares: Shares, seconds: float) -> None:
        """Takes a step that is about to run, whose prompts take `seconds`."""
        if not ((is_starting := bool(self._starting(shares))) or seconds):
            return
        # Prompts' last tokens never rest, so without a floor they could run up any debt.
        floor = -self._limit.bound.seconds(self._limit.calibration.rates)
        saved = max(self._saved + self.spare - seconds, floor) if self.spare < math.inf else 0
        self._saved = min(saved, 0) if is_starting else saved
        self._saved_until = self._queue.now() + self._queue.step_seconds + self._between + seconds

    @property
    def _between(self) -> float:
        return self._limit.calibration.rates.seconds_between_steps

    @property
    def _ceiling(self) -> float:
        calibration = self._limit.calibration
        return self._limit.bound.ceiling(calibration.rates, calibration.draft_speedup)

    def _starting(self, shares: Shares) -> dict[Sequence, Entry]:
        """The new requests that would get their first token in this step, and go on."""
        entries = self._queue.entries
        new = (s for s, share in shares if s.submit.request in entries and share == s.num_pending)
        return {
            sequence: entries[sequence.submit.request]
            for sequence in (new if entries else ())
            if sequence.submit.max_tokens > 1 and not sequence.has_sampled
        }

    def _held(self, starting: dict[Sequence, Entry], step: float) -> set[Sequence]:
        """Those whose streams would make others late. Smaller ones pass all that are not owed."""
        rates, ceiling, queue = self._limit.calibration.rates, self._ceiling, self._queue
        held, is_blocked = set(), False
        for sequence, entry in starting.items():
            alone = rates.step_seconds(1, sequence.num_tokens)
            added = alone - rates.seconds_per_step
            # Beside streams that are late anyway, it waits only for as long as that may help it.
            is_futile = step > ceiling and (alone > ceiling or self._is_stuck(entry))
            if not step or is_futile or (step + added <= ceiling and not is_blocked):
                step, entry.added = step + added if step else alone, 0
                self._started_at = queue.now()
                queue.charge(entry, added * _STREAM_STEPS)
            else:
                entry.added, is_blocked = added, is_blocked or queue.is_owed(entry)
                held.add(sequence)
        return held

    def _is_stuck(self, entry: Entry) -> bool:
        patience = entry.deadline.overdue - entry.deadline.limit
        return entry.is_overdue and self._queue.now() - self._started_at > patience

    def _within_savings(self, shares: Shares, is_last_chance: bool) -> Shares:
        rates, kept, left = self._limit.calibration.rates, [], self._saved + self.spare
        for sequence, share in shares:
            if share > 1 and self._can_rest(sequence):
                start = sequence.num_computed_tokens
                whole = rates.prompt_seconds(start, start + share)
                wanted = min(whole, self._limit.room(self._queue.decodes))
                if left < wanted and not is_last_chance:
                    steps = (wanted - left) / self.spare if self.spare else math.inf
                    self.resting_steps, left = self.resting_steps or steps, 0
                    continue
                if left < whole:
                    least = MIN_TOKENS if left >= wanted else 0
                    share = max(rates.tokens_within(start, share, left, left), least)
                left -= rates.prompt_seconds(start, start + share)
            kept += [(sequence, share)] if share else []
        return kept

    def _can_rest(self, sequence: Sequence) -> bool:
        """Routers leave a late prompt some time. But streams that are late may never spare any."""
        entry = self._queue.entries.get(sequence.submit.request)
        if not entry or sequence.num_pending * self._limit.calibration.rates.grain <= BLOCK_TOKENS:
            return False
        return bool(self.spare) or not entry.is_overdue
