"""Reads a file of requests, and packs them into batches."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from baton.errors import SetupError
from router.limits import MAX_BATCH_VALUES

_ENVELOPE = b'{"requests":[%b]}'


class Entry(NamedTuple):
    where: str  # the file and line, for error messages
    body: bytes
    model: Any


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
        entries = [_entry(f"{path}, request {n}", value) for n, value in enumerate(listed, 1)]
    else:
        entries = list(_lines(path, text))
    if not entries:
        raise SetupError(f"{path} has no requests.")
    return entries


def named_model(entries: list[Entry]) -> str | None:
    named = [entry for entry in entries if isinstance(entry.model, str)]
    if other := next((entry for entry in named if entry.model != named[0].model), None):
        raise SetupError(
            f"{other.where}, names the model {other.model!r}, and an earlier request "
            f"{named[0].model!r}. Split the file, or run all on one with --model."
        )
    return named[0].model if named else None


def pack(entries: list[Entry], max_items: int, max_bytes: int) -> list[bytes]:
    """Packs the entries, in order, into as few submit bodies as the limits allow."""
    room = max_bytes - len(_ENVELOPE % b"")
    groups: list[list[bytes]] = [[]]
    size = values = 0
    for entry in entries:
        if len(entry.body) > room:
            raise SetupError(f"{entry.where}, is over the {max_bytes:,} bytes of a whole batch.")
        if (own := 1 + sum(map(entry.body.count, b",[{"))) >= MAX_BATCH_VALUES:
            raise SetupError(f"{entry.where}, has too many commas and opening brackets.")
        is_over = size + len(entry.body) > room or values + own >= MAX_BATCH_VALUES
        if is_over or len(groups[-1]) == max_items:
            groups.append([])
            size = values = 0
        groups[-1].append(entry.body)
        size, values = size + len(entry.body) + 1, values + own
    return [_ENVELOPE % b",".join(group) for group in groups]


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
        yield _entry(where, value, line)


def _entry(where: str, value: Any, text: str | None = None) -> Entry:
    if not isinstance(value, dict):
        raise SetupError(f'{where}, should be an object such as {{"prompt": "Hello"}}.')
    if isinstance(value.get("body"), dict):
        value, text = _from_openai(where, value), None
    elif "custom_id" in value and "external_reference" not in value:
        value, text = value | {"external_reference": value["custom_id"]}, None
    try:
        text = text or json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise SetupError(f"{where}, has a number that is too large.") from None
    return Entry(where, text.encode(errors="backslashreplace"), value.get("model"))


def _from_openai(where: str, line: dict[str, Any]) -> dict[str, Any]:
    url = str(line.get("url") or "/chat/completions")
    if not url.endswith("/completions"):
        raise SetupError(f"{where}, is for {url[:80]!r}. A batch takes chats and text completions.")
    reference = {"external_reference": line["custom_id"]} if "custom_id" in line else {}
    body = line["body"]
    return (body if url.endswith("/chat/completions") else _from_completion(body)) | reference


def _from_completion(body: dict[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = {"raw": True}
    if isinstance(prompts := body.get("prompt"), list) and len(prompts) == 1:
        own["prompt"] = prompts[0]
    if type(count := body.get("logprobs")) is int:
        own |= {"logprobs": True, "top_logprobs": count}
    return body | own


def _refuse(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that JSON has")
