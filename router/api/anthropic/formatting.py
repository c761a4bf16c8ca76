"""Records the JSON formatting of a tool call's arguments, so that later prompts can repeat it.

Clients get the arguments as an object and send back their own serialization of it. Claude Code also
reorders keys and fills in defaults. Any difference from the generated text ends the cached prefix.
The record is a few bytes in the call's id, and never changes what the arguments mean.
"""

import json
import re
import zlib
from contextlib import suppress
from typing import Any

from router.api.http.types import Json

# A record is a byte of flags, the indent, the number of keys, a hash of each key, and a patch.
# The patch covers any other difference. It is the generated text, compressed with the text that the
# rest of the record predicts as zlib's dictionary.
_TIGHT_COLON, _TIGHT_COMMA, _ASCII = 1, 2, 4
_MAX_KEYS, _MAX_INDENT = 16, 8
_MAX_PATCHED_BYTES, _MAX_PATCH_BYTES = 8192, 96
_LONG_STRING = 256
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_TOKEN = re.compile(rf"({_STRING.pattern})(\s*+: ?)?|, ?|[\[\]{{}}]")
_INDENT = re.compile(r"\{\n( *)")
_WIDE_ESCAPE = re.compile(r"\\u(?!00[0-7])")


def record_formatting(written: str) -> bytes:
    """`written` is a call's arguments as the model generated them, or a prefix of them."""
    record = _layout(written)
    with suppress(ValueError, RecursionError):
        outline = _outline(written)[0]
        if len(outline) <= _MAX_PATCHED_BYTES and isinstance(value := json.loads(written), dict):
            predicted = _outline(_laid_out(_as_in_javascript(value), record))[0]
            if predicted != outline:
                packer = zlib.compressobj(9, zdict=predicted.encode())
                patch = packer.compress(outline.encode()) + packer.flush()
                return record + patch * (len(patch) <= _MAX_PATCH_BYTES)
    return record


def restore_formatting(arguments: Json, record: bytes, schema: Json | None) -> str:
    """Serializes the arguments as recorded or, without a record, as most models do."""
    if len(record) < 3:
        return json.dumps(arguments, ensure_ascii=False)
    keys, patch = record[3 : 3 + record[2]], record[3 + record[2] :]
    kept = {k: v for k, v in arguments.items() if _hash(k) in keys or not _is_default(k, v, schema)}
    if patch:
        # zlib checks the dictionary, so the patch fails if the client has changed a short value.
        with suppress(zlib.error, ValueError, RecursionError):
            predicted, strings = _outline(_laid_out(_as_in_javascript(kept), record))
            unpacker = zlib.decompressobj(zdict=predicted.encode())
            outline = unpacker.decompress(patch, 2 * len(predicted) + _MAX_PATCH_BYTES).decode()
            pairs = zip(outline.split("\0"), [*strings, ""], strict=True)
            written = "".join(between + string for between, string in pairs)
            if json.loads(written) == kept:
                return written
    return _laid_out(kept, record)


def _outline(text: str) -> tuple[str, list[str]]:
    """Takes the long strings out, so that a patch does not grow with them. NUL marks each place."""
    strings = []

    def take(string: re.Match[str]) -> str:
        if len(string[0]) < _LONG_STRING:
            return string[0]
        strings.append(string[0])
        return "\0"

    return _STRING.sub(take, text), strings


def _as_in_javascript(value: Any) -> Any:
    """Some clients send `60.0` back as `60`, and a patch has to fit both."""
    if isinstance(value, dict):
        return {key: _as_in_javascript(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_in_javascript, value))
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e21
    return int(value) if is_whole else value


def _layout(written: str) -> bytes:
    keys, depth, colon, comma = bytearray(), 0, None, None
    for token in _TOKEN.finditer(written):
        if token[2] and depth == 1:
            colon = colon or token[2]
            with suppress(ValueError):
                keys.append(_hash(json.loads(token[1])))
        elif token[0][0] == ",":
            comma = comma or token[0]
        depth += (token[0] in "{[") - (token[0] in "}]")
        if len(keys) == _MAX_KEYS:
            break
    flags = _TIGHT_COLON * (colon == ":") | _TIGHT_COMMA * ((comma or colon) in (",", ":"))
    flags |= _ASCII * bool(written.isascii() and _WIDE_ESCAPE.search(written.replace("\\\\", "")))
    indent = len(found[1]) if (found := _INDENT.match(written)) else 0
    return bytes([flags, min(indent, _MAX_INDENT), len(keys)]) + keys


def _laid_out(arguments: Json, record: bytes) -> str:
    flags, indent, keys = record[0], min(record[1], _MAX_INDENT), record[3 : 3 + record[2]]
    places = {key: place for place, key in reversed(list(enumerate(keys)))}
    items = sorted(arguments.items(), key=lambda item: places.get(_hash(item[0]), len(keys)))
    comma = "," if indent or flags & _TIGHT_COMMA else ", "
    return json.dumps(
        dict(items),
        ensure_ascii=bool(flags & _ASCII),
        indent=indent or None,
        separators=(comma, ":" if flags & _TIGHT_COLON else ": "),
    )


def _hash(key: str) -> int:
    """One byte is enough, because two keys that collide merely keep the client's order."""
    return zlib.crc32(key.encode(errors="replace")) & 0xFF


def _is_default(key: str, value: Any, schema: Json | None) -> bool:
    match schema:
        case {"properties": dict(properties)} if isinstance(properties.get(key), dict):
            default = properties[key].get("default", ...)
            return type(default) is type(value) and bool(default == value)
    return False
