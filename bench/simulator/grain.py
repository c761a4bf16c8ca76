"""Keeps a worker true to the engine when one simulated token stands for `grain` real ones."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import asdict

from baton.blocks import BLOCK_TOKENS
from baton.rates import Rates
from engine.scheduler.batch import Plan, Policy
from engine.scheduler.sequence import Sequence
from engine.scheduler.step_limit import MIN_TOKENS


class GrainedRates(Rates, frozen=True, array_like=True):
    """The rates for each simulated token and block."""

    grain: int = 1


def grained(rates: Rates, grain: int, error: float = 1) -> GrainedRates:
    """`error` multiplies every rate."""
    powers = dict.fromkeys(("step", "decode", "read", "draft_pass", "draft_token"), 0)
    powers |= {"seconds_between_steps": 0, "pair": 2, "short_pair": 2}
    scaled = {
        name: error * rate * grain ** powers.get(name.removeprefix("seconds_per_"), 1)
        for name, rate in asdict(rates).items()
    }
    return GrainedRates(**scaled, grain=grain)


@dataclass
class GrainedPolicy:
    """Asks a policy in real tokens, and tells it of the decodes that coast."""

    real: Policy
    grain: int
    coasting: int = 0

    def __post_init__(self) -> None:
        real, self.pace = self.real, self.real.pace
        self.max_running, self.max_queued = real.max_running, real.max_queued
        self.step_tokens, self.generates = real.step_tokens // self.grain, real.generates

    @property
    def mixed_prefill_tokens(self) -> int:
        return self.real.mixed_prefill_tokens // self.grain

    def drafter(self) -> None:
        return None

    def split_budget(self, pending: list[int]) -> list[int]:
        if not pending:
            return []
        grain = self.grain
        real = [1] * self.coasting + [n if n == 1 else n * grain for n in pending]
        shares = self.real.split_budget(real)[self.coasting :]
        return [
            share if n == 1 else share // grain for n, share in zip(pending, shares, strict=True)
        ]


class PartialBlocks:
    """The tokens that follow a worker's blocks, by the block's hash.

    A simulated block stands for many real ones, so the engine would reuse a part of it.
    """

    def __init__(self) -> None:
        self._after: dict[bytes, Iterable[int]] = {}

    def add(self, sequence: Sequence, position: int) -> None:
        """Records the block that has `position` in it."""
        index = position // BLOCK_TOKENS
        if tokens := sequence.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS]:
            self._after[_parent(sequence, index)] = tokens

    def match(self, sequence: Sequence, index: int) -> int:
        """How many tokens of the sequence's block `index` are here, if it is not cached whole."""
        known = self._after.get(_parent(sequence, index), ())
        wanted, count = sequence.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS], 0
        for ours, theirs in zip(known, wanted, strict=False):
            if ours != theirs:
                break
            count += 1
        return count % BLOCK_TOKENS  # a block that matches whole has been evicted


def _smallest_chunk(plan: Plan) -> Sequence | None:
    for span, (sequence, _) in zip(plan.spans, plan.owners, strict=True):
        if len(span.tokens) == MIN_TOKENS and sequence.num_pending:
            return sequence
    return None


def _parent(sequence: Sequence, index: int) -> bytes:
    return sequence.hashes[index - 1] if index else sequence.submit.root
