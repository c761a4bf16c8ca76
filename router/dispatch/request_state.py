"""All that it takes to place one request, the first time or again."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from baton.hashing import block_hashes, cache_scope, root_hash
from baton.messages import CachedPrefix, Submit
from baton.specs import BLOCK_TOKENS, Failover
from router.dispatch.counters import Counters
from router.dispatch.timeline import Timeline
from router.dispatch.token_log import TokenLog
from router.placement.cost import CostModel, Estimate
from router.placement.headroom import for_background
from router.placement.pins import NO_PIN, Pin
from router.placement.plans import Demand
from router.placement.view import WorkerView


@dataclass(eq=False)
class ModelRouting:
    """Those of one model."""

    model: str
    edition: str
    costs: CostModel
    failover: Failover
    most_waiting: int  # new requests, while there is no worker
    tally: Counters = field(default_factory=Counters)

    def workers_of(self, workers: Iterable[WorkerView], groups: Container[str]) -> list[WorkerView]:
        own = (worker for worker in workers if worker.info.model == self.model)
        return [w for w in own if w.info.edition == self.edition and w.info.group in groups]


@dataclass(eq=False, kw_only=True)
class RequestState:
    lifecycle: TokenLog
    rules: ModelRouting
    account: str
    groups: frozenset[str]
    hashes: dict[bytes, list[bytes]] = field(default_factory=dict)  # the prompt's, by fingerprint
    home: str | None = None
    timeout: float | None = None
    busy_threshold: float = 1
    salt: str | None = None
    pin: Pin = NO_PIN  # until a worker has accepted it, or is lost
    timeline: Timeline = field(default_factory=lambda: Timeline(Counters()))

    arrived: float = 0.0
    placed: float = 0.0  # when its attempt began
    had_generated: int = 0  # by then
    moved: float = -float("inf")  # when a move last began
    losses: int = 0
    refusers: set[str] = field(default_factory=set)

    @property
    def id(self) -> str:
        return self.lifecycle.submit.request

    @property
    def is_background(self) -> bool:
        return self.lifecycle.submit.is_background

    @property
    def progress(self) -> int:
        """The tokens of this attempt."""
        return self.lifecycle.generated - self.had_generated

    @property
    def size(self) -> tuple[int, int]:
        """The tokens of its longest unfinished choice, with the prompt, and how many there are."""
        submit, outputs = self.lifecycle.submit, self.lifecycle.outputs
        return len(submit.tokens) + len(self._longest()), len(outputs) or submit.choices

    def estimates(self, workers: Iterable[WorkerView], now: float) -> list[Estimate]:
        """A worker that has refused to decode may still give its blocks."""
        own = self.rules.workers_of(workers, self.groups)
        if self.is_background:
            own = for_background(own, self.busy_threshold)
        (tokens, choices), output = self.size, self._longest()
        fingerprints = dict.fromkeys(worker.info.fingerprint for worker in own)
        hashes = {fingerprint: self._chain(fingerprint, output) for fingerprint in fingerprints}
        demand = Demand(tokens, hashes, self.home, choices, self.is_background, self.pin)
        found = self.rules.costs.estimates(demand, own, now)
        return [each for each in found if each.placement.decode.id not in self.refusers]

    def order(self, fingerprint: bytes, now: float) -> Submit:
        """For the next attempt."""
        submit, outputs, output = self.lifecycle.submit, self.lifecycle.outputs, self._longest()
        return replace(
            submit,
            request=self.lifecycle.next_name,
            tokens=submit.tokens + output if output else submit.tokens,
            root=self._root(fingerprint),
            owner=root_hash(fingerprint, self.account),
            hashes=self._chain(fingerprint, output),
            choices=len(outputs) or submit.choices,
            outputs={choice: list(tokens) for choice, tokens in outputs.items()},
            # The latest worker is the session's home.
            sessions={key: at + now - self.arrived for key, at in submit.sessions.items()},
        )

    def chains(self, fingerprint: bytes) -> list[CachedPrefix]:
        """One for each unfinished choice."""
        root, outputs = self._root(fingerprint), self.lifecycle.outputs
        return [CachedPrefix(root, self._chain(fingerprint, output)) for output in outputs.values()]

    def _root(self, fingerprint: bytes) -> bytes:
        return root_hash(fingerprint, cache_scope(self.account, self.salt))

    def _longest(self) -> list[int]:
        return next(iter(self.lifecycle.outputs.values()), [])

    def _chain(self, fingerprint: bytes, output: list[int]) -> list[bytes]:
        submit, root = self.lifecycle.submit, self._root(fingerprint)
        if (hashes := self.hashes.get(fingerprint)) is None:
            hashes = self.hashes[fingerprint] = block_hashes(root, submit.tokens, submit.images)
        if not output:
            return hashes
        first, parent = len(hashes) * BLOCK_TOKENS, hashes[-1] if hashes else root
        return hashes + block_hashes(parent, submit.tokens[first:] + output, submit.images, first)
