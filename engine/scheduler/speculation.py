"""Speculative decoding: which draft tokens are worth running, and which are accepted. Pure.

A draft token is accepted only if it equals the token sampled in its place, so output never changes.
"""

from heapq import heapify, heappop, heappush
from typing import NamedTuple, Protocol

from baton.specs import BLOCK_TOKENS, blocks_for
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.plan import Sampled, Span
from engine.scheduler.sequence import Sequence

# With overlap, drafting costs a decode one skipped step, so it must promise this many tokens.
_MIN_GAIN_WITH_OVERLAP = 2


class Draft(NamedTuple):
    tokens: list[int]
    probs: list[float]  # for each token, that it and all before it are accepted; above 0


class Drafter(Protocol):
    def propose(self, decodes: list[Sequence], max_tokens: int) -> list[Draft]:
        """Called once a step, for the whole batch. The sequences show what was accepted."""

    def look_ahead(self, sequence: Sequence) -> None:
        """Called when a sequence with a grammar has grown, to ask what `propose` must know."""

    def finish(self, sequence: Sequence) -> None: ...


class Speculator:
    def __init__(self, drafter: Drafter, calibration: Calibration, pool: BlockPool) -> None:
        self.drafter, self._calibration, self._pool = drafter, calibration, pool
        self.drafted = self.accepted = 0

    def choose(
        self, decodes: list[Sequence], budget: int, *, overlaps: bool
    ) -> dict[Sequence, list[int] | None]:
        """Picks up to `budget` draft tokens, and allocates their blocks. None means skip a step."""
        if budget <= 0 or not decodes:
            return {}
        proposed = zip(decodes, self.drafter.propose(decodes, budget), strict=True)
        drafts = {decode: _trim(decode, draft) for decode, draft in proposed if draft.tokens}
        chosen: dict[Sequence, list[int] | None] = {}
        for decode, count in self._profitable(decodes, drafts, budget).items():
            tokens, probs = drafts[decode]
            if overlaps and sum(probs[:count]) < _MIN_GAIN_WITH_OVERLAP:
                continue
            if decode.pending_samples:
                chosen[decode] = None
            elif count := self._allocate(decode, count, reserve=len(decodes)):
                chosen[decode] = tokens[:count]
                self.drafted += count
        return chosen

    def _profitable(
        self, decodes: list[Sequence], drafts: dict[Sequence, Draft], budget: int
    ) -> dict[Sequence, int]:
        """Takes the best draft tokens first, while each one raises the step's tokens per second.

        So a lone decode, whose step mostly reads weights, tries unlikely drafts, and a full batch
        tries only those that are nearly certain.
        """
        rates, counts = self._calibration.rates, dict[Sequence, int]()
        tokens = float(len(decodes))
        seconds = rates.step_seconds(len(decodes), sum(d.num_computed_tokens for d in decodes))

        def candidate(decode: Sequence, index: int) -> tuple[float, int, float, float, Sequence]:
            prob = drafts[decode].probs[index]
            attention = rates.seconds_per_short_pair * decode.num_computed_tokens
            cost = rates.seconds_per_decode + attention
            return cost / prob, decode.arrival, prob, cost, decode

        heapify(heap := [candidate(decode, 0) for decode, draft in drafts.items() if draft.tokens])
        while heap and budget:
            seconds_per_token, _, prob, cost, decode = heappop(heap)
            if seconds_per_token >= seconds / tokens:
                break
            tokens, seconds, budget = tokens + prob, seconds + cost, budget - 1
            counts[decode] = count = counts.get(decode, 0) + 1
            if count < len(drafts[decode].tokens):
                heappush(heap, candidate(decode, count))
        return counts

    def _allocate(self, decode: Sequence, count: int, reserve: int) -> int:
        """Returns how many drafts fit. Each shard keeps `reserve` blocks, to avoid preemption."""
        pool = self._pool
        missing = range(len(decode.block_table), blocks_for(decode.length + count))
        if 0 < len(missing) <= pool.size - pool.in_use - reserve * pool.dcp:
            decode.block_table.extend(pool.take_for(missing) or ())
        return min(count, len(decode.block_table) * BLOCK_TOKENS - decode.length)


def _trim(decode: Sequence, draft: Draft) -> Draft:
    """Cuts a draft before the output's last token, after which nothing is sampled."""
    submit = decode.submit
    stops = (index for index, token in enumerate(draft.tokens) if token in submit.stop_tokens)
    count = min(next(stops, len(draft.tokens)), submit.max_tokens - decode.num_generated - 1)
    return Draft(draft.tokens[:count], draft.probs[:count])


def verify_drafts(spans: list[Span], sampled: list[Sampled]) -> list[Sampled]:
    """Takes a result for each sample request, and returns one for each span."""
    remaining = iter(sampled)
    return [_verify(span, [next(remaining) for _ in span.samples]) for span in spans]


def _verify(span: Span, sampled: list[Sampled]) -> Sampled:
    if not (span.draft_samples and sampled[0].tokens):
        return sampled[0] if sampled else Sampled()
    result = sampled[0]
    for token, following in zip(span.tokens[-len(span.draft_samples) :], sampled[1:], strict=True):
        # A grammar failure after a draft token is ignored. If it is real, the next step repeats it.
        if result.tokens[-1] != token or following.failure is not None or not following.tokens:
            break
        result.tokens += following.tokens
        result.logprobs += following.logprobs
    return result
