"""Limits on the size of a request, which all APIs share."""

from typing import Any

from router.errors import invalid

MAX_BODY_BYTES = 128 << 20
MAX_BATCH_VALUES = 4_000_000  # commas and opening brackets, or protobuf fields
MAX_MESSAGES = 32_768
MAX_NESTING = 64
MAX_TOOLS = 1024
MAX_TOOL_NAME = 256
MAX_SCHEMA_BYTES = 1 << 20
MAX_TOOLS_BYTES = 8 << 20


def check_nesting(value: Any, field: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        if not (level := [inner for items in containers for inner in items]):
            return
    raise invalid(field, f"it is nested more than {MAX_NESTING} deep")
