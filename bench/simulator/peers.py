"""Our own implementations of other routers' published formulas. None of it is their code.

All get Baton's engine, exact index and tiers, and its way to fetch where they have one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from baton.hashing import reusable_blocks
from baton.rates import Tier
from baton.specs import BLOCK_TOKENS, Targets, blocks_for
from bench.simulator.profiles import Profile
from bench.simulator.worker import FINGERPRINT
from router.placement.plans import Demand, Placement, Supply
from router.placement.prefix import Prefix
from router.placement.view import WorkerView


@dataclass
class Peer(ABC):
    """Chooses a decode worker and then, unless the prompt stays there, a prefill worker."""

    profile: Profile
    targets: Targets
    fetches = False

    def place(self, demand: Demand, workers: Sequence[WorkerView], now: float) -> Placement | None:
        workers = [w for w in workers if blocks_for(demand.tokens) <= w.info.blocks_total]
        chain = Prefix(demand.hashes[FINGERPRINT], reusable_blocks(demand.tokens))
        self.tiers = {w: {t: chain.held(held) for t, held in w.held.items()} for w in workers}
        self.hits = {worker: max(tiers.values()) for worker, tiers in self.tiers.items()}
        self.demand, self.chain = demand, chain
        decodes, prefills = (
            [w for w in workers if w.info.role == r] for r in ("decode", "prefill")
        )
        if not decodes:
            return None
        decode = self.choose(decodes, computes=not prefills)
        is_remote = prefills and self.hits[decode] < reusable_blocks(demand.tokens)
        stays = not is_remote or self.stays(decode)
        placement = Placement(decode, self.supply(decode if stays else self.choose(prefills, True)))
        return placement if self.admits(placement) else None

    def finished(self, output_tokens: int) -> None:  # noqa: B027, as no peer learns from it
        pass

    @abstractmethod
    def choose(self, workers: list[WorkerView], computes: bool) -> WorkerView:
        """One of `workers`, which have one role. `computes` says whether it gets the prompt."""

    def stays(self, decode: WorkerView) -> bool:
        return False

    def admits(self, placement: Placement) -> bool:
        return True

    def lacks(self, worker: WorkerView) -> int:
        """In real tokens."""
        return (self.demand.tokens - self.hits[worker] * BLOCK_TOKENS) * self.profile.grain

    def supply(self, worker: WorkerView) -> Supply:
        holder = max(self.hits, key=lambda peer: (self.hits[peer], self.tiers[peer]["device"]))
        blocks = self.hits[holder]
        if self.fetches and blocks > self.hits[worker]:
            at_hand = self.tiers[holder]["device"] == blocks
            return Supply(worker, blocks, holder=Supply(holder, blocks, is_at_hand=at_hand))
        return Supply(worker, self.hits[worker])


@dataclass
class RoundRobin(Peer):
    _turns: dict[str, count] = field(default_factory=dict)

    def choose(self, workers: list[WorkerView], computes: bool) -> WorkerView:
        return workers[next(self._turns.setdefault(workers[0].info.role, count())) % len(workers)]


@dataclass
class Dynamo(Peer):
    """Blocks still to prefill, weighed against blocks in use. Short tails may stay."""

    weight: float = 1
    local_tokens: int = 2048
    fetches = True
    _CREDIT = {"device": 1, "host": 0.75, "disk": 0.25}

    def choose(self, workers: list[WorkerView], computes: bool) -> WorkerView:
        def cost(worker: WorkerView) -> float:
            work, blocks = worker.expected(), blocks_for(self.demand.tokens)
            prefill = max(0, work.queued_tokens / BLOCK_TOKENS + blocks - self._credit(worker))
            if worker.info.role == "prefill":
                return self.weight * prefill
            decode = work.context_tokens / BLOCK_TOKENS + blocks - self.tiers[worker]["device"]
            return self.weight * prefill * computes + decode

        return min(workers, key=cost)

    def stays(self, decode: WorkerView) -> bool:
        return self.lacks(decode) < min(
            self.local_tokens, 0.7 * self.demand.tokens * self.profile.grain
        )

    def _credit(self, worker: WorkerView) -> float:
        credit, reached = 0.0, 0
        tiers: dict[Tier, int] = self.tiers[worker]
        for tier, blocks in tiers.items():
            credit, reached = (
                credit + max(blocks - reached, 0) * self._CREDIT[tier],
                max(blocks, reached),
            )
        return credit


@dataclass
class Llmd(Peer):
    """A weighted sum of scores for prefix, queue and free KV."""

    weight: float = 3
    local_tokens: int = 8
    fetches = True

    def choose(self, workers: list[WorkerView], computes: bool) -> WorkerView:
        queues = {worker: _requests(worker) for worker in workers}
        most, spread = max(queues.values()), max(queues.values()) - min(queues.values())

        def score(worker: WorkerView) -> float:
            prefix = self.hits[worker] / blocks_for(self.demand.tokens)
            queue = (most - queues[worker]) / spread if spread else 1
            return (
                self.weight * prefix
                + 2 * queue
                + 2 * (1 - worker.expected().blocks_in_use / worker.info.blocks_total)
            )

        return max(workers, key=score)

    def stays(self, decode: WorkerView) -> bool:
        return self.lacks(decode) < self.local_tokens


@dataclass
class Mooncake(Peer):
    """The least transfer, queue and prefill time. It knows the true rates, and may refuse early."""

    threshold: float = 1  # how many times a worker's own prefix the best must be, to be fetched
    refuses: bool = True

    def choose(self, workers: list[WorkerView], computes: bool) -> WorkerView:
        return min(workers, key=self._ttft if computes else self._step)

    def supply(self, worker: WorkerView) -> Supply:
        self.fetches = max(self.hits.values()) > self.threshold * self.hits[worker]
        return super().supply(worker)

    def admits(self, placement: Placement) -> bool:
        unloaded = self._rates.prompt_seconds(0, self.demand.tokens)
        return not self.refuses or (
            self._ttft(placement.supply.worker) <= self.profile.ttft_allowed(self.targets, unloaded)
            and self._step(placement.decode) <= (self.targets.inter_token or 0)
        )

    def _step(self, worker: WorkerView) -> float:
        work, rates = worker.expected(), self._rates
        return rates.step_seconds(work.decodes + 1, work.context_tokens + self.demand.tokens)

    def _ttft(self, worker: WorkerView) -> float:
        work, rates, own, best = (
            worker.expected(),
            self._rates,
            self.hits[worker],
            max(self.hits.values()),
        )
        blocks = best if best > self.threshold * own else own
        queue = rates.work_seconds(work.queued_tokens, work.queued_pairs)
        prefill = rates.prompt_seconds(blocks * BLOCK_TOKENS, self.demand.tokens)
        return (blocks - own) * rates.seconds_per_peer_block + queue + prefill

    def __post_init__(self) -> None:
        self._rates = self.profile.grained_rates


@dataclass
class Smg(Peer):
    """`cache_aware`: the longest match if it is long and loads are even, or else the least load."""

    threshold: float = 0.3
    spread: int = 64

    def choose(self, workers: list[WorkerView], computes: bool) -> WorkerView:
        loads = {worker: _requests(worker) for worker in workers}
        most, least = max(loads.values()), min(loads.values())
        # Its tree has what it has routed, whether or not that is computed yet.
        hits = {w: self.chain.promised(w.promised, self.hits[w]) for w in workers}
        best = max(workers, key=lambda worker: (hits[worker], -loads[worker]))
        is_uneven = most - least > self.spread and most > 1.5 * least
        is_match = hits[best] * BLOCK_TOKENS > self.threshold * self.demand.tokens
        return (
            best if computes and is_match and not is_uneven else min(workers, key=loads.__getitem__)
        )


def _requests(worker: WorkerView) -> int:
    return worker.expected().running + worker.expected().waiting
