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
from router.chat.prompts.template_probe import TemplateFeatures
from router.chat.replies.events import ReplyParser
from router.chat.replies.harmony import HarmonySyntax
from router.chat.replies.output_processor import Check, OutputProcessor, random_id
from router.chat.replies.reasoning_parser import ThinkState
from router.chat.replies.syntax import ReasoningTokens, ReplySyntax
from router.chat.replies.think_syntax import ThinkSyntax
from router.chat.schemas.budget import FinalChecks
from router.chat.schemas.compiler import Constraint, JsonArguments
from router.chat.schemas.emit.tagged_rules import TaggedArguments
from router.chat.schemas.isolation import Compiled, format_constraint, tool_constraints
from router.chat.tool_formats import HARMONY
from router.errors import invalid
from router.request import Chat, Request

_CACHE_BYTES, _CACHE_PATIENCE = 64 << 20, 1024
_HELD_BYTES = attrgetter("held_bytes")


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
        self._syntax: ReplySyntax = (
            HarmonySyntax(tokenizer)
            if features.tool_format is HARMONY
            else ThinkSyntax(tokenizer, features)
        )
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
        tools = chat.callable_tools
        calls, tool_bytes = self._tool_constraints(request, chat, tools, answer, cache)
        plan = self._syntax.plan(request, chat, think_state, calls, answer)
        strict = [tool["function"]["name"] for tool in tools if tool["function"].get("strict")]
        if plan.checks_every_call:
            strict = list(calls)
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
        shared = request, chat, plan.new_parser, check_content, checks, new_ids
        return ReplySpec(
            grammar=plan.grammar,
            new_processor=partial(self._new_processor, *shared),
            fallbacks=sum(bool(each.unenforced) for each in calls.values()),
            suppressed=plan.suppressed,
            unenforced=tuple(unenforced),
            reasoning=plan.reasoning,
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
        parts = self._syntax.markers.parts
        return TaggedArguments(
            parts(tags.before_key),
            parts(tags.before_text),
            parts(tags.before_json),
            parts(tags.after_value),
            tags.python_literals,
        )

    def _new_processor(
        self,
        request: Request,
        chat: Chat,
        new_parser: Callable[[], ReplyParser],
        check_content: Check | None,
        checks: dict[str, Check],
        new_ids: Callable[[], Callable[[str, str], str]],
    ) -> OutputProcessor:
        markers = self._syntax.markers
        # In a structured or continued reply, the first token's leading space is content.
        trim_space = self._tokenizer.pads_first_word and not (request.format or chat.continues)
        return OutputProcessor(
            piece=partial(markers.piece, shows_special=request.shows_special_tokens),
            content=content_detokenizer(request, trim_space=trim_space),
            parser=new_parser(),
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
