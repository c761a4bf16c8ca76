"""Rewrites JSON that only Python's `json` can read: UTF-16, and lone surrogates."""

import json
from functools import partial

from router.errors import Problem, RequestError
from router.thread_pool.helpers import OverLimit, call_in_helper, reserved

# Repairing takes many times the body's memory, and holds the GIL, so larger ones go to a helper.
_INLINE_BYTES = 1 << 20
_COPIES, _MAX_BYTES, _CPU_SECONDS = 64, 768 << 20, 10


def repaired(data: bytes | bytearray) -> bytes:
    """Raises `ValueError` if it is not JSON at all."""
    if len(data) <= _INLINE_BYTES:
        return _repair(data)
    try:
        with reserved(memory := min(_COPIES * len(data), _MAX_BYTES)):
            return call_in_helper(partial(_repair, data), memory, _CPU_SECONDS)
    except OverLimit:
        message = "The request body is not JSON in valid UTF-8, and is too large to repair."
        raise RequestError(Problem.TOO_LARGE, message, "body") from None


def encode_as_utf8(value: object) -> bytes:
    """Encodes JSON with U+FFFD for each lone surrogate, which could not be tokenized or sent."""
    text = json.dumps(value, ensure_ascii=False)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def _repair(data: bytes | bytearray) -> bytes:
    try:
        return encode_as_utf8(json.loads(data))
    except ValueError as error:  # these errors hold the whole text
        raise ValueError(str(error)) from None
