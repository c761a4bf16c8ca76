"""Cuts prompts to what fits in a step's time, so that they do not pause streams. Pure.

A stream is an interactive sequence whose client is reading tokens. In lockstep, the streams of all
the replica's workers count. Without any, steps are limited only in tokens.
"""

import math
from collections import defaultdict
from collections.abc import Collection

from baton.pauses import PauseBound
from baton.rates import LONG_SPAN_TOKENS
from engine.scheduler.background import Shares
from engine.scheduler.calibration import Calibration, Work
from engine.scheduler.plan import Span
from engine.scheduler.sequence import BaseSequence, Sequence

# Rates that fit short contexts can be far off for long ones. So an estimate is multiplied by a
# factor for its kind of span, which starts high, and falls to 1 as steps confirm the rates.
_UNMEASURED_FACTOR = 4.0
_MAX_FACTOR = 16.0
_MAX_ERROR = 3.0  # that one step corrects, so that a stall does little harm
# While another worker computes on the same cores, a step can take several times its estimate.
_SHARED_DRAFT_SHARE = 0.5
MIN_TOKENS = 2  # one token would be timed as a decode, and never correct a prompt's estimate


class StepLimit:
    def __init__(self, calibration: Calibration, bound: PauseBound) -> None:
        self.calibration, self.bound = calibration, bound
        self._factors: defaultdict[tuple[bool, int], float] = defaultdict(
            lambda: _UNMEASURED_FACTOR
        )
        self.replica_work: Work | None = None  # of the last step, if any peer has streams
        self.is_shared = False  # several accounts use the worker or its replica
        self.is_resting = False  # the last step is so recent that slow grammars start no other
        self.waited = 0.0  # seconds that the worker has paused since its last step

    def cut(
        self, shares: Shares, streams: Collection[BaseSequence], beside: Shares
    ) -> tuple[Shares, float]:
        """Keeps all decodes, and prompts in order while they fit. The first always gets some.

        Also returns the seconds that are left, which are 0 if a prompt did not fit.
        """
        prompts = [sequence for sequence, share in shares if share > 1]
        if not (prompts and (streams or self.replica_work)):
            return shares, math.inf
        # A resumed stream that is recomputed alone would only delay itself.
        is_alone = not self.replica_work and all(stream is prompts[0] for stream in streams)
        kept, seconds = [], self.room(self.decode_seconds(shares + beside))
        for sequence, share in shares:
            if share == 1:
                kept.append((sequence, share))
                continue
            start, given = sequence.num_computed_tokens, share
            if sequence is not prompts[0]:
                given = self._tokens_within(start, share, seconds)
            elif not is_alone:
                given = max(self._tokens_within(start, share, seconds), MIN_TOKENS)
            seconds = max(seconds - self._seconds(start, share), 0) if given == share else 0
            kept += [(sequence, given)] if given else []
        return kept, seconds

    def draft_seconds(self, decodes: list[Sequence], seconds: float) -> float:
        """Draft tokens get the `seconds` that prompts have left, or without prompts all the room.

        A lone stream's drafts delay no other, so they have no limit.
        """
        if seconds == math.inf and (len(decodes) > 1 or self.replica_work):
            seconds = self.room(self.decode_seconds([(decode, 1) for decode in decodes]))
        return seconds * (_SHARED_DRAFT_SHARE if self.bound.shares_hardware else 1)

    def record_step(self, spans: list[Span], work: Work, seconds: float) -> None:
        """Corrects each factor by its spans' share of the step. `work` is the whole replica's."""
        if not work.tokens:
            return
        parts: defaultdict[tuple[bool, int], float] = defaultdict(float)
        prompts = [(span.start, len(span.tokens)) for span in spans if not span.is_decode]
        estimates = [(start, count, self._seconds(start, count)) for start, count in prompts]
        for start, count, estimate in estimates:
            parts[self._kind(start, count)] += estimate
        rates = self.calibration.rates
        expected = max(work.decode_seconds(rates) + sum(parts.values()), work.seconds(rates))
        if not (parts and expected):
            return
        error = min(seconds / expected, _MAX_ERROR)
        for kind, factor in self._factors.items():
            corrected = factor * error ** (parts[kind] / expected)
            # Whatever has slowed this step may slow all kinds of spans.
            self._factors[kind] = min(max(corrected, error, 1), _MAX_FACTOR)
        # `tokens_within` may size a long span by the short spans' rates, so a slow long span
        # must raise their factor too.
        for start, count, estimate in estimates:
            as_short = rates.prompt_seconds(start, start + count, as_short=True)
            if count * rates.grain >= LONG_SPAN_TOKENS and as_short:
                kind, least = self._kind(start, 1), min(estimate * error / as_short, _MAX_FACTOR)
                self._factors[kind] = max(self._factors[kind], least)

    def factor(self, start: int, count: int) -> float:
        """By how much the estimate for such a span is still distrusted."""
        return self._factors[self._kind(start, count)]

    def room(self, decodes: float) -> float:
        return self.bound.room(self.calibration.idle_rates, decodes, self.waited)

    def decode_seconds(self, shares: Shares) -> float:
        """The time of a step without its prompts."""
        rates = self.calibration.rates
        contexts = [sequence.num_computed_tokens for sequence, share in shares if share == 1]
        decodes = rates.step_seconds(len(contexts), sum(contexts))
        if self.replica_work:
            decodes = max(decodes, self.replica_work.decode_seconds(rates))
        return decodes

    def _seconds(self, start: int, count: int) -> float:
        estimate = self.calibration.rates.prompt_seconds(start, start + count)
        return estimate * self.factor(start, count)

    def _tokens_within(self, start: int, limit: int, seconds: float) -> int:
        short, long = (self.factor(start, count) for count in (1, LONG_SPAN_TOKENS))
        return self.calibration.rates.tokens_within(start, limit, seconds / short, seconds / long)

    def _kind(self, start: int, count: int) -> tuple[bool, int]:
        """Whether the span is long, and its context's length to within a factor of two."""
        grain = self.calibration.rates.grain
        return count * grain >= LONG_SPAN_TOKENS, (start * grain // 1024).bit_length()
