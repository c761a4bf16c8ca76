"""What a request expects of its reply: a grammar for the worker, and readers for the router."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from baton.vocabulary.base import Vocabulary
from router.chat.replies.dialects import Dialect
from router.chat.replies.events import Marker, Piece
from router.chat.replies.grammar import write_grammar
from router.chat.replies.parser import Parser, Thought
from router.chat.replies.reader import Reader
from router.chat.replies.schemas import arguments_rule, format_rule
from router.chat.text import TextStream
from router.memo import Memo
from router.request import Chat, Request, ToolChoice

_REMEMBERED_BYTES = 32 << 20


@dataclass(frozen=True)
class Expectation:
    grammar: str | None
    reader: Callable[[], Reader]
    fallbacks: int = 0  # tools whose schemas the grammar does not enforce


class Expectations:
    def __init__(self, tokenizer: Vocabulary, dialect: Dialect) -> None:
        self._tokenizer, self._dialect = tokenizer, dialect
        self._memo = Memo(_REMEMBERED_BYTES)

    def of(self, request: Request, thought: Thought) -> Expectation:
        """Raises `RequestError` for what cannot be enforced."""
        chat, wanted = request.prompt, request.format
        answer = None
        if wanted:
            answer = self._memo.get((wanted.kind, wanted.value), partial(format_rule, wanted))
        if not isinstance(chat, Chat):
            piece = self._tokenizer.visible_piece
            grammar = answer and f"start: {answer}"
            return Expectation(grammar, lambda: Reader(piece, TextStream(request.stop)))
        choice = chat.tool_choice
        calls = self._calls(chat.tools, choice) if chat.tools and choice.mode != "none" else []
        grammar = None
        if chat.tools or answer:
            rules = [rule for rule, _ in calls]
            grammar = write_grammar(self._dialect, thought, choice, rules, answer)
        reader = partial(self._reader, request, chat, thought, bool(calls))
        return Expectation(grammar, reader, sum(fell_back for _, fell_back in calls))

    def _calls(self, tools: list[dict[str, Any]], choice: ToolChoice) -> list[tuple[str, bool]]:
        def rules() -> list[tuple[str, bool]]:
            found = []
            for index, schema in enumerate(self._dialect.schemas(tools)):
                function = tools[index]["function"]
                if choice.names is None or function["name"] in choice.names:
                    check = partial(
                        arguments_rule,
                        function,
                        schema,
                        f"tools[{index}]",
                        self._dialect.fixes_spacing,
                    )
                    rule, fell_back = self._memo.get(("tool", function, schema), check)
                    found.append((self._dialect.call(function["name"], rule), fell_back))
            return found

        return self._memo.get(("tools", tools, choice.names), rules)

    def _reader(self, request: Request, chat: Chat, thought: Thought, may_call: bool) -> Reader:
        dialect, opener = self._dialect, self._dialect.text_opener
        parser = Parser(
            thought,
            dialect.parser() if may_call else None,
            opener.encode() if opener else None,
            calls_after_content=request.format is None,
            trims=dialect.trims and (may_call or thought is not Thought.NONE),
        )
        # Under a grammar the first token's space, if it has one, is part of what was asked for.
        trim_space = self._tokenizer.pads_first_word and request.format is None
        content = TextStream(request.stop, trim_space=trim_space)
        return Reader(
            self._piece, content, parser, dialect.call_namer(chat.messages), chat.custom_tools
        )

    def _piece(self, token: int) -> Piece:
        marker: Marker | None = self._dialect.markers.get(token)
        return marker or self._tokenizer.visible_piece(token)
