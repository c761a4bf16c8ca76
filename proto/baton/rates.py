"""A worker's measured cost model. Routers use it to place requests."""

import math
from typing import Literal

from msgspec import Struct

Tier = Literal["device", "host", "disk"]
LOWER_TIERS: tuple[Tier, ...] = ("host", "disk")
# From this many tokens, GPUs run a span's MLA in expanded form. A pair then costs far less,
# but each cached token must be expanded first. So long and short spans have rates of their own.
LONG_SPAN_TOKENS = 192


def pairs(start: int, end: int) -> int:
    """Counts the query-key pairs that causal attention computes for positions `start` to `end`."""
    return (end - start) * (start + end + 1) // 2


class Rates(Struct, frozen=True, array_like=True):
    seconds_per_step: float = 0.0  # for any step, however small
    seconds_per_decode: float = 0.0  # for each decode in the step
    seconds_per_context_token: float = 0.0  # for each token that a decode or a short span reads
    seconds_per_token: float = 0.0  # for each token of a prompt
    seconds_per_pair: float = 0.0  # for each of a long span's query-key `pairs`
    seconds_per_read: float = 0.0  # for any read from a peer
    seconds_per_peer_block: float = 0.0  # for each block of that read
    seconds_per_host_block: float = 0.0  # for each block that is loaded from this tier
    seconds_per_disk_block: float = 0.0
    seconds_per_short_pair: float = 0.0  # for each pair of a short span, or of draft tokens
    seconds_per_cached_token: float = 0.0  # for each token before a long span
    seconds_per_draft_pass: float = 0.0  # of the draft model, which guesses a token for each stream
    seconds_per_draft_token: float = 0.0  # for each token that it guesses
    seconds_per_draft_context_token: float = 0.0  # for each token that such a guess reads
    seconds_between_steps: float = 0.0  # that streams wait besides, with a margin for its spread

    @property
    def grain(self) -> int:
        """The real tokens that one token stands for. Only the simulator's rates have more."""
        return 1

    def seconds_per_block(self, tier: Tier) -> float:
        return self.seconds_per_host_block if tier == "host" else self.seconds_per_disk_block

    def step_seconds(self, decodes: float, context_tokens: float) -> float:
        without_attention = self.seconds_per_step + decodes * self.seconds_per_decode
        return without_attention + context_tokens * self.seconds_per_context_token

    def work_seconds(self, tokens: int, attended: int) -> float:
        """The time for `tokens` prompt tokens with `attended` query-key pairs in all."""
        return tokens * self.seconds_per_token + attended * self.seconds_per_pair

    def prompt_seconds(self, start: int, end: int, *, as_short: bool = False) -> float:
        """The time that prefilling positions `start` to `end`, as one span, adds to a step."""
        if end <= start:
            return 0.0
        is_long = (end - start) * self.grain >= LONG_SPAN_TOKENS and not as_short
        pair, cached = self._attention(is_long=is_long)
        attention = pair * (start + end + 1) / 2  # for the average token
        return (end - start) * (self.seconds_per_token + attention) + start * cached

    def tokens_within(self, start: int, limit: int, short: float, long: float) -> int:
        """The longest span from `start` that takes `short` seconds, or `long` if it is long.

        A long span is never slower than the short spans' rates make it, or it would not be
        expanded. So those rates may vouch for it too.
        """
        tokens = min(self._solve(start, short, is_long=False), limit)
        most = min(self._solve(start, long, is_long=True), limit)
        if most * self.grain >= LONG_SPAN_TOKENS:
            tokens = max(tokens, most)
        return int(tokens)

    def _attention(self, *, is_long: bool) -> tuple[float, float]:
        """The seconds for each pair of a span, and for each token before it."""
        if is_long:
            return self.seconds_per_pair, self.seconds_per_cached_token
        return self.seconds_per_short_pair, self.seconds_per_context_token

    def _solve(self, start: int, seconds: float, *, is_long: bool) -> float:
        """The inverse of `prompt_seconds`, which is quadratic in the span's length."""
        pair, cached = self._attention(is_long=is_long)
        if not (linear := self.seconds_per_token + pair * (start + 0.5)):
            return math.inf
        seconds = max(seconds - start * cached, 0)
        return 2 * seconds / (linear + math.sqrt(linear * linear + 2 * pair * seconds))
