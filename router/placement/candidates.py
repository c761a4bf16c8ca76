"""Where each worker stands for one prompt: how busy it is, and how much of the prompt it has."""

from msgspec.structs import replace

from baton.hashing import BACKGROUND_MARK, reusable_blocks
from baton.rates import Rates
from baton.specs import BLOCK_TOKENS
from router.placement.plans import Demand, Supply
from router.placement.prefix import Prefix
from router.placement.view import WorkerView

_STALE_SECONDS = 30


class Candidate:
    def __init__(self, view: WorkerView, rates: Rates, chain: Prefix, is_background: bool) -> None:
        load = view.expected(with_background=is_background)
        self.view, self.rates, self.load = view, rates, load
        self.step = rates.step_seconds(load.decodes, load.context_tokens)
        self.queue = rates.work_seconds(load.queued_tokens, load.queued_pairs)
        # A prompt token's share of the steps that it is spread over, which serve the streams too.
        self.overhead = self.step / (
            view.info.short_tail if load.decodes else view.info.step_tokens
        )
        # The leading blocks in its pool, those that it need not compute, and when it has those.
        self.held = self.blocks = chain.held(view.held["device"])
        self.seconds = 0.0
        for tier in view.info.tier_blocks:
            if (more := chain.held(view.held.get(tier, ()), self.blocks)) > self.blocks:
                loading = (more - self.held) * rates.seconds_per_block(tier)
                if loading < self.seconds + self.computing(self.blocks, more):
                    self.blocks, self.seconds = more, loading
        self.loaded = self.blocks - self.held
        more = chain.promised(view.promised, self.blocks) if view.promised else 0
        if view.promised and is_background:
            more = chain.promised(view.promised, more, BACKGROUND_MARK)
        if more > self.blocks:
            self.blocks, self.seconds = more, self.queue + self.overhead * load.queued_tokens

    def computing(self, first: int, end: int) -> float:
        return self.rates.prompt_seconds(first * BLOCK_TOKENS, end * BLOCK_TOKENS)

    def supply(self) -> Supply:
        return Supply(self.view, self.blocks, self.seconds, self.blocks == self.held)


def standings(
    views: list[WorkerView], hashes: list[bytes], demand: Demand, now: float
) -> list[Candidate]:
    """A worker that has long run no prompt gets the best prompt rates of its kind.

    One that was measured in a bad moment would otherwise never get the work to correct that.
    """
    chain, stale = Prefix(hashes, reusable_blocks(demand.tokens)), now - _STALE_SECONDS
    best = {}
    if any(view.measured_at < stale for view in views):
        slowest_first = sorted(views, key=lambda view: -view.load.rates.seconds_per_token)
        best = {_kind(view): view.load.rates for view in slowest_first}

    def rates_of(view: WorkerView) -> Rates:
        if view.measured_at >= stale:
            return view.load.rates
        fastest = best[_kind(view)]
        return replace(
            view.load.rates,
            seconds_per_token=fastest.seconds_per_token,
            seconds_per_pair=fastest.seconds_per_pair,
        )

    return [Candidate(view, rates_of(view), chain, demand.is_background) for view in views]


def _kind(view: WorkerView) -> tuple[str, int]:
    return view.info.kernels, len(view.info.shard_pids)
