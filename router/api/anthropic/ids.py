"""Ids of `tool_use` blocks, which carry the model's own ids so that history renders as generated.

Kimi's `functions.read:0` cannot be sent as it is: Anthropic's ids have only letters, digits, `_`
and `-`, and never repeat, even after an agent has compacted its history.
"""

import base64
import re
import secrets
from contextlib import suppress

_WRAPPED = re.compile(r"toolu_[0-9a-f]{12}_([\w-]+)", re.ASCII)


def wrap_id(own: str, spelling: bytes) -> str:
    """`spelling` is the record of how the call's arguments were written."""
    encoded = base64.urlsafe_b64encode(own.encode() + b"\0" + spelling).decode().rstrip("=")
    return f"toolu_{secrets.token_hex(6)}_{encoded}"


def unwrap_id(given: str) -> tuple[str, bytes]:
    if found := _WRAPPED.fullmatch(given):
        with suppress(ValueError):
            own, _, spelling = base64.urlsafe_b64decode(found[1] + "==").partition(b"\0")
            return own.decode(), spelling
    return given, b""
