"""Divides a step's token budget between the running sequences. Pure.

Interactive sequences are served first, then background sequences, then draft tokens. The
`StreamGuard` and the `StepLimit` cut the prompts to the time that streams can spare, and can wait.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Protocol

from baton.messages import Tenant
from engine.scheduler.account_limit import AccountLimit
from engine.scheduler.background import BackgroundBudget, Shares
from engine.scheduler.calibration import Work
from engine.scheduler.deadline_queue import DeadlineQueue
from engine.scheduler.fairness import FairQueue
from engine.scheduler.plan import DraftRequest, ImageSlot, Span
from engine.scheduler.sequence import BaseSequence, Sequence
from engine.scheduler.speculation import Drafter, Speculator
from engine.scheduler.step_limit import StepLimit
from engine.scheduler.stream_guard import StreamGuard

_SLOTS_PER_SLOW_DECODE = 32  # so by default a tenant has 2 in a step on CPUs, and 8 on GPUs


class Policy(Protocol):
    """How a worker spends its steps. It is the only difference between prefill and decode."""

    max_running: int  # vLLM's max_num_seqs
    max_queued: int
    step_tokens: int  # vLLM's max_num_batched_tokens
    generates: bool  # False if the worker only prefills

    @property
    def mixed_prefill_tokens(self) -> int:
        """The most prompt tokens in one step beside running decodes."""

    def drafter(self) -> Drafter | None: ...

    def pace(self, backlog: int) -> float:
        """The least time from one step to the next, as a multiple of the shortest step.

        `backlog` is how many requests wait for another worker that shares this machine's cores.
        """

    def split_budget(self, pending: list[int]) -> list[int]:
        """Takes each sequence's uncomputed tokens, in order, and returns how many to run."""


class Fetch(NamedTuple):
    """A KV transfer may now write the request's prompt into `blocks[first:]`."""

    request: str
    first: int
    blocks: list[int]


@dataclass(slots=True)
class Plan:
    """The scheduler's output for one step, like vLLM's `SchedulerOutput`."""

    spans: list[Span] = field(default_factory=list)
    owners: list[tuple[Sequence, int]] = field(default_factory=list)  # of each span, with its epoch
    fetches: list[Fetch] = field(default_factory=list)
    images: list[ImageSlot] = field(default_factory=list)  # to be encoded
    work: Work = field(default_factory=Work)  # in lockstep, the vote makes it the replica's
    has_streams: bool = False  # the worker will have some after this step
    spare_seconds: float = math.inf  # that prompts have left unused; 0 if one did not fit


@dataclass
class BatchBuilder:
    policy: Policy
    fair_queue: FairQueue
    deadlines: DeadlineQueue
    guard: StreamGuard
    budget: BackgroundBudget
    limit: StepLimit
    account_limit: AccountLimit
    speculator: Speculator | None
    overlaps: bool
    _steps: int = 0
    _has_passed: bool = False  # in the last step, a prompt passed another tenant's

    def build(self, plan: Plan, running: list[Sequence], streams: list[BaseSequence]) -> None:
        """`streams` needs only two of the worker's streams, which need not be running."""
        plan.images += self._images_to_encode(running)
        runnable = {sequence: count for sequence in running if (count := sequence.num_runnable)}
        for sequence in self._held_back(runnable):
            del runnable[sequence]
        ready = self._short_prompt_first(self.deadlines.order(list(runnable)), runnable)
        # A resumed stream is paused until it has caught up, so it goes before any new prompt.
        ready.sort(key=lambda s: runnable[s] if runnable[s] > 1 and s.is_streaming else math.inf)
        runnable |= self.account_limit.cut(ready, runnable, self.policy.step_tokens)
        interactive = self._split([s for s in ready if not s.is_background], runnable)
        interactive = self.deadlines.cut(self.guard.cut(interactive))
        shares, plan.spare_seconds = self.limit.cut(interactive, streams, [])
        self.account_limit.record(shares)
        self.guard.record(shares, self.deadlines.record(shares))
        if background := self._split([s for s in ready if s.is_background], runnable):
            background, _ = self.limit.cut(background, streams, shares)
            left = self.policy.step_tokens - sum(count for _, count in shares)
            shares = shares + self.budget.limit(shares, background, left)
        drafts = self._drafts(shares, plan.spare_seconds)
        self._steps += 1
        expects_model = self.speculator is not None and self.speculator.expects_model
        for sequence, num_tokens in shares:
            plan.spans.append(span := sequence.advance(num_tokens))
            plan.owners.append((sequence, sequence.epoch))
            sequence.last_step, span.draft = self._steps, drafts.get(sequence)
            span.may_draft = expects_model and bool(span.sample) and not sequence.is_background
            if span.draft and not span.awaited:
                span.add_guessed_drafts()
            if span.sample and self.overlaps:
                sequence.pending_spans.append(span)
        plan.work = Work.of_step(plan.spans)
        plan.has_streams = any(sequence.decodes_within(1) for sequence in chain(streams, ready))

    def _short_prompt_first(
        self, ready: list[Sequence], runnable: dict[Sequence, int]
    ) -> list[Sequence]:
        """In every other step, the shortest of the tenants' next prompts goes first.

        So no tenant's long prompt holds up the others, and their short ones cannot starve it.
        """
        heads: dict[Tenant, Sequence] = {}
        for sequence in ready:
            if runnable[sequence] > 1 and not sequence.is_background:
                heads.setdefault(sequence.tenant, sequence)
        first = next(iter(heads.values()), None)
        shortest = min(heads.values(), key=runnable.__getitem__, default=None)
        self._has_passed = shortest is not first and not self._has_passed
        return sorted(ready, key=lambda s: s is not shortest) if self._has_passed else ready

    def _held_back(self, runnable: dict[Sequence, int]) -> list[Sequence]:
        """A slow grammar's masks come in bursts, which would make some steps much longer."""
        if not self.limit.is_shared:
            return []
        slow = [
            s for s, count in runnable.items() if s.matcher and s.matcher.is_slow and count == 1
        ]
        if self.limit.is_resting and len(slow) == len(runnable):
            return slow
        most, counts, held = (
            max(self.policy.max_running // _SLOTS_PER_SLOW_DECODE, 1),
            Counter[Tenant](),
            [],
        )
        for sequence in sorted(slow, key=lambda s: s.last_step):
            counts[sequence.tenant] += 1
            held += [sequence] if counts[sequence.tenant] > most else []
        return held

    def _split(self, sequences: list[Sequence], runnable: dict[Sequence, int]) -> Shares:
        sequences = [sequence for sequence in sequences if runnable[sequence]]
        counts = self.policy.split_budget([runnable[sequence] for sequence in sequences])
        return [pair for pair in zip(sequences, counts, strict=True) if pair[1]]

    def _drafts(self, shares: Shares, seconds: float) -> dict[Sequence, DraftRequest]:
        """Draft tokens use the step's leftover budget, for interactive decodes only."""
        if not self.speculator:
            return {}
        interactive = (s for s, _ in shares if not s.is_background)
        decodes = [s for s in interactive if s.num_pending == 1 and s.has_sampled]
        tokens_left = self.policy.step_tokens - sum(count for _, count in shares)
        slots_left = self.policy.max_running - len(shares)
        seconds = self.limit.draft_seconds(decodes, seconds)
        tokens = min(tokens_left, slots_left)
        return self.speculator.choose(decodes, tokens, seconds, self.limit.replica_work)

    def _images_to_encode(self, running: list[Sequence]) -> list[ImageSlot]:
        """The encoder cannot pause an image, so it takes a background one only while idle."""
        owners, reach = [s for s in running if s.submit.images], 2 * self.policy.step_tokens
        slots = [slot for s in owners if not s.is_background for slot in s.new_image_slots(reach)]
        if not owners or any(s.awaits_image for s in owners):
            return slots
        if self.budget.may_encode(has_interactive=not running[0].is_background):
            for sequence in (s for s in self.fair_queue.order(owners) if s.is_background):
                if slots := sequence.new_image_slots(reach, limit=1):
                    return slots
        return []
