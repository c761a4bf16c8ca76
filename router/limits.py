"""Limits on the size of a request, which all APIs share."""

from typing import Any

from router.errors import invalid
from router.thread_pool.checkpoints import checked

MAX_BODY_BYTES = 128 << 20
# Commas and opening brackets, or protobuf fields. Decoding them holds the GIL, and pauses streams.
MAX_VALUES, MAX_BATCH_VALUES = 1_000_000, 4_000_000
MAX_MESSAGES = 32_768
MAX_NESTING = 64
MAX_TOOLS = 1024
MAX_TOOL_NAME = 256
MAX_SCHEMA_BYTES = 1 << 20
MAX_TOOLS_BYTES = 8 << 20


def check_nesting(value: Any, field: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for item in checked(level):
            inner = item.values() if isinstance(item, dict) else item
            below += inner if isinstance(item, dict | list) else ()
        if not (level := below):
            return
    raise invalid(field, f"it is nested more than {MAX_NESTING} deep")
