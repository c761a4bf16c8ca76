"""The dispatcher's state for each model and each open request.

An attempt is one run of a request on one decode worker. A refusal, a lost worker or a migration
ends the attempt, and the next attempt resumes from the token log.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS
from baton.hashing import block_hashes, cache_scope, root_hash
from baton.messages import CachedPrefix, Started, Submit
from baton.specs import Failover
from router.dispatch.counters import Counters
from router.dispatch.timeline import Timeline
from router.dispatch.token_log import TokenLog
from router.placement.cost import CostModel, Estimate
from router.placement.headroom import for_background
from router.placement.pins import LOCAL, NO_PIN, Pin
from router.placement.plans import PlacementRequest
from router.placement.view import WorkerView
from router.prompt_log import PromptLog
from router.request import Usage


@dataclass(eq=False)
class ModelRouting:
    """The routing settings and counters that all requests for one model share."""

    model: str
    compatibility_hash: str
    costs: CostModel
    failover: Failover
    max_waiting: int  # new requests that may wait in the router while there is no worker
    counters: Counters = field(default_factory=Counters)

    def workers_of(self, workers: Iterable[WorkerView], groups: Container[str]) -> list[WorkerView]:
        own = (w for w in workers if w.info.model == self.model and w.is_in(groups))
        return [w for w in own if w.info.compatibility_hash == self.compatibility_hash]


@dataclass(kw_only=True)
class Attempt:
    id: str = ""  # the request id that workers see
    decode: str = ""
    prefill: str | None = None
    # The worker and request id of each prefill or prefetch that supplies this attempt's KV.
    helpers: list[tuple[str, str]] = field(default_factory=list)
    is_running: bool = False
    is_pinned: bool = False
    began: float = 0.0
    generated_before: int = 0  # by earlier attempts
    planned_hits: int = 0  # the prompt tokens that placement expected to be cached
    prefill_cached: int = 0
    decode_cached: int = 0
    started: Started | None = None  # from the decode worker

    @property
    def cached_tokens(self) -> int:
        """The prompt tokens that no worker had to compute."""
        if not (started := self.started):
            return max(self.prefill_cached, self.decode_cached)
        # Blocks that the prefill worker computed were transferred too, but are not cache hits.
        hits = self.prefill_cached if self.prefill else started.fetched_tokens
        return max(started.cached_tokens, min(started.fetched_tokens, hits))


@dataclass(eq=False, kw_only=True)
class RequestState:
    """Holds what the dispatcher needs to place a request and to place it again after a failure."""

    submit: Submit  # as the client asked; `next_submit` derives each attempt's message from it
    log: TokenLog
    routing: ModelRouting
    account: str
    groups: frozenset[str]  # the worker groups that may serve it
    prompt_log: PromptLog | None = None
    is_prompt_only: bool = False  # the one token that each choice samples is discarded
    hashes: dict[bytes, list[bytes]] = field(default_factory=dict)  # the prompt's, by fingerprint
    home: str | None = None  # the decode worker that its session last used
    timeout: float | None = None
    busy_threshold: float = 1
    is_flex: bool = False
    salt: str | None = None
    pin: Pin = NO_PIN  # cleared once a worker has accepted the request, or is lost
    calls_tool: bool = False  # stated by the simulator, whose replies have no text to parse
    timeline: Timeline = field(default_factory=lambda: Timeline(Counters()))

    attempt: Attempt = field(default_factory=Attempt)  # the latest
    attempt_count: int = 0
    accepted: bool = False  # by a decode worker, in any attempt
    first_cached: int | None = None  # of the first attempt; later ones hit the request's own KV
    arrived: float = 0.0
    migrated_at: float = -float("inf")  # when a migration was last tried
    losses: int = 0  # lost workers that count against this request
    refusers: set[str] = field(default_factory=set)

    @property
    def id(self) -> str:
        return self.submit.request

    @property
    def is_background(self) -> bool:
        return self.submit.is_background

    @property
    def is_batch_item(self) -> bool:
        return self.is_background and not self.is_flex

    @property
    def attempt_tokens(self) -> int:
        return self.log.generated - self.attempt.generated_before

    @property
    def size(self) -> tuple[int, int]:
        """The length of the longest unfinished sequence, and the number of unfinished choices."""
        submit = self.submit
        return len(submit.tokens) + len(self._longest()), len(self._outputs()) or submit.choices

    @property
    def usage(self) -> Usage:
        """The usage that the client sees. No tokens count as cached until a worker has started."""
        has_started = self.attempt.started or self.first_cached is not None
        return self.billed if has_started else self._usage(0)

    @property
    def billed(self) -> Usage:
        """A request that ends before it starts still pays for its prompt, less the cache hits."""
        first = self.first_cached
        return self._usage(self.attempt.cached_tokens if first is None else first)

    def runs_on(self, worker: str) -> bool:
        return self.attempt.is_running and self.attempt.decode == worker

    def estimates(self, workers: Iterable[WorkerView], now: float) -> list[Estimate]:
        """A worker that has refused to decode this request may still supply cached blocks."""
        own = self.routing.workers_of(workers, self.groups)
        if self.is_background:
            own = for_background(own, self.busy_threshold)
        (tokens, choices), output = self.size, self._longest()
        fingerprints = dict.fromkeys(worker.info.fingerprint for worker in own)
        hashes = {each: self._block_hashes(each, output) for each in fingerprints}
        pin = self.pin
        if (prompt := self.prompt_log) and prompt.is_scoring:
            # Scores need logits, which neither a cache nor a prefill worker has.
            blocks, pin = prompt.num_scored // BLOCK_TOKENS, Pin(pin.decode, LOCAL)
            hashes = {each: own[:blocks] for each, own in hashes.items()}
        request = PlacementRequest(
            tokens,
            hashes,
            self.home,
            choices,
            self.is_background,
            pin,
            self.account,
            waited=now - self.arrived,
            is_resumed=self.accepted,
        )
        found = self.routing.costs.estimates(request, own, now)
        return [each for each in found if self._may_decode_on(each.placement.decode)]

    def _may_decode_on(self, worker: WorkerView) -> bool:
        """An account may have the use of an auto group for prefill only."""
        return worker.id not in self.refusers and worker.is_in(self.groups, "decode")

    def next_submit(self, fingerprint: bytes, now: float) -> Submit:
        """Each attempt has its own id, so late notices of an earlier attempt are ignored."""
        submit, outputs, output = self.submit, self._outputs(), self._longest()
        return replace(
            submit,
            request=f"{self.id}.{self.attempt_count}" if self.attempt_count else self.id,
            tokens=submit.tokens + output if output else submit.tokens,
            root=self._root(fingerprint),
            owner=root_hash(fingerprint, self.account),
            hashes=self._block_hashes(fingerprint, output),
            choices=len(outputs) or submit.choices,
            outputs={choice: list(tokens) for choice, tokens in outputs.items()},
            num_scored=self.prompt_log.num_scored if self.prompt_log else 0,
            # A later timestamp makes the new worker the session's home.
            sessions={key: at + now - self.arrived for key, at in submit.sessions.items()},
        )

    def prefixes(self, fingerprint: bytes) -> list[CachedPrefix]:
        """Returns the block hashes of each unfinished choice."""
        root, outputs = self._root(fingerprint), self._outputs().values()
        return [CachedPrefix(root, self._block_hashes(fingerprint, output)) for output in outputs]

    def history(self, fingerprint: bytes) -> list[bytes]:
        """Returns the block hashes of the prompt and the first choice's reply."""
        return self._block_hashes(fingerprint, self.log.choices[0].tokens)

    def _usage(self, cached_tokens: int) -> Usage:
        reasoning = sum(choice.processor.reasoning_tokens for choice in self.log.choices)
        length = len(self.submit.tokens)  # its last token always runs, even if its block is cached
        return Usage(length, min(cached_tokens, length - 1), self.log.generated, reasoning)

    def _root(self, fingerprint: bytes) -> bytes:
        return root_hash(fingerprint, cache_scope(self.account, self.salt))

    def _outputs(self) -> dict[int, list[int]]:
        """Returns the tokens of each unfinished choice, the longest first."""
        own = ((index, c.tokens) for index, c in enumerate(self.log.choices) if not c.finish)
        return dict(sorted(own, key=lambda entry: -len(entry[1]))) if self.accepted else {}

    def _longest(self) -> list[int]:
        return next(iter(self._outputs().values()), [])

    def _block_hashes(self, fingerprint: bytes, output: list[int]) -> list[bytes]:
        submit, root = self.submit, self._root(fingerprint)
        if (hashes := self.hashes.get(fingerprint)) is None:
            hashes = self.hashes[fingerprint] = block_hashes(root, submit.tokens, submit.images)
        if not output:
            return hashes
        first, parent = len(hashes) * BLOCK_TOKENS, hashes[-1] if hashes else root
        return hashes + block_hashes(parent, submit.tokens[first:] + output, submit.images, first)
