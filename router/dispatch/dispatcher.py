"""Keeps every request on a worker until it ends. Pure: frames and the time in, commands out."""

from collections.abc import Iterable

from baton.messages import (
    Accepted,
    Command,
    Crowded,
    Fetched,
    Frame,
    Load,
    Lost,
    Notice,
    Refused,
    Resync,
    Tokens,
)
from baton.specs import BLOCK_TOKENS
from router.dispatch.admission import in_time, is_swamped
from router.dispatch.migration import Migrations
from router.dispatch.pressure import Wanted
from router.dispatch.quarantine import Quarantine
from router.dispatch.request_state import ModelRouting, RequestState
from router.dispatch.token_log import request_of
from router.errors import Problem, RequestError, WorkerLost, busy
from router.placement.affinity import Sessions
from router.placement.cost import Estimate
from router.placement.decisions import Decisions
from router.placement.headroom import crowded
from router.placement.pins import NO_PIN, cannot_follow
from router.placement.view import WorkerView

TICK_SECONDS = 0.25
_OTHERS_SILENCE_SECONDS = 15  # for the worker of a model that this router does not serve


class Dispatcher:
    """After each call, its owner must `take` what has come of it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.workers: dict[str, WorkerView] = {}  # those whose snapshot has arrived
        self.tickets: dict[str, RequestState] = {}
        self.rules: dict[str, ModelRouting] = {}  # by model
        self.sessions, self.decisions = Sessions(), Decisions()
        self.counts = {"failovers": 0, "moves": 0, "late_refusals": 0}
        self._commands: list[tuple[str, Command]] = []
        self._changed: dict[str, None] = {}
        self._waiting: dict[RequestState, float] = {}  # that have no worker, and since when
        self._wanted: Wanted = set()
        self._swamped: set[tuple[ModelRouting, str]] = (
            set()
        )  # models and accounts, until the next tick
        self._crowded: set[str] = set()  # as the workers were last told
        self._quarantine, self._migrations = Quarantine(), Migrations(self)

    @property
    def is_short(self) -> bool:
        """Whether a new worker would be put to use at once."""
        return bool(self._waiting) or any(w.load.is_draining for w in self.workers.values())

    def take(self) -> tuple[list[tuple[str, Command]], Iterable[str]]:
        """The commands for each worker, and the requests that have news."""
        taken, self._commands, self._changed = (self._commands, self._changed), [], {}
        return taken

    def take_wanted(self) -> Wanted:
        wanted, self._wanted = self._wanted, set()
        return wanted | {(ticket.rules.model, ticket.groups) for ticket in self.tickets.values()}

    def refuses_unread(self, rules: ModelRouting, account: str) -> bool:
        """A flood is turned away before it is tokenized, which would take the workers' cores."""
        refuses = (rules, account) in self._swamped
        self.counts["late_refusals"] += refuses
        return refuses

    def start(self, ticket: RequestState, now: float) -> None:
        """Its owner must `close` it, however things end."""
        self.tickets[ticket.id], ticket.arrived = ticket, now
        self._wanted.add((ticket.rules.model, ticket.groups))
        self._place(ticket, now)

    def close(self, request: str) -> None:
        if ticket := self.tickets.pop(request, None):
            self._end(ticket)

    def stop(self) -> None:
        for ticket in self.tickets.values():
            self._end(ticket, RequestError(Problem.UNAVAILABLE, "The router is stopping."))

    def receive(self, worker: WorkerView, frame: Frame, now: float) -> None:
        is_new = worker.id not in self.workers
        has_changed = _kinds_of_work(frame.load) != _kinds_of_work(worker.load)
        self.workers[worker.id] = worker
        worker.report(frame.load, now)
        if has_changed and worker.info.hardware:
            self._tell_crowded()
        if frame.events:
            self.sessions.settle(frame.events.sessions, worker.id)
            if not worker.follow(frame.events):
                self.send(worker.id, Resync())
        for notice in frame.notices:
            self._hear(worker, notice, now)
        if frame.hot:
            self._migrations.offered(worker, frame.hot)
        if self._quarantine.acquit(worker.id) or is_new:
            self._place_waiting(now)

    def lose(self, worker: WorkerView, now: float) -> None:
        """Its link has closed."""
        if not self.workers.pop(worker.id, None):
            return
        self._tell_crowded()
        self._migrations.lose(worker)
        for other in self.workers:
            self.send(other, Lost(worker.id))
        placed = (ticket for ticket in self.tickets.values() if ticket.lifecycle.is_placed)
        own = [ticket for ticket in placed if ticket.lifecycle.decode == worker.id]
        self._quarantine.charge(worker.id, [] if worker.load.is_draining else own, now)
        for ticket in own:
            ticket.lifecycle.leave()
            ticket.timeline.leave("lost", now)
            ticket.pin = NO_PIN
            # The queue counts an item's tries itself, since they must outlast a router.
            if ticket.losses >= (1 if ticket.is_background else ticket.rules.failover.max_tries):
                self._end(ticket, WorkerLost(ticket.losses))
            else:
                self.counts["failovers"] += 1
                self._place(ticket, now)

    def tick(self, now: float) -> list[str]:
        """Call it every `TICK_SECONDS`. Returns the workers whose links are to be cut.

        Silence is counted in ticks, so a router that was itself stalled blames no worker.
        """
        for worker in self.workers.values():
            worker.silence += TICK_SECONDS
        self._swamped.clear()
        self._place_waiting(now)
        self._migrations.advance(now)
        return [name for name, w in self.workers.items() if w.silence > self._patience_with(w)]

    def send(self, worker: str, command: Command) -> None:
        self._commands.append((worker, command))

    def plans(self, ticket: RequestState, now: float) -> list[Estimate]:
        return self._allowed(ticket, ticket.estimates(self.workers.values(), now))

    def follow(self, ticket: RequestState, plans: list[Estimate], now: float) -> None:
        """Begins an attempt by the first plan, in the place of any that is running."""
        placement, lifecycle = plans[0].placement, ticket.lifecycle
        submit = ticket.order(placement.decode.info.fingerprint, now)
        orders, prefill = placement.orders(submit), placement.prefill
        for worker, order in orders:
            worker.sent(order)
        named = [(worker.id, order) for worker, order in orders]
        expected = placement.supply.blocks * BLOCK_TOKENS
        lifecycle.begin(named, prefill.id if prefill else None, expected)
        ticket.timeline.begin(submit.request, lifecycle.decode, lifecycle.prefill, now)
        ticket.placed, ticket.had_generated = now, lifecycle.generated
        self.decisions.note(ticket.id, ticket.rules.model, len(submit.tokens), ticket.home, plans)
        self._waiting.pop(ticket, None)
        self._quarantine.placed(ticket)
        self._collect(ticket)

    def _hear(self, worker: WorkerView, notice: Notice, now: float) -> None:
        if isinstance(notice, Accepted | Refused):
            worker.answered(notice.request)
        elif isinstance(notice, Fetched) and (rules := self.rules.get(worker.info.model)):
            rules.tally.fetched(notice, worker.info.block_bytes)
        if not (ticket := self.tickets.get(request_of(notice.request))):
            self._migrations.receive(notice, now)
            return
        lifecycle = ticket.lifecycle
        was_placed = lifecycle.is_placed
        taken = lifecycle.receive(worker.id, notice)
        if not isinstance(notice, Tokens):
            ticket.timeline.hear(worker.id, worker.info.block_bytes, notice, now)
        elif taken:
            ticket.timeline.generated(notice.choice, taken, now)
        self._collect(ticket)
        if lifecycle.accepted:  # a stream that has begun is never turned away as busy
            ticket.refusers.clear()
            ticket.pin = NO_PIN
        if was_placed and not (lifecycle.is_placed or lifecycle.ended):
            ticket.refusers.add(worker.id)
            self._place(ticket, now)

    def _place(self, ticket: RequestState, now: float) -> None:
        estimates = ticket.estimates(self.workers.values(), now)
        if not estimates and ticket.pin:
            self._end(ticket, busy() if ticket.refusers else cannot_follow(ticket.pin))
        elif not estimates:
            self._wait(ticket, now)
        elif not (plans := self._allowed(ticket, estimates)):
            self._waiting[ticket] = now  # for its turn, which has no deadline
            self._collect(ticket)
        elif plans := in_time(ticket, plans, self.tickets.values()):
            self.follow(ticket, plans, now)
        else:
            self.counts["late_refusals"] += 1
            if is_swamped(ticket, self.workers.values(), self.tickets.values(), now):
                self._swamped.add((ticket.rules, ticket.account))
            self._end(ticket, busy())

    def _allowed(self, ticket: RequestState, estimates: list[Estimate]) -> list[Estimate]:
        return [
            each for each in estimates if self._quarantine.allows(ticket, each.placement.decode.id)
        ]

    def _wait(self, ticket: RequestState, now: float) -> None:
        """No decode worker can take it now."""
        rules, is_new = ticket.rules, not ticket.lifecycle.accepted
        is_first_wait = ticket not in self._waiting
        waited = now - self._waiting.setdefault(ticket, now)
        if is_new and is_first_wait and self._turns_away(ticket):
            self._end(ticket, busy())
        elif ticket.is_background or waited >= rules.failover.wait_seconds:
            message = f"No worker is ready for {rules.model}."
            self._end(ticket, RequestError(Problem.UNAVAILABLE, message))
        elif is_first_wait:
            self._collect(ticket)

    def _turns_away(self, ticket: RequestState) -> bool:
        if ticket.refusers or not ticket.lifecycle.submit.may_queue:
            return True
        own = (other for other in self._waiting if other.rules is ticket.rules)
        return sum(not other.lifecycle.accepted for other in own) > ticket.rules.most_waiting

    def _place_waiting(self, now: float) -> None:
        for ticket in list(self._waiting):
            self._place(ticket, now)

    def _end(self, ticket: RequestState, error: RequestError | None = None) -> None:
        ticket.lifecycle.end(error)
        self._waiting.pop(ticket, None)
        self._collect(ticket)

    def _collect(self, ticket: RequestState) -> None:
        if commands := ticket.lifecycle.commands:
            self._commands += commands
            commands.clear()
        self._changed[ticket.id] = None

    def _patience_with(self, worker: WorkerView) -> float:
        rules = self.rules.get(worker.info.model)
        return rules.failover.silence_seconds if rules else _OTHERS_SILENCE_SECONDS

    def _tell_crowded(self) -> None:
        told, self._crowded = self._crowded, crowded(self.workers.values())
        for worker in sorted(told ^ self._crowded):
            self.send(worker, Crowded(worker in self._crowded))


def _kinds_of_work(load: Load) -> tuple[bool, bool]:
    return bool(load.running or load.waiting), bool(load.background)
