"""Chooses a request's workers: estimates the cost of every plan in seconds, cheapest first.

A plan names a decode worker, the worker that prefills (the same one, or a prefill worker), and
perhaps a holder, from which that worker pulls a cached prefix. `_Planner._plans` computes a plan's
cost as the sum of `TERMS`, which "The estimate" in docs/routing.md describes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec import Struct

from baton.blocks import BLOCK_TOKENS, blocks_for
from baton.hashing import reusable_blocks
from baton.pauses import IDLE_MULTIPLE, PauseBound
from baton.rates import Rates
from baton.specs import Role, Targets
from router.placement.candidates import Candidate, candidates_for
from router.placement.plans import Placement, PlacementRequest, PrefixSource
from router.placement.view import WorkerView

# Decodes that are assumed to arrive at a decode worker while it prefills, and to be slowed by it.
# This is why a long prompt goes to a prefill worker even on an idle cluster.
_EXPECTED_DECODES = 4
AFFINITY = 0.25  # the cost of leaving a session's worker, as a share of the TTFT target
_REUSE = 0.25  # the chance that an evicted block would have been wanted again
_STEEPNESS = 8  # the exponent in `convex`
_QUEUEING = 10  # the weight of delaying a later prompt; most are short, and have little slack
_MIN_OUTPUT_TOKENS = 32


class Estimate(Struct):
    cost: float  # the sum of the terms
    placement: Placement
    ttft: float
    inter_token: float
    terms: tuple[float, ...]
    wait: float = 0  # the part of `ttft` that is spent waiting for KV space or a batch slot


TERMS = "first_token", "generation", "interference", "queueing", "affinity", "eviction"


@dataclass
class CostModel:
    targets: Targets = field(default_factory=Targets)
    fetches: bool = True  # whether a prefix may be pulled from any peer; off only in ablations
    output_tokens: float = 128  # a moving average of the length of replies

    def finished(self, output_tokens: int) -> None:
        self.output_tokens += (max(output_tokens, _MIN_OUTPUT_TOKENS) - self.output_tokens) / 64

    def inter_token_target(self, rates: Rates) -> float:
        return PauseBound(self.targets.inter_token).target(rates)

    def estimates(
        self, request: PlacementRequest, workers: Sequence[WorkerView], now: float
    ) -> list[Estimate]:
        """Returns the plans, cheapest first, or none if no decode worker can hold the prompt."""
        found, blocks = [], blocks_for(request.tokens)
        workers = [worker for worker in workers if blocks <= worker.info.blocks_total]
        for fingerprint, hashes in request.hashes.items():
            if own := [worker for worker in workers if worker.info.fingerprint == fingerprint]:
                candidates = candidates_for(own, hashes, request, now)
                found += _Planner(self, request, candidates).estimates()
        return sorted(found, key=attrgetter("cost"))


class _Prefill(Struct):
    """What it takes for one worker to compute the prompt, in seconds."""

    worker: Candidate
    prefix: PrefixSource
    work: float  # the compute time alone
    done: float  # from now until the prompt is computed
    wait: float  # the part of `done` that is spent waiting for KV space or a batch slot
    queueing: float
    eviction: float


class _Planner:
    """Builds the plans for one request, among workers with the same fingerprint.

    The best holder and the best prefill worker hardly depend on the decode worker. So each is
    chosen once, and a decision takes time linear in the number of workers.
    """

    def __init__(
        self, model: CostModel, request: PlacementRequest, workers: list[Candidate]
    ) -> None:
        self._request, self._workers, self._output_tokens = request, workers, model.output_tokens
        self._blocks = blocks_for(request.tokens)
        self._reusable = reusable_blocks(request.tokens, bool(workers[0].view.info.state_bytes))
        holder = max(workers, key=_holder_rank)
        self._holder = holder.prefix()
        # A holder with no room to load from its tiers can offer only the blocks in its pool.
        fetches = model.fetches and not request.pin.prefill
        if not fetches or holder.loaded > max(_free_blocks(holder), 0):
            self._holder = PrefixSource(holder.view, holder.ready if fetches else 0)
        targets = model.targets
        fastest = min(workers, key=lambda w: w.rates.seconds_per_token).rates
        self._scale = targets.ttft  # converts `convex` of either latency to seconds
        self._ttft_target = max(
            targets.ttft, IDLE_MULTIPLE * fastest.prompt_seconds(0, request.tokens)
        )
        self._itl_target = model.inter_token_target(fastest)
        self._longest_pause = PauseBound(self._itl_target).seconds(fastest)

    def estimates(self) -> list[Estimate]:
        end = self._reusable * BLOCK_TOKENS
        workers = [w for w in self._workers if not w.load.is_draining]  # those can only be holders
        pin = self._request.pin
        prefills = [self._prefill(w, end) for w in _eligible(workers, "prefill", pin.prefill)]
        remote = min(prefills, key=self._prefill_cost, default=None)
        decodes = _eligible(workers, "decode", pin.decode)
        return [plan for worker in decodes for plan in self._plans(worker, remote)]

    def _prefill(self, worker: Candidate, end: int) -> _Prefill:
        prefix, load = self._prefix_source(worker), worker.load
        start = min(prefix.blocks * BLOCK_TOKENS, end)
        work, steps = worker.prefill_seconds(start, end, self._itl_target)
        wait = self._wait_for_room(worker)
        ahead = max(worker.queue_seconds(self._itl_target), prefix.seconds)
        done = wait + ahead + work + steps
        # About as many prompts will queue behind this prompt as are now ahead of it.
        queueing = _QUEUEING * work * load.queued_prompts
        return _Prefill(worker, prefix, work, done, wait, queueing, self._eviction(worker))

    def _prefix_source(self, worker: Candidate) -> PrefixSource:
        """Pulls the holder's longer prefix, if that costs less than computing it."""
        holder, rates = self._holder, worker.rates
        if holder.blocks > worker.blocks:
            missing = worker.moved_blocks(holder.blocks, worker.blocks)
            pull = rates.seconds_per_read + missing * rates.seconds_per_peer_block
            seconds = max(holder.seconds, worker.seconds) + pull
            # Computing delays the worker's other requests too, and waiting only this one.
            affected = 1 + worker.load.running + _EXPECTED_DECODES
            if pull + seconds / affected < worker.compute_seconds(worker.blocks, holder.blocks):
                return PrefixSource(worker.view, holder.blocks, seconds, False, holder)
        return worker.prefix()

    def _prefill_cost(self, prefill: _Prefill) -> float:
        first_token = self._scale * convex(prefill.done / self._ttft_target)
        return first_token + prefill.queueing + prefill.eviction

    def _plans(self, worker: Candidate, remote: _Prefill | None) -> list[Estimate]:
        """Returns up to two plans for this decode worker: with local prefill, and with `remote`."""
        request, rates, decodes = self._request, worker.rates, worker.replica_decodes
        scale, target = self._scale, self._itl_target
        per_choice = rates.seconds_per_decode + rates.seconds_per_context_token * request.tokens
        # To each step. In lockstep, only what makes this worker slower than its peers counts.
        added = max(worker.own_step + request.choices * per_choice - worker.step, 0)
        itl = worker.step + added + worker.replica_queue / self._output_tokens
        itl_cost = convex(itl / target)
        slowed = decodes * (itl_cost - convex((itl - added) / target))
        generation = scale * (request.choices * itl_cost + slowed)
        affinity = (request.home not in (None, worker.view.id)) * AFFINITY * scale

        local = self._prefill(worker, request.tokens)
        must_be_remote = request.pin.is_remote
        # An option is a prefill, when it ends, its compute on this worker, and its eviction cost.
        options = [] if must_be_remote else [(local, local.done, local.work, local.eviction)]
        # A few quick tokens take a step or two here, so remote prefill would gain nothing.
        missing = request.tokens - local.prefix.blocks * BLOCK_TOKENS
        is_slow = (
            missing > worker.view.info.mixed_prefill_tokens or local.work > self._longest_pause
        )
        gains = missing > BLOCK_TOKENS and self._reusable > local.prefix.blocks
        if remote and (must_be_remote or (is_slow and gains)):
            tail = rates.prompt_seconds(self._reusable * BLOCK_TOKENS, request.tokens)
            done = max(self._transfer_done(remote, worker), local.wait) + tail
            options.append((remote, done, tail, local.eviction + remote.eviction))

        plans = []
        for prefill, done, work, eviction in options:
            ttft = done + worker.step + added
            stall_cost = scale * (convex((itl + work / self._output_tokens) / target) - itl_cost)
            first_token = scale * convex(ttft / self._ttft_target)
            # A decode that has yet to arrive may be short, and then suffers the whole stall.
            interference = decodes * stall_cost + _EXPECTED_DECODES * max(stall_cost, work)
            terms = first_token, generation, interference, prefill.queueing, affinity, eviction
            placement, wait = Placement(worker.view, prefill.prefix), max(prefill.wait, local.wait)
            plans.append(Estimate(sum(terms), placement, ttft, itl, terms, wait))
        return plans

    def _transfer_done(self, remote: _Prefill, decode: Candidate) -> float:
        """Blocks are transferred as they are computed, so only the last chunk adds to prefill."""
        moved, rates = decode.moved_blocks(self._reusable, decode.blocks), decode.rates
        info = remote.worker.view.info
        last = min(moved, info.step_tokens // BLOCK_TOKENS + info.state_blocks)
        return rates.seconds_per_read + max(
            remote.done + last * rates.seconds_per_peer_block, moved * rates.seconds_per_peer_block
        )

    def _wait_for_room(self, worker: Candidate) -> float:
        """A full worker admits a request only when a running one ends."""
        info, load = worker.view.info, worker.load
        has_room = self._blocks - worker.in_pool <= _free_blocks(worker)
        present, slots = load.running + load.waiting, max(load.running, 1)
        if has_room and present < info.max_running:
            return 0.0
        if has_room:  # a burst has not been scheduled yet, so estimate how many requests will fit
            each = blocks_for(max(load.context_tokens, load.queued_tokens, 1)) / present
            slots = max(slots, min(info.max_running, int(info.blocks_total / each)))
        rounds = (max(present - slots, 0) + 1) / slots
        return rounds * (self._output_tokens * worker.step if load.decodes else worker.queue)

    def _eviction(self, worker: Candidate) -> float:
        """The cost of recomputing evicted blocks. A worker with a tier offloads them instead."""
        info, load = worker.view.info, worker.load
        if info.tier_blocks:
            return 0.0
        free = max(_free_blocks(worker) - load.blocks_cached, 0)
        return _REUSE * worker.compute_seconds(0, max(self._blocks - worker.in_pool - free, 0))


def convex(share: float) -> float:
    """The cost of a latency at `share` of its target: linear at first, steep near the target."""
    if share > 1:  # a straight line from there on, so that no single delay outweighs all others
        return 2 + (share - 1) * (1 + _STEEPNESS)
    return share + share**_STEEPNESS


def _eligible(workers: list[Candidate], role: Role, pinned: str | None) -> list[Candidate]:
    return [w for w in workers if w.view.role == role and pinned in (None, w.view.id)]


def _free_blocks(worker: Candidate) -> int:
    return worker.view.info.blocks_total - worker.load.blocks_in_use


def _holder_rank(worker: Candidate) -> tuple[float, int]:
    saved = worker.blocks * BLOCK_TOKENS * worker.rates.seconds_per_token
    return saved - worker.seconds / _EXPECTED_DECODES, -worker.load.leases
