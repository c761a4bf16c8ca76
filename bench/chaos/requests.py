"""Random requests that cover every kind of state that must survive a failover."""

import random
from typing import Any

from bench.common.workload import words

_SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": 0, "maximum": 9999},
        "words": {"type": "array", "items": {"enum": ["time", "year", "world"]}, "minItems": 6},
    },
    "required": ["count", "words"],
    "additionalProperties": False,
}
_KINDS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"frequency_penalty": 0.6, "repetition_penalty": 1.2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}},
    {"n": 2},
    {"stop": [" of the", ". The", "\n\n"]},
]


def draw_request(seed: str) -> dict[str, Any]:
    """Prompts start with one of four prefixes, so that workers also pull KV from each other."""
    draw = random.Random(seed)
    shared = words(random.Random(draw.randrange(4)), 48)
    return {
        "messages": [{"role": "user", "content": shared + words(draw, draw.randint(8, 80))}],
        "max_tokens": draw.randint(16, 64),
        "temperature": 0.8,
        "seed": draw.getrandbits(32),
        "ignore_eos": True,
    } | draw.choice(_KINDS)
