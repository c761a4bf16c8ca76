"""The events that the parsers emit. Text is in bytes, since a token may end mid-character."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol, TypeAlias


class Channel(Enum):
    REASONING = auto()
    CONTENT = auto()
    ARGUMENTS = auto()  # always as JSON, however the model wrote them


@dataclass(frozen=True, slots=True)
class Text:
    channel: Channel
    data: bytes


@dataclass(frozen=True, slots=True)
class CallBegins:
    name: str
    id: str = ""  # if the model writes one


@dataclass(frozen=True, slots=True)
class CallEnds:
    unclosed_key: str | None = None  # a string argument that may have run past its closing tag


Event: TypeAlias = Text | CallBegins | CallEnds


class ReplyParser(Protocol):
    """Splits a reply into reasoning, content and tool calls, however its text is chunked."""

    is_reasoning: bool

    def push(self, piece: bytes) -> list[Event]: ...

    def end(self) -> list[Event]: ...
