"""Ids of `tool_use` blocks, which carry what history needs to render a call as it was generated.

Kimi's `functions.read:0` cannot be sent as it is: Anthropic's ids have only letters, digits, `_`
and `-`, and never repeat, even after an agent has compacted its history.
"""

import base64
import re
import secrets
from contextlib import suppress
from typing import NamedTuple

MAX_GAP = 16
_WRAPPED = re.compile(r"toolu_[0-9a-f]{12}_([\w-]+)", re.ASCII)


class Origin(NamedTuple):
    id: str  # the model's own
    spelling: bytes = b""  # the record of how the arguments were written
    gap: str = ""  # the text before the call if it was only whitespace, which clients drop


def wrap_id(origin: Origin) -> str:
    packed = (origin.gap + origin.id).encode() + b"\0" + origin.spelling
    return f"toolu_{secrets.token_hex(6)}_{base64.urlsafe_b64encode(packed).decode().rstrip('=')}"


def unwrap_id(given: str) -> Origin:
    if found := _WRAPPED.fullmatch(given):
        with suppress(ValueError):
            head, _, spelling = base64.urlsafe_b64decode(found[1] + "==").partition(b"\0")
            own = head.decode().lstrip()
            return Origin(own, spelling, head.decode().removesuffix(own))
    return Origin(given)
