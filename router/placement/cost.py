"""Chooses a request's workers: estimates the cost of every plan in seconds, cheapest first.

A plan names a decode worker, the worker that prefills (the same one, or a prefill worker), and
perhaps a holder, from which that worker pulls a cached prefix. `_Planner._plans` computes a plan's
cost as the sum of `TERMS`, which "The estimate" in docs/routing.md describes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS, blocks_for
from baton.deadlines import Deadline
from baton.pauses import PauseBound
from baton.rates import Rates
from baton.specs import Role, Targets
from router.placement.candidates import Candidate, candidates_for
from router.placement.holders import Holders
from router.placement.plans import Placement, PlacementRequest
from router.placement.timing import Prefill, Timing
from router.placement.traffic import Traffic
from router.placement.view import WorkerView

# What a second of prefill costs on a decode worker, even an idle one, for the streams that may
# arrive. This is why a long prompt goes to a prefill worker on an idle cluster.
_LOCAL_PRICE = 4
AFFINITY = 0.25  # the cost of leaving a session's worker, as a share of the TTFT target
_STEEPNESS = 8  # the exponent in `convex`
_QUEUEING = 2  # later prompts that a prompt delays, for each that is queued now
_MISS = 100  # in TTFT targets, so that a plan which makes a request miss is the last choice
_PACKING = 7  # in TTFT targets. It outweighs an even spread where a worker fits only a few streams
_MARGIN = 0.05  # of the TTFT target, for errors in the estimate
_PATIENCE = 4  # TTFT targets, after which a late prompt is overdue


class Estimate(Struct):
    cost: float  # the sum of the terms
    placement: Placement
    ttft: float
    inter_token: float
    terms: tuple[float, ...]
    wait: float = 0  # the part of `ttft` that is spent waiting for KV space or a batch slot
    work: float = 0  # the prompt's compute time
    is_late: bool = False  # it would miss its TTFT target
    excess: float = 0  # above 1, it is better held in the router than queued on these workers
    awaits_streams: bool = False  # its decode worker has no room for it until a stream ends
    is_crowded: bool = False  # its stream would take the room that is kept for those on time
    fits: bool = True  # its stream would keep the steps within a set ITL target
    reply_seconds: float = 0  # how long a stream lasts there
    prefill_workers: int = 1  # how many workers share the compute of such prompts


TERMS = "first_token", "generation", "interference", "queueing", "affinity", "eviction"


@dataclass
class CostModel:
    targets: Targets = field(default_factory=Targets)
    fetches: bool = True  # whether a prefix may be pulled from any peer; off only in ablations
    keeps: bool = True  # whether workers are told to keep paused sessions' blocks; likewise
    traffic: Traffic = field(default_factory=Traffic)

    def inter_token_target(self, rates: Rates) -> float:
        return PauseBound(self.targets.inter_token).target(rates)

    def deadline(self, cold: float, uncached: float, waited: float) -> Deadline | None:
        """Takes the compute times of a whole prompt, and of the part that no worker has cached."""
        ttft, multiple = self.targets.ttft, self.targets.ttft_multiple
        due, limit = max(ttft, multiple * uncached), max(ttft, multiple * cold)
        return Deadline(due, limit, limit + _PATIENCE * ttft).shifted(-waited - _MARGIN * ttft)

    def estimates(
        self, request: PlacementRequest, workers: Sequence[WorkerView], now: float
    ) -> list[Estimate]:
        """Returns the plans, cheapest first, or none if no decode worker can hold the prompt."""
        found, blocks = [], blocks_for(request.tokens)
        workers = [worker for worker in workers if blocks <= worker.info.blocks_total]
        for fingerprint, hashes in request.hashes.items():
            if own := [worker for worker in workers if worker.info.fingerprint == fingerprint]:
                candidates = candidates_for(own, hashes, request, self.traffic, now)
                found += _Planner(self, request, candidates, now).estimates()
        return sorted(found, key=attrgetter("cost"))


class _Planner:
    """Builds the plans for one request, among workers with the same fingerprint.

    The best holder and the best prefill worker hardly depend on the decode worker. So each is
    chosen once, and a decision takes time linear in the number of workers.
    """

    def __init__(
        self, model: CostModel, request: PlacementRequest, workers: list[Candidate], now: float
    ) -> None:
        self._request, self._workers, self._traffic = request, workers, model.traffic
        self._holders, targets = Holders(workers, request, model.fetches), model.targets
        fastest = min(workers, key=lambda worker: worker.rates.seconds_per_token)
        cold, uncached = (
            fastest.rates.prompt_seconds(blocks * BLOCK_TOKENS, request.tokens)
            for blocks in (0, self._holders.blocks)
        )
        has_deadline = not (request.is_background or request.is_resumed)
        self._deadline = model.deadline(cold, uncached, request.waited) if has_deadline else None
        if self._deadline and _misses_alone(workers, request.tokens, targets):
            self._deadline = replace(self._deadline, due=-request.waited, limit=-request.waited)
        self._timing = Timing(request, self._deadline, fastest, targets, model.traffic, now)
        self._scale = targets.ttft  # converts `convex` of either latency to seconds
        self._ttft_target = max(targets.ttft, targets.ttft_multiple * cold)
        self._longest_pause = PauseBound(targets.inter_token).seconds(fastest.rates)

    def estimates(self) -> list[Estimate]:
        workers = [w for w in self._workers if not w.load.is_draining]  # those can only be holders
        pin = self._request.pin
        decodes = _eligible(workers, "decode", pin.decode)
        decodes = [worker for worker in decodes if worker.view.id != pin.prefill]
        # Auto workers stand in until one has changed its role. Batch items use them in any role.
        if not pin.decode and (not decodes or self._request.is_background):
            able = (worker for worker in workers if worker.view.info.role != "prefill")
            decodes = [worker for worker in able if worker.view.id != pin.prefill]
        others = [w for w in _eligible(workers, "prefill", pin.prefill) if w not in decodes]
        prefills = (self._prefill(worker, is_remote=True) for worker in others)
        remote = min(prefills, key=self._rank, default=None)
        plans = [plan for worker in decodes for plan in self._plans(worker, remote)]
        is_crowded = any(plan.is_late for plan in plans) and self._timing.is_crowded(decodes)
        for plan in plans:
            plan.prefill_workers, plan.is_crowded = len(others or decodes), is_crowded
        return plans

    def _prefill(self, worker: Candidate, *, is_remote: bool) -> Prefill:
        return self._timing.prefill(worker, self._holders.source(worker), is_remote=is_remote)

    def _rank(self, prefill: Prefill) -> tuple[bool, bool, float]:
        is_late = self._timing.is_late(prefill, done := prefill.done)
        cost = self._first_token(done, is_late) + self._queueing(prefill)
        is_held = self._timing.excess(prefill, is_late, prefill.worker) > 1
        return is_late, is_held, cost + self._eviction(prefill.worker)

    def _options(self, worker: Candidate, remote: Prefill | None) -> list[Prefill]:
        """Where the prompt may be computed for this decode worker: on it, or on `remote`."""
        request = self._request
        if request.pin.is_remote:
            return [remote] if remote else []
        local = self._prefill(worker, is_remote=False)
        # A few quick tokens take a step or two here, so remote prefill would gain nothing.
        missing = request.tokens - local.prefix.blocks * BLOCK_TOKENS
        seconds = local.work + local.turn.wait + max(local.steps - worker.step, 0)
        is_slow = missing > worker.view.info.mixed_prefill_tokens or seconds > self._longest_pause
        gains = missing > BLOCK_TOKENS and self._timing.reusable > local.prefix.blocks
        return [local, remote] if remote and is_slow and gains else [local]

    def _plans(self, worker: Candidate, remote: Prefill | None) -> Iterator[Estimate]:
        request, rates, decodes = self._request, worker.rates, worker.replica_decodes
        timing, scale, reply = self._timing, self._scale, self._traffic.output_tokens
        per_choice = rates.seconds_per_decode + rates.seconds_per_context_token * request.tokens
        # To each step. In lockstep, only what makes this worker slower than its peers counts.
        added = max(worker.own_step + request.choices * per_choice - worker.step, 0)
        speedup, target = worker.load.draft_speedup, timing.itl_target
        itl = (worker.step + added) / speedup + worker.replica_queue / reply
        itl_cost = convex(itl / target)
        slowed = decodes * (itl_cost - convex((itl - added / speedup) / target))
        generation = scale * (request.choices * itl_cost + slowed)
        generation += scale * _PACKING * timing.packing(worker, added)
        affinity = (request.home not in (None, worker.view.id)) * AFFINITY * scale
        waits = self._decode_waits(worker, added, is_late=False)

        for prefill in self._options(worker, remote):
            done, work, eviction, handover = prefill.done, prefill.work, self._eviction(worker), 0.0
            if prefill is remote:
                work = rates.prompt_seconds(timing.reusable * BLOCK_TOKENS, request.tokens)
                done, handover = (
                    timing.transfer_done(prefill, worker) + work,
                    timing.handover(prefill.worker),
                )
                eviction += self._eviction(prefill.worker)
            wait, for_streams = waits
            if is_late := timing.is_late(prefill, max(done, wait) + worker.step + added):
                wait, for_streams = self._decode_waits(worker, added, is_late=True)
            ttft = max(done, wait) + worker.step + added
            stall_cost = scale * (convex((itl + work / reply) / target) - itl_cost)
            interference = decodes * stall_cost + _LOCAL_PRICE * max(stall_cost, work)
            # A wait for streams to end delays the requests that come after this one too.
            first_token, queueing = self._first_token(ttft, is_late), self._queueing(prefill)
            queueing += decodes * wait
            terms = first_token, generation, interference, queueing, affinity, eviction
            yield Estimate(
                sum(terms),
                Placement(worker.view, prefill.prefix, self._deadline, handover),
                ttft,
                itl,
                terms,
                wait=max(prefill.wait, wait),
                work=prefill.work,
                is_late=is_late,
                excess=timing.excess(prefill, is_late, worker, for_streams),
                awaits_streams=wait > 0,
                fits=worker.step + added <= timing.ceiling(worker),
                reply_seconds=timing.reply_seconds(worker),
            )

    def _decode_waits(self, worker: Candidate, added: float, is_late: bool) -> tuple[float, float]:
        """The wait until the worker can decode the request, and that for the ITL target alone."""
        for_streams = self._timing.wait_for_streams(worker, added, is_late)
        return max(self._timing.wait_for_room(worker, is_late), for_streams), for_streams

    def _first_token(self, ttft: float, is_late: bool) -> float:
        return self._scale * (convex(ttft / self._ttft_target) + _MISS * is_late)

    def _queueing(self, prefill: Prefill) -> float:
        delays = _QUEUEING * prefill.work * prefill.worker.load.queued_prompts
        return delays + _MISS * self._scale * prefill.turn.displaced

    def _eviction(self, worker: Candidate) -> float:
        """The cost of recomputing evicted blocks. A worker with a tier offloads them instead."""
        if worker.view.info.tier_blocks:
            return 0.0
        free = max(worker.free_blocks - worker.load.blocks_cached, 0)
        evicted = max(self._timing.blocks - worker.in_pool - free, 0)
        return self._traffic.reuse * worker.compute_seconds(0, evicted)


def _misses_alone(workers: list[Candidate], tokens: int, targets: Targets) -> bool:
    """Whether the context is too long for a set ITL target, which shorter ones can meet."""

    def fits(context: int) -> bool:
        decodes = (worker for worker in workers if worker.view.role == "decode")
        itls = (w.rates.step_seconds(1, context) / w.load.draft_speedup for w in decodes)
        return any(itl <= (targets.inter_token or 0) for itl in itls)

    return bool(targets.inter_token) and not fits(tokens) and fits(0)


def convex(share: float) -> float:
    """The cost of a latency at `share` of its target: linear at first, steep near the target."""
    if share > 1:  # a straight line from there on, so that no single delay outweighs all others
        return 2 + (share - 1) * (1 + _STEEPNESS)
    return share + share**_STEEPNESS


def _eligible(workers: list[Candidate], role: Role, pinned: str | None) -> list[Candidate]:
    if pinned:
        return [w for w in workers if w.view.id == pinned and w.view.info.role in (role, "auto")]
    return [worker for worker in workers if worker.view.role == role]
