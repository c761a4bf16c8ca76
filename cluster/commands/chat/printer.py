"""Prints a reply as it comes: the answer to standard output, and all else to standard error."""

import json
import os
import sys
from contextlib import suppress
from typing import TextIO

from cluster.output.terminal import escape_controls

_BOLD, _DIM, _RED = "1", "2", "31"


class Printer:
    def __init__(self) -> None:
        self._kind = ""
        self._unfinished: TextIO | None = None  # the stream whose last line has no end yet

    def piece(self, kind: str, text: str) -> None:
        """Tool calls stream only to a terminal. A pipe gets them complete, from `call`."""
        if kind in ("name", "arguments") and not sys.stdout.isatty():
            return
        if kind not in (self._kind, "arguments") or kind == "name":
            self._end_line()
            if self._kind == "reasoning":
                self._write(sys.stderr, "\n")
        self._kind = kind
        if kind == "reasoning":
            self._write(sys.stderr, text, _DIM)
        elif kind == "name":
            self._write(sys.stdout, f"{text} ", _BOLD)
        else:
            self._write(sys.stdout, text)

    def call(self, name: str, arguments: str) -> None:
        if sys.stdout.isatty():
            return
        call = {"name": name, "arguments": arguments}
        with suppress(ValueError):  # a custom tool takes free text
            call["arguments"] = json.loads(arguments)
        self._line(sys.stdout, json.dumps(call, ensure_ascii=False), "")

    def info(self, text: str) -> None:
        self._line(sys.stderr, text, _DIM)

    def error(self, text: str) -> None:
        self._line(sys.stderr, f"Error: {text}", _RED)

    def _line(self, stream: TextIO, text: str, style: str) -> None:
        self._end_line()
        self._kind = ""
        self._write(stream, text + "\n", style)

    def _end_line(self) -> None:
        if self._unfinished:
            self._write(self._unfinished, "\n")

    def _write(self, stream: TextIO, text: str, style: str = "") -> None:
        self._unfinished = None if text.endswith("\n") else stream
        is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        is_styled = style and stream.isatty() and not is_plain
        text = escape_controls(text)
        stream.write(f"\x1b[{style}m{text}\x1b[0m" if is_styled else text)
        stream.flush()
