"""Turns a choice's tokens into text that is safe to send: whole characters, no stop string."""

import codecs
from collections.abc import Sequence

from router.request import Request


class TextStream:
    def __init__(self, stops: Sequence[str] = (), *, trim_space: bool = False) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = stops
        self._trim_space = trim_space
        self._held = ""  # the beginning of a stop string, perhaps
        self.stopped: str | None = None  # the stop string that was found
        self.sent = 0  # characters
        self.reach = 0  # characters that the tokens so far have begun

    def push(self, piece: bytes, *, last: bool = False) -> str:
        """Takes one token's bytes, and returns the text that can now be sent."""
        if self._trim_space and piece:
            piece, self._trim_space = piece.removeprefix(b" "), False
        text = self._held + self._decoder.decode(piece, last)
        self.reach = self.sent + len(text) + bool(self._decoder.getstate()[0])
        safe = self._safe_part(text, last) if self._stops else text
        self.sent += len(safe)
        return safe

    def _safe_part(self, text: str, last: bool) -> str:
        # The stop that is completed first wins, however the text was cut into tokens.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped = text[start:end]
            return text[:start]
        safe = len(text) if last else min(_partial_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


def content_stream(request: Request, *, trim_space: bool = False) -> TextStream:
    """For a reply's content, which is all that stop strings apply to."""
    return TextStream(request.stop, trim_space=trim_space)


def _partial_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
