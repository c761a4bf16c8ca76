"""What a router has measured of one model's recent requests."""

import math
from dataclasses import dataclass

from baton.messages import Load

_REQUESTS = 64  # that each moving average looks back over
_MIN_OUTPUT_TOKENS = 32


@dataclass
class Traffic:
    output_tokens: float = 128  # the length of a reply
    reuse: float = 0.25  # the share of a prompt that some worker has cached
    lead: float = 0.0  # the seconds from a request's placement to its first token

    def placed(self, tokens: int, cached_tokens: int) -> None:
        self.reuse += (cached_tokens / max(tokens, 1) - self.reuse) / _REQUESTS

    def started(self, seconds: float) -> None:
        self.lead += (seconds - self.lead) / _REQUESTS

    def finished(self, output_tokens: int) -> None:
        tokens = max(output_tokens, _MIN_OUTPUT_TOKENS)
        self.output_tokens += (tokens - self.output_tokens) / _REQUESTS

    def streams(self, load: Load) -> tuple[float, float]:
        """The streams that a worker will have when a new request starts, and their total length.

        Pending requests start meanwhile, but streams also end. Where prompts take longer than
        replies, most pending requests never decode together.
        """
        count, tokens = load.decodes - load.pending, load.context_tokens - load.pending_tokens
        step = load.rates.step_seconds(count, tokens) / load.draft_speedup
        if not (self.lead and step):
            return load.decodes, load.context_tokens
        lives = self.lead / (self.output_tokens * step)
        old, new = math.exp(-lives), -math.expm1(-lives) / lives
        return old * count + new * load.pending, old * tokens + new * load.pending_tokens
