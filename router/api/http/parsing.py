"""Reads and parses request bodies and query strings, within size limits."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec
from starlette.requests import Request as HttpRequest

from router.api.http.misspellings import check_schema_keys
from router.api.http.repair import repaired
from router.api.http.uploads import count_marks, read_bytes
from router.errors import Problem, RequestError, invalid
from router.limits import MAX_VALUES
from router.placement.pins import read_pin
from router.request import Request
from router.thread_pool import ThreadPool, checked, checkpoint

_SLICE_BYTES = 256 << 10
INLINE_BYTES = 4 << 10  # larger bodies are parsed off the event loop
_ERROR = re.compile(r"(?P<complaint>.*?)(?: - at (?:`key` in )?`\$\.?(?P<field>.*)`)?", re.DOTALL)

_Body = TypeVar("_Body")


async def read_request(
    http: HttpRequest, kind: type[_Body], convert: Callable[[_Body], Request], pool: ThreadPool
) -> tuple[_Body, Request]:
    data = await read_bytes(http, is_decoded_at_once=True)
    body, request = await run_parser(
        http, lambda: (body := parse(data, kind), convert(body)), len(data), pool
    )
    return body, add_http_context(request, http, len(data))


async def run_parser(
    http: HttpRequest, parser: Callable[[], _Body], size: int, pool: ThreadPool
) -> _Body:
    account = http.state.caller.account
    return parser() if size <= INLINE_BYTES else await pool.run(parser, account, size)


def add_http_context(request: Request, http: HttpRequest, size: int) -> Request:
    """Fills in the fields that come from the HTTP request rather than from its body."""
    request.size, request.caller = size, http.state.caller
    request.session = http.headers.get("x-session-affinity") or request.session
    request.parent_session = http.headers.get("x-parent-session-id")
    request.timeout = _timeout(http)
    request.pin = read_pin(http.headers, is_admin=request.caller.is_admin)
    return request


def _timeout(http: HttpRequest) -> float | None:
    """OpenAI's and Anthropic's SDKs send an `x-stainless` header, which may not be a number."""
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


def parse(data: bytes | bytearray, kind: type[_Body], max_values: int = MAX_VALUES) -> _Body:
    """Also runs the checks that `kind` names in its `unsupported` and `tool_schema_key`."""
    if not data or data.isspace():
        raise RequestError(Problem.NO_BODY, "The request body is empty; it should be JSON.")
    slices = (memoryview(data)[at : at + _SLICE_BYTES] for at in range(0, len(data), _SLICE_BYTES))
    if len(data) > max_values and sum(map(count_marks, checked(slices))) > max_values:
        message = f"The request body has over {max_values:,} commas and opening brackets."
        raise RequestError(Problem.TOO_LARGE, message, "body")
    try:
        try:
            return _decode(memoryview(data)[len(BOM_UTF8) * data.startswith(BOM_UTF8) :], kind)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _decode(repaired(data), kind)
    except msgspec.ValidationError as error:
        raise refusal(error) from None
    except (ValueError, RecursionError) as error:
        raise invalid("body", f"it is not valid JSON: {error}") from None


def refusal(error: msgspec.ValidationError, whole: str = "body") -> RequestError:
    """Turns msgspec's error into a 400 that names the field, or `whole` if it names none."""
    found = _ERROR.fullmatch(str(error))
    assert found
    return invalid(found["field"] or whole, found["complaint"][:200])


def _decode(data: bytes | memoryview, kind: type[_Body]) -> _Body:
    try:
        body = msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        if "got `float`" not in str(error):
            raise
        # Lax mode accepts 16.0 for an integer. It leaves schemas and other free JSON alone.
        body = msgspec.json.decode(data, type=kind, strict=False)
    if unsupported := getattr(kind, "unsupported", None):
        checkpoint()
        unsupported.check(data)
    if schema_key := getattr(kind, "tool_schema_key", None):
        checkpoint()
        check_schema_keys(data, schema_key)
    return body
