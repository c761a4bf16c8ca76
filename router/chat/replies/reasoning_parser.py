"""The streaming reasoning parser, which splits a reply into reasoning, content and tool calls."""

from dataclasses import dataclass, field
from enum import Enum, auto

from router.chat.replies.bare_json_calls import CallHeadMatcher
from router.chat.replies.events import Channel, Event, Text
from router.chat.replies.markers import find_first
from router.chat.replies.state_machine import StateMachine
from router.chat.replies.tool_parser import ToolCallParser

MAX_GAP = 2  # the most newlines that a template puts beside a marker


class ThinkState(Enum):
    """The state of the `<think>` block at the end of the prompt."""

    NONE = auto()
    POSSIBLE = auto()  # the model may begin its reply with `<think>`
    OPEN = auto()
    CONTINUED = auto()  # the prompt ends in the middle of the reasoning text
    CLOSED = auto()  # the prompt ends in `</think>`, without the newlines that may follow that

    @property
    def is_open(self) -> bool:
        return self in (ThinkState.OPEN, ThinkState.CONTINUED)


@dataclass(frozen=True, kw_only=True)
class Delimiters:
    """The markers that divide one request's reply, as encoded by `MarkerCodec.encode`."""

    think_state: ThinkState = ThinkState.NONE
    think: bytes = b""
    think_end: bytes = b""
    # How many newlines belong to markers and not to text: inside the `<think>` tags, after
    # `</think>`, and before calls.
    think_pad: int = 0
    answer_gap: int = 0
    call_gap: int = 0
    # Markers that open tool calls anywhere in the content, each mapped to the rest of its opener.
    triggers: dict[bytes, bytes] = field(default_factory=dict)
    reasoning_triggers: tuple[bytes, ...] = ()  # the triggers that also end reasoning
    # Texts that open tool calls only at the start of the content, mapped to the text before a name.
    starts: dict[bytes, bytes] = field(default_factory=dict)
    heads: CallHeadMatcher | None = None  # replaces `starts` for calls that are plain JSON


class ReasoningParser(StateMachine):
    """Hands tool calls to `ToolCallParser`. The result does not depend on the text's chunks."""

    def __init__(self, delimiters: Delimiters, calls: ToolCallParser | None = None) -> None:
        super().__init__()
        self._delimiters, self._calls = delimiters, calls
        self.is_reasoning = delimiters.think_state.is_open
        is_closed = delimiters.think_state is ThinkState.CLOSED
        self._droppable = delimiters.answer_gap if is_closed else 0  # leading newlines to drop
        self._state = self._begin_content
        if delimiters.think_state in (ThinkState.POSSIBLE, ThinkState.OPEN):
            self._state = self._begin_reasoning
        elif self.is_reasoning:
            self._state = self._reasoning

    def end(self) -> list[Event]:
        """Flushes the bytes that were held back as the possible start of a marker."""
        self._emit(len(self._buffer))
        return self._events

    def _begin_reasoning(self) -> bool:
        """A model may repeat a `<think>` that the prompt has written. GLM's follows a newline."""
        think, text = self._delimiters.think, self._buffer.removeprefix(b"\n")
        if text.startswith(think):
            self._buffer, self.is_reasoning = text[len(think) :], True
        elif think.startswith(text):
            return False
        self._droppable = self._delimiters.think_pad if self.is_reasoning else 0
        self._state = self._reasoning if self.is_reasoning else self._begin_content
        return True

    def _reasoning(self) -> bool:
        delimiters = self._delimiters
        self._drop_newlines()
        markers = delimiters.think_end, *delimiters.reasoning_triggers
        if not (found := self._emit_until(markers, delimiters.think_pad)):
            return False
        self.is_reasoning = False
        if found != delimiters.think_end:
            return self._begin_calls(delimiters.triggers[found])
        self._state, self._droppable = self._begin_content, delimiters.answer_gap
        return True

    def _begin_content(self) -> bool:
        self._drop_newlines()
        starts, heads = self._delimiters.starts, self._delimiters.heads
        if heads and (call := heads.normalize(self._buffer)):
            self._buffer = call
            return self._begin_calls(heads.lead)
        if heads and heads.may_match(self._buffer):
            return False
        if found := next(filter(self._buffer.startswith, starts), None):
            return self._begin_calls(starts[found])
        if not self._buffer or any(start.startswith(self._buffer) for start in starts):
            return False
        self._state = self._content
        return True

    def _content(self) -> bool:
        triggers = self._delimiters.triggers
        found = self._emit_until(tuple(triggers), self._delimiters.call_gap if triggers else 0)
        return found is not None and self._begin_calls(triggers[found])

    def _begin_calls(self, lead: bytes) -> bool:
        assert self._calls
        self._calls.begin(lead)
        self._state = self._pass_to_calls
        return True

    def _pass_to_calls(self) -> bool:
        assert self._calls
        self._events += self._calls.push(self._buffer)
        self._buffer = b""
        return False

    def _drop_newlines(self) -> None:
        while self._droppable and self._buffer.startswith(b"\n"):
            self._buffer, self._droppable = self._buffer[1:], self._droppable - 1
        if self._buffer:
            self._droppable = 0

    def _emit_until(self, markers: tuple[bytes, ...], gap: int) -> bytes | None:
        """Emits text up to the first marker, less `gap` newlines, and returns any marker found."""
        at, found = find_first(self._buffer, markers)
        newlines = min(gap, at - len(self._buffer[:at].rstrip(b"\n")))
        self._emit(at - newlines)
        if found:
            self._buffer = self._buffer[newlines + len(found) :]
        return found

    def _emit(self, length: int) -> None:
        if length:
            channel = Channel.REASONING if self.is_reasoning else Channel.CONTENT
            self._events.append(Text(channel, self._buffer[:length]))
            self._buffer = self._buffer[length:]
