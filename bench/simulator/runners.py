"""Stand-ins for a model runner. `Counting` only counts tokens; `Exact` exposes any wrong block."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from baton.blocks import BLOCK_TOKENS
from baton.messages import Submit
from bench.simulator.clock import Clock
from bench.simulator.jobs import OUTPUT_TOKEN, Job
from bench.simulator.profiles import Profile
from engine.scheduler.offload import TierCopy
from engine.scheduler.plan import Sampled, Span
from engine.scheduler.sequence import Sequence
from router.dispatch.token_log import request_of

VOCABULARY = 26
_Block = tuple[int, ...]


class Runner(Protocol):
    def run(self, span: Span, sequence: Sequence) -> Sampled: ...

    def read(self, blocks: list[int]) -> list[_Block]: ...

    def write(self, blocks: list[int], contents: list[_Block]) -> None: ...

    def copy(self, copy: TierCopy) -> None: ...


@dataclass
class Progress:
    """What has happened to a request, in real tokens and seconds."""

    job: Job
    arrived: float
    computed: int = 0  # of its prompt, on any worker
    generated: int = 0
    first: float | None = None
    last: float | None = None


@dataclass
class Counting:
    profile: Profile
    clock: Clock
    requests: Mapping[str, Progress]

    def progress(self, sequence: Sequence) -> Progress:
        return self.requests[request_of(sequence.submit.request)]

    def run(self, span: Span, sequence: Sequence) -> Sampled:
        progress = self.progress(sequence)
        if not is_decode(span, sequence):
            progress.computed += len(span.tokens) * self.profile.grain
        return Sampled(self.generate(sequence, progress.generated + 1) if span.sample else [])

    def generate(self, sequence: Sequence, total: int) -> list[int]:
        """Brings the output to `total` real tokens, and returns the simulated ones that are due."""
        progress, due = self.progress(sequence), sequence.submit.max_tokens
        progress.generated = min(max(progress.generated, total), progress.job.output_tokens)
        seen_at = self.clock.now + self.profile.router_delay
        if progress.first is None:
            progress.first = seen_at
        if progress.generated == progress.job.output_tokens:
            progress.last = seen_at
        else:
            due = min(1 + (progress.generated - 1) // self.profile.grain, due - 1)
        return [OUTPUT_TOKEN] * (due - sequence.num_generated)

    def tail(self, submit: Submit) -> list[int]:
        """The prompt's last, partial block, if a prefill-only request stops just before it."""
        tail = self.requests[request_of(submit.request)].job.tokens[len(submit.tokens) :]
        return tail if len(tail) < BLOCK_TOKENS else []

    def read(self, blocks: list[int]) -> list[_Block]:
        return [()] * len(blocks)

    def write(self, blocks: list[int], contents: list[_Block]) -> None:
        """Its blocks hold nothing."""

    def copy(self, copy: TierCopy) -> None:
        """Its tiers hold nothing."""


class Exact:
    """Each token depends on the seed and on the KV of all earlier tokens, read from the pool."""

    def __init__(self) -> None:
        self._pool: defaultdict[int, list[int]] = defaultdict(lambda: [0] * BLOCK_TOKENS)
        self._tiers: dict[tuple[str, int], _Block] = {}

    def run(self, span: Span, sequence: Sequence) -> Sampled:
        kv = [slot for block in span.block_table for slot in self._pool[block]]
        del kv[span.start + span.num_cached :]
        for token in span.tokens[span.num_cached :]:
            block, slot = divmod(len(kv), BLOCK_TOKENS)
            self._pool[span.block_table[block]][slot] = _attend(kv, token)
        return Sampled([_sample(kv, each.sampling.seed, each.choice) for each in span.samples])

    def read(self, blocks: list[int]) -> list[_Block]:
        return [tuple(self._pool[block]) for block in blocks]

    def write(self, blocks: list[int], contents: list[_Block]) -> None:
        self._pool.update(zip(blocks, map(list, contents), strict=True))

    def copy(self, copy: TierCopy) -> None:
        for index in copy.indices:
            block, slot = copy.blocks[index], (copy.tier, copy.slots[index])
            if copy.is_load:
                self._pool[block] = list(self._tiers[slot])
            else:
                self._tiers[slot] = tuple(self._pool[block])


def undisturbed(prompt: list[int], seed: int, choice: int, count: int) -> list[int]:
    """What `Exact` generates, found without any pool."""
    kv: list[int] = []
    for token in prompt:
        _attend(kv, token)
    output = []
    for _ in range(count):
        output.append(token := _sample(kv, seed, choice))
        _attend(kv, token)
    return output


def is_decode(span: Span, sequence: Sequence) -> bool:
    return len(span.tokens) == 1 and sequence.num_generated > 0


def _attend(kv: list[int], token: int) -> int:
    kv.append(hash((token, *kv[-1:])))
    return kv[-1]


def _sample(kv: list[int], seed: int, choice: int) -> int:
    return hash((seed, choice, *kv)) % VOCABULARY
