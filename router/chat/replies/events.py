"""What parsers take and give. They work in bytes, since a token may end within a character."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol, TypeAlias


class Marker(Enum):
    """A control token, by what it does."""

    THINK = auto()
    THINK_END = auto()
    CALLS = auto()
    CALL = auto()
    ARGUMENTS = auto()
    CALL_END = auto()
    OTHER = auto()


class Channel(Enum):
    REASONING = auto()
    CONTENT = auto()
    ARGUMENTS = auto()


@dataclass(frozen=True, slots=True)
class Text:
    channel: Channel
    data: bytes


@dataclass(frozen=True, slots=True)
class CallBegins:
    name: str
    id: str | None = None  # if the model writes one


@dataclass(frozen=True, slots=True)
class CallEnds:
    pass


Piece: TypeAlias = bytes | Marker
Event: TypeAlias = Text | CallBegins | CallEnds


class CallParser(Protocol):
    """Takes all that follows the opening of the first call."""

    def push(self, piece: Piece) -> list[Event]: ...
