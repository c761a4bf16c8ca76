"""Turns a choice's tokens into text that is safe to send: whole characters, no stop string."""

import codecs
from collections.abc import Sequence

from router.request import Request


class TextStream:
    def __init__(
        self, stops: Sequence[str] = (), *, trim_space: bool = False, includes_stop: bool = False
    ) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = stops
        self._trim_space = trim_space
        self._held = ""  # the beginning of a stop string, perhaps
        # For each stop string, the first character at which it could still begin.
        self._earliest = [0] * len(stops)
        self.includes_stop = includes_stop
        self.may_stop = True  # a stop string that is completed while this is false is only text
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
        stops = list(zip(self._stops, (at - self.sent for at in self._earliest), strict=True))
        found = [
            (at + len(stop), at) for stop, first in stops if (at := text.find(stop, first)) >= 0
        ]
        if found and self.may_stop:
            end, start = min(found)
            self.stopped = text[start:end]
            return text[: end if self.includes_stop else start]
        starts = [len(text) if last else _partial_start(text, *each) for each in stops]
        self._earliest, safe = [self.sent + start for start in starts], min(starts)
        self._held = text[safe:]
        return text[:safe]


def content_stream(request: Request, *, trim_space: bool = False) -> TextStream:
    """For a reply's content, which is all that stop strings apply to."""
    return TextStream(request.stop, trim_space=trim_space, includes_stop=request.includes_stop)


def _partial_start(text: str, stop: str, first: int) -> int:
    """Where the longest ending of `text[first:]` starts that is a beginning of `stop`, not all."""
    at = text.find(stop[0], max(first, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
