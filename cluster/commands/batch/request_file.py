"""Reads a file of requests, and packs them into batches."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, get_args

from baton.errors import SetupError
from router.batch.formats import MAX_CUSTOM_ID, MESSAGES, OpenAiEndpoint, endpoint_of, is_custom_id
from router.limits import MAX_BATCH_VALUES

_ENVELOPE = b'{"requests":[%b]}'


class Entry(NamedTuple):
    where: str  # the file and line, for error messages
    body: bytes
    model: Any
    endpoint: str | None = None  # None for a Workers AI item, which has no `custom_id`
    custom_id: str | int = ""


class Part(NamedTuple):
    """The input of one batch."""

    endpoint: str | None
    body: bytes


def read_entries(path: Path) -> list[Entry]:
    """Validates the whole file before anything is submitted."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}, is not in UTF-8.") from None
    if (listed := _one_list(text)) is not None:
        entries = [_entry(path, f"request {n}", value) for n, value in enumerate(listed, 1)]
    else:
        entries = list(_lines(path, text))
    if not entries:
        raise SetupError(f"{path} has no requests.")
    _check_ids(entries)
    return entries


def named_model(entries: list[Entry]) -> str | None:
    named = [entry for entry in entries if isinstance(entry.model, str)]
    if other := next((entry for entry in named if entry.model != named[0].model), None):
        raise SetupError(
            f"{other.where}, names the model {other.model!r}, and an earlier request "
            f"{named[0].model!r}. Split the file, or run all on one with --model."
        )
    return named[0].model if named else None


def pack(
    entries: list[Entry], model: str, max_items: int, max_bytes: int, max_file_bytes: int
) -> list[Part]:
    """Packs the entries, in order, into as few batches as their shapes and the limits allow."""
    parts = []
    for endpoint, run in groupby(entries, lambda entry: entry.endpoint):
        bodies = [(entry.where, _with_model(entry, model)) for entry in run]
        limits = (max_file_bytes, math.inf) if endpoint else (max_bytes, MAX_BATCH_VALUES)
        for group in _groups(bodies, max_items, *limits):
            is_listed = endpoint in (None, MESSAGES)
            body = _ENVELOPE % b",".join(group) if is_listed else b"\n".join(group)
            parts.append(Part(endpoint, body))
    return parts


def _groups(
    bodies: list[tuple[str, bytes]], max_items: int, max_bytes: int, max_values: float
) -> list[list[bytes]]:
    room = max_bytes - len(_ENVELOPE % b"")
    groups: list[list[bytes]] = [[]]
    size = values = 0
    for where, body in bodies:
        if len(body) > room:
            raise SetupError(f"{where}, is over the {max_bytes:,} bytes of a whole batch.")
        if (own := 1 + sum(map(body.count, b",[{"))) >= max_values:
            raise SetupError(f"{where}, has too many commas and opening brackets.")
        if size + len(body) > room or values + own >= max_values or len(groups[-1]) == max_items:
            groups.append([])
            size = values = 0
        groups[-1].append(body)
        size, values = size + len(body) + 1, values + own
    return groups


def _with_model(entry: Entry, model: str) -> bytes:
    """A Workers AI batch names its model in its URL, and the others in every request."""
    if not entry.endpoint:
        return entry.body
    body = entry.body
    if entry.model != model:
        body = _encode(entry.where, json.loads(body) | {"model": model})
    name = b"params" if entry.endpoint == MESSAGES else b"body"
    return b'{"custom_id":%b,"%b":%b}' % (_encode(entry.where, entry.custom_id), name, body)


def _one_list(text: str) -> list | None:
    """Parses a file that is one JSON value: a list, a submit's body, or a multi-line request."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text, parse_constant=_refuse)
        value = value.get("requests", [value]) if isinstance(value, dict) else value
        if isinstance(value, list):
            return value
    return None


def _lines(path: Path, text: str) -> Iterator[Entry]:
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n" if "\n" in text else "\r"), 1):
        if not (line := line.strip().lstrip("\ufeff")):  # concatenated files have a BOM each
            continue
        where = f"{path}, line {number}"
        try:
            value = json.loads(line, parse_constant=_refuse)
        except (ValueError, RecursionError) as error:
            reason = str(error).split(" (char")[0].replace(": line 1 column", ", at column")
            raise SetupError(f"{where}, is not JSON: {reason}. Nothing was submitted.") from None
        yield _entry(path, f"line {number}", value, line)


def _entry(path: Path, place: str, value: Any, text: str | None = None) -> Entry:
    where = f"{path}, {place}"
    if not isinstance(value, dict):
        raise SetupError(f'{where}, should be an object such as {{"prompt": "Hello"}}.')
    if isinstance(body := value.get("body"), dict):
        endpoint = _openai_endpoint(where, value)
    elif isinstance(body := value.get("params"), dict):
        endpoint = MESSAGES
    else:
        if "custom_id" in value and "external_reference" not in value:
            value, text = value | {"external_reference": value["custom_id"]}, None
        return Entry(where, text.encode() if text else _encode(where, value), value.get("model"))
    custom_id = value.get("custom_id", place.replace(" ", "-"))
    if not is_custom_id(custom_id, may_be_number=endpoint != MESSAGES):
        raise SetupError(
            f"{where}, needs a `custom_id` of 1 to {MAX_CUSTOM_ID} characters of text."
        )
    return Entry(where, _encode(where, body), body.get("model"), endpoint, custom_id)


def _openai_endpoint(where: str, line: dict[str, Any]) -> str:
    url = str(line.get("url") or "/chat/completions")
    if (endpoint := endpoint_of(url)) not in get_args(OpenAiEndpoint):
        known = ", ".join(get_args(OpenAiEndpoint))
        raise SetupError(f"{where}, is for {url[:80]!r}. A batch takes {known}.")
    return endpoint


def _check_ids(entries: list[Entry]) -> None:
    first: dict[str | int, Entry] = {}
    for entry in entries:
        if entry.endpoint and (other := first.setdefault(entry.custom_id, entry)) is not entry:
            message = f"repeats the `custom_id` {entry.custom_id!r} of {other.where}"
            raise SetupError(f"{entry.where}, {message}. Nothing was submitted.")


def _encode(where: str, value: Any) -> bytes:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise SetupError(f"{where}, has a number that is too large.") from None
    return text.encode(errors="backslashreplace")


def _refuse(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that JSON has")
