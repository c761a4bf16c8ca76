"""Chooses a request's workers: estimates the cost of every plan in seconds, cheapest first.

A plan names a decode worker, the worker that prefills (the same one, or a prefill worker), and
perhaps a holder, from which that worker pulls a cached prefix. `_Planner._plans` computes a plan's
cost as the sum of `TERMS`, which "The estimate" in docs/routing.md describes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec import Struct

from baton.blocks import BLOCK_TOKENS, blocks_for
from baton.deadlines import Deadline, QueuedPrompt
from baton.hashing import reusable_blocks, root_hash
from baton.pauses import IDLE_MULTIPLE, PauseBound
from baton.rates import Rates
from baton.specs import Role, Targets
from router.placement.candidates import Candidate, Turn, candidates_for
from router.placement.holders import Holders
from router.placement.plans import Placement, PlacementRequest, PrefixSource
from router.placement.traffic import Traffic
from router.placement.view import WorkerView

# What a second of prefill costs on a decode worker, even an idle one, for the streams that may
# arrive. This is why a long prompt goes to a prefill worker on an idle cluster.
_LOCAL_PRICE = 4
AFFINITY = 0.25  # the cost of leaving a session's worker, as a share of the TTFT target
_STEEPNESS = 8  # the exponent in `convex`
_QUEUEING = 1
_MISS = 100  # in TTFT targets, so that a plan which makes a request miss is the last choice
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
    late_ahead: float = 0  # the seconds that it would wait for other late requests
    slows_streams: bool = False  # it would make its decode worker's streams miss the ITL target
    streams_are_on_time: bool = True  # without it
    prefill_workers: int = 1  # how many workers share the compute of such prompts


TERMS = "first_token", "generation", "interference", "queueing", "affinity", "eviction"


@dataclass
class CostModel:
    targets: Targets = field(default_factory=Targets)
    idle_multiple: float = IDLE_MULTIPLE  # a long prompt's TTFT target, over its compute time
    fetches: bool = True  # whether a prefix may be pulled from any peer; off only in ablations
    keeps: bool = True  # whether workers are told to keep paused sessions' blocks; likewise
    traffic: Traffic = field(default_factory=Traffic)

    def inter_token_target(self, rates: Rates) -> float:
        return PauseBound(self.targets.inter_token).target(rates)

    def deadline(self, cold: float, uncached: float, waited: float) -> Deadline | None:
        """Takes the compute times of a whole prompt, and of the part that no worker has cached."""
        ttft = self.targets.ttft
        due, limit = (max(ttft, self.idle_multiple * seconds) for seconds in (uncached, cold))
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


class _Prefill(Struct):
    """What it takes for one worker to compute the prompt, in seconds."""

    worker: Candidate
    prefix: PrefixSource
    turn: Turn
    work: float  # the compute time alone
    steps: float  # the rest of its steps' time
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
        self, model: CostModel, request: PlacementRequest, workers: list[Candidate], now: float
    ) -> None:
        self._request, self._workers, self._traffic, self._now = (
            request,
            workers,
            model.traffic,
            now,
        )
        info, targets = workers[0].view.info, model.targets
        self._blocks = blocks_for(request.tokens)
        self._reusable = reusable_blocks(request.tokens, bool(info.state_bytes))
        self._holders = holders = Holders(workers, request, model.fetches)
        self._owner = root_hash(info.fingerprint, request.account)
        fastest = min(workers, key=lambda w: w.rates.seconds_per_token).rates
        cold, uncached = (
            fastest.prompt_seconds(blocks * BLOCK_TOKENS, request.tokens)
            for blocks in (0, holders.blocks)
        )
        has_deadline = not (request.is_background or request.is_resumed)
        self._deadline = model.deadline(cold, uncached, request.waited) if has_deadline else None
        self._scale = targets.ttft  # converts `convex` of either latency to seconds
        self._ttft_target = max(targets.ttft, model.idle_multiple * cold)
        self._itl_target, self._bound = (
            model.inter_token_target(fastest),
            PauseBound(targets.inter_token),
        )
        self._longest_pause = PauseBound(self._itl_target).seconds(fastest)

    def estimates(self) -> list[Estimate]:
        end = self._reusable * BLOCK_TOKENS
        workers = [w for w in self._workers if not w.load.is_draining]  # those can only be holders
        pin = self._request.pin
        decodes = _eligible(workers, "decode", pin.decode)
        decodes = [worker for worker in decodes if worker.view.id != pin.prefill]
        # Auto workers stand in until one has changed its role. Batch items use them in any role.
        if not pin.decode and (not decodes or self._request.is_background):
            able = (worker for worker in workers if worker.view.info.role != "prefill")
            decodes = [worker for worker in able if worker.view.id != pin.prefill]
        others = _eligible(workers, "prefill", pin.prefill)
        prefills = [self._prefill(worker, end) for worker in others if worker not in decodes]
        remote = min(prefills, key=self._prefill_cost, default=None)
        plans = [plan for worker in decodes for plan in self._plans(worker, remote)]
        for plan in plans:
            plan.prefill_workers = len(prefills or decodes)
        return plans

    def _ceiling(self, worker: Candidate) -> float:
        return self._bound.ceiling(worker.rates, worker.load.draft_speedup)

    def _prefill(self, worker: Candidate, end: int) -> _Prefill:
        prefix, deadline = self._holders.source(worker), self._deadline
        start = min(prefix.blocks * BLOCK_TOKENS, end)
        limits = self._itl_target, self._ceiling(worker) if deadline else math.inf
        work, steps = worker.prefill_seconds(start, end, *limits)
        turn = Turn(worker.queue_seconds(*limits))
        if deadline and worker.queue and end - start > BLOCK_TOKENS:
            stretch, limit = turn.wait / worker.queue, deadline.limit
            limit -= self._handover(worker) if end < self._request.tokens else 0
            own = QueuedPrompt((work + steps) / stretch, deadline.due, limit, self._owner)
            turn = worker.turn(own, stretch, self._now)
        elif deadline and worker.load.queue:  # a last block goes first
            turn = Turn(0)
        wait = self._wait_for_room(worker, turn.is_late)
        done = wait + max(turn.wait, prefix.seconds) + work + steps
        # About as many prompts will queue behind this prompt as are now queued.
        queueing = _QUEUEING * work * worker.load.queued_prompts
        queueing += _MISS * self._scale * turn.displaced
        eviction = self._eviction(worker)
        return _Prefill(worker, prefix, turn, work, steps, done, wait, queueing, eviction)

    def _handover(self, worker: Candidate) -> float:
        """After the prompt's last chunk: its transfer, a step in flight, and the first token's."""
        rates, info = worker.rates, worker.view.info
        last = min(self._reusable, info.step_tokens // BLOCK_TOKENS) + info.state_blocks
        return rates.seconds_per_read + last * rates.seconds_per_peer_block + 2 * self._itl_target

    def _first_token(self, ttft: float, is_late: bool) -> float:
        return self._scale * (convex(ttft / self._ttft_target) + _MISS * is_late)

    def _is_late(self, prefill: _Prefill, ttft: float) -> bool:
        return bool(self._deadline and (prefill.turn.is_late or ttft > self._deadline.limit))

    def _prefill_cost(self, prefill: _Prefill) -> float:
        first_token = self._first_token(prefill.done, self._is_late(prefill, prefill.done))
        return first_token + prefill.queueing + prefill.eviction

    def _plans(self, worker: Candidate, remote: _Prefill | None) -> list[Estimate]:
        """Returns up to two plans for this decode worker: with local prefill, and with `remote`."""
        request, rates, decodes = self._request, worker.rates, worker.replica_decodes
        scale, target, reply = self._scale, self._itl_target, self._traffic.output_tokens
        per_choice = rates.seconds_per_decode + rates.seconds_per_context_token * request.tokens
        # To each step. In lockstep, only what makes this worker slower than its peers counts.
        added = max(worker.own_step + request.choices * per_choice - worker.step, 0)
        speedup = worker.load.draft_speedup
        itl = (worker.step + added) / speedup + worker.replica_queue / reply
        itl_cost = convex(itl / target)
        slowed = decodes * (itl_cost - convex((itl - added / speedup) / target))
        is_over = worker.step + added > self._ceiling(worker)
        generation = scale * (request.choices * itl_cost + slowed + _MISS * is_over)
        affinity = (request.home not in (None, worker.view.id)) * AFFINITY * scale

        local = self._prefill(worker, request.tokens)
        must_be_remote = request.pin.is_remote
        # An option is a prefill, when it ends, its compute on this worker, and its eviction cost.
        options = [] if must_be_remote else [(local, local.done, local.work, local.eviction)]
        # A few quick tokens take a step or two here, so remote prefill would gain nothing.
        missing = request.tokens - local.prefix.blocks * BLOCK_TOKENS
        seconds = local.work + local.turn.wait + max(local.steps - worker.step, 0)
        is_slow = missing > worker.view.info.mixed_prefill_tokens or seconds > self._longest_pause
        gains = missing > BLOCK_TOKENS and self._reusable > local.prefix.blocks
        if remote and (must_be_remote or (is_slow and gains)):
            tail = rates.prompt_seconds(self._reusable * BLOCK_TOKENS, request.tokens)
            done = max(self._transfer_done(remote, worker), local.wait) + tail
            options.append((remote, done, tail, local.eviction + remote.eviction))

        plans = []
        for prefill, done, work, eviction in options:
            ttft = done + worker.step + added
            is_late = self._is_late(prefill, ttft)
            stall_cost = scale * (convex((itl + work / reply) / target) - itl_cost)
            interference = decodes * stall_cost + _LOCAL_PRICE * max(stall_cost, work)
            first_token = self._first_token(ttft, is_late)
            terms = first_token, generation, interference, prefill.queueing, affinity, eviction
            handover = 0 if prefill is local else self._handover(prefill.worker)
            placement = Placement(worker.view, prefill.prefix, self._deadline, handover)
            plan = Estimate(sum(terms), placement, ttft, itl, terms, max(prefill.wait, local.wait))
            plan.work, plan.is_late, plan.slows_streams = (
                prefill.work,
                is_late,
                is_over and decodes > 0,
            )
            plan.streams_are_on_time = worker.step <= self._ceiling(worker)
            if is_late:
                full = max(self._wait_for_room(each, True) for each in (worker, prefill.worker))
                plan.late_ahead = max(prefill.turn.late_seconds, full - scale)
            plans.append(plan)
        return plans

    def _transfer_done(self, remote: _Prefill, decode: Candidate) -> float:
        """Blocks are transferred as they are computed, so only the last chunk adds to prefill."""
        moved, rates = decode.moved_blocks(self._reusable, decode.blocks), decode.rates
        info = remote.worker.view.info
        last = min(moved, info.step_tokens // BLOCK_TOKENS + info.state_blocks)
        return rates.seconds_per_read + max(
            remote.done + last * rates.seconds_per_peer_block, moved * rates.seconds_per_peer_block
        )

    def _wait_for_room(self, worker: Candidate, is_late: bool) -> float:
        """A full worker admits a request only when a running one ends, and late requests last."""
        info, load = worker.view.info, worker.load
        has_room = self._blocks - worker.in_pool <= worker.free_blocks
        passed = load.queue.late_waiting if load.queue and self._deadline and not is_late else 0
        present, slots = load.running + load.waiting - passed, max(load.running, 1)
        if has_room and present < info.max_running:
            return 0.0
        if has_room:  # a burst has not been scheduled yet, so estimate how many requests will fit
            each = blocks_for(max(load.context_tokens, load.queued_tokens, 1)) / present
            slots = max(slots, min(info.max_running, int(info.blocks_total / each)))
        rounds = (max(present - slots, 0) + 1) / slots
        reply = self._traffic.output_tokens * worker.step / load.draft_speedup
        return rounds * (reply if load.decodes else worker.queue)

    def _eviction(self, worker: Candidate) -> float:
        """The cost of recomputing evicted blocks. A worker with a tier offloads them instead."""
        if worker.view.info.tier_blocks:
            return 0.0
        free = max(worker.free_blocks - worker.load.blocks_cached, 0)
        evicted = max(self._blocks - worker.in_pool - free, 0)
        return self._traffic.reuse * worker.compute_seconds(0, evicted)


def convex(share: float) -> float:
    """The cost of a latency at `share` of its target: linear at first, steep near the target."""
    if share > 1:  # a straight line from there on, so that no single delay outweighs all others
        return 2 + (share - 1) * (1 + _STEEPNESS)
    return share + share**_STEEPNESS


def _eligible(workers: list[Candidate], role: Role, pinned: str | None) -> list[Candidate]:
    if pinned:
        return [w for w in workers if w.view.id == pinned and w.view.info.role in (role, "auto")]
    return [worker for worker in workers if worker.view.role == role]
