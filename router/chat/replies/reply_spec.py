"""Builds what a request's reply needs: a grammar for the worker, and parsers for the router."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

from baton.vocabulary.base import Vocabulary
from router.chat.account_cache import AccountCache
from router.chat.detokenizer import content_detokenizer
from router.chat.kimi_call_ids import call_id_factory
from router.chat.prompts.template_probe import THINK, THINK_END, TemplateFeatures
from router.chat.replies.bare_json_calls import CallHeadMatcher
from router.chat.replies.grammar import AllowedReply, GrammarWriter, is_one_token
from router.chat.replies.markers import MarkerCodec
from router.chat.replies.output_processor import Check, OutputProcessor, random_id
from router.chat.replies.reasoning_parser import MAX_GAP, Delimiters, ReasoningParser, ThinkState
from router.chat.replies.tool_parser import ToolCallParser
from router.chat.schemas.budget import FinalChecks
from router.chat.schemas.compiler import Constraint, JsonArguments
from router.chat.schemas.emit.tagged_rules import TaggedArguments
from router.chat.schemas.isolation import Compiled, format_constraint, tool_constraints
from router.chat.schemas.tagged_values import TaggedValueParser
from router.chat.tool_formats import Opener, ToolFormat
from router.errors import invalid
from router.request import Chat, OutputFormat, Request

_CACHE_BYTES, _CACHE_PATIENCE = 64 << 20, 1024
_HELD_BYTES = attrgetter("held_bytes")


@dataclass(frozen=True)
class ReasoningTokens:
    """The special tokens that delimit a reply's reasoning."""

    begin: int | None  # None if the prompt has already opened the reasoning
    end: int
    other_ends: tuple[int, ...] = ()  # some models go from reasoning straight to a tool call


@dataclass(frozen=True)
class ReplySpec:
    """`grammar` goes to the worker. Each choice of the request gets its own output processor."""

    grammar: str | None
    new_processor: Callable[[], OutputProcessor]
    fallbacks: int = 0  # how many tools have a keyword that the grammar does not enforce
    suppressed: tuple[int, ...] = ()  # tokens that would open unwanted tool calls or reasoning
    unenforced: tuple[str, ...] = ()  # the paths of the unenforced keywords, in tools and format
    reasoning: ReasoningTokens | None = None  # None if no special token can end reasoning
    held_bytes: int = 0  # of compiled schemas, which the processors keep alive


class ReplySpecBuilder:
    def __init__(self, tokenizer: Vocabulary, features: TemplateFeatures) -> None:
        self._tokenizer, self._features = tokenizer, features
        texts = [THINK, THINK_END] if features.reasons else []
        self._markers = MarkerCodec(tokenizer, texts + _marker_texts(features.tool_format))
        self._writer = GrammarWriter(self._markers, features)
        self._cache = AccountCache(_CACHE_BYTES, _CACHE_PATIENCE)

    def build(self, request: Request, think_state: ThinkState) -> ReplySpec:
        """Raises `RequestError` if the output format or a strict tool cannot be enforced."""
        chat, cache = request.prompt, self._cache.for_account(request.caller.account)
        answer, held_bytes, final = None, 0, FinalChecks(request.choices)
        if fmt := request.format:
            answer, held_bytes = cache.get(
                ("format", fmt), partial(format_constraint, fmt), _HELD_BYTES
            )
        check_content = _content_check(request, answer, final)
        if not isinstance(chat, Chat):
            return replace(
                self._for_completion(request, answer, check_content), held_bytes=held_bytes
            )
        is_begun = chat.continues and any(chat.messages[-1]["content"])
        if is_begun and fmt and fmt.kind == "json":
            raise invalid(fmt.field, "a JSON format cannot hold a reply that is already begun")
        suppressed = []
        if think_state is ThinkState.POSSIBLE and chat.is_instant:  # the template has no off switch
            think_state, suppressed = ThinkState.NONE, [self._markers.first_token(THINK)]
        tools = chat.callable_tools
        calls, tool_bytes = self._tool_constraints(request, chat, tools, answer, cache)
        openers = self._openers(request.format, bool(calls))
        if not tools:
            suppressed += [self._markers.first_token(opener.trigger) for opener in openers]
        reply = AllowedReply(think_state, chat.tool_choice, calls, openers if tools else (), answer)
        delimiters = self._delimiters(reply)
        strict = [tool["function"]["name"] for tool in tools if tool["function"].get("strict")]
        if answer and delimiters.heads:
            strict = list(calls)  # the format's grammar may admit a call that breaks its schema
        checks: dict[str, Check] = {
            name: partial(final.run, calls[name].check) for name in strict if name in calls
        }
        constraints = [*calls.values(), *filter(None, [answer])]
        unenforced = [path for each in constraints for path in each.unenforced]
        fields = chat.callable_fields
        unenforced += [f"{fields[n]}.format" for n in calls if n in chat.tools_with_grammars]
        tool_format = self._features.tool_format
        has_ids = calls and tool_format and tool_format.has_ids
        # Processors are made on the event loop, so what grows with the request is prepared here.
        new_ids = call_id_factory(chat.messages) if has_ids else lambda: random_id
        values = {name: c.value_parser for name, c in calls.items() if c.value_parser}
        shared = request, chat, reply, delimiters, check_content, checks, values, new_ids
        return ReplySpec(
            grammar=self._writer.write(reply) if tools or answer else None,
            new_processor=partial(self._new_processor, *shared),
            fallbacks=sum(bool(each.unenforced) for each in calls.values()),
            suppressed=tuple(token for token in suppressed if token is not None),
            unenforced=tuple(unenforced),
            reasoning=self._reasoning_tokens(reply),
            held_bytes=held_bytes + tool_bytes,
        )

    def _for_completion(
        self, request: Request, answer: Constraint | None, check: Check | None
    ) -> ReplySpec:
        tokenizer = self._tokenizer
        piece = tokenizer.piece if request.shows_special_tokens else tokenizer.visible_piece
        return ReplySpec(
            grammar=f"start: {answer.rule}\n{answer.definitions}" if answer else None,
            new_processor=lambda: OutputProcessor(
                piece, content_detokenizer(request), check_content=check
            ),
            unenforced=answer.unenforced if answer else (),
        )

    def _tool_constraints(
        self,
        request: Request,
        chat: Chat,
        tools: list[dict[str, Any]],
        answer: Constraint | None,
        cache: AccountCache,
    ) -> Compiled[dict[str, Constraint]]:
        """The constraint on the arguments of each tool that may be called."""
        if not tools or chat.tool_choice.mode == "none":
            return Compiled({}, 0)
        names, fields = chat.tool_choice.names, chat.callable_fields

        def compile_allowed() -> Compiled[dict[str, Constraint]]:
            every = ((tool["function"], fields[tool["function"]["name"]]) for tool in tools)
            allowed = None if names is None else set(names)
            own = [each for each in every if allowed is None or each[0]["name"] in allowed]
            constraints, size = tool_constraints(own, self._argument_style(), answer)
            return Compiled(dict(zip((f["name"] for f, _ in own), constraints, strict=True)), size)

        key = "tools", tools, names, fields, request.format
        return cache.get(key, compile_allowed, _HELD_BYTES)

    def _argument_style(self) -> JsonArguments | TaggedArguments:
        assert self._features.tool_format
        if not (tags := self._features.tool_format.tags):
            return JsonArguments()
        parts = self._markers.parts
        return TaggedArguments(
            parts(tags.before_key),
            parts(tags.before_text),
            parts(tags.before_json),
            parts(tags.after_value),
            tags.python_literals,
        )

    def _openers(self, fmt: OutputFormat | None, may_call: bool) -> tuple[Opener, ...]:
        """The openers that cannot be mistaken for the start of a structured answer."""
        openers = self._features.tool_format.openers if self._features.tool_format else ()
        if not (fmt and may_call):
            return openers
        distinct = tuple(
            opener
            for opener in openers
            if self._markers.first_token(opener.trigger) is not None
            or (fmt.kind == "json" and opener.trigger[:1] in ("<", ""))
        )
        if not distinct:
            raise invalid(fmt.field, "this model's calls could not be told from such a reply")
        return distinct

    def _delimiters(self, reply: AllowedReply) -> Delimiters:
        features, encode = self._features, self._markers.encode
        triggers: dict[bytes, bytes] = {}
        starts: dict[bytes, bytes] = {}
        heads = None
        for trigger, rest in reply.openers * bool(reply.calls):
            assert features.tool_format
            if not trigger and features.tool_format.is_bare_json:
                heads = heads or CallHeadMatcher(features.tool_format, reply.calls)
            elif not trigger:
                texts = (features.tool_format.head(rest, name) for name in reply.calls)
                starts |= {text.encode(): rest.encode() for text in texts}
            elif reply.is_free or self._markers.first_token(trigger) is not None:
                triggers[encode(trigger)] = encode(rest)
            else:  # inside a structured answer, this trigger is ordinary text
                for gap in ("", features.call_gap):
                    starts[encode(gap + trigger)] = encode(gap + trigger + rest)
        # Before a structured answer the grammar forces the template's newlines. More are content.
        newlines = len(features.answer_gap)
        return Delimiters(
            think_state=reply.think_state,
            think=encode(THINK) if features.reasons else b"",
            think_end=encode(THINK_END) if features.reasons else b"",
            think_pad=MAX_GAP * bool(features.think_pad),
            answer_gap=MAX_GAP if newlines and reply.is_free else newlines,
            call_gap=MAX_GAP * bool(features.call_gap),
            triggers=triggers,
            reasoning_triggers=tuple(map(encode, self._reasoning_triggers(reply))),
            starts=starts,
            heads=heads,
        )

    def _reasoning_triggers(self, reply: AllowedReply) -> list[str]:
        tool_format = self._features.tool_format
        if not (reply.calls and tool_format and tool_format.ends_reasoning):
            return []
        return [trigger for trigger, _ in reply.openers if is_one_token(self._markers, trigger)]

    def _reasoning_tokens(self, reply: AllowedReply) -> ReasoningTokens | None:
        token, think_state = self._markers.first_token, reply.think_state
        if think_state in (ThinkState.NONE, ThinkState.CLOSED) or (end := token(THINK_END)) is None:
            return None
        others = (each for each in map(token, self._reasoning_triggers(reply)) if each is not None)
        return ReasoningTokens(None if think_state.is_open else token(THINK), end, tuple(others))

    def _new_processor(
        self,
        request: Request,
        chat: Chat,
        reply: AllowedReply,
        delimiters: Delimiters,
        check_content: Check | None,
        checks: dict[str, Check],
        values: dict[str, TaggedValueParser],
        new_ids: Callable[[], Callable[[str, str], str]],
    ) -> OutputProcessor:
        markers, tool_format = self._markers, self._features.tool_format
        calls = ToolCallParser(tool_format, markers.encode, values) if tool_format else None
        # In a structured or continued reply, the first token's leading space is content.
        trim_space = self._tokenizer.pads_first_word and not (request.format or chat.continues)
        return OutputProcessor(
            piece=partial(markers.piece, shows_special=request.shows_special_tokens),
            content=content_detokenizer(request, trim_space=trim_space),
            parser=ReasoningParser(delimiters, calls),
            decode_markers=partial(markers.decode, shows_special=request.shows_special_tokens),
            make_id=new_ids(),
            custom_tools=chat.custom_tools,
            check_content=check_content,
            check_arguments=checks,
        )


def _content_check(request: Request, answer: Constraint | None, final: FinalChecks) -> Check | None:
    fmt = request.format
    if not (answer and fmt and fmt.is_strict):
        return None
    # The worker has matched the reply to the same rule. Only a stop can have cut it short.
    may_be_invalid = request.stop_tokens or (request.stop and not fmt.may_be_cut)
    if fmt.kind in ("regex", "grammar") and not may_be_invalid:
        return None
    return partial(final.run, answer.check)


def _marker_texts(tool_format: ToolFormat | None) -> list[str]:
    """Sample texts with every marker: two calls with both kinds of argument, and every opener."""
    if not tool_format:
        return []
    calls = tool_format.render([("name", {"text": "", "number": 0})] * 2)
    return [calls, *map("".join, tool_format.openers)]
