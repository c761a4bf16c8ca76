"""Divides a reply into reasoning, content and tool calls, in that order, as it arrives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from router.chat.replies.bare_calls import Heads
from router.chat.replies.calls import CallParser
from router.chat.replies.events import Channel, Event, Text
from router.chat.replies.markers import find_first

MAX_GAP = 2  # newlines that a template puts beside a marker


class Thought(Enum):
    """How the prompt leaves the model's reasoning."""

    NONE = auto()
    POSSIBLE = auto()  # the model may open it first thing
    OPEN = auto()
    CONTINUED = auto()  # the prompt ends within its text
    CLOSED = auto()  # the prompt ends in `</think>`, without the newlines that may follow that

    @property
    def is_open(self) -> bool:
        return self in (Thought.OPEN, Thought.CONTINUED)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What divides one request's reply. Markers are spelled by `Markers.coded`."""

    thought: Thought = Thought.NONE
    think: bytes = b""
    think_end: bytes = b""
    # How many newlines belong to markers and not to text: inside the `<think>` tags, after
    # `</think>`, and before calls.
    reasoning_pad: int = 0
    answer_gap: int = 0
    call_gap: int = 0
    # What opens calls anywhere in the content, each with the rest of its opener.
    triggers: dict[bytes, bytes] = field(default_factory=dict)
    reasoning_triggers: tuple[bytes, ...] = ()  # those of them that do so in reasoning too
    # What opens calls only as the start of the content, each with all that precedes the name.
    starts: dict[bytes, bytes] = field(default_factory=dict)
    heads: Heads | None = None  # the same, where calls are plain JSON


class Parser:
    """The result is the same however the text is cut into pieces.

    Each state is a method, which consumes from `_held` and says whether it has ended.
    """

    def __init__(self, layout: Layout, calls: CallParser | None = None) -> None:
        self._layout, self._calls = layout, calls
        self.is_reasoning = layout.thought.is_open
        self._held = b""
        self._events: list[Event] = []
        self._droppable = layout.answer_gap if layout.thought is Thought.CLOSED else 0  # newlines
        self._state: Callable[[], bool] = self._begin_content
        if layout.thought in (Thought.POSSIBLE, Thought.OPEN):
            self._state = self._begin_reasoning
        elif self.is_reasoning:
            self._state = self._reasoning

    def push(self, piece: bytes) -> list[Event]:
        self._held += piece
        while self._state():
            pass
        events, self._events = self._events, []
        return events

    def end(self) -> list[Event]:
        """What was held back as the possible start of a marker is text after all."""
        self._emit(len(self._held))
        return self._events

    def _begin_reasoning(self) -> bool:
        """A model may repeat a `<think>` that the prompt has written. GLM's follows a newline."""
        think, text = self._layout.think, self._held.removeprefix(b"\n")
        if text.startswith(think):
            self._held, self.is_reasoning = text[len(think) :], True
        elif think.startswith(text):
            return False
        self._droppable = self._layout.reasoning_pad if self.is_reasoning else 0
        self._state = self._reasoning if self.is_reasoning else self._begin_content
        return True

    def _reasoning(self) -> bool:
        layout = self._layout
        self._drop_newlines()
        markers = layout.think_end, *layout.reasoning_triggers
        if not (found := self._emit_until(markers, layout.reasoning_pad)):
            return False
        self.is_reasoning = False
        if found != layout.think_end:
            return self._begin_calls(layout.triggers[found])
        self._state, self._droppable = self._begin_content, layout.answer_gap
        return True

    def _begin_content(self) -> bool:
        self._drop_newlines()
        starts, heads = self._layout.starts, self._layout.heads
        if heads and (call := heads.respelt(self._held)):
            self._held = call
            return self._begin_calls(heads.lead)
        if heads and heads.may_begin(self._held):
            return False
        if found := next(filter(self._held.startswith, starts), None):
            return self._begin_calls(starts[found])
        if not self._held or any(start.startswith(self._held) for start in starts):
            return False
        self._state = self._content
        return True

    def _content(self) -> bool:
        triggers = self._layout.triggers
        found = self._emit_until(tuple(triggers), self._layout.call_gap if triggers else 0)
        return found is not None and self._begin_calls(triggers[found])

    def _begin_calls(self, lead: bytes) -> bool:
        assert self._calls
        self._calls.begin(lead)
        self._state = self._pass_to_calls
        return True

    def _pass_to_calls(self) -> bool:
        assert self._calls
        self._events += self._calls.push(self._held)
        self._held = b""
        return False

    def _drop_newlines(self) -> None:
        while self._droppable and self._held.startswith(b"\n"):
            self._held, self._droppable = self._held[1:], self._droppable - 1
        if self._held:
            self._droppable = 0

    def _emit_until(self, markers: tuple[bytes, ...], gap: int) -> bytes | None:
        """Gives the first marker, if it has come. It takes up to `gap` newlines before it along."""
        at, found = find_first(self._held, markers)
        newlines = min(gap, at - len(self._held[:at].rstrip(b"\n")))
        self._emit(at - newlines)
        if found:
            self._held = self._held[newlines + len(found) :]
        return found

    def _emit(self, length: int) -> None:
        if length:
            channel = Channel.REASONING if self.is_reasoning else Channel.CONTENT
            self._events.append(Text(channel, self._held[:length]))
            self._held = self._held[length:]
