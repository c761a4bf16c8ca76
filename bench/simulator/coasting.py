"""The real scheduler, with steady decodes kept as sums so that they cost nothing in each step.

Such a decode *coasts*: it keeps its blocks and its batch slot, and can be preempted or aborted, but
plans and loads do not visit it. It is looked at only when it needs a block, and when it ends.
"""

import math
from collections.abc import Mapping
from heapq import heappop, heappush
from typing import NamedTuple

from baton import messages
from baton.blocks import BLOCK_TOKENS
from baton.messages import Load, Submit
from baton.rates import pairs
from bench.simulator.grain import PartialBlocks
from bench.simulator.runners import Counting
from engine.scheduler.batch import Plan
from engine.scheduler.plan import GrammarMatcher
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import BaseSequence, Sequence, State

ROUNDING = 1e-6  # of a token, in sums of fractions


class _Coast(NamedTuple):
    """Adding `CoastingScheduler.yielded` to either count gives its value now, in real tokens."""

    generated: float
    context: float


class CoastingScheduler(Scheduler):
    """Also reuses partial blocks, which only a `grain` above 1 needs."""

    counting: Counting | None = None  # without it, no decode coasts
    grain = 1
    partial_blocks: PartialBlocks
    peers: Mapping[str, PartialBlocks]

    def __init__(self, *arguments, **options) -> None:  # type: ignore[no-untyped-def]
        super().__init__(*arguments, **options)
        self.coasts: dict[BaseSequence, _Coast] = {}
        self.yielded = 0.0  # the real tokens of a stream that has been in every step
        self._context = 0.0
        self._stops: list[tuple[float, int, Sequence, _Coast]] = []  # a heap, by `yielded`
        self._num_stops = 0
        self._remote_tails: dict[str, tuple[int, int]] = {}  # tokens and pairs, by request

    @property
    def context(self) -> float:
        """Of the decodes that coast, in simulated tokens."""
        return (self._context + self.yielded * len(self.coasts)) / self.grain

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting or self._waiting_prefetches)

    @property
    def needs_plan(self) -> bool:
        return self.has_waiting or any(s.state is State.RUNNING for s in self._active())

    @property
    def tokens_to_stop(self) -> float:
        """Until the first decode that coasts must be looked at."""
        stops = self._stops
        while stops and self.coasts.get(stops[0][2]) is not stops[0][3]:
            heappop(stops)
        return stops[0][0] - self.yielded if stops else math.inf

    def coast(self, sequence: Sequence) -> None:
        """Lets the sequence coast if it is a steady decode."""
        is_steady = sequence.state is State.RUNNING and sequence.num_pending == 1
        # A background request's budget depends on the decodes that are in the plan.
        if not (self.counting and is_steady and sequence.num_generated) or self._has_background:
            return
        slots = len(sequence.block_table) * BLOCK_TOKENS
        if slots < sequence.num_slots:
            if not self.kv_cache.append_block(sequence):
                return  # the next plan preempts
            slots += BLOCK_TOKENS
        progress = self.counting.progress(sequence)
        generated, room = progress.generated - self.yielded, slots - sequence.submit.prompt_length
        coast = _Coast(generated, generated + progress.job.prompt_tokens - 1)
        self.coasts[sequence], self._context = coast, self._context + coast.context
        stop = min(1 + room * self.grain, progress.job.output_tokens) - generated
        self._num_stops += 1
        heappush(self._stops, (stop, self._num_stops, sequence, coast))

    def advance(self, tokens: float) -> bool:
        """Gives each decode that coasts `tokens` more. Returns whether any was looked at."""
        self.yielded += tokens
        has_stopped = False
        while self.tokens_to_stop <= ROUNDING:
            self._wake(sequence := self._stops[0][2])
            self.coast(sequence)
            has_stopped = True
        return has_stopped

    def repeat(self, plan: Plan, times: int) -> None:
        """Schedules the plan's one chunk so many times more, as further plans would."""
        (sequence, epoch), count = plan.owners[0], len(plan.spans[0].tokens)
        # The last apart, since it is the step in flight.
        for tokens in ((times - 1) * count, count) if sequence.epoch == epoch else ():
            self.deadlines.record([(sequence, tokens)])
            sequence.num_computed_tokens += tokens

    def submit(self, submit: Submit, matchers: list[GrammarMatcher] | None = None) -> bool:
        if submit.is_background:
            for sequence in list(self.coasts):
                self._wake(sequence)
        is_accepted = super().submit(submit, matchers)
        start, end = submit.found_blocks * BLOCK_TOKENS, len(submit.tokens) - 1
        is_remote = submit.promise == submit.request and not (
            submit.outputs or submit.is_background
        )
        if is_accepted and is_remote and self.grain > 1 and start < end:
            self._remote_tails[submit.request] = end - start, pairs(start, end)
        return is_accepted

    def load(self) -> Load:
        load, count = super().load(), len(self.coasts)
        load.running, load.decodes = load.running + count, load.decodes + count
        load.context_tokens += round(self.context)
        for tokens, attended in self._remote_tails.values():  # the prefill workers compute them
            load.queued_tokens -= tokens
            load.queued_pairs -= attended
        return load

    @property
    def _has_background(self) -> bool:
        return any(own and own[-1].is_background for own in (self._admitted, self._waiting))

    def _active(self) -> list[BaseSequence]:
        coasts = self.coasts
        return [s for s in self._admitted if s not in coasts] if coasts else self._admitted

    def _wake(self, sequence: BaseSequence) -> None:
        """Ends its coasting, and does what the commits of its steps would have done."""
        assert isinstance(sequence, Sequence)
        tokens, position = self._stop_coasting(sequence), sequence.num_generated
        finish = sequence.extend(tokens, self.pool.size * BLOCK_TOKENS)
        sequence.num_computed_tokens = len(sequence.tokens) - 1
        self.kv_cache.publish(sequence, sequence.num_computed_tokens // BLOCK_TOKENS)
        if tokens := tokens[: sequence.num_generated - position]:
            request, choice = sequence.submit.request, sequence.choice
            self._notices.append(messages.Tokens(request, choice, position, tokens, [], finish))
        if finish:
            self._finish(sequence)

    def _stop_coasting(self, sequence: Sequence) -> list[int]:
        assert self.counting
        coast = self.coasts.pop(sequence)
        self._context = self._context - coast.context if self.coasts else 0
        return self.counting.generate(sequence, int(coast.generated + self.yielded + 2 * ROUNDING))

    def _preempt(self, sequence: BaseSequence) -> None:
        if sequence in self.coasts:
            self._wake(sequence)
        if sequence.state is not State.FINISHED:
            super()._preempt(sequence)

    def _start(self, sequence: BaseSequence, usable_blocks: int) -> None:
        super()._start(sequence, usable_blocks)
        if self.grain == 1 or sequence.state is not State.RUNNING:
            return
        assert isinstance(sequence, Sequence)
        self._remote_tails.pop(sequence.submit.request, None)
        own, source = self.partial_blocks, sequence.submit.source
        holders = [own, self.peers[source.id]] if source else [own]
        start, last = sequence.num_computed_tokens, len(sequence.tokens) - 1
        if sequence.submit.outputs and last - start < BLOCK_TOKENS:
            sequence.num_computed_tokens = max(start, last)  # a migration copies all real blocks
        elif start < last:
            found = max(holder.match(sequence, usable_blocks) for holder in holders)
            sequence.num_computed_tokens = min(start + found, last)
        own.add(sequence, start)
        own.add(sequence, last)

    def _finish(self, sequence: BaseSequence) -> None:
        if isinstance(sequence, Sequence):
            if sequence in self.coasts:  # it is aborted, and may go on elsewhere
                self._stop_coasting(sequence)
            if self.grain > 1 and sequence.num_generated:
                self.partial_blocks.add(sequence, len(sequence.tokens) - 1)
            self._remote_tails.pop(sequence.submit.request, None)
        super()._finish(sequence)
