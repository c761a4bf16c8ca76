"""Divides a reply into reasoning, content and tool calls, in that order, as it arrives."""

from dataclasses import dataclass
from enum import Enum, auto

from router.chat.replies.events import CallParser, Channel, Event, Marker, Piece, Text

_GAP = 2


class Thought(Enum):
    """How the prompt leaves the model's reasoning."""

    NONE = auto()
    POSSIBLE = auto()  # the model may open it with its first token
    OPEN = auto()


@dataclass
class Parser:
    """The result is the same however the text is cut into pieces."""

    thought: Thought = Thought.NONE
    calls: CallParser | None = None  # None if there are no tools to call
    opener: bytes | None = None  # text that opens calls, as `Marker.CALLS` does
    calls_after_content: bool = True
    trims: bool = False  # the template puts newlines around its markers

    def __post_init__(self) -> None:
        self.is_reasoning = self.thought is Thought.OPEN
        self._may_reason = self.thought is Thought.POSSIBLE
        self._is_calling = self._has_content = False
        self._gap = (
            _GAP * self.is_reasoning
        )  # how many newlines may still belong to the last marker
        self._held = b""  # newlines, then perhaps the start of `opener`

    def push(self, piece: Piece) -> list[Event]:
        if self.calls and self._is_calling:
            return self.calls.push(piece)
        if piece == b"":
            return []
        may_reason, self._may_reason = self._may_reason, False
        if isinstance(piece, bytes):
            return self._text(piece)
        if piece is (Marker.THINK_END if self.is_reasoning else Marker.THINK):
            if self.is_reasoning or may_reason:
                self.is_reasoning, self._gap, self._held = may_reason, _GAP, b""
        elif piece is Marker.CALLS and self.calls:
            return self._begin_calls(self._held, b"")
        return []

    def end(self) -> list[Event]:
        return [] if self._is_calling or self.is_reasoning else self._emit(self._held)

    def _text(self, piece: bytes) -> list[Event]:
        if self.trims and self._gap:
            rest = piece[: self._gap].lstrip(b"\n") + piece[self._gap :]
            piece, self._gap = rest, 0 if rest else self._gap - len(piece)
        text = self._held + piece
        safe = len(text)
        if (opener := self.opener) and self._seeks_opener(text):
            if (at := text.find(opener)) >= 0:
                return self._begin_calls(text[:at], text[at + len(opener) :])
            safe -= next(n for n in range(len(opener), -1, -1) if text.endswith(opener[:n]))
        if self.trims:
            safe = len(text[:safe].rstrip(b"\n"))
        self._held = text[safe:]
        return self._emit(text[:safe])

    def _seeks_opener(self, text: bytes) -> bool:
        if not (self.calls and self.opener) or self.is_reasoning:
            return False
        begins = not self._has_content and self.opener.startswith(text[: len(self.opener)])
        return self.calls_after_content or begins

    def _begin_calls(self, before: bytes, after: bytes) -> list[Event]:
        events = self._emit(before.rstrip(b"\n") if self.trims else before)
        self._is_calling, self.is_reasoning = True, False
        return events + self.push(after)

    def _emit(self, data: bytes) -> list[Event]:
        self._has_content |= bool(data) and not self.is_reasoning
        channel = Channel.REASONING if self.is_reasoning else Channel.CONTENT
        return [Text(channel, data)] if data else []
