"""Our own implementations of other routers' published formulas. None of it is their code.

All run on Baton's engine, index and tiers. Those that pull prefixes from peers use its transfers.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from baton.blocks import BLOCK_TOKENS, blocks_for
from baton.hashing import reusable_blocks
from baton.rates import Tier
from baton.specs import Targets
from bench.simulator.profiles import Profile
from bench.simulator.worker import FINGERPRINT
from prefill.policy import PrefillPolicy
from router.placement.plans import Placement, PlacementRequest, PrefixSource
from router.placement.prefix import PrefixMatcher
from router.placement.view import WorkerView

Target = Literal["ttft", "inter_token"]


class SharedSteps(PrefillPolicy):
    """The formulas send no deadlines. So that a long prompt still blocks no short one, the oldest
    prompt gets half of each step, and the other half goes first to much shorter ones.
    """

    def split_budget(self, pending: list[int]) -> list[int]:
        shares = [0] * len(pending)
        if not pending:
            return shares
        shares[0] = min(pending[0], self.step_tokens // 2)
        budget = self.step_tokens - shares[0]
        short = [index for index, tokens in enumerate(pending) if tokens * 4 <= pending[0]]
        for index in (*sorted(short, key=pending.__getitem__), *range(len(pending))):
            extra = min(pending[index] - shares[index], budget)
            shares[index] += extra
            budget -= extra
        return shares


@dataclass
class Baseline(ABC):
    """Chooses a decode worker and then, unless prefill is local, a prefill worker."""

    profile: Profile
    targets: Targets
    fetches = False

    def place(self, request: PlacementRequest, workers: Sequence[WorkerView]) -> Placement | Target:
        """Returns the target that the request would miss, if it is refused."""
        workers = [w for w in workers if blocks_for(request.tokens) <= w.info.blocks_total]
        matcher = PrefixMatcher(request.hashes[FINGERPRINT], reusable_blocks(request.tokens))
        self.tiers = {
            w: {t: matcher.match(cached) for t, cached in w.cached.items()} for w in workers
        }
        self.hits = {worker: max(tiers.values()) for worker, tiers in self.tiers.items()}
        self.request, self.matcher = request, matcher
        decodes = [worker for worker in workers if worker.info.role == "decode"]
        prefills = [worker for worker in workers if worker.info.role == "prefill"]
        if not decodes:
            return "ttft"
        decode = self.choose(decodes, computes=not prefills)
        is_remote = prefills and self.hits[decode] < reusable_blocks(request.tokens)
        is_local = not is_remote or self.prefills_locally(decode)
        prefill = decode if is_local else self.choose(prefills, computes=True)
        placement = Placement(decode, self.prefix(prefill))
        return self.refusal(placement) or placement

    @abstractmethod
    def choose(self, workers: list[WorkerView], computes: bool) -> WorkerView:
        """Picks one of `workers`, which share a role. `computes` says whether it will prefill."""

    def prefills_locally(self, decode: WorkerView) -> bool:
        return False

    def refusal(self, placement: Placement) -> Target | None:
        return None

    def missing_tokens(self, worker: WorkerView) -> int:
        """The prompt tokens that the worker has not cached, in real tokens."""
        return (self.request.tokens - self.hits[worker] * BLOCK_TOKENS) * self.profile.grain

    def prefix(self, worker: WorkerView) -> PrefixSource:
        holder = max(self.hits, key=lambda peer: (self.hits[peer], self.tiers[peer]["device"]))
        blocks = self.hits[holder]
        if self.fetches and blocks > self.hits[worker]:
            in_pool = self.tiers[holder]["device"] == blocks
            source = PrefixSource(holder, blocks, is_in_pool=in_pool)
            return PrefixSource(worker, blocks, holder=source)
        return PrefixSource(worker, self.hits[worker])


@dataclass
class RoundRobin(Baseline):
    _counters: dict[str, count] = field(default_factory=dict)

    def choose(self, workers: list[WorkerView], computes: bool) -> WorkerView:
        counter = self._counters.setdefault(workers[0].info.role, count())
        return workers[next(counter) % len(workers)]


@dataclass
class Dynamo(Baseline):
    """Blocks still to prefill, weighed against blocks in use. Short tails prefill locally."""

    weight: float = 1
    local_tokens: int = 2048
    fetches = True
    _CREDIT = {"device": 1, "host": 0.75, "disk": 0.25}

    def choose(self, workers: list[WorkerView], computes: bool) -> WorkerView:
        def cost(worker: WorkerView) -> float:
            work, blocks = worker.expected(), blocks_for(self.request.tokens)
            prefill = max(0, work.queued_tokens / BLOCK_TOKENS + blocks - self._credit(worker))
            if worker.info.role == "prefill":
                return self.weight * prefill
            decode = work.context_tokens / BLOCK_TOKENS + blocks - self.tiers[worker]["device"]
            return self.weight * prefill * computes + decode

        return min(workers, key=cost)

    def prefills_locally(self, decode: WorkerView) -> bool:
        prompt_tokens = self.request.tokens * self.profile.grain
        return self.missing_tokens(decode) < min(self.local_tokens, 0.7 * prompt_tokens)

    def _credit(self, worker: WorkerView) -> float:
        credit, reached = 0.0, 0
        tiers: dict[Tier, int] = self.tiers[worker]
        for tier, blocks in tiers.items():
            credit += max(blocks - reached, 0) * self._CREDIT[tier]
            reached = max(blocks, reached)
        return credit


@dataclass
class Llmd(Baseline):
    """A weighted sum of scores for prefix, queue and free KV."""

    weight: float = 3
    local_tokens: int = 8
    fetches = True

    def choose(self, workers: list[WorkerView], computes: bool) -> WorkerView:
        queues = {worker: _requests(worker) for worker in workers}
        most, spread = max(queues.values()), max(queues.values()) - min(queues.values())

        def score(worker: WorkerView) -> float:
            prefix = self.hits[worker] / blocks_for(self.request.tokens)
            queue = (most - queues[worker]) / spread if spread else 1
            free = 1 - worker.expected().blocks_in_use / worker.info.blocks_total
            return self.weight * prefix + 2 * queue + 2 * free

        return max(workers, key=score)

    def prefills_locally(self, decode: WorkerView) -> bool:
        return self.missing_tokens(decode) < self.local_tokens


@dataclass
class Mooncake(Baseline):
    """The least transfer, queue and prefill time. It knows the true rates, and may refuse early."""

    threshold: float = 1  # how many times a worker's own prefix the best must be, to be fetched
    refuses: bool = True
    slack: float = 1  # on the ITL target, since its estimate counts requests that have no token yet

    def choose(self, workers: list[WorkerView], computes: bool) -> WorkerView:
        return min(workers, key=self._ttft if computes else self._step)

    def prefix(self, worker: WorkerView) -> PrefixSource:
        self.fetches = max(self.hits.values()) > self.threshold * self.hits[worker]
        return super().prefix(worker)

    def refusal(self, placement: Placement) -> Target | None:
        if not self.refuses:
            return None
        allowed = self.profile.ttft_allowed(self.targets, self.request.tokens * self.profile.grain)
        if self._ttft(placement.prefix.worker) > allowed:
            return "ttft"
        itl = self._step(placement.decode) / placement.decode.load.draft_speedup
        return "inter_token" if itl > self.slack * (self.targets.inter_token or 0) else None

    def _step(self, worker: WorkerView) -> float:
        work, rates = worker.expected(), self._rates
        return rates.step_seconds(work.decodes + 1, work.context_tokens + self.request.tokens)

    def _ttft(self, worker: WorkerView) -> float:
        work, rates = worker.expected(), self._rates
        own, best = self.hits[worker], max(self.hits.values())
        blocks = best if best > self.threshold * own else own
        queue = rates.work_seconds(work.queued_tokens, work.queued_pairs)
        prefill = rates.prompt_seconds(blocks * BLOCK_TOKENS, self.request.tokens)
        return (blocks - own) * rates.seconds_per_peer_block + queue + prefill

    def __post_init__(self) -> None:
        self._rates = self.profile.grained_rates


@dataclass
class Smg(Baseline):
    """`cache_aware`: the longest match if it is long and loads are even, or else the least load."""

    threshold: float = 0.3
    spread: int = 64

    def choose(self, workers: list[WorkerView], computes: bool) -> WorkerView:
        loads = {worker: _requests(worker) for worker in workers}
        most, least = max(loads.values()), min(loads.values())
        # smg's radix tree has every prompt that it has routed, whether or not it is computed yet.
        hits = {w: self.matcher.match_promised(w.promised, self.hits[w]) for w in workers}
        best = max(workers, key=lambda worker: (hits[worker], -loads[worker]))
        is_uneven = most - least > self.spread and most > 1.5 * least
        is_match = hits[best] * BLOCK_TOKENS > self.threshold * self.request.tokens
        uses_match = computes and is_match and not is_uneven
        return best if uses_match else min(workers, key=loads.__getitem__)


def _requests(worker: WorkerView) -> int:
    return worker.expected().running + worker.expected().waiting
