"""The arguments of calls whose items hold a value, and not the JSON text that the model wrote.

The next prompt must spell them as the model did, or all of the call is computed again. Clients echo
an item's id, so its end tells the spelling.
"""

import json
from typing import Any

from router.api.http.parsing import encode_as_utf8
from router.api.http.types import Json

_COMPACT = {"separators": (",", ":")}
_SPELLINGS: dict[str, dict[str, Any]] = {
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


def spelling_mark(text: str) -> str:
    arguments, written = read_arguments(text), text.strip()
    return next((mark for mark in _SPELLINGS if spell_arguments(arguments, mark) == written), "")


def spell_arguments(arguments: Any, item_id: str) -> str:
    return json.dumps(arguments, **_SPELLINGS.get(item_id[-3:], _SPELLINGS[""]))
