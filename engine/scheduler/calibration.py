"""Fits a worker's cost model (`Rates`) to the times that it measures. Pure."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS
from baton.rates import LONG_SPAN_TOKENS, Rates, Tier, pairs
from baton.specs import GroupSpec
from engine.scheduler.plan import Span
from engine.scheduler.rate_filter import RateFilter

_GAIN = 0.2  # the share of an error in the launch time that one measurement corrects
_SLOW_GAIN = 0.02  # for what varies by chance from step to step
_EXACT = 1e-4  # a prediction so close leaves nothing to learn
_MIN_LOAD_BLOCKS = 16  # a smaller load says little about a tier's bandwidth
# Bytes per second from a peer, host memory and disk, until a transfer has been measured.
_INITIAL_BANDWIDTH = {"cpu": (2e9, 5e9, 1e9), "cuda": (20e9, 20e9, 2e9)}
# In absorbed pairs, as measured on an H100: an expanded pair, and expanding one cached token.
_EXPANDED_PAIR, _EXPANSION = 0.25, 100


class Work(NamedTuple):
    """The amounts that a step's time depends on.

    Workers in lockstep wait for each other in every layer. So their step takes about as long as
    the largest of each amount would on one worker, and they all learn from that.
    """

    steps: int = 1
    decodes: int = 0
    context: int = 0  # of the decodes
    tokens: int = 0  # of prompts
    short_pairs: int = 0
    short_context: int = 0
    long_pairs: int = 0
    long_context: int = 0
    draft_passes: int = 0
    draft_tokens: int = 0  # that the draft model guesses
    draft_context: int = 0
    streams: int = 0  # the decodes without their draft tokens

    @classmethod
    def of(cls, decodes: Iterable[Span], prompts: Iterable[Span]) -> Self:
        rows = context = tokens = short_pairs = short_context = long_pairs = long_context = 0
        streams = passes = guesses = draft_context = 0
        for span in decodes:
            # A draft token costs as much as a decode, but does not read the context again.
            rows, context = rows + 1 + span.num_drafts, context + span.start
            streams += 1
            if draft := span.draft:
                short_pairs += pairs(span.start + 1, span.start + 1 + draft.count)
                if draft.source == "model":
                    passes, guesses = max(passes, draft.count), guesses + draft.count
                    draft_context += draft.count * span.start
        for span in prompts:
            tokens += len(span.tokens)
            attended = pairs(span.start, span.start + len(span.tokens))
            if len(span.tokens) >= LONG_SPAN_TOKENS:
                long_pairs, long_context = long_pairs + attended, long_context + span.start
            else:
                short_pairs, short_context = short_pairs + attended, short_context + span.start
        attention = short_pairs, short_context, long_pairs, long_context
        return cls(1, rows, context, tokens, *attention, passes, guesses, draft_context, streams)

    @classmethod
    def of_step(cls, spans: list[Span]) -> Self:
        decodes, prompts = list[Span](), list[Span]()
        for span in spans:
            (decodes if span.is_decode else prompts).append(span)
        return cls.of(decodes, prompts)

    def amounts(self) -> dict[str, int]:
        """What each of the rates is multiplied by."""
        return {
            "seconds_per_step": self.steps,
            "seconds_per_decode": self.decodes,
            "seconds_per_context_token": self.context + self.short_context,
            "seconds_per_token": self.tokens,
            "seconds_per_short_pair": self.short_pairs,
            "seconds_per_pair": self.long_pairs,
            "seconds_per_cached_token": self.long_context,
            "seconds_per_draft_pass": self.draft_passes,
            "seconds_per_draft_token": self.draft_tokens,
            "seconds_per_draft_context_token": self.draft_context,
        }

    def seconds(self, rates: Rates) -> float:
        """The sum over `amounts`, written out since several are taken in each step."""
        return (
            self.steps * rates.seconds_per_step
            + self.decodes * rates.seconds_per_decode
            + (self.context + self.short_context) * rates.seconds_per_context_token
            + self.tokens * rates.seconds_per_token
            + self.short_pairs * rates.seconds_per_short_pair
            + self.long_pairs * rates.seconds_per_pair
            + self.long_context * rates.seconds_per_cached_token
            + self.draft_passes * rates.seconds_per_draft_pass
            + self.draft_tokens * rates.seconds_per_draft_token
            + self.draft_context * rates.seconds_per_draft_context_token
        )

    def decode_seconds(self, rates: Rates) -> float:
        """The time without the prompts."""
        return Work(self.steps, self.decodes, self.context).seconds(rates)


class Calibration:
    """A time is a sum of rate x amount terms, and its error corrects the rates."""

    def __init__(self, rates: Rates) -> None:
        self.rates = rates
        self.prompt_steps = 0
        self.shortest_step = 0.0  # seconds; 0 if no step was timed at start-up
        self.launch_seconds = 0.0  # the host's part of a step without prompts, which overlap hides
        self.draft_speedup = 1.0
        self._gap = self._gap_spread = 0.0
        self._filters: dict[tuple[str, ...], RateFilter] = {}

    @property
    def idle_rates(self) -> Rates:
        """For the default ITL target, which must not grow because other work slows the steps."""
        longest = self.shortest_step or math.inf
        return replace(self.rates, seconds_per_step=min(self.rates.seconds_per_step, longest))

    def record_step(self, work: Work, seconds: float) -> None:
        self.prompt_steps += work.tokens > 0
        self.shortest_step = min(self.shortest_step, seconds)
        self.learn(seconds, **work.amounts())

    def record_yield(self, work: Work, tokens: float) -> None:
        """Takes a step's mean tokens for each stream, to compare it with one without drafts."""
        plain = self.rates.step_seconds(work.streams, work.context)
        drafts = Work(0, work.decodes - work.streams, draft_passes=work.draft_passes)
        drafts = drafts._replace(draft_tokens=work.draft_tokens, draft_context=work.draft_context)
        if tokens and plain:
            speedup = tokens * plain / (plain + drafts.seconds(self.rates))
            self.draft_speedup += _SLOW_GAIN * (speedup - self.draft_speedup)

    def record_interval(self, work: Work, seconds: float) -> None:
        """Takes the time from one token of a stream to the next, which the host's work adds to."""
        expected = work.seconds(self.rates)
        error = min(seconds - expected, expected) - self._gap  # a stall counts for little
        self._gap += _SLOW_GAIN * error
        self._gap_spread += _SLOW_GAIN * (abs(error) - self._gap_spread)
        between = max(self._gap + self._gap_spread / 2, 0)
        self.rates = replace(self.rates, seconds_between_steps=between)

    def record_launch(self, seconds: float) -> None:
        self.launch_seconds += _GAIN * (seconds - self.launch_seconds)

    def record_fetch(self, blocks: int, seconds: float) -> None:
        self.learn(seconds, seconds_per_read=1, seconds_per_peer_block=blocks)

    def record_load(self, tier: Tier, blocks: int, seconds: float) -> None:
        if blocks >= _MIN_LOAD_BLOCKS:
            self.learn(seconds, **{f"seconds_per_{tier}_block": blocks})

    def record_skip(self, tier: Tier) -> None:
        """Lowers a skipped tier's cost, so that the tier is eventually measured again."""
        seconds = self.rates.seconds_per_block(tier) * 0.9
        self.rates = replace(self.rates, **{f"seconds_per_{tier}_block": seconds})

    def record_skipped_draft(self) -> None:
        """The same for the draft model's pass, which is measured only when it runs."""
        seconds = self.rates.seconds_per_draft_pass * 0.99
        self.rates = replace(self.rates, seconds_per_draft_pass=seconds)

    def learn(self, seconds: float, **amounts: float) -> None:
        """Calls that name the same rates share a filter."""
        rates = {name: getattr(self.rates, name) for name in amounts}
        parts = [rate * amounts[name] for name, rate in rates.items()]
        if sum(parts) <= 0 or seconds <= 0 or math.isclose(sum(parts), seconds, rel_tol=_EXACT):
            return
        if (names := tuple(amounts)) not in self._filters:
            self._filters[names] = RateFilter(len(names))
        factors = zip(rates.items(), self._filters[names].factors(parts, seconds), strict=True)
        self.rates = replace(self.rates, **{name: rate * by for (name, rate), by in factors})


def initial_rates(group: GroupSpec, step: float, probe_tokens: int, probe: float) -> Rates:
    """Estimates rates from the model's shape and two timed steps, of 1 and `probe_tokens`."""
    shape, block_bytes = group.model.architecture, group.model.kv.block_bytes
    token = max(probe - step, probe / 4) / probe_tokens
    # A decode also runs the LM head. A layer has about 12 x hidden_size^2 active parameters.
    decode = token * (1 + shape.vocab_size / (12 * shape.hidden_size * shape.layers))
    width = shape.latent.rank if shape.latent else shape.head_dim
    # What grows with the context is full attention, or in sparse MLA only the indexer's scores.
    products = max(len(shape.full_layers), 1) * shape.heads * width
    if indexer := shape.indexer:
        products = len(indexer.layers) * indexer.heads * indexer.width // 2
    pair = token * products / (6 * shape.layers * shape.hidden_size**2)
    # A decode's attention is bound by reading its KV, as a small step is by reading weights.
    own_bytes = group.model.kv.shard(group.layout).block_bytes / BLOCK_TOKENS / group.layout.dcp
    context = min(step * own_bytes / max(group.rank_bytes, 1), 64 * pair)
    link, host, disk = (block_bytes / speed for speed in _INITIAL_BANDWIDTH[group.device])
    expands = shape.latent and not indexer and not group.deterministic
    long_pair, cached = (_EXPANDED_PAIR * pair, _EXPANSION * pair) if expands else (pair, context)
    return Rates(step, decode, context, token, long_pair, 0.002, link, host, disk, pair, cached)


def with_draft_rates(rates: Rates, group: GroupSpec, draft_pass: float) -> Rates:
    """Adds the draft model's rates, from one timed pass and its size beside the target's."""
    kv = group.model.kv.shard(group.layout)
    own = sum(part.block_bytes for part in kv.parts if part.draft)
    kv_share = own / (kv.block_bytes - own)
    return replace(
        rates,
        seconds_per_draft_pass=draft_pass,
        seconds_per_draft_token=rates.seconds_per_decode * draft_pass / rates.seconds_per_step,
        seconds_per_draft_context_token=rates.seconds_per_context_token * kv_share,
    )
