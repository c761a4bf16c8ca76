"""Turns one choice's tokens into what a client is sent."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from router.chat.replies.events import CallBegins, CallEnds, Channel, Event, Piece, Text
from router.chat.replies.parser import Parser
from router.chat.text import TextStream
from router.request import CUSTOM_INPUT, Call, Delta


@dataclass
class Reader:
    """Stop strings apply to content alone: in reasoning or arguments they would cut a call."""

    piece: Callable[[int], Piece]
    content: TextStream = field(default_factory=TextStream)
    parser: Parser = field(default_factory=Parser)
    name_call: Callable[[CallBegins], str] = lambda call: call.id or call.name
    custom_tools: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self._reasoning, self._arguments = TextStream(), TextStream()
        self._calls = 0
        self._custom: list[str] | None = None  # the arguments of an open call to a custom tool
        self.reasoning_tokens = 0
        self.has_called = False  # and is not within another call

    def violation(self) -> str | None:
        """Why a reply that has stopped is not valid by its format or its strict tools."""
        return None

    def push(self, token: int, delta: Delta) -> None:
        was_reasoning = self.parser.is_reasoning
        self._apply(self.parser.push(self.piece(token)), delta)
        self.reasoning_tokens += was_reasoning or self.parser.is_reasoning

    def end(self, delta: Delta) -> None:
        self._apply(self.parser.end(), delta)
        delta.reasoning += self._reasoning.push(b"", last=True)
        self._add_content(b"", delta, last=True)

    def _apply(self, events: list[Event], delta: Delta) -> None:
        for event in events:
            if self.content.stopped:
                return
            match event:
                case Text(Channel.CONTENT, data):
                    self._add_content(data, delta)
                case Text(Channel.REASONING, data):
                    delta.reasoning += self._reasoning.push(data)
                case Text(_, data):
                    self._add_arguments(self._arguments.push(data), delta)
                case CallBegins():
                    self._begin_call(event, delta)
                case CallEnds():
                    self._end_call(delta)

    def _add_content(self, data: bytes, delta: Delta, *, last: bool = False) -> None:
        if not self.content.stopped:
            delta.text += self.content.push(data, last=last)

    def _begin_call(self, event: CallBegins, delta: Delta) -> None:
        self._add_content(b"", delta, last=True)  # so that no text comes after a call
        is_custom = event.name in self.custom_tools
        delta.calls.append(Call(self._calls, "", self.name_call(event), event.name, is_custom))
        self._calls, self._custom = self._calls + 1, [] if is_custom else None
        self.has_called = False

    def _add_arguments(self, text: str, delta: Delta) -> None:
        if self._custom is not None:
            self._custom.append(text)
        elif text:
            delta.add_call(Call(self._calls - 1, text))

    def _end_call(self, delta: Delta) -> None:
        self._add_arguments(self._arguments.push(b"", last=True), delta)
        if self._custom is not None:
            with suppress(ValueError, LookupError, TypeError):
                text = json.loads("".join(self._custom))[CUSTOM_INPUT]
                delta.add_call(Call(self._calls - 1, text, is_custom=True))
        self.has_called = True
