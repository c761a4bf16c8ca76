"""Rejects misspelt keys where ignoring them would silently drop a schema."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

import msgspec

from router.errors import invalid
from router.thread_pool import checked

_LONGEST_KEY = 32
_SCHEMA_KEYS = ("parameters", "input_schema")
_MISTAKEN_SCHEMA_KEYS = ("params", "args", "arguments", "schema", "properties")


class _Tools(msgspec.Struct):
    tools: list[dict[str, msgspec.Raw]] | None = None


def check_spelling(given: Mapping[str, Any], known: Collection[str], field: str) -> None:
    """Rejects a key that resembles one of `known`, unless the correct key is given too."""
    missing = [name for name in known if name not in given]
    for key in checked(given):
        if key in known or len(key) > _LONGEST_KEY or key.startswith("$"):
            continue
        for meant in get_close_matches(key.lower(), missing, n=1, cutoff=0.8):
            raise invalid(
                field, f"it has the unknown key {key!r}, which should probably be `{meant}`"
            )


def check_schema_key(tool: Mapping[str, Any], wanted: str, field: str) -> None:
    """Rejects a tool whose schema is under a key other than `wanted`. It may have no schema."""
    for key, value in checked(tool.items()) if wanted not in tool else ():
        if not value or len(key) > _LONGEST_KEY or key.lower().startswith(("output", "$")):
            continue
        if key in _MISTAKEN_SCHEMA_KEYS or get_close_matches(key.lower(), _SCHEMA_KEYS, cutoff=0.8):
            raise invalid(field, f"its schema should be in `{wanted}`, not in `{key}`")


def check_schema_keys(body: bytes | memoryview, wanted: str) -> None:
    """Checks the raw tools of a body whose tool Structs drop unknown keys."""
    for index, tool in enumerate(checked(msgspec.json.decode(body, type=_Tools).tools or ())):
        given = {key: raw for key, raw in tool.items() if bytes(raw) not in (b"null", b"{}")}
        check_schema_key(given, wanted, f"tools[{index}]")
