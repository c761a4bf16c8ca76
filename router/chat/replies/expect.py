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
from router.chat.replies.schemas import Rules
from router.chat.text import content_stream
from router.errors import invalid
from router.memo import Memo
from router.request import Chat, Request, ToolChoice

_REMEMBERED_BYTES = 32 << 20


@dataclass(frozen=True)
class ReasoningTokens:
    """The tokens around a reply's reasoning."""

    begin: int | None  # which may be the reply's first token; None if the prompt has opened it
    end: int
    other_ends: tuple[int, ...] = ()  # some models go from reasoning straight to a tool call


@dataclass(frozen=True)
class Expectation:
    grammar: str | None
    reader: Callable[[], Reader]
    fallbacks: int = 0  # tools whose schemas the grammar does not enforce
    barred: tuple[int, ...] = ()  # tokens that would open calls, where there are no tools
    unenforced: tuple[str, ...] = ()
    reasoning: ReasoningTokens | None = None  # None if the reply has none


class Expectations:
    def __init__(self, tokenizer: Vocabulary, dialect: Dialect) -> None:
        self._tokenizer, self._dialect = tokenizer, dialect
        self._rules, self._memo = Rules(dialect.fixes_spacing), Memo(_REMEMBERED_BYTES)

    def of(self, request: Request, thought: Thought) -> Expectation:
        """Raises `RequestError` for what cannot be enforced."""
        chat, wanted = request.prompt, request.format
        answer, memo = None, self._memo.of(request.caller.account)
        if wanted:
            answer = memo.get((wanted.kind, wanted.value), partial(self._rules.of_format, wanted))
        if not isinstance(chat, Chat):
            piece = self._tokenizer.visible_piece
            grammar = answer and f"start: {answer}"
            return Expectation(grammar, lambda: Reader(piece, content_stream(request)))
        choice, dialect = chat.tool_choice, self._dialect
        reader = partial(self._reader, request, chat, thought)
        opener, reasoning = dialect.token(Marker.CALLS), None
        if thought is not Thought.NONE and (end := dialect.token(Marker.THINK_END)) is not None:
            begin = None if thought is Thought.OPEN else dialect.token(Marker.THINK)
            reasoning = ReasoningTokens(begin, end, () if opener is None else (opener,))
        if not (chat.tools or answer):
            barred = () if opener is None else (opener,)
            return Expectation(None, partial(reader, False), barred=barred, reasoning=reasoning)
        calls = (
            self._calls(chat.tools, choice, answer, memo)
            if chat.tools and choice.mode != "none"
            else []
        )
        if calls and wanted and wanted.kind != "json" and dialect.text_opener:
            raise invalid(wanted.field, "this model's calls could not be told from such a reply")
        grammar = write_grammar(dialect, thought, choice, [rule for rule, _ in calls], answer)
        fallbacks = sum(loose for _, loose in calls)
        return Expectation(grammar, partial(reader, bool(calls)), fallbacks, reasoning=reasoning)

    def _calls(
        self, tools: list[dict[str, Any]], choice: ToolChoice, answer: str | None, memo: Memo
    ) -> list[tuple[str, bool]]:
        """Each callable tool's rule, and whether it takes any object for want of a better one."""

        def rules() -> list[tuple[str, bool]]:
            schemas = enumerate(self._dialect.schemas(tools))
            every = [(tools[i]["function"], schema, f"tools[{i}]") for i, schema in schemas]
            own = [
                each for each in every if choice.names is None or each[0]["name"] in choice.names
            ]
            call, any_object = self._dialect.call, self._rules.any_object
            return [
                (call(each.function["name"], each.rule or any_object), not each.rule)
                for each in self._rules.of_tools(own, answer)
            ]

        return memo.get(("tools", tools, choice.names, answer), rules)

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
        content = content_stream(request, trim_space=trim_space)
        return Reader(
            self._piece, content, parser, dialect.call_namer(chat.messages), chat.custom_tools
        )

    def _piece(self, token: int) -> Piece:
        marker: Marker | None = self._dialect.markers.get(token)
        return marker or self._tokenizer.visible_piece(token)
