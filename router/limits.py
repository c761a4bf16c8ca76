"""Limits on the size of a request, which all APIs share."""

from itertools import chain
from typing import Any

from router.errors import invalid
from router.thread_pool.checkpoints import checked

MAX_BODY_BYTES = 128 << 20
_CONTAINERS, _SLICE = (dict, list), 4096
# Commas and opening brackets, or protobuf fields. Decoding them holds the GIL, and pauses streams.
MAX_VALUES, MAX_BATCH_VALUES = 1_000_000, 4_000_000
MAX_MESSAGES = 32_768
MAX_CHOICES = 2048  # for all the prompts of one request
# Prompt tokens x (1 + alternatives) x choices. Their JSON takes up to about 150 MB.
MAX_PROMPT_LOGPROBS = 2_000_000
MAX_NESTING = 64
MAX_TOOLS = 1024
MAX_TOOL_NAME = 256
MAX_SCHEMA_BYTES = 1 << 20
MAX_TOOLS_BYTES = 8 << 20


def check_nesting(value: Any, field: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        slices = checked(level[at : at + _SLICE] for at in range(0, len(level), _SLICE))
        containers = (item for some in slices for item in some if isinstance(item, _CONTAINERS))
        inner = (each.values() if isinstance(each, dict) else each for each in containers)
        if not (level := list(chain.from_iterable(inner))):
            return
    raise invalid(field, f"it is nested more than {MAX_NESTING} deep")
