"""Decides what each step computes. Pure: requests and results go in, plans and notices come out.

`plan` grows the running sequences (or preempts), admits waiting ones, and builds the step's batch.
`commit` takes the step's results. Prefill and decode workers differ only in their `Policy`.
"""

from bisect import insort
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from operator import attrgetter
from typing import cast

from baton import messages
from baton.blocks import BLOCK_TOKENS, blocks_for
from baton.messages import FailureCause, Load, Notice, Prefetch, Submit
from baton.pauses import PauseBound
from baton.rates import Rates
from engine.scheduler.account_limit import AccountLimit
from engine.scheduler.background import BackgroundBudget
from engine.scheduler.batch import BatchBuilder, Fetch, Plan, Policy
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.checkpoints import HybridCacheManager
from engine.scheduler.deadline_queue import DeadlineQueue
from engine.scheduler.fairness import FairQueue, beyond_share, fills_half
from engine.scheduler.kv_cache_manager import KVCacheManager
from engine.scheduler.load import is_busy, is_parked, load_of
from engine.scheduler.offload import OffloadManager, TierCopy
from engine.scheduler.plan import GrammarMatcher, Sampled, Span
from engine.scheduler.sequence import NO_SHIFT, BaseSequence, DraftShift, Sequence, State
from engine.scheduler.shared import SharedByChoices
from engine.scheduler.speculation import Speculator
from engine.scheduler.step_limit import StepLimit
from engine.scheduler.stream_guard import StreamGuard

_RESUMED_HEAD_START = 1 << 60  # a resumed request goes first, since its client is already reading

_by_priority = attrgetter("is_background", "arrival")


class Scheduler:
    """Plans may run ahead of commits, which must come in the same order.

    A plan without spans needs no commit. With `overlaps`, a decode is planned again while its
    token is still being sampled, and at most one plan may be uncommitted when another is made.
    """

    def __init__(
        self,
        pool: BlockPool,
        policy: Policy,
        offload: OffloadManager | None = None,
        budget: BackgroundBudget | None = None,
        speculator: Speculator | None = None,
        overlaps: bool = False,
        limit: StepLimit | None = None,
        draft_shift: DraftShift = NO_SHIFT,
        states: OffloadManager | None = None,
        now: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self._draft_shift = draft_shift
        self.pool, self.kv_cache = pool, KVCacheManager(pool, offload)
        if states:
            self.kv_cache = HybridCacheManager(pool, offload, states, policy.step_tokens)
        self.max_running = min(policy.max_running, self.kv_cache.max_sequences)
        self._policy, self._speculator, self._fair_queue = policy, speculator, FairQueue()
        self._budget = budget or BackgroundBudget(Calibration(Rates()))
        limit = limit or StepLimit(Calibration(Rates()), PauseBound())
        self.account_limit = AccountLimit(limit.calibration, limit.bound)
        tokens = policy.step_tokens, policy.mixed_prefill_tokens
        self.deadlines = DeadlineQueue(limit, self._fair_queue, tokens, now)
        self.guard = StreamGuard(limit, self.deadlines)
        limits = self.deadlines, self.guard, self._budget, limit, self.account_limit
        self._batch = BatchBuilder(policy, self._fair_queue, *limits, speculator, overlaps)
        self._requests: dict[str, dict[int, BaseSequence]] = {}
        # These three lists are sorted interactive first, then oldest first. Deadlines come on top.
        self._waiting: list[BaseSequence] = []
        self._waiting_prefetches: list[BaseSequence] = []
        self._admitted: list[BaseSequence] = []  # loading, fetching or running
        self._loading: dict[TierCopy, BaseSequence] = {}
        self.in_flight: deque[Plan] = deque()  # planned, but not yet committed
        self._ended: deque[str] = deque(maxlen=256)  # so that a late lease does not wait
        self._notices: list[Notice] = []
        self._preemptions = 0

    @property
    def is_idle(self) -> bool:
        return not self._requests

    @property
    def tenants(self) -> Iterable[messages.Tenant]:
        return self._fair_queue.tenants

    def has(self, request: str) -> bool:
        return request in self._requests

    def has_ended(self, request: str) -> bool:
        return request in self._ended

    def is_background(self, request: str) -> bool:
        return any(sequence.is_background for sequence in self._requests.get(request, {}).values())

    def is_prefilling(self, request: str) -> bool:
        first = self._requests.get(request, {}).get(0)
        return first is not None and self.kv_cache.ready_blocks(first) < len(first.submit.hashes)

    def is_fetching(self, request: str) -> bool:
        first = self._requests.get(request, {}).get(0)
        return first is not None and first.wants_fetch

    def count_usable(self, hashes: list[bytes]) -> int:
        return self.kv_cache.usable_blocks(hashes, self.pool.count_cached(hashes))

    def take_notices(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    def load(self) -> Load:
        load = load_of(self._active() + self._waiting, self.pool, self.kv_cache.states)
        load.preemptions = self._preemptions
        load.queue, load.prompt_seconds = self.deadlines.update(), self.deadlines.prompt_seconds
        load.drafts = self._speculator.counts if self._speculator else {}
        return load

    def submit(self, submit: Submit, matchers: list[GrammarMatcher] | None = None) -> bool:
        """Queues one sequence for each choice. Returns False if the request is refused."""
        shift = self._draft_shift
        slots = len(submit.tokens) + (shift.ahead if submit.max_tokens else 0)
        if blocks_for(slots) > self.pool.size:
            return self._refuse(submit.request, "too_long")
        present = self._admitted + self._waiting
        limits = self.max_running, self._policy.max_queued
        if not submit.outputs and is_busy(submit, present, self.pool, *limits):
            return self._refuse(submit.request, "busy")
        shared = SharedByChoices(submit)
        for index in range(submit.choices):
            arrival = next(self._fair_queue.clock) - (_RESUMED_HEAD_START if submit.outputs else 0)
            matcher = matchers[index] if matchers else None
            self._add(Sequence(submit, index, arrival, matcher, shared, draft_shift=shift))
        self.deadlines.add(cast("Sequence", self._requests[submit.request][0]))
        num_cached = self._acknowledge(submit.request)
        if not submit.is_background:
            self._budget.record_prompt(num_cached, len(submit.tokens))
        return True

    def prefetch(self, prefetch: Prefetch) -> bool:
        """Returns False if the prefetch is refused at once. A later plan may still refuse it."""
        if len(prefetch.hashes) > self.pool.size:
            return self._refuse(prefetch.request, "too_long")
        self._add(BaseSequence(prefetch, 0, next(self._fair_queue.clock)))
        self._acknowledge(prefetch.request)
        return True

    def abort(self, request: str, choice: int | None = None) -> None:
        for sequence in list(self._requests.get(request, {}).values()):
            if choice in (None, sequence.choice):
                self._finish(sequence)

    def fail(self, request: str, cause: FailureCause, detail: str) -> None:
        if self.has(request):
            self._notices.append(messages.Failed(request, cause, detail))
            self.abort(request)

    def drop_waiting_prefills(self) -> None:
        """Ends the waiting prefill-only requests. Their decode workers then compute the prompts."""
        for sequence in [s for s in self._waiting if not s.generates]:
            self._finish(sequence)

    def plan(self) -> Plan:
        plan = Plan()
        self.deadlines.update()
        if self._grow_or_preempt():  # otherwise a new sequence could take a preempted one's blocks
            self._admit_waiting(plan)
        self._admit_prefetches(plan)
        running = [s for s in self._active() if s.state is State.RUNNING]
        # Short steps would only delay a resumed stream that has many steps left to recompute.
        reach = self._policy.step_tokens
        streams = list(islice((s for s in self._admitted if s.decodes_within(reach)), 2))
        self._batch.build(plan, cast("list[Sequence]", running), streams)  # a prefetch never runs
        for (sequence, _), span in zip(plan.owners, plan.spans, strict=True):
            self.kv_cache.prepare(sequence, span)
        if plan.spans:
            self.in_flight.append(plan)
            self.kv_cache.begin_step()
        return plan

    def commit(self, plan: Plan, results: list[Sampled]) -> None:
        if plan is not self.in_flight.popleft():
            raise ValueError("plans must be committed in the order in which they were made")
        self.kv_cache.end_step()
        for (sequence, epoch), span, result in zip(plan.owners, plan.spans, results, strict=True):
            if sequence.epoch != epoch:
                continue  # it was aborted, or preempted and will sample the same token again
            num_computed = span.start + len(span.tokens) - len(span.draft_samples)
            self.kv_cache.publish_span(sequence, span, num_computed)
            if span.scoring:
                self._notices.append(sequence.record_scores(span.scoring, result.scores))
            if result.failure is not None:
                self.fail(sequence.submit.request, "grammar", result.failure)
            elif span.sample:
                self._append_output(sequence, span, result)
            elif num_computed == len(sequence.tokens):
                self._notices.append(messages.Prefilled(sequence.submit.request))
                self._finish(sequence)
        self.kv_cache.release(plan.spans)

    def fetched(self, request: str, blocks: int) -> None:
        """Records that the prompt's first `blocks` blocks have arrived and are verified."""
        sequence = self._requests[request][0]
        self.kv_cache.publish(sequence, blocks)
        sequence.num_fetched_tokens = blocks * BLOCK_TOKENS

    def end_fetch(self, request: str, summary: messages.Fetched | None = None) -> None:
        """Queues the request again, to find whatever has arrived in the prefix cache."""
        sequence = self._requests[request][0]
        sequence.wants_fetch = False
        self._notices += [summary] if summary else []
        if sequence.state is State.FETCHING:
            self._requeue(sequence)

    def end_load(self, copy: TierCopy, num_blocks: int | None = None) -> None:
        """Like `end_fetch`, for a load from a tier. Without `num_blocks`, the load timed out."""
        if sequence := self._loading.pop(copy, None):
            if num_blocks is not None and not copy.is_state:
                sequence.loaded = num_blocks * BLOCK_TOKENS, copy.tier
            if sequence.state is State.LOADING:
                self._requeue(sequence)

    def _active(self) -> list[BaseSequence]:
        """The admitted sequences that plans and loads visit. The simulator sums some apart."""
        return self._admitted

    def _refuse(self, request: str, reason: messages.RefusalReason) -> bool:
        self._notices.append(messages.Refused(request, reason))
        return False

    def _add(self, sequence: BaseSequence) -> None:
        self._requests.setdefault(sequence.submit.request, {})[sequence.index] = sequence
        self._fair_queue.join(sequence)
        insort(self._queue_of(sequence), sequence, key=_by_priority)

    def _acknowledge(self, request: str) -> int:
        first = self._requests[request][0]
        num_cached = first.num_skipped_tokens(self.count_usable(first.reusable_hashes))
        self._notices.append(messages.Accepted(request, num_cached))
        return num_cached

    def _grow_or_preempt(self) -> bool:
        """Allocates blocks for newly sampled tokens. Returns False if the pool ran out."""
        had_room = True
        for sequence in cast("list[Sequence]", list(self._active())):
            while sequence.state is State.RUNNING and (
                len(sequence.block_table) * BLOCK_TOKENS < sequence.num_slots
            ):
                if self.kv_cache.append_block(sequence):
                    continue
                had_room = False
                # The pending token may be a stop token, and a step in flight may free blocks.
                if sequence.pending_spans or self.kv_cache.num_deferred_blocks:
                    break
                victims = [s for s in self._admitted if s.state is State.RUNNING or s.is_background]
                self._preempt(self._fair_queue.order(victims)[-1])
        return had_room

    def _preempt(self, sequence: BaseSequence) -> None:
        """The sequence keeps its tokens, and its full blocks stay cached until they are evicted."""
        sequence.wants_fetch = False
        self._requeue(sequence)
        self._preemptions += 1

    def _admit_waiting(self, plan: Plan) -> None:
        """Admits strictly in queue order, so that short prompts cannot take a long one's turn."""
        capped = None  # the last request whose choices have their half of the batch
        for sequence in self.deadlines.order(self._waiting, self._admitted):
            if not (self._has_batch_slot() or self._victim_for(sequence)):
                return
            if sequence.index and (
                sequence.submit is capped or fills_half(sequence, self._admitted, self.max_running)
            ):
                capped = sequence.submit
                continue
            if any(self.kv_cache.will_publish_for(leader, sequence) for leader in self._active()):
                sequence.is_following = True
                continue
            while not (self._has_batch_slot() and self._admit(sequence, plan)):
                if sequence.is_background and is_parked(sequence, self._admitted, self.pool):
                    break
                if not (victim := self._victim_for(sequence)) or (
                    self._has_batch_slot() and self.kv_cache.fits_after_steps(sequence)
                ):
                    return
                self._preempt(victim)

    def _has_batch_slot(self) -> bool:
        return len(self._admitted) < self.max_running

    def _victim_for(self, sequence: BaseSequence) -> BaseSequence | None:
        """On admission, only an interactive sequence preempts.

        It takes blocks or a batch slot from a background sequence, or else a batch slot from a
        tenant that has more than its share. That one's blocks stay cached, so little is lost.
        """
        if sequence.is_background or not self._admitted:
            return None
        if self._admitted[-1].is_background:
            return self._admitted[-1]
        return None if self._has_batch_slot() else beyond_share(sequence.tenant, self._admitted)

    def _admit_prefetches(self, plan: Plan) -> None:
        """A prefetch may wait for another sequence's blocks, but never for room."""
        for prefetch in list(self._waiting_prefetches):
            leaders = (s for s in self._active() if s.state is not State.FETCHING)
            prefetch.is_following = any(
                self.kv_cache.will_publish_for(leader, prefetch) for leader in leaders
            )
            if not (prefetch.is_following or self._admit(prefetch, plan)):
                self._refuse(prefetch.submit.request, "busy")
                self._finish(prefetch)

    def _admit(self, sequence: BaseSequence, plan: Plan) -> bool:
        """Returns False if there is no room. Missing KV comes from a tier, a peer, or compute."""
        if not self.kv_cache.allocate(sequence):
            return False
        self._queue_of(sequence).remove(sequence)
        insort(self._admitted, sequence, key=_by_priority)
        self._fair_queue.mark_served(sequence)
        if sequence.matcher:
            sequence.matcher.start()
        first = sequence.num_published_blocks
        usable = self.kv_cache.usable_blocks(sequence.hashes, first)
        if copy := self.kv_cache.load_from_tier(sequence):
            sequence.state, self._loading[copy] = State.LOADING, sequence
        elif sequence.wants_fetch and usable < sequence.submit.found_blocks:
            sequence.state, sequence.num_cached_before_fetch = State.FETCHING, usable * BLOCK_TOKENS
            plan.fetches.append(Fetch(sequence.submit.request, first, list(sequence.block_table)))
        else:
            self._start(sequence, usable)
        return True

    def _start(self, sequence: BaseSequence, usable_blocks: int) -> None:
        self.kv_cache.begin(sequence)
        if started := sequence.start(usable_blocks):
            self._notices.append(started)
            self.kv_cache.record_hit(sequence, started.cached_tokens)
        if not isinstance(sequence, Sequence):
            self._finish(sequence)  # a prefetch computes nothing
        elif not sequence.num_pending:
            self._notices.append(messages.Prefilled(sequence.submit.request))
            self._finish(sequence)

    def _append_output(self, sequence: Sequence, span: Span, result: Sampled) -> None:
        del sequence.pending_spans[:1]
        position = sequence.num_generated
        finish = sequence.extend(result.tokens, self.pool.size * BLOCK_TOKENS)
        if not (num_new := sequence.num_generated - position):
            sequence.retry_sample()
            return
        if self._speculator and span.draft:
            self._speculator.record(sequence, span.draft, num_new - 1)
            sequence.num_computed_tokens += num_new - 1
            self.kv_cache.publish_span(sequence, span, span.start + num_new)
        request, new = sequence.submit.request, (result.tokens[:num_new], result.logprobs[:num_new])
        self._notices.append(messages.Tokens(request, sequence.choice, position, *new, finish))
        if finish:
            self._finish(sequence)
        elif self._speculator and sequence.matcher and not sequence.is_background:
            self._speculator.drafter.look_ahead(sequence)

    def _queue_of(self, sequence: BaseSequence) -> list[BaseSequence]:
        return self._waiting if isinstance(sequence, Sequence) else self._waiting_prefetches

    def _requeue(self, sequence: BaseSequence) -> None:
        self._remove(sequence)
        sequence.state = State.WAITING
        insort(self._queue_of(sequence), sequence, key=_by_priority)

    def _finish(self, sequence: BaseSequence) -> None:
        self.kv_cache.retain(sequence)
        if self._speculator and isinstance(sequence, Sequence):
            self._speculator.finish(sequence)
        sequence.abandon()
        self._remove(sequence)
        self._fair_queue.leave(sequence)
        sequence.state = State.FINISHED
        choices = self._requests[request := sequence.submit.request]
        del choices[sequence.index]
        if not choices:
            del self._requests[request]
            self._ended.append(request)

    def _remove(self, sequence: BaseSequence) -> None:
        is_waiting = sequence.state is State.WAITING
        (self._queue_of(sequence) if is_waiting else self._admitted).remove(sequence)
        self.kv_cache.free(sequence)
        sequence.reset()
