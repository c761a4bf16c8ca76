"""Moves streams and hot sessions off workers that drain or are overloaded.

A stream runs on while its blocks are copied, and only then resumes at their new place.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from baton.messages import Accepted, CachedPrefix, Command, Fetched, Notice, Prefetch, Started
from router.dispatch.request_state import RequestState
from router.placement.cost import Estimate
from router.placement.prefix import Prefix
from router.placement.rebalance import Stream, best_move, is_overloaded
from router.placement.view import WorkerView

_AT_ONCE = 4  # off one worker; a copy is not in its target's load, so more would herd
_RETRY_SECONDS, _REST_SECONDS = 0.5, 30  # between a stream's moves, to drain and to rebalance
_LONG_RUNNING_TOKENS = 32
_MOMENT = 1e-3  # by which a copy of a session is newer than its original


class Owner(Protocol):
    name: str
    workers: dict[str, WorkerView]
    tickets: dict[str, RequestState]
    counts: dict[str, int]

    def send(self, worker: str, command: Command) -> None: ...

    def plans(self, ticket: RequestState, now: float) -> list[Estimate]: ...

    def follow(self, ticket: RequestState, plans: list[Estimate], now: float) -> None: ...


@dataclass
class _Move:
    source: WorkerView
    target: WorkerView
    chains: deque[CachedPrefix]  # that are yet to be copied
    ticket: RequestState | None = None


class Migrations:
    def __init__(self, owner: Owner) -> None:
        self._owner, self._numbers = owner, count()
        self._copying: dict[str, _Move] = {}  # by the request that its target was sent
        self._hot: dict[WorkerView, deque[CachedPrefix]] = {}

    def offered(self, worker: WorkerView, hot: list[CachedPrefix]) -> None:
        self._hot[worker] = deque(hot)

    def lose(self, worker: WorkerView) -> None:
        self._hot.pop(worker, None)
        self._copying = {
            name: move
            for name, move in self._copying.items()
            if worker not in (move.source, move.target)
        }

    def receive(self, notice: Notice, now: float) -> None:
        if isinstance(notice, Accepted | Fetched):
            return
        if not (move := self._copying.pop(notice.request, None)):
            return
        if isinstance(notice, Started):  # or else the target had no room
            self._go_on(move, now)
        if move.source.load.is_draining:
            self.advance(now)

    def advance(self, now: float) -> None:
        moving = {move.ticket for move in self._copying.values()}
        placed: defaultdict[str, list[RequestState]] = defaultdict(list)
        for ticket in self._owner.tickets.values():
            if ticket.lifecycle.is_placed and ticket.lifecycle.accepted and ticket not in moving:
                placed[ticket.lifecycle.decode].append(ticket)
        for name, worker in self._owner.workers.items():
            if worker.load.is_draining:
                self._evacuate(worker, placed[name], now)
                self._migrate_cache(worker, now)
            elif placed[name] and not self._moves_off(worker):
                self._relieve(worker, placed[name], now)

    def _moves_off(self, worker: WorkerView) -> list[_Move]:
        return [move for move in self._copying.values() if move.source is worker]

    def _evacuate(self, source: WorkerView, tickets: list[RequestState], now: float) -> None:
        """A stream for which no worker has room is better off where it is."""
        due = [ticket for ticket in tickets if now - ticket.moved >= _RETRY_SECONDS]
        due.sort(key=lambda ticket: (ticket.is_background, ticket.moved))
        failures = 0
        for ticket in due:
            if len(self._moves_off(source)) + failures >= _AT_ONCE:
                return
            ticket.moved, size = now, ticket.size
            targets = (plan.placement.decode for plan in self._owner.plans(ticket, now))
            if target := next((each for each in targets if each.has_room(*size)), None):
                self._begin(ticket, source, target, now)
            else:
                failures += 1

    def _relieve(self, source: WorkerView, tickets: list[RequestState], now: float) -> None:
        costs = tickets[0].rules.costs
        if not is_overloaded(source, costs):
            return
        rested = (t for t in tickets if now - t.moved >= _REST_SECONDS and not t.is_background)
        decodes = {t: _stream(t) for t in rested if t.progress >= _LONG_RUNNING_TOKENS}
        if decodes:
            ticket = max(decodes, key=lambda each: decodes[each].remaining)
            peers = ticket.rules.workers_of(self._owner.workers.values(), ticket.groups)
            if target := best_move(decodes[ticket], source, peers, costs):
                self._begin(ticket, source, target, now)

    def _migrate_cache(self, source: WorkerView, now: float) -> None:
        chains = self._hot.get(source)
        while chains and all(move.ticket for move in self._moves_off(source)):
            heirs = [w for w in self._owner.workers.values() if _can_inherit(w, source)]
            if not heirs:
                return
            target = max(heirs, key=_unused_blocks)
            self._go_on(_Move(source, target, deque([chains.popleft()])), now)

    def _begin(
        self, ticket: RequestState, source: WorkerView, target: WorkerView, now: float
    ) -> None:
        ticket.moved, fingerprint = now, source.info.fingerprint
        chains = ticket.chains(fingerprint) if target.info.fingerprint == fingerprint else []
        self._go_on(_Move(source, target, deque(chains), ticket), now)

    def _go_on(self, move: _Move, now: float) -> None:
        """Copies the next chain, or after the last one moves the stream."""
        ticket = move.ticket
        if ticket and not (
            ticket.lifecycle.is_placed and ticket.lifecycle.decode == move.source.id
        ):
            return
        while move.chains:
            if order := self._copy_order(move, move.chains.popleft()):
                self._copying[order.request] = move
                self._owner.send(move.target.id, order)
                return
        if ticket:
            plans = [p for p in self._owner.plans(ticket, now) if p.placement.decode is move.target]
            if plans:
                self._owner.counts["moves"] += 1
                self._owner.follow(ticket, plans, now)

    def _copy_order(self, move: _Move, chain: CachedPrefix) -> Prefetch | None:
        whole = Prefix(chain.hashes, len(chain.hashes))
        blocks = whole.held(move.source.held["device"])
        if not blocks or (blocks <= whole.held(move.target.held["device"]) and not chain.sessions):
            return None
        return Prefetch(
            request=f"copy-{self._owner.name}-{next(self._numbers)}",
            root=chain.root,
            hashes=chain.hashes[:blocks],
            source=move.source.info.peer,
            sessions={key: at + _MOMENT for key, at in chain.sessions.items()},
            is_background=bool(move.ticket and move.ticket.is_background),
        )


def _stream(ticket: RequestState) -> Stream:
    """One that has run long is taken to run as long again."""
    (tokens, choices), submit = ticket.size, ticket.lifecycle.submit
    generated = tokens - len(submit.tokens)
    expected = max(generated, ticket.rules.costs.output_tokens)
    return Stream(tokens, choices, min(submit.max_tokens - generated, expected))


def _can_inherit(worker: WorkerView, source: WorkerView) -> bool:
    facts = ("model", "edition", "group", "fingerprint")
    is_alike = all(getattr(worker.info, name) == getattr(source.info, name) for name in facts)
    return is_alike and not worker.load.is_draining


def _unused_blocks(worker: WorkerView) -> tuple[int, int]:
    unpinned = worker.info.blocks_total - worker.load.blocks_in_use
    return unpinned - worker.load.blocks_cached, unpinned
