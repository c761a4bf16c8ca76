"""Learns a worker's rates from the work that it does. Pure: measured times in, rates out."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from baton.rates import Rates, Tier, pairs
from baton.specs import BLOCK_TOKENS, GroupSpec
from engine.scheduler.plan import Span

_GAIN = 0.2  # of an error, that one measurement corrects
_LARGEST_ERROR = 1.0  # as a logarithm, so that one stalled step does little harm
_LEAST_LOAD = 16  # blocks; the time of a smaller one says little of a tier's speed
# Bytes a second, until a first transfer has been measured.
_FIRST_GUESS = {"cpu": (2e9, 5e9, 1e9), "cuda": (20e9, 20e9, 2e9)}  # link, host, disk


class Calibration:
    """A time is a sum of parts. Each part's rate takes the blame for an error by its share."""

    def __init__(self, rates: Rates) -> None:
        self.rates = rates
        self.prompt_steps = 0

    def stepped(self, spans: Sequence[Span], seconds: float) -> None:
        streams = context = tokens = attended = 0
        for span in spans:
            if (count := len(span.tokens)) == 1 + len(span.checks):
                # A guess costs what a stream does, but for reading the context again.
                streams, context = streams + count, context + span.start
                attended += pairs(span.start + 1, span.start + count)
            else:
                tokens, attended = tokens + count, attended + pairs(span.start, span.start + count)
        self.prompt_steps += tokens > 0
        self.learn(
            seconds,
            seconds_per_step=1,
            seconds_per_decode=streams,
            seconds_per_context_token=context,
            seconds_per_token=tokens,
            seconds_per_pair=attended,
        )

    def fetched(self, blocks: int, seconds: float) -> None:
        self.learn(seconds, seconds_per_read=1, seconds_per_peer_block=blocks)

    def loaded(self, tier: Tier, blocks: int, seconds: float) -> None:
        if blocks >= _LEAST_LOAD:
            self.learn(seconds, **{f"seconds_per_{tier}_block": blocks})

    def passed_over(self, tier: Tier) -> None:
        """A tier that was once slow is tried again in time, or it would never be measured."""
        self.rates = replace(
            self.rates, **{f"seconds_per_{tier}_block": self.rates.seconds_per_block(tier) * 0.9}
        )

    def learn(self, seconds: float, **amounts: float) -> None:
        rates = {name: getattr(self.rates, name) for name, amount in amounts.items() if amount}
        parts = [rate * amounts[name] for name, rate in rates.items()]
        if (expected := sum(parts)) <= 0 or seconds <= 0:
            return
        error = max(-_LARGEST_ERROR, min(_LARGEST_ERROR, math.log(seconds / expected)))
        blame = _GAIN * error * expected / sum(part * part for part in parts)
        changed = zip(rates.items(), parts, strict=True)
        self.rates = replace(self.rates, **{n: r * math.exp(blame * p) for (n, r), p in changed})


def first_rates(group: GroupSpec, step: float, probe_tokens: int, probe: float) -> Rates:
    """From a step of one token and one of `probe_tokens`. The model's shape gives the rest."""
    shape, block_bytes = group.model.architecture, group.model.kv.block_bytes
    token = max(probe - step, probe / 4) / probe_tokens
    width = shape.latent.rank if shape.latent else shape.head_dim
    pair = token * shape.heads * width / (6 * shape.hidden_size**2)
    # A stream's attention is bound by reading its KV, as a small step is by reading weights.
    own_bytes = group.model.kv.shard(group.layout).block_bytes / BLOCK_TOKENS
    context = min(step * own_bytes / max(group.rank_bytes, 1), 64 * pair)
    link, host, disk = (block_bytes / speed for speed in _FIRST_GUESS[group.device])
    return Rates(step, token, context, token, pair, 0.002, link, host, disk)
