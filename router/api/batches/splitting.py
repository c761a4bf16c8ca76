"""Splits text that arrives in blocks into its requests, each with its bytes as they were."""

import codecs
import io
import json
import re
from collections.abc import AsyncIterable, AsyncIterator, Iterator

import numpy as np

from router.errors import Problem, RequestError

_LINE = re.compile(rb"[^\s\xef\xbb\xbf][^\n]*")  # skips the BOM of each file that was concatenated
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_ENTRY_DEPTH = 3  # in the body, in its list, and in an entry
_MAX_OUTLINE_BYTES = 4 << 20


async def in_utf8(blocks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Also ends every line with a line feed. Bytes that are not UTF-8 pass, to be found later."""
    decoder = None
    async for block in blocks:
        if not decoder:
            encoding = json.detect_encoding(block)
            errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
            text = codecs.getincrementaldecoder(encoding)(errors)
            decoder = io.IncrementalNewlineDecoder(text, translate=True)
        yield decoder.decode(block).encode(errors="surrogateescape")
    if decoder:
        yield decoder.decode(b"", final=True).encode(errors="surrogateescape")


class Lines:
    """Splits JSON Lines. `rest` is the start of the line `number`."""

    def __init__(self) -> None:
        self.rest, self.number = bytearray(), 1

    def feed(self, block: bytes) -> Iterator[tuple[int, bytes]]:
        """Yields each line that is complete and not blank, with its number."""
        if not (end := block.rfind(b"\n") + 1):
            self.rest += block
            return
        text, at = b"".join((self.rest, block[:end])), 0
        self.rest = bytearray(block[end:])
        for line in _LINE.finditer(text):
            self.number, at = self.number + text.count(b"\n", at, line.start()), line.end()
            yield self.number, line.group()
        self.number += text.count(b"\n", at)


class ListedObjects:
    """Cuts the objects out of `{"name": [{...}, {...}]}`, leaving `{}` for each in `outline`.

    It only counts brackets, so the objects and the outline must still be parsed. ijson would
    refuse or alter lone surrogates, and takes memory as the square of the depth of nesting.
    """

    def __init__(self) -> None:
        self.rest, self.outline = bytearray(), bytearray()
        self._depth, self._is_in_string, self._escape = 0, False, b""
        self._is_in_object = False

    def feed(self, block: bytes) -> list[bytes]:
        found, start = [], 0
        for at in self._edges(block):
            if self._is_in_object:
                found.append(b"".join((self.rest, block[start : at + 1])))
                self.rest, self._is_in_object, start = bytearray(), False, at + 1
            elif block[at] == ord("{"):
                self.outline += block[start:at] + b"{}"
                self._is_in_object, start = True, at
        (self.rest if self._is_in_object else self.outline).extend(block[start:])
        if len(self.outline) > _MAX_OUTLINE_BYTES:
            message = f"The body has over {_MAX_OUTLINE_BYTES >> 20} MiB besides its requests."
            raise RequestError(Problem.TOO_LARGE, message, "body")
        return found

    def _edges(self, block: bytes) -> list[int]:
        """The places of the brackets that open or close an entry."""
        text = (self._escape + block).replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        codes = np.frombuffer(text + b" ", np.uint8, offset=len(self._escape))
        in_string = np.logical_xor.accumulate(codes == ord('"')) ^ self._is_in_string
        places = np.flatnonzero(_STEPS.take(codes) * ~in_string)
        steps = _STEPS[codes[places]]
        depths = self._depth + np.cumsum(steps)
        self._depth += int(steps.sum())
        self._is_in_string, self._escape = bool(in_string[-1]), b"\\" * text.endswith(b"\\")
        return places[depths + (steps < 0) == _ENTRY_DEPTH].tolist()
