"""What a reply's parsers give. They work in bytes, since a token may end within a character."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias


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
    unclosed_key: str | None = None  # of a raw string that ran on past its own closing tag


Event: TypeAlias = Text | CallBegins | CallEnds
