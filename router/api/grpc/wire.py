"""Decodes protobuf requests, with a limit on the number of fields."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from router.errors import Problem, RequestError, invalid
from router.limits import MAX_VALUES
from router.thread_pool import checked

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type

_Message = TypeVar("_Message", bound=Message)


def decode(data: bytes, kind: type[_Message], limit: int = MAX_VALUES) -> _Message:
    """Counts fields before decoding, since two bytes on the wire can take a hundred in memory."""
    try:
        if len(data) > 2 * limit:
            fields = _fields(memoryview(data), kind.DESCRIPTOR)
            if any(islice(checked(fields), limit, None)):
                message = f"The request has over {limit:,} fields."
                raise RequestError(Problem.TOO_LARGE, message, "body")
        return kind.FromString(data)
    except DecodeError:
        raise invalid("body", f"it is not a valid {kind.DESCRIPTOR.full_name}") from None


def _fields(data: memoryview, descriptor: Any) -> Iterator[bool]:
    """Yields once for each field, at any depth."""
    at, known = 0, descriptor.fields_by_number
    while at < len(data):
        yield True
        tag, at = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type == _DELIMITED:
            length, at = _varint(data, at)
            if 0 < number < 2**29 and (field := known.get(number)) and field.message_type:
                yield from _fields(data[at : at + length], field.message_type)
            at += length
        else:
            at += _FIXED_BYTES.get(wire_type, 0)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Returns the value and the offset after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError
