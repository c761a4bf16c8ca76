"""Packs into a `tool_use` id what a later prompt needs to render the call as it was generated.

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


class CallOrigin(NamedTuple):
    id: str  # the id that the model generated
    formatting: bytes = b""  # the result of `record_formatting`
    gap: str = ""  # the text before the call if it was only whitespace, which clients drop


def wrap_id(origin: CallOrigin) -> str:
    packed = (origin.gap + origin.id).encode() + b"\0" + origin.formatting
    return f"toolu_{secrets.token_hex(6)}_{base64.urlsafe_b64encode(packed).decode().rstrip('=')}"


def unwrap_id(given: str) -> CallOrigin:
    if found := _WRAPPED.fullmatch(given):
        with suppress(ValueError):
            head, _, formatting = base64.urlsafe_b64decode(found[1] + "==").partition(b"\0")
            call_id = head.decode().lstrip()
            return CallOrigin(call_id, formatting, head.decode().removesuffix(call_id))
    return CallOrigin(given)
