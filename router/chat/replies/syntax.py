"""What a chat format says of a reply: how the worker constrains it and how the router reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from router.chat.replies.events import ReplyParser
from router.chat.replies.markers import MarkerCodec
from router.chat.replies.reasoning_parser import ThinkState
from router.chat.schemas.compiler import Constraint
from router.request import Chat, Request


@dataclass(frozen=True)
class ReasoningTokens:
    """The special tokens that delimit a reply's reasoning."""

    begin: int | None  # None if the prompt has already opened the reasoning, or `header` does
    end: int
    other_ends: tuple[int, ...] = ()  # some models go from reasoning straight to a tool call
    header: str = ""  # opens the reasoning in place of `<think>`, and may be several tokens


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    grammar: str | None
    new_parser: Callable[[], ReplyParser]
    reasoning: ReasoningTokens | None  # None if no special token can end reasoning
    suppressed: tuple[int, ...] = ()  # tokens that would open unwanted tool calls or reasoning
    checks_every_call: bool = False  # the grammar may admit a call that breaks its schema


class ReplySyntax(Protocol):
    markers: MarkerCodec

    def plan(
        self,
        request: Request,
        chat: Chat,
        think_state: ThinkState,
        calls: dict[str, Constraint],
        answer: Constraint | None,
    ) -> ReplyPlan:
        """`calls` constrains the arguments of each callable tool, and `answer` the content."""
