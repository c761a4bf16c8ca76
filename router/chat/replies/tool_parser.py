"""The streaming tool-call parser, for every format in `tool_formats.py`.

The grammar normally guarantees well-formed input, but the parser must not fail on any other.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from router.chat.kimi_call_ids import tool_name_of
from router.chat.replies.events import CallBegins, CallEnds, Channel, Text
from router.chat.replies.markers import split_at_first
from router.chat.replies.state_machine import StateMachine
from router.chat.schemas.tagged_values import TaggedValueParser
from router.chat.tool_formats import ToolFormat

_QUOTE, _BACKSLASH, _OPEN, _CLOSE = b'"\\{}'
_ESCAPED = re.compile(rb'["\\\x00-\x1f]')


class ToolCallParser(StateMachine):
    def __init__(
        self,
        tool_format: ToolFormat,
        encode: Callable[[str], bytes],
        tools: Mapping[str, TaggedValueParser],
    ) -> None:
        super().__init__()
        self._format, self._tools = tool_format, tools
        self._after_name = encode(tool_format.after_name)
        self._after_arguments = encode(tool_format.after_arguments)
        self._separator = encode((tool_format.separator or "").lstrip("\n"))
        if tags := tool_format.tags:
            self._before_key, self._after_value = map(
                encode, (tags.before_key, tags.after_value.rstrip())
            )
            self._before_text, self._before_json = map(encode, (tags.before_text, tags.before_json))
        self._state = self._seek_call
        self._lead = b""  # the marker before the next tool name
        self._gathered = bytearray()
        self._name = self._key = ""
        self._value = bytearray()  # the current tagged argument's value, as JSON
        self._earlier: dict[str, str] = {}  # the call's earlier arguments, as JSON by key
        self._depth = 0
        self._in_string = self._escaped = False

    def begin(self, lead: bytes) -> None:
        """Starts parsing. `lead` is the part of the opener that is still to come."""
        self._lead = lead

    def _seek_call(self) -> bool:
        if self._lead and not self._take(self._lead)[1]:
            return False
        self._state = self._read_name
        return True

    def _read_name(self) -> bool:
        # From GLM-4.7 on, no marker follows the name, so the next tag ends it.
        ends = [self._after_name] if self._after_name else [self._before_key, self._after_arguments]
        text, end = self._gather(*ends)
        if not end:
            return False
        if not self._after_name:
            self._buffer = end + self._buffer
        self._name = tool_name_of(text.strip()) if self._format.has_ids else text
        if self._format.quotes_name:
            with suppress(ValueError):
                self._name = json.loads(f'"{text}"').encode(errors="replace").decode()
        self._events.append(CallBegins(self._name, text.strip() if self._format.has_ids else ""))
        self._state = self._seek_key if self._format.tags else self._read_json
        self._earlier = {}
        return True

    def _read_json(self) -> bool:
        for index, byte in enumerate(self._buffer):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._in_string, self._escaped = byte != _QUOTE, byte == _BACKSLASH
            elif byte == _QUOTE:
                self._in_string = True
            elif byte in (_OPEN, _CLOSE):
                self._depth = max(0, self._depth + (1 if byte == _OPEN else -1))
                if not self._depth:
                    data, self._buffer = self._buffer[: index + 1], self._buffer[index + 1 :]
                    return self._end_call(data)
        self._emit(self._buffer)
        self._buffer = b""
        return False

    def _seek_key(self) -> bool:
        _, found = self._take(self._before_key, self._after_arguments)
        if found == self._after_arguments:
            return self._end_call(b"}" if self._earlier else b"{}")
        self._state = self._read_key if found else self._seek_key
        return bool(found)

    def _read_key(self) -> bool:
        self._key, end = self._gather(self._before_text, self._before_json)
        if not end:
            return False
        key = json.dumps(self._key, ensure_ascii=False).encode()
        self._emit(b"%b%b: " % (b", " if self._earlier else b"{", key))
        if self._before_text != self._before_json:
            is_text = end == self._before_text
        else:
            is_text = self._name not in self._tools or self._tools[self._name].is_text(self._key)
        self._emit_value(b'"' * is_text)
        self._state = self._stream_text if is_text else self._read_value
        return True

    def _stream_text(self) -> bool:
        data, end = self._take(self._after_value)
        self._emit_value(_ESCAPED.sub(_escape, data) + b'"' * bool(end))
        return bool(end) and self._end_value()

    def _read_value(self) -> bool:
        text, end = self._gather(self._after_value)
        if not end:
            return False
        if self._before_text == self._before_json:
            text = self._tools[self._name].parse(self._key, text, self._earlier)
        self._emit_value(text.encode(errors="backslashreplace"))
        return self._end_value()

    def _end_value(self) -> bool:
        self._earlier[self._key], self._value = self._value.decode(errors="replace"), bytearray()
        self._state = self._seek_key
        return True

    def _end_call(self, last: bytes) -> bool:
        self._emit(last)
        self._events.append(CallEnds(self._unclosed_key()))
        self._lead = self._separator
        self._state = self._seek_call if self._separator else self._ignore
        return True

    def _unclosed_key(self) -> str | None:
        """Finds a string argument that may have swallowed later ones through a misplaced tag."""
        ends = [json.dumps(end)[1:-1] for end in self._format.inline_ends]
        strings = (each for each in self._earlier.items() if each[1].startswith('"'))
        return next((key for key, value in strings if any(end in value for end in ends)), None)

    def _ignore(self) -> bool:
        self._buffer = b""
        return False

    def _take(self, *markers: bytes) -> tuple[bytes, bytes | None]:
        data, found, self._buffer = split_at_first(self._buffer, markers)
        return data, found

    def _gather(self, *markers: bytes) -> tuple[str, bytes | None]:
        """Like `_take`, but accumulates the text and returns it only once the marker arrives."""
        data, found = self._take(*markers)
        self._gathered += data
        if not found:
            return "", None
        text, self._gathered = self._gathered.decode(errors="replace"), bytearray()
        return text, found

    def _emit_value(self, data: bytes) -> None:
        self._value += data
        self._emit(data)

    def _emit(self, data: bytes) -> None:
        if data:
            self._events.append(Text(Channel.ARGUMENTS, data))


def _escape(found: re.Match[bytes]) -> bytes:
    return json.dumps(found[0].decode())[1:-1].encode()
