"""Incremental parsers of tool calls. A grammar holds their input, but they survive any other."""

import json
import re
from contextlib import suppress

from router.chat.replies.events import CallBegins, CallEnds, Channel, Event, Marker, Piece, Text

_LONGEST_HEADER = 2048
_KIMI_ID = re.compile(r"(?:functions\.)?(.+?)(?::\d*)?", re.DOTALL)
_JSON_HEADER = re.compile(rb'"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*\Z')
_QUOTE, _BACKSLASH, _OPEN, _CLOSE = b'"\\{}'


class KimiCalls:
    """CALL `functions.name:0` ARGUMENTS json CALL_END, any number of times."""

    def __init__(self) -> None:
        self._header: bytearray | None = None
        self._is_open = False

    def push(self, piece: Piece) -> list[Event]:
        if isinstance(piece, bytes):
            if self._header is not None:
                self._header += piece[: _LONGEST_HEADER - len(self._header)]
            return [Text(Channel.ARGUMENTS, piece)] if self._is_open else []
        if piece is Marker.ARGUMENTS and self._header is not None:
            return self._begin(self._header.decode(errors="replace").strip())
        if piece not in (Marker.CALL, Marker.CALL_END):
            return []
        was_open, self._is_open = self._is_open, False
        self._header = bytearray() if piece is Marker.CALL else None
        return [CallEnds()] if was_open else []

    def _begin(self, header: str) -> list[Event]:
        found = _KIMI_ID.fullmatch(header)
        self._header, self._is_open = None, found is not None
        return [CallBegins(found[1], header)] if found else []


class JsonCalls:
    """Objects of a `name` and then `arguments`, whatever brackets or tags lie between them."""

    def __init__(self) -> None:
        self._header = bytearray()
        self._depth = 0  # within the arguments
        self._in_string = self._escaped = False

    def push(self, piece: Piece) -> list[Event]:
        events: list[Event] = []
        arguments = bytearray()
        for byte in piece if isinstance(piece, bytes) else b"":
            if not self._depth:
                if (name := self._scan_header(byte)) is None:
                    continue
                events.append(CallBegins(name))
            arguments.append(byte)
            self._scan_arguments(byte)
            if not self._depth:
                events += [Text(Channel.ARGUMENTS, bytes(arguments)), CallEnds()]
                arguments.clear()
        return [*events, Text(Channel.ARGUMENTS, bytes(arguments))] if arguments else events

    def _scan_header(self, byte: int) -> str | None:
        """The tool's name, once `byte` opens its arguments."""
        if byte == _OPEN and (found := _JSON_HEADER.search(self._header)):
            with suppress(ValueError):
                name = json.loads(found[1]).encode(errors="replace").decode()
                self._header = bytearray()
                return name
        self._header.append(byte)
        del self._header[:-_LONGEST_HEADER]
        return None

    def _scan_arguments(self, byte: int) -> None:
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._in_string, self._escaped = byte != _QUOTE, byte == _BACKSLASH
        elif byte == _QUOTE:
            self._in_string = True
        else:
            self._depth += (byte == _OPEN) - (byte == _CLOSE)
