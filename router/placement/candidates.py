"""Summarizes each worker for one prompt: how busy it is, and how much of the prompt it caches."""

from msgspec.structs import replace

from baton.hashing import BACKGROUND_MARK, reusable_blocks
from baton.rates import Rates
from baton.specs import BLOCK_TOKENS
from router.placement.plans import PlacementRequest, PrefixSource
from router.placement.prefix import PrefixMatcher
from router.placement.view import WorkerView

_STALE_SECONDS = 30


class Candidate:
    def __init__(
        self, view: WorkerView, rates: Rates, matcher: PrefixMatcher, background: bool
    ) -> None:
        load = view.expected(with_background=background)
        self.view, self.rates, self.load = view, rates, load
        self.step = rates.step_seconds(load.decodes, load.context_tokens)  # without prompts
        self.queue = rates.work_seconds(load.queued_tokens, load.queued_pairs)  # of prompts ahead
        # Each chunk of a prompt also pays for a step. This is that time per prompt token.
        chunk = view.info.mixed_prefill_tokens if load.decodes else view.info.step_tokens
        self.overhead = self.step / chunk
        # `in_pool` leading blocks are in the KV pool now. With the blocks that are worth loading
        # from a tier, and those that are promised, it will have `blocks` after `seconds`.
        self.in_pool = self.blocks = matcher.match(view.cached["device"])
        self.seconds = 0.0
        for tier in view.info.tier_blocks:
            if (more := matcher.match(view.cached.get(tier, ()), self.blocks)) > self.blocks:
                loading = (more - self.in_pool) * rates.seconds_per_block(tier)
                if loading < self.seconds + self.compute_seconds(self.blocks, more):
                    self.blocks, self.seconds = more, loading
        self.loaded = self.blocks - self.in_pool
        more = matcher.match_promised(view.promised, self.blocks) if view.promised else 0
        if view.promised and background:
            more = matcher.match_promised(view.promised, more, BACKGROUND_MARK)
        if more > self.blocks:
            self.blocks, self.seconds = more, self.queue + self.overhead * load.queued_tokens

    def compute_seconds(self, first: int, end: int) -> float:
        return self.rates.prompt_seconds(first * BLOCK_TOKENS, end * BLOCK_TOKENS)

    def prefix(self) -> PrefixSource:
        return PrefixSource(self.view, self.blocks, self.seconds, self.blocks == self.in_pool)


def candidates_for(
    views: list[WorkerView], hashes: list[bytes], request: PlacementRequest, now: float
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
        token, pair = fastest.seconds_per_token, fastest.seconds_per_pair
        return replace(view.load.rates, seconds_per_token=token, seconds_per_pair=pair)

    return [Candidate(view, rates_of(view), matcher, request.is_background) for view in views]


def _kind(view: WorkerView) -> tuple[str, int]:
    return view.info.kernels, len(view.info.shard_pids)
