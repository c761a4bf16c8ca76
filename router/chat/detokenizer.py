"""The incremental detokenizer, which emits only whole characters and applies stop strings."""

import codecs
from collections.abc import Sequence
from typing import AnyStr

from baton.vocabulary.base import Vocabulary
from router.request import Request
from router.thread_pool.checkpoints import checked

_SLICE_TOKENS = 4096


class Detokenizer:
    def __init__(
        self, stops: Sequence[str] = (), *, trim_space: bool = False, includes_stop: bool = False
    ) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = stops
        self._trim_space = trim_space
        self._held_back = ""  # text that may be the start of a stop string
        # For each stop string, the first character at which it could still begin.
        self._earliest = [0] * len(stops)
        self.includes_stop = includes_stop
        self.may_stop = True  # while False, a completed stop string is treated as plain text
        self.stopped: str | None = None  # the stop string that was found
        self.sent = 0  # characters
        self.reach = 0  # characters begun so far, including held-back and incomplete ones

    def push(self, piece: bytes, *, last: bool = False) -> str:
        """Takes one token's bytes, and returns the text that can now be sent."""
        if self._trim_space and piece:
            piece, self._trim_space = piece.removeprefix(b" "), False
        text = self._held_back + self._decoder.decode(piece, last)
        self.reach = self.sent + len(text) + bool(self._decoder.getstate()[0])
        safe = self._safe_part(text, last) if self._stops else text
        self.sent += len(safe)
        return safe

    def _safe_part(self, text: str, last: bool) -> str:
        # The stop string that ends first wins, so the result does not depend on token boundaries.
        stops = list(zip(self._stops, (at - self.sent for at in self._earliest), strict=True))
        found = [
            (at + len(stop), at) for stop, first in stops if (at := text.find(stop, first)) >= 0
        ]
        if found and self.may_stop:
            end, start = min(found)
            self.stopped = text[start:end]
            return text[: end if self.includes_stop else start]
        starts = [len(text) if last else partial_match(text, *each) for each in stops]
        self._earliest, safe = [self.sent + start for start in starts], min(starts)
        self._held_back = text[safe:]
        return text[:safe]


def content_detokenizer(request: Request, *, trim_space: bool = False) -> Detokenizer:
    """Builds the detokenizer for a reply's content, the only part that stop strings apply to."""
    return Detokenizer(request.stop, trim_space=trim_space, includes_stop=request.includes_stop)


def detokenize(tokenizer: Vocabulary, tokens: list[int]) -> bytes:
    """The whole text of a prompt, with its special tokens. It may not be valid UTF-8."""
    slices = (tokens[at : at + _SLICE_TOKENS] for at in range(0, len(tokens), _SLICE_TOKENS))
    text = b"".join(b"".join(map(tokenizer.piece, some)) for some in checked(slices))
    return text.removeprefix(b" ") if tokenizer.pads_first_word else text


def partial_match(text: AnyStr, stop: AnyStr, first: int = 0) -> int:
    """The start of the longest suffix of `text[first:]` that is a proper prefix of `stop`."""
    at = text.find(stop[:1], max(first, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[:1], at + 1)
    return len(text) if at < 0 else at
