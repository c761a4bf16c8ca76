"""Summarizes each worker for one prompt: how busy it is, and how much of the prompt it caches."""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS
from baton.deadlines import PromptQueue, QueuedPrompt, on_time
from baton.hashing import BACKGROUND_MARK, reusable_blocks
from baton.pauses import LEAST_SPARE, PauseBound
from baton.rates import Rates
from router.placement.plans import PlacementRequest, PrefixSource
from router.placement.prefix import PrefixMatcher
from router.placement.traffic import Traffic
from router.placement.view import WorkerView

_STALE_SECONDS = 30
_PREFILL_RATES = [f"seconds_per_{unit}" for unit in ("token", "pair", "short_pair", "cached_token")]


_NO_QUEUE = PromptQueue()


class Turn(NamedTuple):
    """Where a new prompt would come in a worker's queue."""

    wait: float  # the seconds until it begins
    is_late: bool = False  # so it would go last
    displaced: int = 0  # the prompts that it would make late


class Candidate:
    def __init__(
        self,
        view: WorkerView,
        rates: Rates,
        matcher: PrefixMatcher,
        background: bool,
        traffic: Traffic,
    ) -> None:
        load = view.expected(with_background=background)
        self.view, self.rates, self.load = view, rates, load
        # Without prompts. A request may start at once, before any of today's streams has ended.
        self.step = max(rates.step_seconds(*each) for each in (load.streams, traffic.streams(load)))
        self.queue = rates.work_seconds(load.queued_tokens, load.queued_pairs)  # of all its prompts
        # In lockstep, `_join` makes `step` and these two the whole replica's.
        self.replica_decodes, self.replica_queue = load.decodes, self.queue
        self.own_step = self.step
        # `in_pool` leading blocks are in the KV pool now, and `ready` of those need no compute.
        # With what is worth loading from a tier, or is promised, `blocks` are after `seconds`.
        hashes = matcher.hashes
        self.in_pool = held = matcher.match(view.cached["device"])
        self.ready = self.blocks = view.usable(hashes, held)
        self.seconds = 0.0
        for tier in view.info.tier_blocks:
            in_tier = matcher.match(view.cached.get(tier, ()), held)
            if (more := view.usable(hashes, in_tier, with_tiers=True)) > self.blocks:
                loading = self.moved_blocks(more) * rates.seconds_per_block(tier)
                if loading < self.seconds + self.compute_seconds(self.blocks, more):
                    self.blocks, self.seconds, held = more, loading, in_tier
        self.loaded = max(self.blocks - self.in_pool, 0)
        self.stored = self.blocks, self.seconds  # without what is promised
        more = matcher.match_promised(view.promised, self.blocks) if view.promised else 0
        if view.promised and background:
            more = matcher.match_promised(view.promised, more, BACKGROUND_MARK)
        # Once a prompt has passed a position, it is too late to ask for a checkpoint there.
        if more > max(self.blocks, self.in_pool):
            self.blocks, self.seconds = more, self.queue + self.overhead * load.queued_tokens

    @property
    def overhead(self) -> float:
        """Each chunk of a prompt also pays for a step. This is that time per prompt token."""
        info = self.view.info
        return self.step / (info.mixed_prefill_tokens if self.replica_decodes else info.step_tokens)

    def prefill_seconds(
        self, start: int, end: int, itl: float, ceiling: float
    ) -> tuple[float, float]:
        """The compute time of positions `start` to `end`, and that of their steps without them.

        Beside streams, the worker cuts a prompt into chunks that keep the bound on pauses,
        and leaves steps between them to keep the mean step within `ceiling`.
        """
        info, rates, tokens = self.view.info, self.rates, end - start
        if not self.replica_decodes or tokens <= 0:
            return rates.prompt_seconds(start, end), self.overhead * tokens
        room = PauseBound(itl, bool(info.hardware), bool(info.lockstep)).room(rates, self.step)
        chunk = max(
            rates.tokens_within((start + end) // 2, info.mixed_prefill_tokens, room, room), 2
        )
        length = min(chunk, tokens)
        middle = max(start + (tokens - length) // 2, 0)
        work = rates.prompt_seconds(middle, middle + length) * tokens / length
        spare = max(ceiling - self.step, LEAST_SPARE * self.step)
        rests = tokens * rates.grain > BLOCK_TOKENS
        return work, self.step * max(tokens / chunk, work / spare * rests)

    def queue_seconds(self, itl: float, ceiling: float) -> float:
        """The time until all its prompts are computed, as one prompt at their mean context."""
        tokens = self.load.queued_tokens
        if not (self.replica_decodes and tokens):
            return self.queue + self.overhead * tokens
        start = self.load.queued_pairs // tokens - tokens // 2
        return sum(self.prefill_seconds(start, start + tokens, itl, ceiling))

    def turn(self, prompt: QueuedPrompt, stretch: float, now: float) -> Turn:
        """Orders the prompt as the worker would, which takes `stretch` times its compute time."""
        queue, others = self.load.queue or _NO_QUEUE, self.view.prompts()
        listed = sum(other.seconds for other in others)
        # The step in flight and resumed streams go first. The queue's times are as of its report.
        start = max(self.queue - listed - queue.late_seconds - queue.elapsed, 0) * stretch
        age = min(now - self.view.reported_at, start)
        own = QueuedPrompt(prompt.seconds, prompt.due + age, prompt.limit + age, prompt.owner)
        order = on_time([*others, own], start, stretch)
        if len(others) not in order:
            return Turn(start - age + (listed + queue.late_seconds) * stretch, is_late=True)
        ahead = sum(others[index].seconds for index in order[: order.index(len(others))])
        displaced = len(others) + 1 - len(order)
        if displaced:  # some may have been late already
            displaced -= len(others) - len(on_time(others, start, stretch))
        return Turn(start - age + ahead * stretch, False, max(displaced, 0))

    @property
    def free_blocks(self) -> int:
        return self.view.info.blocks_total - self.load.blocks_in_use

    def moved_blocks(self, end: int, held: int = 0) -> int:
        """The size of what must be copied here for a prefix of `end` blocks, checkpoint and all."""
        return max(end - max(held, self.in_pool), 0) + self.view.info.state_blocks

    def compute_seconds(self, first: int, end: int) -> float:
        return self.rates.prompt_seconds(first * BLOCK_TOKENS, end * BLOCK_TOKENS)

    def prefix(self) -> PrefixSource:
        return PrefixSource(self.view, self.blocks, self.seconds, self.blocks == self.ready)


def candidates_for(
    views: list[WorkerView],
    hashes: list[bytes],
    request: PlacementRequest,
    traffic: Traffic,
    now: float,
) -> list[Candidate]:
    """A worker that has run no prompt lately is credited with the best prefill rates of its kind.

    Otherwise one slow measurement would keep away the very prompts that could correct it.
    """
    matcher, stale = PrefixMatcher(hashes, reusable_blocks(request.tokens)), now - _STALE_SECONDS
    best = {}
    if any(view.measured_at < stale for view in views):
        slowest_first = sorted(views, key=lambda view: -view.load.rates.seconds_per_token)
        best = {_kind(view): view.load.rates for view in slowest_first}

    def rates_of(view: WorkerView) -> Rates:
        if view.measured_at >= stale:
            return view.load.rates
        fastest = best[_kind(view)]
        return replace(view.load.rates, **{name: getattr(fastest, name) for name in _PREFILL_RATES})

    candidates = [
        Candidate(view, rates_of(view), matcher, request.is_background, traffic) for view in views
    ]
    replicas = defaultdict(list)
    for candidate in candidates:
        if name := candidate.view.info.lockstep:
            replicas[name].append(candidate)
    for peers in replicas.values():
        _join(peers)
    return candidates


def _join(peers: list[Candidate]) -> None:
    """Workers in lockstep all step as slowly as the slowest, and any prompt delays them all."""
    step, queue = max(peer.step for peer in peers), max(peer.queue for peer in peers)
    decodes = sum(peer.load.decodes for peer in peers)
    for peer in peers:
        peer.step, peer.replica_queue, peer.replica_decodes = step, queue, decodes


def _kind(view: WorkerView) -> tuple[str, int]:
    return view.info.kernels, len(view.info.shard_pids)
