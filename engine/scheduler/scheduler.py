"""Decides what each step computes. Pure: requests and results in, plans and notices out."""

from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from baton.hashing import CHECKPOINT_BLOCKS
from baton.messages import (
    Accepted,
    Failed,
    FailureCause,
    Fetched,
    Finish,
    Load,
    Notice,
    Prefilled,
    Refused,
    Started,
    Submit,
    Tokens,
)
from baton.rates import Rates
from baton.specs import BLOCK_TOKENS, blocks_for
from engine.scheduler.background import BackgroundBudget
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.fairness import FairQueue, is_over_its_share
from engine.scheduler.hot_prefixes import HotPrefixes
from engine.scheduler.load import is_parked, load_of
from engine.scheduler.offload import Move, OffloadManager
from engine.scheduler.plan import GrammarMatcher, ImageSlot, Policy, Sampled, Span
from engine.scheduler.restrictions import Rules
from engine.scheduler.sequence import Sequence, State
from engine.scheduler.speculation import Speculator

TICK_SECONDS = 0.5  # how often its owner looks at the clock, and so how late a deadline may be seen
STALL_SECONDS = 2  # with nothing running and no room, leases hold the pool for queued readers
_SENIORITY = 1 << 60  # of a resumed stream, whose client is already reading

_by_arrival = attrgetter("is_background", "arrival")


@dataclass(slots=True)
class Fetch:
    """Room is reserved: a transfer may now fill `blocks[first:]` with the request's prompt."""

    request: str
    first: int
    blocks: list[int]


@dataclass(slots=True)
class Plan:
    spans: list[Span] = field(default_factory=list)
    owners: list[tuple[Sequence, int]] = field(default_factory=list)  # with their tenure
    fetches: list[Fetch] = field(default_factory=list)
    images: list[ImageSlot] = field(default_factory=list)  # to be filled
    unpin_after: list[int] = field(default_factory=list)


class Scheduler:
    """Plans may run ahead of commits, which must come in the same order.

    A plan without spans needs no commit. With `looks_ahead`, a stream is in the next plan too while
    its token is still being drawn; then at most one plan may be uncommitted when another is made.
    """

    def __init__(
        self,
        pool: BlockPool,
        policy: Policy,
        tiers: OffloadManager | None = None,
        spare: BackgroundBudget | None = None,
        drafts: Speculator | None = None,
        *,
        looks_ahead: bool = False,
    ) -> None:
        self.pool, self._tiers, self._drafts = pool, tiers, drafts
        self._spare, self._turns = spare or BackgroundBudget(Calibration(Rates())), FairQueue()
        self._loading: dict[Move, Sequence] = {}
        self._looks_ahead = looks_ahead
        self._policy = policy
        self._requests: dict[str, dict[int, Sequence]] = {}
        self._waiting: list[Sequence] = []  # this and the next are oldest first, people first
        self._admitted: list[Sequence] = []
        self._holds: list[Sequence] = []  # that are waiting; they do not queue with the others
        self._in_flight: deque[Plan] = deque()
        self._ended: deque[str] = deque(maxlen=256)
        self._notices: list[Notice] = []
        self._preemptions = 0
        self.hot = HotPrefixes()

    @property
    def is_idle(self) -> bool:
        return not self._requests

    def has(self, request: str) -> bool:
        return request in self._requests

    def has_ended(self, request: str) -> bool:
        return request in self._ended

    def is_background(self, request: str) -> bool:
        return any(sequence.is_background for sequence in self._requests.get(request, {}).values())

    def is_filling(self, request: str) -> bool:
        """Whether some of the prompt's blocks are still to come."""
        sequence = self._requests.get(request, {}).get(0)
        return sequence is not None and sequence.published < len(sequence.submit.hashes)

    def take_notices(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    def load(self) -> Load:
        load = load_of(self._admitted + self._waiting, self.pool)
        load.preemptions = self._preemptions
        if self._drafts:
            load.drafted_tokens, load.accepted_drafts = self._drafts.tried, self._drafts.accepted
        return load

    def submit(self, submit: Submit, matchers: list[GrammarMatcher] | None = None) -> bool:
        """Accepts or refuses a request, and says which."""
        if blocks_for(len(submit.tokens)) > self.pool.size:
            self._notices.append(Refused(submit.request, "too_long"))
            return False
        if not (submit.is_hold or submit.outputs) and self._is_busy(submit):
            self._notices.append(Refused(submit.request, "busy"))
            return False
        clock, lead = self._turns.clock, _SENIORITY if submit.outputs else 0
        rules = Rules(submit.restrictions, submit.stop_tokens) if submit.restrictions else None
        sequences = [
            Sequence(
                submit, index, next(clock) - lead, matchers[index] if matchers else None, rules
            )
            for index in range(submit.choices)
        ]
        self._requests[submit.request] = dict(enumerate(sequences))
        for sequence in sequences:
            self._turns.join(sequence)
            insort(self._queue_of(sequence), sequence, key=_by_arrival)
        cached = len(self._match(sequences[0])) * BLOCK_TOKENS
        if not (submit.is_background or submit.is_hold):
            self._spare.expect(cached, len(submit.tokens))
        self._notices.append(Accepted(submit.request, cached))
        return True

    def abort(self, request: str, choice: int | None = None) -> None:
        for sequence in list(self._requests.get(request, {}).values()):
            if choice in (None, sequence.choice):
                self._end(sequence)

    def fail(self, request: str, cause: FailureCause, detail: str) -> None:
        if self.has(request):
            self._notices.append(Failed(request, cause, detail))
            self.abort(request)

    def abandon_fills(self) -> None:
        """Ends waiting requests that would only fill the cache. Their readers then compute."""
        for sequence in [s for s in self._waiting if not s.submit.max_tokens]:
            self._end(sequence)

    def plan(self) -> Plan:
        plan = Plan()
        # A new sequence may not take the room of one that was just preempted.
        if self._grow():
            self._admit(plan)
        self._serve_holds(plan)
        running = [sequence for sequence in self._admitted if sequence.state is State.RUNNING]
        plan.images += self._images_for(running)
        shares = self._shares([s for s in running if s.runnable])
        drafts = self._drafts_beside(shares)
        for sequence, share in shares:
            if (guesses := drafts.get(sequence, [])) is None:
                continue
            plan.spans.append(span := sequence.advance(share))
            if guesses:
                sequence.add_guesses(span, guesses)
            elif span.pick and self._looks_ahead:
                sequence.drawing.append(span.pick)
            plan.owners.append((sequence, sequence.epoch))
        if plan.spans:
            self._in_flight.append(plan)
        return plan

    def commit(self, plan: Plan, results: list[Sampled]) -> None:
        if plan is not self._in_flight.popleft():
            raise ValueError("plans must be committed in the order in which they were made")
        self.pool.unpin(plan.unpin_after)
        for (sequence, epoch), span, result in zip(plan.owners, plan.spans, results, strict=True):
            if sequence.epoch != epoch:
                continue  # preempted or aborted meanwhile; a replay draws the same token
            computed = span.start + len(span.tokens) - len(span.checks)
            self._publish(sequence, computed // BLOCK_TOKENS)
            if result.failure is not None:
                self.fail(sequence.submit.request, "grammar", result.failure)
            elif span.pick:
                del sequence.drawing[:1]
                self._accept(sequence, result, len(span.checks))
            elif computed == len(sequence.tokens):
                self._notices.append(Prefilled(sequence.submit.request))
                self._end(sequence)

    def fetched(self, request: str, blocks: int) -> None:
        """The first `blocks` blocks of the request's prompt are here and verified."""
        sequence = self._requests[request][0]
        self._publish(sequence, blocks)
        sequence.fetched_tokens = blocks * BLOCK_TOKENS

    def end_fetch(self, request: str, summary: Fetched | None = None) -> None:
        """However a fetch went, it only filled the cache: the request now looks there."""
        sequence = self._requests[request][0]
        sequence.wants_fetch = False
        self._notices += [summary] if summary else []
        if sequence.state is State.FETCHING:
            self._requeue(sequence)

    def moved(self, move: Move, count: int) -> None:
        """A load too only fills the cache, and its request then looks there."""
        assert self._tiers
        self._tiers.ended(move, count)
        if sequence := self._loading.get(move):
            sequence.loaded = count * BLOCK_TOKENS, move.tier
        self.give_up(move)

    def give_up(self, move: Move) -> None:
        """Its request stops waiting for it. The move keeps its own pins until it has ended."""
        if (sequence := self._loading.pop(move, None)) and sequence.state is State.LOADING:
            self._requeue(sequence)

    def is_fetching(self, request: str) -> bool:
        """Whether the request still wants blocks from its source."""
        sequence = self._requests.get(request, {}).get(0)
        return sequence is not None and sequence.wants_fetch

    def _is_busy(self, submit: Submit) -> bool:
        present = (s for s in self._admitted + self._waiting if not s.submit.is_hold)
        held = [s for s in present if submit.is_background or not s.is_background]
        if submit.may_queue:
            limit = self._policy.max_running + self._policy.max_queued
            return is_over_its_share(submit.tenant, submit.choices, held, limit)
        room = self.pool.size - self.load().firm_blocks
        room -= sum(blocks_for(s.pending) for s in held if s.state is State.WAITING)
        needed = blocks_for(len(submit.tokens)) - len(self.pool.match(submit.hashes))
        return len(held) + submit.choices > self._policy.max_running or needed > room

    def _shares(self, ready: list[Sequence]) -> list[tuple[Sequence, int]]:
        """The policy divides the step between people, and again between background sequences."""

        def divide(sequences: list[Sequence]) -> list[tuple[Sequence, int]]:
            shares = self._policy.share([sequence.runnable for sequence in sequences])
            return [pair for pair in zip(sequences, shares, strict=True) if pair[1]]

        ready = self._turns.order(ready)
        taken = divide([sequence for sequence in ready if not sequence.is_background])
        if wanted := divide([sequence for sequence in ready if sequence.is_background]):
            left = self._policy.step_tokens - sum(share for _, share in taken)
            return taken + self._spare.cut(taken, wanted, left)
        return taken

    def _drafts_beside(
        self, shares: list[tuple[Sequence, int]]
    ) -> dict[Sequence, list[int] | None]:
        """Guesses get only the rows and the seats that are left, and only for people's streams."""
        if not self._drafts:
            return {}
        streams = [s for s, _ in shares if s.pending == 1 and s.generated and not s.is_background]
        rows = self._policy.step_tokens - sum(share for _, share in shares)
        seats = self._policy.max_running - len(shares)
        return self._drafts.choose(streams, min(rows, seats), looks_ahead=self._looks_ahead)

    def _images_for(self, running: list[Sequence]) -> list[ImageSlot]:
        """The encoder takes them in order, so background work gets it only while it is free."""
        own, reach = [s for s in running if s.submit.images], 2 * self._policy.step_tokens
        slots = [slot for s in own if not s.is_background for slot in s.new_slots(reach)]
        if not own or any(s.awaits_image for s in own):
            return slots
        if self._spare.may_encode(has_people=not running[0].is_background):
            for sequence in (s for s in self._turns.order(own) if s.is_background):
                if slot := sequence.new_slots(reach, most=1):
                    return slot
        return []

    def _match(self, sequence: Sequence) -> list[int]:
        return self.pool.match(sequence.hashes[: sequence.reusable])

    def _grow(self) -> bool:
        """Finds room for newly sampled tokens, oldest first. False if there was too little."""
        had_room = True
        for sequence in list(self._admitted):
            while sequence.state is State.RUNNING and (
                len(sequence.blocks) * BLOCK_TOKENS < sequence.length
            ):
                if block := self.pool.take(1):
                    sequence.blocks.extend(block)
                    continue
                had_room = False
                # An awaited token may end its stream, and a step in flight may give blocks back.
                if sequence.drawing or any(plan.unpin_after for plan in self._in_flight):
                    break
                holders = [s for s in self._admitted if s.state is State.RUNNING or s.is_background]
                self._preempt(self._turns.order(holders)[-1])
        return had_room

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens, and its full blocks stay cached until their room is needed."""
        sequence.wants_fetch = False
        self._requeue(sequence)
        self._preemptions += 1

    def _admit(self, plan: Plan) -> None:
        """Admits strictly in turn, so small sequences cannot keep a large one from its memory."""
        for sequence in self._turns.order(self._waiting, self._admitted):
            if not (self._has_seat() or self._outranks_some(sequence)):
                return
            if sequence.index and self._has_its_share(sequence.submit):
                continue
            if any(_leads(leader, sequence) for leader in self._admitted):
                sequence.is_following = True
                continue
            while not (self._has_seat() and self._allocate(sequence, plan)):
                if sequence.is_background and is_parked(sequence, self._admitted, self.pool):
                    break
                if not self._outranks_some(sequence) or self._is_room_coming(sequence):
                    return
                self._preempt(self._admitted[-1])

    def _has_seat(self) -> bool:
        return len(self._admitted) < self._policy.max_running

    def _outranks_some(self, sequence: Sequence) -> bool:
        return any(last.is_background > sequence.is_background for last in self._admitted[-1:])

    def _is_room_coming(self, sequence: Sequence) -> bool:
        """Whether it need only wait for the steps in flight."""
        coming = sum(len(plan.unpin_after) for plan in self._in_flight)
        needed = blocks_for(len(sequence.tokens)) - len(self._match(sequence))
        free = self.pool.size - self.pool.in_use
        return self._has_seat() and coming > 0 and free + coming >= needed

    def _serve_holds(self, plan: Plan) -> None:
        for hold in list(self._holds):
            leaders = (s for s in self._admitted if s.state is not State.FETCHING)
            hold.is_following = any(_leads(leader, hold) for leader in leaders)
            if not (hold.is_following or self._allocate(hold, plan)):
                self._notices.append(Refused(hold.submit.request, "busy"))
                self._end(hold)

    def _allocate(self, sequence: Sequence, plan: Plan) -> bool:
        """False if there is no room."""
        cached = self._match(sequence)
        blocks = self.pool.take(blocks_for(len(sequence.tokens)) - len(cached), cached)
        if blocks is None:
            return False
        self._queue_of(sequence).remove(sequence)
        insort(self._admitted, sequence, key=_by_arrival)
        self._turns.serve(sequence)
        sequence.blocks.extend(blocks)
        if not sequence.is_background:
            self.pool.keep(cached)
        sequence.published, sequence.planned = len(cached), len(cached) * BLOCK_TOKENS
        self._fill(sequence, blocks, plan)
        return True

    def _queue_of(self, sequence: Sequence) -> list[Sequence]:
        return self._holds if sequence.submit.is_hold else self._waiting

    def _fill(self, sequence: Sequence, blocks: list[int], plan: Plan) -> None:
        """Takes what it lacks from a tier, then from its source, and computes the rest."""
        first, submit = sequence.published, sequence.submit
        if self._tiers and not sequence.has_loaded:
            sequence.has_loaded = True
            if move := self._tiers.load(sequence.hashes[: sequence.reusable], first, blocks):
                sequence.state, self._loading[move] = State.LOADING, sequence
                self.pool.keep(blocks[:first])  # or they could go before what is loaded
                return
        if sequence.wants_fetch and first < submit.found_blocks:
            sequence.state, sequence.held_before_fetch = State.FETCHING, sequence.planned
            plan.fetches.append(Fetch(submit.request, first, blocks))
        else:
            self._start(sequence)

    def _has_its_share(self, submit: Submit) -> bool:
        """One request's choices get half of the batch, so that others need not wait them out."""
        siblings = sum(sequence.submit is submit for sequence in self._admitted)
        return siblings >= max(1, self._policy.max_running // 2)

    def _start(self, sequence: Sequence) -> None:
        sequence.state, sequence.wants_fetch, sequence.has_loaded = State.RUNNING, False, False
        if sequence.index == 0 and not sequence.has_started:
            sequence.has_started = True
            held = sequence.held_before_fetch
            cached = sequence.planned if held is None else min(held, sequence.planned)
            fetched = min(sequence.fetched_tokens, sequence.planned)
            submit = sequence.submit
            self._notices.append(Started(submit.request, cached, fetched, *sequence.loaded))
            if not submit.is_background:
                # A prefix that was wanted twice is shared. A prompt mostly of one is a next turn.
                self.pool.promote(sequence.blocks[: cached // BLOCK_TOKENS])
                sequence.is_promoted |= 2 * cached > len(submit.tokens)
        if not (sequence.pending or sequence.submit.is_hold):
            self._notices.append(Prefilled(sequence.submit.request))
        if not sequence.pending or sequence.submit.is_hold:
            self._end(sequence)

    def _publish(self, sequence: Sequence, blocks: int) -> None:
        for index in range(sequence.published, blocks):
            own = sequence.blocks[index]
            named = self.pool.publish(own, sequence.hashes[index])
            if named != own:  # computed twice; keep one copy
                self.pool.pin([named])
                self.pool.keep([] if sequence.is_background else [named])
                sequence.blocks[index] = named
                self._release([own])
            elif sequence.is_background:  # so that bulk work does not flush people's sessions
                self.pool.demote(own)
        sequence.published = blocks

    def _accept(self, sequence: Sequence, result: Sampled, guesses: int) -> None:
        position = sequence.generated
        finish: Finish | None = None
        for token in result.tokens:
            finish = sequence.append(token)
            if not finish and blocks_for(len(sequence.tokens)) > self.pool.size:
                finish = "length"
            if finish:
                break
        kept = sequence.generated - position
        if not kept:
            sequence.planned -= 1  # its logits are needed again
            return
        if self._drafts and (right := min(guesses, kept - 1)):
            self._drafts.accepted += right
            sequence.planned += right
            self._publish(sequence, sequence.planned // BLOCK_TOKENS)
        new = result.tokens[:kept], result.logprobs[:kept]
        self._notices.append(
            Tokens(sequence.submit.request, sequence.choice, position, *new, finish)
        )
        if finish:
            self._end(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._remove(sequence)
        sequence.state = State.WAITING
        insort(self._queue_of(sequence), sequence, key=_by_arrival)

    def _end(self, sequence: Sequence) -> None:
        if sequence.is_promoted:
            self.pool.promote(sequence.blocks[: sequence.published])
            self.hot.add(sequence.submit, sequence.hashes[: sequence.published])
        if self._tiers and sequence.published and not sequence.is_background:
            self._tiers.save(sequence.hashes[: sequence.published])
        if self._drafts:
            self._drafts.drafter.ended(sequence)
        self._remove(sequence)
        self._turns.leave(sequence)
        sequence.state = State.ENDED
        choices = self._requests[sequence.submit.request]
        del choices[sequence.index]
        if not choices:
            del self._requests[sequence.submit.request]
            self._ended.append(sequence.submit.request)

    def _remove(self, sequence: Sequence) -> None:
        is_waiting = sequence.state is State.WAITING
        (self._queue_of(sequence) if is_waiting else self._admitted).remove(sequence)
        self._release(sequence.blocks.tolist())
        del sequence.blocks[:], sequence.drawing[:]
        sequence.planned = sequence.published = 0
        sequence.drop_slots()
        sequence.epoch += 1

    def _release(self, blocks: list[int]) -> None:
        """Unpins blocks as soon as no step in flight can touch them."""
        if self._in_flight:
            self._in_flight[-1].unpin_after += blocks
        else:
            self.pool.unpin(blocks)


def _leads(leader: Sequence, follower: Sequence) -> bool:
    """Whether `leader` is about to publish blocks that `follower` would otherwise compute."""
    is_committed = follower.is_following or leader.submit is follower.submit
    lead = 1 if is_committed else CHECKPOINT_BLOCKS
    index = leader.published + lead - 1
    return (
        leader.is_background <= follower.is_background
        and index < min(len(leader.hashes), follower.reusable)
        and leader.hashes[index] == follower.hashes[index]
    )
