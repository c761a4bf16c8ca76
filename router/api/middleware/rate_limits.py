"""The headers in which OpenAI and Anthropic report rate limits. Every API's replies get both."""

import math
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from itertools import product

from router.request import Allowance

_OPENAI, _ANTHROPIC = "x-ratelimit-{part}-{what}", "anthropic-ratelimit-{what}-{part}"
_PARTS = "limit", "remaining", "reset"
RATE_LIMIT_HEADERS = [
    name.format(what=what, part=part)
    for name, what, part in product((_OPENAI, _ANTHROPIC), ("requests", "tokens"), _PARTS)
]


def rate_limit_headers(allowances: Mapping[str, Allowance]) -> Iterator[tuple[bytes, bytes]]:
    for what, (remaining, limit, full_at) in allowances.items():
        moment = datetime.fromtimestamp(math.ceil(min(full_at, 2**37)), UTC)  # before year 9999
        resets = {_OPENAI: _duration(full_at - time.time()), _ANTHROPIC: f"{moment:%FT%TZ}"}
        for name, reset in resets.items():
            for part, value in zip(_PARTS, (limit, remaining, reset), strict=True):
                yield name.format(what=what, part=part).encode(), str(value).encode()


def _duration(seconds: float) -> str:
    """As Go writes one, such as `6m0s` or `1.5s`."""
    minutes, milliseconds = divmod(math.ceil(max(seconds, 0) * 1000), 60_000)
    return f"{minutes}m" * bool(minutes) + f"{milliseconds / 1000:g}s"
