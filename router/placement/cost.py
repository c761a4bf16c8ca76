"""One estimate, in seconds, for each way to serve a request. docs/routing.md explains the terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from baton.hashing import reusable_blocks
from baton.rates import Rates
from baton.specs import BLOCK_TOKENS, Targets, blocks_for
from router.placement.plans import Demand, Placement, Supply
from router.placement.view import Chain, WorkerView

# Streams that may start on a decode worker while it computes a prompt, and be slowed by it.
# This is why a long prompt goes to a prefill worker even on an idle cluster.
_EXPECTED_STREAMS = 4
_AFFINITY = 0.25  # of the TTFT target, for leaving a session's worker
_REUSE = 0.25  # the chance that an evicted block would have been wanted again
_STEEPNESS = 8  # of a delay's cost, as a latency passes its target
_QUEUEING = 10  # those who wait behind a long prompt are mostly short, with less time to spare
_UNLOADED = 5  # a long prompt may take this many times what it would on an idle worker
_STALE_SECONDS = 30
_LEAST_OUTPUT_TOKENS = 32


class Estimate(NamedTuple):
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

    def estimates(
        self, demand: Demand, workers: Sequence[WorkerView], now: float
    ) -> list[Estimate]:
        """The cheapest first. There is none if no decode worker can hold the prompt."""
        found, blocks = [], blocks_for(demand.tokens)
        for fingerprint, hashes in demand.hashes.items():
            infos = ((worker, worker.info) for worker in workers)
            own = [w for w, i in infos if i.fingerprint == fingerprint and blocks <= i.blocks_total]
            if own:
                found += _Decision(self, demand, hashes, own, now).estimates()
        return sorted(found, key=attrgetter("cost"))


class _Standing:
    """One worker's part in a decision."""

    __slots__ = "held", "queue", "rates", "step", "supply", "view", "work"

    def __init__(self, view: WorkerView, rates: Rates, chain: Chain) -> None:
        self.view, self.rates = view, rates
        self.work = work = view.work
        self.step = rates.step_seconds(work.streams, work.context_tokens)
        self.queue = work.queued_tokens * rates.token + work.queued_pairs * rates.pair
        self.held = blocks = held = chain.held(view.held["device"])
        seconds = 0.0
        for tier, hashes in view.held.items():
            if tier != "device" and (more := chain.held(hashes, blocks)) > blocks:
                loading = (more - held) * getattr(rates, tier)
                if loading < seconds + self.computing(blocks, more):
                    blocks, seconds = more, loading
        if view.promised and (more := chain.promised(view.promised, blocks)) > blocks:
            blocks, seconds = more, self.elapsed(self.queue, work.queued_tokens)
        self.supply = Supply(view, blocks, seconds, blocks == held)

    def computing(self, first: int, end: int) -> float:
        return self.rates.prompt_seconds(first * BLOCK_TOKENS, end * BLOCK_TOKENS)

    def elapsed(self, work: float, tokens: int) -> float:
        """With the steps that the work is spread over, which serve the streams too."""
        info = self.view.info
        return work + self.step * tokens / (
            info.short_tail if self.work.streams else info.step_tokens
        )


class _Prefill(NamedTuple):
    standing: _Standing
    supply: Supply
    work: float  # in seconds of the worker's steps
    done: float  # when the prompt is computed
    queueing: float


class _Decision:
    """The best holder and the best prefill worker hardly depend on the decode worker.

    So each is chosen once, and the time that a decision takes grows only as the workers do.
    """

    def __init__(
        self,
        model: CostModel,
        demand: Demand,
        hashes: list[bytes],
        views: list[WorkerView],
        now: float,
    ) -> None:
        self._demand, self._output, self._blocks = (
            demand,
            model.output_tokens,
            blocks_for(demand.tokens),
        )
        self._reusable = reusable_blocks(demand.tokens)
        chain, best = Chain(hashes, self._reusable), _best_rates(views)
        # A worker that was measured in a bad moment would otherwise never get work to correct that.
        self._workers = [
            _Standing(v, best[_kind(v)] if now - v.measured_at > _STALE_SECONDS else v.load.rates, chain)
            for v in views
        ]  # fmt: skip
        self._holder = max(self._workers, key=_worth_as_a_holder).supply
        self._fetches = model.fetches
        targets, fastest = model.targets, min(best.values(), key=attrgetter("token"))
        self._unit = targets.ttft
        self._ttft = max(targets.ttft, _UNLOADED * fastest.prompt_seconds(0, demand.tokens))
        self._inter_token = targets.inter_token or max(_UNLOADED * fastest.step, 0.025)

    def estimates(self) -> list[Estimate]:
        end = self._reusable * BLOCK_TOKENS
        prefills = [self._prefill(w, end) for w in self._workers if w.view.info.role == "prefill"]
        remote = min(prefills, key=self._prefill_cost, default=None)
        found = []
        for worker in self._workers:
            if worker.view.info.role == "decode":
                found += self._plans(worker, remote)
        return found

    def _prefill(self, worker: _Standing, end: int) -> _Prefill:
        supply, holder, rates = worker.supply, self._holder, worker.rates
        if self._fetches and holder.blocks > supply.blocks and holder.worker is not worker.view:
            moving = rates.trip + (holder.blocks - supply.blocks) * rates.link
            seconds = max(holder.seconds, supply.seconds) + moving
            if moving < worker.computing(supply.blocks, holder.blocks) - seconds / self._patience(
                worker
            ):
                supply = Supply(worker.view, holder.blocks, seconds, False, holder)
        start = supply.blocks * BLOCK_TOKENS
        work = rates.prompt_seconds(start, end)
        queue = worker.elapsed(worker.queue, worker.work.queued_tokens)
        done = max(queue, supply.seconds) + worker.elapsed(work, end - start) + self._wait(worker)
        # About as many will queue behind this prompt as are now ahead of it.
        return _Prefill(worker, supply, work, done, _QUEUEING * work * worker.work.queued_prompts)

    def _patience(self, worker: _Standing) -> float:
        """How many wait for a second of computing, where only this request waits for a fetch."""
        return 1 + worker.work.requests + _EXPECTED_STREAMS

    def _prefill_cost(self, prefill: _Prefill) -> float:
        return self._first_token(prefill.done) + prefill.queueing + self._eviction(prefill.standing)

    def _plans(self, worker: _Standing, remote: _Prefill | None) -> list[Estimate]:
        demand, rates, view, streams = self._demand, worker.rates, worker.view, worker.work.streams
        step = worker.step + demand.choices * (rates.stream + rates.context * demand.tokens)
        pace = step + worker.queue / self._output
        strain = self._strain(pace)
        slowed = streams * (strain - self._strain(pace - step + worker.step))
        generation = demand.choices * strain + slowed
        affinity = (demand.home not in (None, view.id)) * _AFFINITY * self._unit
        eviction = self._eviction(worker)

        def plan(prefill: _Prefill, ttft: float, work: float, evicts: float) -> Estimate:
            stretched = self._strain(pace + work / self._output) - strain
            interference = (streams + _EXPECTED_STREAMS) * stretched
            terms = (
                self._first_token(ttft),
                generation,
                interference,
                prefill.queueing,
                affinity,
                evicts,
            )
            return Estimate(sum(terms), Placement(view, prefill.supply), ttft, pace, terms)

        local = self._prefill(worker, demand.tokens)
        plans = [plan(local, local.done + step, local.work, eviction)]
        # A tail that fits in one step delays no stream, so sending it away gains nothing.
        missing = demand.tokens - local.supply.blocks * BLOCK_TOKENS
        if remote and missing > max(view.info.short_tail, BLOCK_TOKENS):
            # Blocks cross as they are computed, so only the last chunk's must wait for the rest.
            moved = self._reusable - worker.supply.blocks
            last = min(moved, remote.standing.view.info.step_tokens // BLOCK_TOKENS)
            arrived = max(remote.done + last * rates.link, moved * rates.link, self._wait(worker))
            tail = rates.prompt_seconds(self._reusable * BLOCK_TOKENS, demand.tokens)
            ttft = arrived + rates.trip + tail + step
            plans.append(plan(remote, ttft, tail, eviction + self._eviction(remote.standing)))
        return plans

    def _first_token(self, ttft: float) -> float:
        return self._unit * _convex(ttft / self._ttft)

    def _strain(self, inter_token: float) -> float:
        """The cost of one stream at this pace. Either target counts as much as the other."""
        return self._unit * _convex(inter_token / self._inter_token)

    def _wait(self, worker: _Standing) -> float:
        """A full worker admits a request only when a running one ends."""
        info, work = worker.view.info, worker.work
        if work.requests < info.max_running and (
            work.blocks + self._blocks - worker.held <= info.blocks_total
        ):
            return 0.0
        turns = (worker.view.load.waiting + 1) / max(worker.view.load.running, 1)
        return turns * (self._output * worker.step if work.streams else worker.queue)

    def _eviction(self, worker: _Standing) -> float:
        info = worker.view.info
        if info.tier_blocks:
            return 0.0
        free = max(info.blocks_total - worker.work.blocks - worker.view.load.blocks_cached, 0)
        return _REUSE * worker.computing(0, max(self._blocks - worker.held - free, 0))


def _convex(share: float) -> float:
    """Well within its target a delay costs what it lasts; at the target, far more."""
    if share > 1:  # a straight line from there on, so that no one delay outweighs all others
        return 2 + (share - 1) * (1 + _STEEPNESS)
    return share + share**_STEEPNESS


def _worth_as_a_holder(worker: _Standing) -> tuple[float, int]:
    saved = worker.computing(0, worker.supply.blocks) - worker.supply.seconds / _EXPECTED_STREAMS
    return saved, -worker.view.load.leases


def _kind(view: WorkerView) -> tuple[str, int]:
    return view.info.kernels, len(view.info.shard_pids)


def _best_rates(views: list[WorkerView]) -> dict[tuple[str, int], Rates]:
    slowest_first = sorted(views, key=lambda view: -view.load.rates.token)
    return {_kind(view): view.load.rates for view in slowest_first}
