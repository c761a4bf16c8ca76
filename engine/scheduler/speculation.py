"""Speculative decoding: which streams draft, from which source, and what is accepted. Pure.

A draft token is accepted only if it equals the token sampled in its place, so output never changes.
The context's tokens are known here. The draft model's are guessed by the model runner, so a plan
only says how many it wants.
"""

from typing import NamedTuple, Protocol

from baton.blocks import BLOCK_TOKENS, MAX_STATE_DRAFTS, blocks_for
from baton.messages import DraftCount, DraftSource
from baton.specs import DraftSpec
from engine.scheduler.acceptance import Acceptance
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration, Work
from engine.scheduler.draft_pricing import DraftPricing, Offer, Pick
from engine.scheduler.plan import DraftRequest, Sampled, Span
from engine.scheduler.sequence import Sequence

_MAX_MODEL_TOKENS = 8  # few draft models are right so often that more would pay
_SEARCH_SHARE = 0.1  # of a step's time, which the host may spend on searching the contexts


class Guess(NamedTuple):
    """What a sequence's context and grammar expect after its output."""

    tokens: list[int]
    probs: list[float]  # for each token, that it and all before it are accepted; above 0
    num_forced: int = 0  # the first tokens, which the grammar forces


class Drafter(Protocol):
    max_tokens: int  # for one sequence in one step, from any source

    def propose(self, decodes: list[Sequence], seconds: float) -> list[Guess]:
        """Called once a step, and may take `seconds`. The sequences show what was accepted."""

    def look_ahead(self, sequence: Sequence) -> None:
        """Called when a sequence with a grammar has grown, to ask what `propose` must know."""

    def finish(self, sequence: Sequence) -> None: ...


class Speculator:
    def __init__(
        self,
        drafter: Drafter,
        calibration: Calibration,
        pool: BlockPool,
        model: DraftSpec | None = None,
        has_state: bool = False,
    ) -> None:
        self._has_state = has_state
        self.drafter, self._calibration, self._pool = drafter, calibration, pool
        self._model_tokens = min(drafter.max_tokens, _MAX_MODEL_TOKENS) if model else 0
        self._fixed_tokens, self._acceptance = model.fixed_tokens if model else 0, Acceptance()
        self.counts: dict[DraftSource, DraftCount] = {}
        self.expects_model = False  # whether the next step is likely to use the draft model

    def choose(
        self,
        decodes: list[Sequence],
        max_tokens: int,
        max_seconds: float,
        replica: Work | None = None,
    ) -> dict[Sequence, DraftRequest]:
        """Picks the step's draft tokens, and allocates their blocks."""
        self.expects_model = bool(self._fixed_tokens or (self._model_tokens and not decodes))
        if not decodes:
            return {}
        if self._fixed_tokens:
            requests = self._fixed(decodes, max_tokens)
        else:
            requests = self._profitable(decodes, max_tokens, max_seconds, replica)
        for decode, request in requests.items():
            count = min(request.count, MAX_STATE_DRAFTS) if self._has_state else request.count
            request.count = self._allocate(decode, count, reserve=len(decodes))
        return {decode: request for decode, request in requests.items() if request.count}

    def record(self, sequence: Sequence, draft: DraftRequest, accepted: int) -> None:
        before = self.counts.get(draft.source, DraftCount())
        count = DraftCount(before.drafted + draft.count, before.accepted + accepted)
        self.counts = self.counts | {draft.source: count}  # a copy, since loads keep the old one
        if draft.source == "model":
            self._acceptance.record(sequence, draft.count, accepted)

    def finish(self, sequence: Sequence) -> None:
        self.drafter.finish(sequence)
        self._acceptance.finish(sequence)

    def _fixed(self, decodes: list[Sequence], max_tokens: int) -> dict[Sequence, DraftRequest]:
        requests = {}
        for decode in decodes:
            count = min(self._fixed_tokens, _room(decode), max_tokens)
            requests[decode], max_tokens = DraftRequest("model", count), max_tokens - count
        return requests

    def _profitable(
        self, decodes: list[Sequence], max_tokens: int, max_seconds: float, replica: Work | None
    ) -> dict[Sequence, DraftRequest]:
        if max_tokens <= 0 or max_seconds <= 0:
            self.drafter.propose([], 0)
            return {}
        # With overlap, a step that has drafts cannot be launched early, and nor can the next one.
        overlaps = any(decode.pending_spans for decode in decodes)
        overhead = 2 * self._calibration.launch_seconds * overlaps
        pricing = DraftPricing(self._calibration, decodes, overhead, replica)
        proposed = self.drafter.propose(decodes, _SEARCH_SHARE * pricing.plain_seconds)
        guesses = {d: guess for d, guess in zip(decodes, proposed, strict=True) if guess.tokens}
        offers = [_context_offer(decode, guess) for decode, guess in guesses.items()]
        picks = pricing.choose(offers + self._model_offers(decodes), max_tokens, max_seconds)
        self.expects_model = bool(picks) and pricing.model_could_pay
        if pricing.is_pass_too_dear and self._acceptance.is_untried:
            self._calibration.record_skipped_draft()
        return {decode: _request(decode, pick, guesses) for decode, pick in picks.items()}

    def _model_offers(self, decodes: list[Sequence]) -> list[Offer]:
        """Each guess waits for the mask that follows the one before, so slow grammars get none."""
        if not self._model_tokens:
            return []
        able = [decode for decode in decodes if not (decode.matcher and decode.matcher.is_slow)]
        predicted = zip(able, self._acceptance.predict(able, self._model_tokens), strict=True)
        return [Offer(decode, True, probs[: _room(decode)]) for decode, probs in predicted]

    def _allocate(self, decode: Sequence, count: int, reserve: int) -> int:
        """Returns how many drafts fit. Each shard keeps `reserve` blocks, to avoid preemption."""
        pool, slots = self._pool, decode.num_slots
        missing = range(len(decode.block_table), blocks_for(slots + count))
        if 0 < len(missing) <= pool.size - pool.in_use - reserve * pool.dcp:
            decode.block_table.extend(pool.take_for(missing) or ())
        return min(count, len(decode.block_table) * BLOCK_TOKENS - slots)


def _room(decode: Sequence) -> int:
    """The most draft tokens before the output's last token, after which nothing is sampled."""
    return decode.submit.max_tokens - decode.num_generated - len(decode.pending_spans) - 1


def _in_flight(decode: Sequence) -> int:
    """The most tokens that the step in flight can yield."""
    return sum(1 + span.num_drafts for span in decode.pending_spans)


def _context_offer(decode: Sequence, guess: Guess) -> Offer:
    """A step in flight takes the guess's first tokens. If it yields others, no draft is run."""
    stops = (n for n, token in enumerate(guess.tokens) if token in decode.submit.stop_tokens)
    first = _in_flight(decode)
    probs = guess.probs[first : next(stops, None)][: _room(decode)]
    return Offer(
        decode, False, [prob / guess.probs[first - 1] for prob in probs] if first else probs
    )


def _request(decode: Sequence, pick: Pick, guesses: dict[Sequence, Guess]) -> DraftRequest:
    if pick.is_model:
        return DraftRequest("model", pick.tokens)
    tokens, _, num_forced = guesses[decode]
    is_forced = _in_flight(decode) + pick.tokens <= num_forced
    return DraftRequest("grammar" if is_forced else "context", pick.tokens, tokens)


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
