"""Reads a JSON body, as real clients send it and within limits."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import TypeVar

import msgspec
from starlette.requests import Request as HttpRequest

from router.api.http.misspellings import check_schema_keys
from router.errors import Problem, RequestError, invalid
from router.limits import MAX_BODY_BYTES
from router.placement.pins import read_pin
from router.request import Request
from router.thread_pool import ThreadPool

# Decoding holds the GIL for a time that grows with the number of values, and so pauses every
# stream. Commas and opening brackets, in strings too, are a quick upper bound on that number.
MAX_MARKS = 1_000_000
_INLINE_BYTES = 64 << 10  # larger bodies are parsed off the event loop
_BOM = b"\xef\xbb\xbf"
_HIGH, _LOW = rb"d[89ab][0-9a-f]{2}", rb"d[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(rb"\\u(?i:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))
_ERROR = re.compile(r"(?P<complaint>.*?)(?: - at (?:`key` in )?`\$\.?(?P<field>.*)`)?", re.DOTALL)

_Body = TypeVar("_Body")


async def read_request(
    http: HttpRequest, kind: type[_Body], convert: Callable[[_Body], Request], offload: ThreadPool
) -> tuple[_Body, Request]:
    data = await read_bytes(http)

    def work() -> tuple[_Body, Request]:
        body = parse(data, kind)
        return body, convert(body)

    body, request = await work_on(data, work, offload)
    return body, stamp(request, http, len(data))


async def work_on(data: bytearray, work: Callable[[], _Body], offload: ThreadPool) -> _Body:
    return work() if len(data) <= _INLINE_BYTES else await offload.run(work, len(data))


def stamp(request: Request, http: HttpRequest, size: int) -> Request:
    """Adds what its body does not say."""
    request.size, request.caller = size, http.state.caller
    request.session = http.headers.get("x-session-affinity") or request.session
    request.parent_session = http.headers.get("x-parent-session-id")
    request.timeout = _timeout(http)
    request.pin = read_pin(http.headers, is_admin=request.caller.is_admin)
    return request


def _timeout(http: HttpRequest) -> float | None:
    """OpenAI's and Anthropic's clients send one of the last two, whose value may be a word."""
    for name in ("x-request-timeout-seconds", "x-stainless-timeout", "x-stainless-read-timeout"):
        with suppress(KeyError, ValueError):
            return float(http.headers[name])
    return None


def read_query(http: HttpRequest, kind: type[_Body]) -> _Body:
    given = {name: value for name, value in http.query_params.items() if value}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise refusal(error, "query") from None


def parse(data: bytes | bytearray, kind: type[_Body], *, batch_marks: int = 0) -> _Body:
    """A batch has its own limit. It applies `kind`'s `refusals` and `tool_schema_key` too."""
    if not data or data.isspace():
        raise RequestError(Problem.NO_BODY, "The request body is empty; it should be JSON.")
    marks, most = _count_marks(data), batch_marks or MAX_MARKS
    if marks > most:
        message = f"The request body has over {most:,} commas and opening brackets."
        raise RequestError(Problem.TOO_LARGE, message, "body")
    try:
        try:
            return _decode(memoryview(data)[3 * data.startswith(_BOM) :], kind)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _decode(_mend(data), kind)
    except msgspec.ValidationError as error:
        raise refusal(error) from None
    except (ValueError, RecursionError) as error:
        raise invalid("body", f"it is not valid JSON: {error}") from None


def refusal(error: msgspec.ValidationError, whole: str = "body") -> RequestError:
    found = _ERROR.fullmatch(str(error))
    assert found
    return invalid(found["field"] or whole, found["complaint"][:200])


async def read_bytes(http: HttpRequest) -> bytearray:
    data = bytearray()
    async for chunk in http.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            message = f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
            raise RequestError(Problem.TOO_LARGE, message, "body")
    return data


def _count_marks(data: bytes | bytearray) -> int:
    """A piece at a time, so that the event loop gets the GIL in between."""
    starts = range(0, len(data), 1 << 20)
    return sum(data.count(mark, at, at + (1 << 20)) for at in starts for mark in b",[{")


def _decode(data: bytearray | memoryview, kind: type[_Body]) -> _Body:
    try:
        body = msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        if "got `float`" not in str(error):
            raise
        # This takes 16.0 where an integer is due, and leaves schemas and other free JSON alone.
        body = msgspec.json.decode(data, type=kind, strict=False)
    if refusals := getattr(kind, "refusals", None):
        refusals.check(data)
    if schema_key := getattr(kind, "tool_schema_key", None):
        check_schema_keys(data, schema_key)
    return body


def _mend(data: bytes | bytearray) -> bytearray:
    """Accepts UTF-16, and makes half an emoji U+FFFD. All other text stays as it was written."""
    text = data.decode(json.detect_encoding(data), "surrogatepass")
    mended = bytearray(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), "utf-8")
    escapes = mended.replace(b"\\\\", b"__")  # an escaped backslash begins no other escape
    for found in islice(_LONE_SURROGATE.finditer(escapes), MAX_MARKS):
        mended[found.start() : found.end()] = rb"\ufffd"
    return mended
