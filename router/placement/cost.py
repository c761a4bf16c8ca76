"""One estimate, in seconds, for each way to serve a request. docs/routing.md explains the terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec import Struct

from baton.hashing import reusable_blocks
from baton.rates import Rates
from baton.specs import BLOCK_TOKENS, Role, Targets, blocks_for
from router.placement.candidates import Candidate, standings
from router.placement.plans import Demand, Placement, Supply
from router.placement.view import WorkerView

# Streams that may start on a decode worker while it computes a prompt, and be slowed by it.
# This is why a long prompt goes to a prefill worker even on an idle cluster.
_EXPECTED_STREAMS = 4
AFFINITY = 0.25  # of the TTFT target, for leaving a session's worker
_REUSE = 0.25  # the chance that an evicted block would have been wanted again
_STEEPNESS = 8  # of a delay's cost, as a latency passes its target
_QUEUEING = 10  # those who wait behind a long prompt are mostly short, with less time to spare
UNLOADED = 5  # a long prompt may take this many times what it would on an idle worker
_LEAST_OUTPUT_TOKENS = 32


class Estimate(Struct):
    cost: float  # the sum of the terms
    placement: Placement
    ttft: float
    inter_token: float
    terms: tuple[float, ...]


TERMS = "first_token", "generation", "interference", "queueing", "affinity", "eviction"


@dataclass
class CostModel:
    targets: Targets = field(default_factory=Targets)
    fetches: bool = True  # from any peer, and not only from a request's prefill worker
    output_tokens: float = 128  # of a typical reply

    def finished(self, output_tokens: int) -> None:
        self.output_tokens += (max(output_tokens, _LEAST_OUTPUT_TOKENS) - self.output_tokens) / 64

    def inter_token_target(self, rates: Rates) -> float:
        return self.targets.inter_token or max(UNLOADED * rates.seconds_per_step, 0.025)

    def estimates(
        self, demand: Demand, workers: Sequence[WorkerView], now: float
    ) -> list[Estimate]:
        """The cheapest first. There is none if no decode worker can hold the prompt."""
        found, blocks = [], blocks_for(demand.tokens)
        workers = [worker for worker in workers if blocks <= worker.info.blocks_total]
        for fingerprint, hashes in demand.hashes.items():
            if own := [worker for worker in workers if worker.info.fingerprint == fingerprint]:
                found += _Decision(self, demand, standings(own, hashes, demand, now)).estimates()
        return sorted(found, key=attrgetter("cost"))


class _Prefill(Struct):
    worker: Candidate
    supply: Supply
    work: float  # in seconds of the worker's steps
    done: float  # when the prompt is computed
    wait: float  # of that, for room
    queueing: float
    eviction: float


class _Decision:
    """The best holder and the best prefill worker hardly depend on the decode worker.

    So each is chosen once, and the time that a decision takes grows only as the workers do.
    """

    def __init__(self, model: CostModel, demand: Demand, workers: list[Candidate]) -> None:
        self._demand, self._workers, self._output = demand, workers, model.output_tokens
        self._blocks, self._reusable = blocks_for(demand.tokens), reusable_blocks(demand.tokens)
        holder = max(workers, key=_worth_as_a_holder)
        self._holder = holder.supply()
        # With no room to load into, it can give only what is in its pool.
        fetches = model.fetches and not demand.pin.prefill
        if not fetches or holder.loaded > max(_room(holder), 0):
            self._holder = Supply(holder.view, holder.held if fetches else 0)
        targets, fastest = (
            model.targets,
            min(workers, key=attrgetter("rates.seconds_per_token")).rates,
        )
        self._unit = targets.ttft
        self._ttft = max(targets.ttft, UNLOADED * fastest.prompt_seconds(0, demand.tokens))
        self._inter_token = model.inter_token_target(fastest)

    def estimates(self) -> list[Estimate]:
        end = self._reusable * BLOCK_TOKENS
        workers = [w for w in self._workers if not w.load.is_draining]  # such a one only gives
        pin = self._demand.pin
        prefills = [self._prefill(w, end) for w in _eligible(workers, "prefill", pin.prefill)]
        remote = min(prefills, key=self._prefill_cost, default=None)
        decodes = _eligible(workers, "decode", pin.decode)
        return [plan for worker in decodes for plan in self._plans(worker, remote)]

    def _prefill(self, worker: Candidate, end: int) -> _Prefill:
        supply, load = self._supply(worker), worker.load
        start = supply.blocks * BLOCK_TOKENS
        work, wait = worker.rates.prompt_seconds(start, end), self._wait(worker)
        ahead = max(worker.queue + worker.overhead * load.queued_tokens, supply.seconds)
        done = wait + ahead + work + worker.overhead * (end - start)
        # About as many will queue behind this prompt as are now ahead of it.
        queueing = _QUEUEING * work * load.queued_prompts
        return _Prefill(worker, supply, work, done, wait, queueing, self._eviction(worker))

    def _supply(self, worker: Candidate) -> Supply:
        holder, rates = self._holder, worker.rates
        if holder.blocks > worker.blocks:
            moving = (
                rates.seconds_per_read
                + (holder.blocks - worker.blocks) * rates.seconds_per_peer_block
            )
            seconds = max(holder.seconds, worker.seconds) + moving
            # Computing keeps others waiting too, and a fetch only this request.
            crowd = 1 + worker.load.running + _EXPECTED_STREAMS
            if moving + seconds / crowd < worker.computing(worker.blocks, holder.blocks):
                return Supply(worker.view, holder.blocks, seconds, False, holder)
        return worker.supply()

    def _prefill_cost(self, prefill: _Prefill) -> float:
        return self._unit * convex(prefill.done / self._ttft) + prefill.queueing + prefill.eviction

    def _plans(self, worker: Candidate, remote: _Prefill | None) -> list[Estimate]:
        demand, rates, decodes = self._demand, worker.rates, worker.load.decodes
        unit, target = self._unit, self._inter_token  # either target counts as much as the other
        added = demand.choices * (
            rates.seconds_per_decode + rates.seconds_per_context_token * demand.tokens
        )
        pace = worker.step + added + worker.queue / self._output
        strain = convex(pace / target)
        slowed = decodes * (strain - convex((pace - added) / target))
        generation = unit * (demand.choices * strain + slowed)
        affinity = (demand.home not in (None, worker.view.id)) * AFFINITY * unit

        local = self._prefill(worker, demand.tokens)
        is_sent = demand.pin.is_remote
        ways = [] if is_sent else [(local, local.done, local.work, local.eviction)]
        # A tail that fits in one step delays no stream, so sending it away gains nothing.
        missing = demand.tokens - local.supply.blocks * BLOCK_TOKENS
        if remote and (is_sent or missing > max(worker.view.info.short_tail, BLOCK_TOKENS)):
            tail = rates.prompt_seconds(self._reusable * BLOCK_TOKENS, demand.tokens)
            done = max(self._arrival(remote, worker), local.wait) + tail
            ways.append((remote, done, tail, local.eviction + remote.eviction))

        plans = []
        for prefill, done, work, eviction in ways:
            ttft = done + worker.step + added
            stretched = unit * (convex((pace + work / self._output) / target) - strain)
            first_token = unit * convex(ttft / self._ttft)
            # A stream that has yet to start may be a short one, which feels the whole pause.
            interference = decodes * stretched + _EXPECTED_STREAMS * max(stretched, work)
            terms = first_token, generation, interference, prefill.queueing, affinity, eviction
            placement = Placement(worker.view, prefill.supply)
            plans.append(Estimate(sum(terms), placement, ttft, pace, terms))
        return plans

    def _arrival(self, remote: _Prefill, decode: Candidate) -> float:
        """Blocks cross as they are computed, so only the last chunk's must wait for the rest."""
        moved, rates = self._reusable - decode.blocks, decode.rates
        last = min(moved, remote.worker.view.info.step_tokens // BLOCK_TOKENS)
        return rates.seconds_per_read + max(
            remote.done + last * rates.seconds_per_peer_block, moved * rates.seconds_per_peer_block
        )

    def _wait(self, worker: Candidate) -> float:
        """A full worker admits a request only when a running one ends."""
        info, load = worker.view.info, worker.load
        has_room = self._blocks - worker.held <= _room(worker)
        present, seats = load.running + load.waiting, max(load.running, 1)
        if has_room and present < info.max_running:
            return 0.0
        if has_room:  # a burst waits only for the next step to seat it
            each = blocks_for(max(load.context_tokens, load.queued_tokens, 1)) / present
            seats = max(seats, min(info.max_running, int(info.blocks_total / each)))
        turns = (max(present - seats, 0) + 1) / seats
        return turns * (self._output * worker.step if load.decodes else worker.queue)

    def _eviction(self, worker: Candidate) -> float:
        info, load = worker.view.info, worker.load
        if info.tier_blocks:
            return 0.0
        free = max(_room(worker) - load.blocks_cached, 0)
        return _REUSE * worker.computing(0, max(self._blocks - worker.held - free, 0))


def convex(share: float) -> float:
    """Well within its target a delay costs what it lasts; at the target, far more."""
    if share > 1:  # a straight line from there on, so that no one delay outweighs all others
        return 2 + (share - 1) * (1 + _STEEPNESS)
    return share + share**_STEEPNESS


def _eligible(workers: list[Candidate], role: Role, pinned: str | None) -> list[Candidate]:
    return [w for w in workers if w.view.info.role == role and pinned in (None, w.view.id)]


def _room(worker: Candidate) -> int:
    return worker.view.info.blocks_total - worker.load.blocks_in_use


def _worth_as_a_holder(worker: Candidate) -> tuple[float, int]:
    saved = (
        worker.blocks * BLOCK_TOKENS * worker.rates.seconds_per_token
        - worker.seconds / _EXPECTED_STREAMS
    )
    return saved, -worker.load.leases
