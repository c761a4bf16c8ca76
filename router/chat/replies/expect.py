"""What a request expects of its reply: a grammar for the worker, and readers for the router."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from baton.vocabulary.base import Vocabulary
from router.chat.kimi_ids import id_maker
from router.chat.memo import Memo
from router.chat.probe import THINK, THINK_END, Traits
from router.chat.replies.bare_calls import Heads
from router.chat.replies.calls import CallParser
from router.chat.replies.grammar import GrammarWriter, Wanted, is_one_token
from router.chat.replies.markers import Markers
from router.chat.replies.parser import MAX_GAP, Layout, Parser, Thought
from router.chat.replies.reader import Check, Reader, random_id
from router.chat.schemas.constraints import Constraint, Constraints, JsonArguments, TaggedArguments
from router.chat.text import content_stream
from router.chat.tool_formats import Opener, ToolFormat
from router.errors import invalid
from router.request import Chat, OutputFormat, Request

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
    fallbacks: int = 0  # tools with a keyword that the grammar does not enforce
    barred: tuple[int, ...] = ()  # tokens that would open calls or reasoning against the request
    unenforced: tuple[str, ...] = ()  # the places of such keywords, in tools and the format
    reasoning: ReasoningTokens | None = None  # None if the reply has none


class Expectations:
    def __init__(self, tokenizer: Vocabulary, traits: Traits) -> None:
        self._tokenizer, self._traits = tokenizer, traits
        texts = [THINK, THINK_END] if traits.reasons else []
        self._markers = Markers(tokenizer, texts + _texts_of(traits.tool_format))
        self._writer = GrammarWriter(self._markers, traits)
        self._constraints, self._memo = Constraints(), Memo(_REMEMBERED_BYTES)

    def of(self, request: Request, thought: Thought) -> Expectation:
        """Raises `RequestError` for a format or tools that no reply could be held to."""
        chat, answer, memo = request.prompt, None, self._memo.of(request.caller.account)
        if wanted := request.format:
            answer = memo.get(("format", wanted), partial(self._constraints.of_format, wanted))
        if not isinstance(chat, Chat):
            return self._of_text(request, answer)
        is_begun = chat.continues and any(chat.messages[-1]["content"])
        if is_begun and wanted and wanted.kind == "json":
            raise invalid(wanted.field, "a JSON format cannot hold a reply that is already begun")
        barred = []
        if thought is Thought.POSSIBLE and chat.is_instant:  # the template has no switch for it
            thought, barred = Thought.NONE, [self._markers.first_token(THINK)]
        tools = chat.callable_tools
        calls = self._calls(request, chat, tools, answer, memo)
        openers = self._openers(request.format, bool(calls))
        if not tools:
            barred += [self._markers.first_token(opener.trigger) for opener in openers]
        reply = Wanted(thought, chat.tool_choice, calls, openers if tools else (), answer)
        layout = self._layout(reply)
        strict = [tool["function"]["name"] for tool in tools if tool["function"].get("strict")]
        if answer and layout.heads:
            strict = list(calls)  # the format's rules may admit a call that its tool's do not
        checks: dict[str, Check] = {name: calls[name].check for name in strict if name in calls}
        constraints = [*calls.values(), *filter(None, [answer])]
        unenforced = [place for each in constraints for place in each.unenforced]
        fields = chat.callable_fields
        unenforced += [f"{fields[n]}.format" for n in calls if n in chat.tools_with_grammars]
        return Expectation(
            grammar=self._writer.write(reply) if tools or answer else None,
            reader=partial(self._reader, request, chat, reply, layout, checks),
            fallbacks=sum(bool(each.unenforced) for each in calls.values()),
            barred=tuple(token for token in barred if token is not None),
            unenforced=tuple(unenforced),
            reasoning=self._reasoning_tokens(reply),
        )

    def _of_text(self, request: Request, answer: Constraint | None) -> Expectation:
        tokenizer, check = self._tokenizer, _content_check(request, answer)
        piece = tokenizer.piece if request.shows_special_tokens else tokenizer.visible_piece
        return Expectation(
            grammar=f"start: {answer.rule}\n{answer.definitions}" if answer else None,
            reader=lambda: Reader(piece, content_stream(request), check_content=check),
            unenforced=answer.unenforced if answer else (),
        )

    def _calls(
        self,
        request: Request,
        chat: Chat,
        tools: list[dict[str, Any]],
        answer: Constraint | None,
        memo: Memo,
    ) -> dict[str, Constraint]:
        """The constraint on the arguments of each tool that may be called."""
        if not tools or chat.tool_choice.mode == "none":
            return {}
        names, fields = chat.tool_choice.names, chat.callable_fields

        def compile_tools() -> dict[str, Constraint]:
            every = ((tool["function"], fields[tool["function"]["name"]]) for tool in tools)
            allowed = None if names is None else set(names)
            own = [each for each in every if allowed is None or each[0]["name"] in allowed]
            constraints = self._constraints.of_tools(own, self._argument_style(), answer)
            return {f["name"]: each for (f, _), each in zip(own, constraints, strict=True)}

        return memo.get(("tools", tools, names, fields, request.format), compile_tools)

    def _argument_style(self) -> JsonArguments | TaggedArguments:
        assert self._traits.tool_format
        if not (tags := self._traits.tool_format.tags):
            return JsonArguments()
        parts = self._markers.parts
        return TaggedArguments(
            parts(tags.before_key),
            parts(tags.before_text),
            parts(tags.before_json),
            parts(tags.after_value),
            tags.python_literals,
        )

    def _openers(self, wanted: OutputFormat | None, may_call: bool) -> tuple[Opener, ...]:
        """Those that cannot be taken for the start of a formatted answer."""
        openers = self._traits.tool_format.openers if self._traits.tool_format else ()
        if not (wanted and may_call):
            return openers
        distinct = tuple(
            opener
            for opener in openers
            if self._markers.first_token(opener.trigger) is not None
            or (wanted.kind == "json" and opener.trigger[:1] in ("<", ""))
        )
        if not distinct:
            raise invalid(wanted.field, "this model's calls could not be told from such a reply")
        return distinct

    def _layout(self, reply: Wanted) -> Layout:
        traits, coded = self._traits, self._markers.coded
        triggers: dict[bytes, bytes] = {}
        starts: dict[bytes, bytes] = {}
        heads = None
        for trigger, rest in reply.openers * bool(reply.calls):
            assert traits.tool_format
            if not trigger and traits.tool_format.is_bare_json:
                heads = heads or Heads(traits.tool_format, reply.calls)
            elif not trigger:
                texts = (traits.tool_format.head(rest, name) for name in reply.calls)
                starts |= {text.encode(): rest.encode() for text in texts}
            elif reply.is_free or self._markers.first_token(trigger) is not None:
                triggers[coded(trigger)] = coded(rest)
            else:  # inside a formatted answer it is only text
                for gap in ("", traits.call_gap):
                    starts[coded(gap + trigger)] = coded(gap + trigger + rest)
        # Before a format, the grammar has exactly the template's newlines. More are the answer's.
        answer_gap = MAX_GAP * bool(traits.answer_gap) if reply.is_free else len(traits.answer_gap)
        return Layout(
            thought=reply.thought,
            think=coded(THINK) if traits.reasons else b"",
            think_end=coded(THINK_END) if traits.reasons else b"",
            reasoning_pad=MAX_GAP * bool(traits.reasoning_pad),
            answer_gap=answer_gap,
            call_gap=MAX_GAP * bool(traits.call_gap),
            triggers=triggers,
            reasoning_triggers=tuple(map(coded, self._reasoning_triggers(reply))),
            starts=starts,
            heads=heads,
        )

    def _reasoning_triggers(self, reply: Wanted) -> list[str]:
        tool_format = self._traits.tool_format
        if not (reply.calls and tool_format and tool_format.ends_reasoning):
            return []
        return [trigger for trigger, _ in reply.openers if is_one_token(self._markers, trigger)]

    def _reasoning_tokens(self, reply: Wanted) -> ReasoningTokens | None:
        token, thought = self._markers.first_token, reply.thought
        if thought in (Thought.NONE, Thought.CLOSED) or (end := token(THINK_END)) is None:
            return None
        others = (each for each in map(token, self._reasoning_triggers(reply)) if each is not None)
        return ReasoningTokens(None if thought.is_open else token(THINK), end, tuple(others))

    def _reader(
        self, request: Request, chat: Chat, reply: Wanted, layout: Layout, checks: dict[str, Check]
    ) -> Reader:
        markers, tool_format = self._markers, self._traits.tool_format
        calls = CallParser(tool_format, markers.coded, reply.calls) if tool_format else None
        # Under a format or after a given start, the first token's space is part of the answer.
        trim_space = self._tokenizer.pads_first_word and not (request.format or chat.continues)
        has_ids = reply.calls and tool_format and tool_format.has_ids
        return Reader(
            piece=partial(markers.piece, shows_special=request.shows_special_tokens),
            content=content_stream(request, trim_space=trim_space),
            parser=Parser(layout, calls),
            decoded=partial(markers.decoded, shows_special=request.shows_special_tokens),
            make_id=id_maker(chat.messages) if has_ids else random_id,
            custom_tools=chat.custom_tools,
            check_content=_content_check(request, reply.answer),
            check_arguments=checks,
        )


def _content_check(request: Request, answer: Constraint | None) -> Check | None:
    return answer.check if answer and request.format and request.format.is_strict else None


def _texts_of(tool_format: ToolFormat | None) -> list[str]:
    """Two calls with arguments of each kind have every marker, but for those of other openers."""
    if not tool_format:
        return []
    calls = tool_format.spell([("name", {"text": "", "number": 0})] * 2)
    return [calls, *map("".join, tool_format.openers)]
