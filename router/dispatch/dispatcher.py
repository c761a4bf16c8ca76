"""Places each request, follows it to its end, and places it again if its worker refuses or is lost.

The dispatcher does no I/O. Its owner (`Fleet`, or the simulator) passes in workers' frames and
the time, and after each call empties the outbox with `take`.
"""

import math
from collections.abc import Iterable

from baton.blocks import BLOCK_TOKENS
from baton.messages import (
    Abort,
    Accepted,
    Command,
    Contention,
    Failed,
    Fetched,
    Frame,
    Load,
    Lost,
    Notice,
    Refused,
    Resync,
    Scores,
    Started,
    Tokens,
)
from router.dispatch.admission import is_saturated, within_deadline
from router.dispatch.balancing import Balancing
from router.dispatch.holding import Holding
from router.dispatch.keeping import Keeping
from router.dispatch.migration import Migrations
from router.dispatch.pressure import Wanted
from router.dispatch.quarantine import Quarantine
from router.dispatch.request_state import Attempt, ModelRouting, RequestState
from router.dispatch.token_log import request_of
from router.errors import Problem, RequestError, WorkerLost, busy, stopping
from router.placement.affinity import Sessions
from router.placement.cost import Estimate
from router.placement.decisions import Decisions
from router.placement.headroom import contending_workers
from router.placement.pins import NO_PIN, unusable_pin
from router.placement.traffic import TICK_SECONDS
from router.placement.view import WorkerView

_DEFAULT_SILENCE_SECONDS = 15  # for a worker whose model this router does not serve


class Dispatcher:
    def __init__(self, name: str, routings: Iterable[ModelRouting]) -> None:
        self.name, self.routings = name, {routing.model: routing for routing in routings}
        self.workers: dict[str, WorkerView] = {}  # the workers that have sent a first frame
        self.requests: dict[str, RequestState] = {}
        self.sessions, self.decisions = Sessions(), Decisions()
        self.counts = {"failovers": 0, "moves": 0, "late_refusals": 0}
        self._outbox: list[tuple[str, Command]] = []
        self._changed: dict[str, None] = {}  # an ordered set of request ids
        self._waiting: dict[RequestState, float] = {}  # requests without a worker, and since when
        self.holding = Holding()
        self._balancing = [Balancing(routing, self.holding) for routing in self.routings.values()]
        self._wanted: Wanted = set()
        self._saturated: set[tuple[ModelRouting, str]] = set()  # with an account, for one tick
        self._contending: set[str] = set()  # as the workers were last told
        self._quarantine, self._migrations = Quarantine(), Migrations(self)
        self.keeping = Keeping(self.workers, self.requests, self.send)

    @property
    def needs_worker(self) -> bool:
        """Whether a new worker would be put to use at once."""
        is_wanted = bool(self._waiting) or any(self.holding.queues.values())
        return is_wanted or any(w.load.is_draining for w in self.workers.values())

    def take(self) -> tuple[list[tuple[str, Command]], Iterable[str]]:
        """Returns the (worker, command) pairs to send, and the ids of requests that changed."""
        taken, self._outbox, self._changed = (self._outbox, self._changed), [], {}
        return taken

    def take_wanted(self) -> Wanted:
        wanted, self._wanted = self._wanted, set()
        return wanted | {(state.routing.model, state.groups) for state in self.requests.values()}

    def rejects_early(self, routing: ModelRouting, account: str) -> bool:
        """Sheds a flood before it is tokenized, which would take CPU time from the workers."""
        rejects = (routing, account) in self._saturated
        self.counts["late_refusals"] += rejects
        return rejects

    def start(self, state: RequestState, now: float) -> None:
        """The caller must `close` the request, however it ends."""
        self.requests[state.id], state.arrived = state, now
        self._wanted.add((state.routing.model, state.groups))
        self.holding.of(state).opened(state)
        self.keeping.arrive(state, now)
        self._place(state, now)

    def close(self, request: str) -> None:
        if state := self.requests.pop(request, None):
            self.holding.of(state).closed(state)
            self._end(state)

    def fail(self, state: RequestState, error: RequestError) -> None:
        if state.id in self.requests:
            self._end(state, error)

    def stop(self) -> None:
        for state in self.requests.values():
            self._end(state, stopping())

    def receive(self, worker: WorkerView, frame: Frame, now: float) -> None:
        is_new = worker.id not in self.workers
        has_changed = _kinds_of_work(frame.load) != _kinds_of_work(worker.load)
        # A link's first frame has the worker's past, which other routers have counted.
        if not is_new and (routing := self.routings.get(worker.info.model)):
            routing.counters.count_drafts(worker.load, frame.load)
        self.workers[worker.id] = worker
        worker.update_load(frame.load, now)
        if has_changed and worker.info.hardware:
            self._report_contention()
        if frame.events:
            self.sessions.settle(frame.events.sessions, worker.id)
            self.keeping.observe(frame.events, now)
            if not worker.apply_events(frame.events):
                self.send(worker.id, Resync())
        for notice in frame.notices:
            self._on_notice(worker, notice, now)
        if frame.hot_prefixes:
            self._migrations.set_hot_prefixes(worker, frame.hot_prefixes)
        if self._quarantine.release(worker.id) or is_new:
            self._place_waiting(now)

    def lose(self, worker: WorkerView, now: float) -> None:
        """Fails over the requests of a worker whose link has closed."""
        if not self.workers.pop(worker.id, None):
            return
        self._report_contention()
        self._migrations.lose(worker)
        for other in self.workers:
            self.send(other, Lost(worker.id))
        own = [state for state in self.requests.values() if state.runs_on(worker.id)]
        self._quarantine.count_loss(worker.id, [] if worker.load.is_draining else own, now)
        for state in own:
            self._abandon_attempt(state)
            state.timeline.end_attempt("lost", now)
            state.pin = NO_PIN
            # The batch queue counts an item's tries itself, since the count must outlive a router.
            if state.losses >= (1 if state.is_batch_item else state.routing.failover.max_tries):
                self._end(state, WorkerLost(state.losses))
            else:
                self.counts["failovers"] += 1
                self._place(state, now)

    def tick(self, now: float) -> list[str]:
        """Runs every `TICK_SECONDS`, and returns the silent workers, whose links must be closed.

        Silence is counted in ticks, so a router that was itself stalled drops no healthy worker.
        """
        for worker in self.workers.values():
            worker.silence += TICK_SECONDS
        self._saturated.clear()
        self._place_waiting(now)
        for routing in self.routings.values():
            own = (worker for worker in self.workers.values() if worker.info.model == routing.model)
            routing.costs.traffic.tick(sum(worker.load.pending for worker in own))
        for balancing in self._balancing:
            self._outbox += balancing.tick(self.workers.values(), now)
        self._migrations.advance(now)
        self.keeping.release_resumed()
        return [name for name, w in self.workers.items() if w.silence > self._max_silence(w)]

    def send(self, worker: str, command: Command) -> None:
        self._outbox.append((worker, command))

    def plans(self, state: RequestState, now: float) -> list[Estimate]:
        return self._quarantine.allowed(state, state.estimates(self.workers.values(), now))

    def start_attempt(self, state: RequestState, plans: list[Estimate], now: float) -> None:
        """Carries out the first plan, in place of any attempt that is running."""
        placement = plans[0].placement
        submit = state.next_submit(placement.decode.info.fingerprint, now)
        self._abandon_attempt(state)
        for worker, command in (commands := placement.commands(submit)):
            worker.sent(command)
            self.send(worker.id, command)
        state.attempt_count += 1
        state.attempt = attempt = Attempt(
            id=submit.request,
            decode=placement.decode.id,
            prefill=placement.prefill.id if placement.prefill else None,
            helpers=[(worker.id, command.request) for worker, command in commands[:-1]],
            is_running=True,
            is_pinned=bool(state.pin.decode),
            began=now,
            generated_before=state.log.generated,
            planned_hits=placement.prefix.blocks * BLOCK_TOKENS,
        )
        state.timeline.start_attempt(attempt.id, attempt.decode, attempt.prefill, now)
        self.decisions.add(state.id, state.routing.model, len(submit.tokens), state.home, plans)
        if state.attempt_count == 1 and not state.is_background:
            traffic = state.routing.costs.traffic
            traffic.placed(len(submit.tokens), attempt.planned_hits, plans[0].work)
        self._stop_waiting(state)
        self._quarantine.placed(state)

    def _on_notice(self, worker: WorkerView, notice: Notice, now: float) -> None:
        if isinstance(notice, Accepted | Refused):
            worker.answered(notice.request)
        elif isinstance(notice, Fetched) and (routing := self.routings.get(worker.info.model)):
            routing.counters.count_transfer(notice, worker.info.block_bytes)
        if not (state := self.requests.get(request_of(notice.request))):
            self._migrations.receive(notice, now)
            return
        attempt, self._changed[state.id] = state.attempt, None
        if not isinstance(notice, Tokens):
            state.timeline.add_notice(worker.id, worker.info.block_bytes, notice, now)
        if state.accepted:  # earlier refusals must not block the failover of an accepted request
            state.refusers.clear()
        if notice.request != attempt.id or not attempt.is_running:
            return
        if worker.id != attempt.prefill:
            self._on_decode_notice(state, notice, now)
        elif isinstance(notice, Accepted):
            attempt.prefill_cached = notice.cached_tokens
        elif isinstance(notice, Started):
            attempt.prefill_cached = max(notice.cached_tokens, notice.fetched_tokens)

    def _on_decode_notice(self, state: RequestState, notice: Notice, now: float) -> None:
        if isinstance(notice, Tokens):
            self._on_tokens(state, notice, now)
        elif isinstance(notice, Scores) and state.prompt_log:
            state.prompt_log.append(notice)
        elif isinstance(notice, Accepted):
            state.attempt.decode_cached = notice.cached_tokens
            state.accepted, state.pin = True, NO_PIN
            state.refusers.clear()
        elif isinstance(notice, Started):
            state.attempt.started = notice
            self._abort_helpers(state.attempt)
        elif isinstance(notice, Refused):
            self._abort(state.attempt)
            state.refusers.add(state.attempt.decode)
            self._place(state, now)
        elif isinstance(notice, Failed):
            self._end(state, _error_for(notice))

    def _on_tokens(self, state: RequestState, notice: Tokens, now: float) -> None:
        log, attempt = state.log, state.attempt
        if state.is_prompt_only:
            if not (state.is_background or any(choice.finish for choice in log.choices)):
                state.routing.costs.traffic.started()  # its worker has counted it as pending
            log.skip(notice.choice)
            attempt.is_running = not log.ended
            return
        if not (count := log.append(notice)):
            return
        if state.timeline.ttft is None and not state.is_background:
            state.routing.costs.traffic.started()
        state.timeline.add_tokens(notice.choice, count, now)
        if log.error:
            self._abort(attempt)
        elif log.choices[notice.choice].finish:
            attempt.is_running = not log.ended
            if not notice.finish:  # a stop string matched, which only the router can see
                self.send(attempt.decode, Abort(attempt.id, notice.choice))
            if log.ended:
                self.keeping.finish(state, now)

    def _place(self, state: RequestState, now: float) -> None:
        estimates = state.estimates(self.workers.values(), now)
        if not estimates and state.pin:
            self._end(state, busy() if state.refusers else unusable_pin(state.pin))
        elif not estimates:
            self._wait_for_worker(state, now)
        elif not (plans := self._quarantine.allowed(state, estimates)):
            self.holding.of(state).remove(state)
            self._waiting[state] = now  # waiting for another request's trial has no deadline
        else:
            self._admit(state, plans, now)

    def _admit(self, state: RequestState, plans: list[Estimate], now: float) -> None:
        """Starts the request, holds it back, or refuses it if it is new and would wait too long."""
        holding, others = self.holding.of(state), self.requests.values()
        is_new = state not in holding
        held = holding.wait(now) if is_new else 0
        if is_new and not (plans := within_deadline(state, plans, others, held)):
            self.counts["late_refusals"] += 1
            if is_saturated(state, self.workers.values(), others, held, now):
                self._saturated.add((state.routing, state.account))
            self._end(state, busy())
        elif holding.admit(state, plans, now):
            self.start_attempt(state, plans, now)
        elif is_new and holding.is_full(state, len({plan.placement.decode for plan in plans})):
            self._end(state, busy())
        else:
            self._waiting.pop(state, None)

    def _wait_for_worker(self, state: RequestState, now: float) -> None:
        is_first_wait = state not in self._waiting and state not in self.holding.of(state)
        self.holding.of(state).remove(state)
        waited = now - self._waiting.setdefault(state, now)
        # A flex request that has begun waits without limit, and a new one goes back to its queue.
        patience = math.inf if state.is_flex else state.routing.failover.wait_seconds
        is_returned = state.is_batch_item or (state.is_flex and not state.accepted)
        if is_first_wait and not state.accepted and not self._may_wait(state):
            self._end(state, busy())
        elif is_returned or waited >= patience:
            message = f"No worker is ready for {state.routing.model}."
            self._end(state, RequestError(Problem.UNAVAILABLE, message))

    def _may_wait(self, state: RequestState) -> bool:
        if state.refusers or not state.submit.may_queue:
            return False
        own = (other for other in self._waiting if other.routing is state.routing)
        return sum(not other.accepted for other in own) <= state.routing.max_waiting

    def _place_waiting(self, now: float) -> None:
        for state in list(self._waiting):
            self._place(state, now)
        for holding in self.holding.queues.values():
            holding.release(lambda state: self._place(state, now), now)
            for state in holding.expired(now):
                self.counts["late_refusals"] += 1
                self._end(state, busy())

    def _stop_waiting(self, state: RequestState) -> None:
        self._waiting.pop(state, None)
        self.holding.of(state).remove(state)

    def _end(self, state: RequestState, error: RequestError | None = None) -> None:
        if not state.log.ended:
            state.log.end(error)
            self._abort(state.attempt)
        self._stop_waiting(state)
        self._changed[state.id] = None

    def _abandon_attempt(self, state: RequestState) -> None:
        """Aborts an attempt that another will continue, and records the cache hits to bill."""
        if (attempt := state.attempt).is_running and state.first_cached is None:
            state.first_cached = attempt.cached_tokens if attempt.started else attempt.planned_hits
        self._abort(attempt)

    def _abort(self, attempt: Attempt) -> None:
        if attempt.is_running:
            attempt.is_running = False
            self.send(attempt.decode, Abort(attempt.id))
        self._abort_helpers(attempt)

    def _abort_helpers(self, attempt: Attempt) -> None:
        for worker, request in attempt.helpers:
            self.send(worker, Abort(request))
        attempt.helpers = []

    def _max_silence(self, worker: WorkerView) -> float:
        routing = self.routings.get(worker.info.model)
        return routing.failover.silence_seconds if routing else _DEFAULT_SILENCE_SECONDS

    def _report_contention(self) -> None:
        before, self._contending = self._contending, contending_workers(self.workers.values())
        for worker in sorted(before ^ self._contending):
            self.send(worker, Contention(worker in self._contending))


def _kinds_of_work(load: Load) -> tuple[bool, bool]:
    """Returns whether a worker has interactive requests, and whether it has background ones."""
    return bool(load.running or load.waiting), bool(load.background)


def _error_for(notice: Failed) -> RequestError:
    if notice.cause == "image":
        return RequestError(Problem.FAILED, f"An image could not be encoded: {notice.detail}.")
    message = f"The reply could not be held to its format or tools: {notice.detail}."
    return RequestError(Problem.INVALID, message)
