"""Packs reasoning into `encrypted_content`, the only part of it that some clients send back.

The text is encoded and not encrypted, because the client may read it anyway.
"""

import base64
from contextlib import suppress

_PREFIX = "baton:"


def pack_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """Returns an empty string for content that another server encrypted."""
    if packed and packed.startswith(_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PREFIX)).decode()
    return ""
