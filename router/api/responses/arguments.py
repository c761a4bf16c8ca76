"""Keeps the JSON formatting of tool calls whose items hold parsed arguments rather than text.

The next prompt must format the arguments as the model did, or the call misses the prefix cache.
Clients send an item's id back, so a suffix of the id records the formatting.
"""

import json
from typing import Any

from router.api.http.repair import encode_as_utf8
from router.api.http.types import Json

_COMPACT = {"separators": (",", ":")}
_FORMATTINGS: dict[str, dict[str, Any]] = {
    "": {"ensure_ascii": False},
    "_j1": {"ensure_ascii": False} | _COMPACT,
    "_j2": {},
    "_j3": _COMPACT,
}


def read_arguments(text: str) -> Json:
    """Returns an empty object for arguments that were cut off."""
    try:
        return json.loads(encode_as_utf8(json.loads(text)))
    except ValueError:
        return {}


def formatting_suffix(text: str) -> str:
    arguments, written = read_arguments(text), text.strip()
    return next(
        (suffix for suffix in _FORMATTINGS if format_arguments(arguments, suffix) == written), ""
    )


def format_arguments(arguments: Any, item_id: str) -> str:
    return json.dumps(arguments, **_FORMATTINGS.get(item_id[-3:], _FORMATTINGS[""]))
