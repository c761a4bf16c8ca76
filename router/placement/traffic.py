"""What a router has measured of one model's recent requests."""

import math
from dataclasses import dataclass

from baton.messages import Load

TICK_SECONDS = 0.25  # how often a router looks again at all that waits
_DECAY = 1 - TICK_SECONDS / 10  # so the lead is that of the last ten seconds
_REQUESTS = 64  # that each moving average looks back over
_MIN_OUTPUT_TOKENS = 32


@dataclass
class Traffic:
    output_tokens: float = 128  # the length of a reply
    tokens: float = 0.0  # the length of a prompt
    reuse: float = 0.25  # the share of a prompt that some worker has cached
    work: float = 0.0  # the compute time of a prompt
    _pending: float = 0.0  # the requests that await their first token, summed over recent ticks
    _started: float = 0.0  # those that got it in these ticks

    @property
    def lead(self) -> float:
        """The seconds from a request's placement to its first token, by Little's law."""
        return TICK_SECONDS * self._pending / max(self._started, 1)

    def tick(self, pending: int) -> None:
        self._pending, self._started = _DECAY * self._pending + pending, _DECAY * self._started

    def placed(self, tokens: int, cached_tokens: int, work: float) -> None:
        self.work += (work - self.work) / (_REQUESTS if self.work else 1)
        self.tokens += (tokens - self.tokens) / (_REQUESTS if self.tokens else 1)
        self.reuse += (cached_tokens / max(tokens, 1) - self.reuse) / _REQUESTS

    def started(self) -> None:
        self._started += 1

    def finished(self, output_tokens: int) -> None:
        tokens = max(output_tokens, _MIN_OUTPUT_TOKENS)
        self.output_tokens += (tokens - self.output_tokens) / _REQUESTS

    def streams(self, load: Load) -> tuple[float, float]:
        """The streams that a worker will have when a new request starts, and their total length.

        Pending requests start meanwhile, but streams also end. Where prompts take longer than
        replies, most pending requests never decode together.
        """
        count, tokens = load.streams
        step = load.rates.step_seconds(count, tokens) / load.draft_speedup
        if self.lead < 1e-3 or not step:
            return load.decodes, load.context_tokens
        lives = self.lead / (self.output_tokens * step)
        old, new = math.exp(-lives), -math.expm1(-lives) / lives
        # Among few streams, chance decides whether any has ended. So the count is one standard
        # deviation above its mean.
        if ended := (1 - old) * count + (1 - new) * load.pending:
            deviation = math.sqrt(old * (1 - old) * count + new * (1 - new) * load.pending)
            kept = min(deviation / ended, 1)
            old, new = old + kept * (1 - old), new + kept * (1 - new)
        return old * count + new * load.pending, old * tokens + new * load.pending_tokens
