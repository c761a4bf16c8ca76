"""Replies that reason between `<think>` tags, and call tools in a format of `tool_formats.py`."""

from functools import partial

from baton.vocabulary.base import Vocabulary
from router.chat.prompts.template_probe import THINK, THINK_END, TemplateFeatures
from router.chat.replies.bare_json_calls import CallHeadMatcher
from router.chat.replies.grammar import AllowedReply, GrammarWriter, is_one_token
from router.chat.replies.markers import MarkerCodec
from router.chat.replies.reasoning_parser import MAX_GAP, Delimiters, ReasoningParser, ThinkState
from router.chat.replies.syntax import ReasoningTokens, ReplyPlan
from router.chat.replies.tool_parser import ToolCallParser
from router.chat.schemas.compiler import Constraint
from router.chat.schemas.tagged_values import TaggedValueParser
from router.chat.tool_formats import Opener, ToolFormat
from router.errors import invalid
from router.request import Chat, OutputFormat, Request


class ThinkSyntax:
    def __init__(self, tokenizer: Vocabulary, features: TemplateFeatures) -> None:
        self._features = features
        texts = [THINK, THINK_END] if features.reasons else []
        self.markers = MarkerCodec(tokenizer, texts + _marker_texts(features.tool_format))
        self._writer = GrammarWriter(self.markers, features)

    def plan(
        self,
        request: Request,
        chat: Chat,
        think_state: ThinkState,
        calls: dict[str, Constraint],
        answer: Constraint | None,
    ) -> ReplyPlan:
        suppressed = []
        if think_state is ThinkState.POSSIBLE and chat.is_instant:  # the template has no off switch
            think_state, suppressed = ThinkState.NONE, [self.markers.first_token(THINK)]
        tools, openers = chat.callable_tools, self._openers(request.format, bool(calls))
        # SmolLM3's template declares `xml_tools`. Their calls are for the client to parse.
        if not (tools or chat.variables.get("xml_tools")):
            suppressed += [self.markers.first_token(opener.trigger) for opener in openers]
        reply = AllowedReply(think_state, chat.tool_choice, calls, openers if tools else (), answer)
        delimiters = self._delimiters(reply)
        values = {name: c.value_parser for name, c in calls.items() if c.value_parser}
        return ReplyPlan(
            grammar=self._writer.write(reply) if tools or answer else None,
            new_parser=partial(self._new_parser, delimiters, values),
            reasoning=self._reasoning_tokens(reply),
            suppressed=tuple(token for token in suppressed if token is not None),
            checks_every_call=bool(answer and delimiters.heads),
        )

    def _new_parser(
        self, delimiters: Delimiters, values: dict[str, TaggedValueParser]
    ) -> ReasoningParser:
        tool_format = self._features.tool_format
        calls = ToolCallParser(tool_format, self.markers.encode, values) if tool_format else None
        return ReasoningParser(delimiters, calls)

    def _openers(self, fmt: OutputFormat | None, may_call: bool) -> tuple[Opener, ...]:
        """The openers that cannot be mistaken for the start of a structured answer."""
        openers = self._features.tool_format.openers if self._features.tool_format else ()
        if not (fmt and may_call):
            return openers
        distinct = tuple(
            opener
            for opener in openers
            if self.markers.first_token(opener.trigger) is not None
            or (fmt.kind == "json" and opener.trigger[:1] in ("<", ""))
        )
        if not distinct:
            raise invalid(fmt.field, "this model's calls could not be told from such a reply")
        return distinct

    def _delimiters(self, reply: AllowedReply) -> Delimiters:
        features, encode = self._features, self.markers.encode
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
            elif reply.is_free or self.markers.first_token(trigger) is not None:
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
        return [trigger for trigger, _ in reply.openers if is_one_token(self.markers, trigger)]

    def _reasoning_tokens(self, reply: AllowedReply) -> ReasoningTokens | None:
        token, think_state = self.markers.first_token, reply.think_state
        if think_state in (ThinkState.NONE, ThinkState.CLOSED) or (end := token(THINK_END)) is None:
            return None
        others = (each for each in map(token, self._reasoning_triggers(reply)) if each is not None)
        return ReasoningTokens(None if think_state.is_open else token(THINK), end, tuple(others))


def _marker_texts(tool_format: ToolFormat | None) -> list[str]:
    """Sample texts with every marker: two calls with both kinds of argument, and every opener."""
    if not tool_format:
        return []
    calls = tool_format.render([("name", {"text": "", "number": 0})] * 2)
    return [calls, *map("".join, tool_format.openers)]
