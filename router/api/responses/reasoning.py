"""A reasoning item's `encrypted_content`, which is all that some clients echo of it.

It is only encoded: the client is sent the same text in the clear.
"""

import base64
from contextlib import suppress

_PREFIX = "baton:"


def pack_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """Empty for what another server encrypted."""
    if packed and packed.startswith(_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PREFIX)).decode()
    return ""
