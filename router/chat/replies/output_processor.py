"""Turns one choice's tokens into deltas: it parses, detokenizes and validates strict output."""

import json
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

from router.chat.detokenizer import Detokenizer
from router.chat.replies.events import CallBegins, CallEnds, Channel, Event, ReplyParser, Text
from router.chat.replies.reasoning_parser import Delimiters, ReasoningParser
from router.request import CUSTOM_INPUT, Call, Delta

Check: TypeAlias = Callable[[str], str | None]  # returns why a text is invalid, or None


def random_id(given: str, name: str) -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass
class OutputProcessor:
    """Stop strings apply only to content. In reasoning or arguments they would cut off a call."""

    piece: Callable[[int], bytes]
    content: Detokenizer = field(default_factory=Detokenizer)
    parser: ReplyParser = field(default_factory=lambda: ReasoningParser(Delimiters()))
    decode_markers: Callable[[bytes], bytes] = bytes  # undoes the encoding of markers in `piece`
    make_id: Callable[[str, str], str] = random_id
    custom_tools: frozenset[str] = frozenset()
    check_content: Check | None = None
    check_arguments: Mapping[str, Check] = field(default_factory=dict)  # for strict tools, by name

    def __post_init__(self) -> None:
        self._reasoning, self._arguments = Detokenizer(), Detokenizer()
        self._calls = 0
        self._tool: str | None = None  # the name of the tool whose call is being parsed
        self._texts: list[str] = []  # the content so far, or the open call's arguments
        self._stop_text = ""  # the text of a stop token that is included in the output
        self.reasoning_tokens = 0
        self.has_called = False  # True if a call has ended and no other is open
        self.invalid_call: str | None = None  # why a finished call must not be run

    def push(self, token: int, delta: Delta, *, is_stop: bool = False) -> None:
        if is_stop:
            self._stop_text = self.decode_markers(self.piece(token)).decode(errors="replace")
        was_reasoning = self.parser.is_reasoning
        self._apply(self.parser.push(self.piece(token)), delta)
        self.reasoning_tokens += was_reasoning or self.parser.is_reasoning

    def end(self, delta: Delta) -> None:
        self._apply(self.parser.end(), delta)
        delta.reasoning += self._reasoning.push(b"", last=True)
        self._add_content(b"", delta, last=True)

    def violation(self) -> str | None:
        """Returns why the finished reply violates its format or a strict tool, or None."""
        if self._calls or not self.check_content:
            return self.invalid_call or self._check_call() or self._check_open_call()
        text = "".join(self._texts)
        cause = self.check_content(text)
        if cause and (bare := text.removesuffix(self.content.stopped or self._stop_text)) != text:
            cause = self.check_content(bare)
        if cause and self.content.stopped:
            return f"a stop string cut it short of its format: {cause}"
        return cause and f"it does not match its format: {cause}"

    def _apply(self, events: list[Event], delta: Delta) -> None:
        for event in events:
            if self.content.stopped or self.invalid_call:
                return
            match event:
                case Text(Channel.CONTENT, data):
                    self._add_content(self.decode_markers(data), delta)
                case Text(Channel.REASONING, data):
                    delta.reasoning += self._reasoning.push(self.decode_markers(data))
                case Text(_, data):
                    self._add_arguments(self._arguments.push(self.decode_markers(data)), delta)
                case CallBegins():
                    self._begin_call(event, delta)
                case CallEnds():
                    self._end_call(event, delta)

    def _add_content(self, data: bytes, delta: Delta, *, last: bool = False) -> None:
        if not self.content.stopped:
            delta.text += (text := self.content.push(data, last=last))
            if self.check_content:
                self._texts.append(text)

    def _begin_call(self, event: CallBegins, delta: Delta) -> None:
        self._add_content(b"", delta, last=True)  # so that no text comes after a call
        call_id, is_custom = self.make_id(event.id, event.name), event.name in self.custom_tools
        delta.calls.append(Call(self._calls, "", call_id, event.name, is_custom))
        self._calls, self._tool, self._texts = self._calls + 1, event.name, []
        self.has_called = False

    def _add_arguments(self, text: str, delta: Delta) -> None:
        self._texts.append(text)
        if text and self._tool not in self.custom_tools:
            delta.add_call(Call(self._calls - 1, text))

    def _end_call(self, event: CallEnds, delta: Delta) -> None:
        self._add_arguments(self._arguments.push(b"", last=True), delta)
        if self._tool in self.custom_tools:
            with suppress(ValueError, LookupError, TypeError):
                text = json.loads("".join(self._texts))[CUSTOM_INPUT]
                whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
                delta.add_call(Call(self._calls - 1, whole, is_custom=True))
        self.invalid_call = self._check_call()
        if (key := event.unclosed_key) is not None:
            self.invalid_call = f"in its call of {self._tool!r}, it is unclear where {key!r} ends"
        self._tool, self.has_called = None, True

    def _check_call(self) -> str | None:
        check = self.check_arguments.get(self._tool or "")
        cause = check and check("".join(self._texts))
        return cause and f"its call of the tool {self._tool!r} breaks the schema: {cause}"

    def _check_open_call(self) -> str | None:
        """The grammar never stops mid-call, but one of the client's `stop_token_ids` can."""
        try:
            if self._tool is not None:
                json.loads("".join(self._texts))
        except (ValueError, RecursionError):
            return f"one of `stop_token_ids` ended it within a call of {self._tool!r}"
        return None
