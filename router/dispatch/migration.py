"""Migrates running requests off draining or overloaded workers, and hot prefixes off draining ones.

An `auto` worker that becomes a prefill worker sheds its streams in the same way as a draining one.
A request keeps decoding while the target prefetches its KV, and only then resumes on the target.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from baton.blocks import BLOCK_TOKENS
from baton.hashing import checkpoints_near
from baton.messages import Accepted, CachedPrefix, Command, Fetched, Notice, Prefetch, Started
from baton.pauses import PauseBound
from router.dispatch.request_state import RequestState
from router.placement.cost import Estimate
from router.placement.prefix import PrefixMatcher
from router.placement.rebalance import Decode, best_target, is_overloaded
from router.placement.view import WorkerView

# Concurrent migrations from one worker. Prefetches do not show in a target's load, so more of them
# would all choose the same target.
_MAX_CONCURRENT = 4
_DRAIN_SECONDS, _REBALANCE_SECONDS = 0.5, 30  # between tries to migrate the same request
_LONG_RUNNING_TOKENS = 32
_MOVE_STEPS = 2  # for which a migration pauses a stream
_NEWER = 1e-3  # added to a migrated session's timestamp, so that the target becomes its home


class Owner(Protocol):
    """The part of `Dispatcher` that migrations use."""

    name: str
    workers: dict[str, WorkerView]
    requests: dict[str, RequestState]
    counts: dict[str, int]

    def send(self, worker: str, command: Command) -> None: ...

    def plans(self, state: RequestState, now: float) -> list[Estimate]: ...

    def start_attempt(self, state: RequestState, plans: list[Estimate], now: float) -> None: ...


@dataclass
class _Migration:
    source: WorkerView
    target: WorkerView
    prefixes: deque[CachedPrefix]  # still to be copied
    state: RequestState | None = None  # None if only a cached prefix migrates


class Migrations:
    def __init__(self, owner: Owner) -> None:
        self._owner, self._numbers = owner, count()
        self._copying: dict[str, _Migration] = {}  # by the id of the prefetch in flight
        self._hot: dict[WorkerView, deque[CachedPrefix]] = {}

    def set_hot_prefixes(self, worker: WorkerView, hot: list[CachedPrefix]) -> None:
        self._hot[worker] = deque(hot)

    def lose(self, worker: WorkerView) -> None:
        self._hot.pop(worker, None)
        copying = self._copying.items()
        self._copying = {name: m for name, m in copying if worker not in (m.source, m.target)}

    def receive(self, notice: Notice, now: float) -> None:
        if isinstance(notice, Accepted | Fetched):
            return
        if not (migration := self._copying.pop(notice.request, None)):
            return
        if isinstance(notice, Started):  # otherwise the target had no room
            self._continue(migration, now)
        if migration.source.load.is_draining or migration.source.role == "prefill":
            self.advance(now)

    def advance(self, now: float) -> None:
        migrating = {migration.state for migration in self._copying.values()}
        running: defaultdict[str, list[RequestState]] = defaultdict(list)
        for state in self._owner.requests.values():
            if state.attempt.is_running and state.accepted and state not in migrating:
                running[state.attempt.decode].append(state)
        for name, worker in self._owner.workers.items():
            if worker.load.is_draining:
                self._drain(worker, running[name], now)
                self._migrate_cache(worker, now)
            elif worker.role == "prefill":
                leaving = [s for s in running[name] if _leaves_prefill_worker(s, worker)]
                self._drain(worker, leaving, now)
            elif running[name] and not self._leaving(worker):
                self._rebalance(worker, running[name], now)

    def _leaving(self, worker: WorkerView) -> list[_Migration]:
        return [migration for migration in self._copying.values() if migration.source is worker]

    def _drain(self, source: WorkerView, running: list[RequestState], now: float) -> None:
        """A request stays on the draining worker while no other worker has room for it."""
        due = [state for state in running if now - state.migrated_at >= _DRAIN_SECONDS]
        due.sort(key=lambda state: (state.is_background, state.migrated_at))
        failures = 0
        for state in due:
            if len(self._leaving(source)) + failures >= _MAX_CONCURRENT:
                return
            state.migrated_at, size = now, state.size
            # Only a draining worker's streams must leave even if that makes others late.
            plans = (p for p in self._owner.plans(state, now) if p.fits or source.load.is_draining)
            targets = (
                plan.placement.decode for plan in plans if plan.placement.decode is not source
            )
            if target := next((each for each in targets if each.has_room(*size)), None):
                self._begin(state, source, target, now)
            else:
                failures += 1

    def _rebalance(self, source: WorkerView, running: list[RequestState], now: float) -> None:
        costs = running[0].routing.costs
        if not is_overloaded(source, costs):
            return
        interactive = (state for state in running if not state.is_background)
        due = (state for state in interactive if now - state.migrated_at >= _REBALANCE_SECONDS)
        if decodes := {s: _as_decode(s) for s in due if s.attempt_tokens >= _LONG_RUNNING_TOKENS}:
            state = max(decodes, key=lambda each: decodes[each].remaining)
            peers = state.routing.workers_of(self._owner.workers.values(), state.groups)
            if target := best_target(decodes[state], source, peers, costs):
                self._begin(state, source, target, now)

    def _migrate_cache(self, source: WorkerView, now: float) -> None:
        """Copies hot prefixes one at a time, each to the peer with the most unused blocks."""
        prefixes = self._hot.get(source)
        while prefixes and all(migration.state for migration in self._leaving(source)):
            peers = [w for w in self._owner.workers.values() if _can_replace(w, source)]
            if not peers:
                return
            target = max(peers, key=_unused_blocks)
            self._continue(_Migration(source, target, _transfers([prefixes.popleft()])), now)

    def _begin(self, state: RequestState, old: WorkerView, new: WorkerView, now: float) -> None:
        state.migrated_at, fingerprint = now, old.info.fingerprint
        prefixes = state.prefixes(fingerprint) if new.info.fingerprint == fingerprint else []
        if prefixes and old.info.state_bytes:  # the next turn may go on from the prompt's end
            ends = checkpoints_near(len(state.submit.tokens))
            prefixes[0].checkpoints = sorted(end // BLOCK_TOKENS for end in ends)
        self._continue(_Migration(old, new, _transfers(prefixes), state), now)

    def _continue(self, migration: _Migration, now: float) -> None:
        """Copies the next prefix, or after the last one resumes the request on the target."""
        owner, state, target = self._owner, migration.state, migration.target
        if state and not state.runs_on(migration.source.id):
            return
        while migration.prefixes:
            if prefetch := self._prefetch(migration, migration.prefixes.popleft()):
                self._copying[prefetch.request] = migration
                owner.send(target.id, prefetch)
                return
        plans = owner.plans(state, now) if state else []
        if state and (plans := [plan for plan in plans if plan.placement.decode is target]):
            owner.counts["moves"] += 1
            owner.start_attempt(state, plans, now)

    def _prefetch(self, migration: _Migration, prefix: CachedPrefix) -> Prefetch | None:
        matcher = PrefixMatcher(prefix.hashes, len(prefix.hashes))
        source, target = migration.source, migration.target
        blocks = source.usable(prefix.hashes, matcher.match(source.cached["device"]))
        held = min(blocks, matcher.match(target.cached["device"]))
        has_all = blocks == target.usable(prefix.hashes, held)
        if not blocks or (has_all and not prefix.sessions):
            return None
        return Prefetch(
            request=f"copy-{self._owner.name}-{next(self._numbers)}",
            root=prefix.root,
            hashes=prefix.hashes[:blocks],
            source=migration.source.info.peer,
            sessions={key: at + _NEWER for key, at in prefix.sessions.items()},
            is_background=bool(migration.state and migration.state.is_background),
        )


def _transfers(prefixes: list[CachedPrefix]) -> deque[CachedPrefix]:
    """A transfer carries only its last checkpoint, so each earlier one gets a prefix of its own."""
    transfers = deque[CachedPrefix]()
    for prefix in prefixes:
        transfers += (CachedPrefix(prefix.root, prefix.hashes[:end]) for end in prefix.checkpoints)
        transfers.append(prefix)
    return transfers


def _leaves_prefill_worker(state: RequestState, worker: WorkerView) -> bool:
    """A request without a token stays for now, since a new attempt would delay the first.

    So does a stream whose whole reply would not make up for the pause, under a set ITL target.
    """
    if state.is_background or state.attempt.is_pinned or not state.attempt_tokens:
        return False
    costs, rates, speedup = state.routing.costs, worker.load.rates, worker.load.draft_speedup
    margin = PauseBound(costs.targets.inter_token).margin(rates, speedup)
    return margin * costs.traffic.output_tokens / speedup > _MOVE_STEPS * rates.seconds_per_step


def _as_decode(state: RequestState) -> Decode:
    """Expects a request to generate a typical reply more, or as much again as it already has."""
    (tokens, choices), submit = state.size, state.submit
    generated = tokens - len(submit.tokens)
    expected = max(generated, state.routing.costs.traffic.output_tokens)
    return Decode(tokens, choices, min(submit.max_tokens - generated, expected))


def _can_replace(worker: WorkerView, source: WorkerView) -> bool:
    fields = ("model", "compatibility_hash", "group", "fingerprint")
    is_alike = all(getattr(worker.info, name) == getattr(source.info, name) for name in fields)
    return is_alike and not worker.load.is_draining


def _unused_blocks(worker: WorkerView) -> tuple[int, int]:
    unpinned = worker.info.blocks_total - worker.load.blocks_in_use
    return unpinned - worker.load.blocks_cached, unpinned
