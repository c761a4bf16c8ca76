"""Writes the Lark grammar that constrains a whole reply: reasoning, then content or tool calls.

llguidance's lexer takes the longest match and never backtracks. So free text and a plain-text
marker that follows it must be one lexeme. A special token is not text, and ends any lexeme.
"""

import json
import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from llguidance import regex_to_lark

from router.chat.prompts.template_probe import THINK, THINK_END, TemplateFeatures
from router.chat.replies.bare_json_calls import CLOSING_BRACE, LEADING_SPACE, head_lexemes
from router.chat.replies.markers import MarkerCodec
from router.chat.replies.reasoning_parser import ThinkState
from router.chat.schemas.compiler import Constraint
from router.chat.tool_formats import Opener, ToolFormat
from router.request import ToolChoice

TEXT_RULE = "TEXT: /(?s:.*)/"
_NEWLINE = '"\\n"?'


@dataclass(frozen=True)
class AllowedReply:
    """What one request allows its reply to contain."""

    think_state: ThinkState
    choice: ToolChoice
    calls: dict[str, Constraint]  # the arguments of each callable tool, by name
    openers: tuple[Opener, ...]  # empty if the request has no tools
    answer: Constraint | None

    @property
    def is_free(self) -> bool:
        """Whether the content may be any text."""
        return not self.answer and not (self.calls and self.choice.mode == "required")

    @property
    def definitions(self) -> list[str]:
        """The lines of Lark that the constraints refer to, each once."""
        constraints = [*self.calls.values(), *filter(None, [self.answer])]
        return list(dict.fromkeys(line for c in constraints for line in c.definitions.split("\n")))


class GrammarWriter:
    def __init__(self, markers: MarkerCodec, features: TemplateFeatures) -> None:
        self._markers, self._features = markers, features

    def write(self, reply: AllowedReply) -> str:
        rules = [TEXT_RULE]
        bodies = self._free_bodies(reply, rules) if reply.is_free else self._fixed_bodies(reply)
        if reply.calls:
            assert self._features.tool_format
            rules += self._call_rules(self._features.tool_format, reply)
        start = self._start(reply, rules)
        rules += reply.definitions
        return "\n".join([f"start: {start}", f"body: {' | '.join(bodies)}", *rules])

    def _start(self, reply: AllowedReply, rules: list[str]) -> str:
        gap = "" if reply.is_free else lark(self._features.answer_gap, empty="")
        if reply.think_state in (ThinkState.NONE, ThinkState.CLOSED):
            return f"{gap} body" if reply.think_state is ThinkState.CLOSED else "body"
        begin, end = self._marker(THINK), self._marker(THINK_END)
        is_open = reply.think_state.is_open
        if self._markers.first_token(THINK_END) is None:
            opening = "" if is_open else f"{_NEWLINE} {lark(THINK)}"
            rules.append(f"reasoning[lazy]: {opening} TEXT {end}")
            return f"reasoning {gap} body" + " | body" * (not is_open)
        ends = [f"{end} {gap} body"]
        taken = [THINK, THINK_END]
        if reply.calls and self._features.tool_format and self._features.tool_format.ends_reasoning:
            openers = list(filter(self._is_token, reply.openers))
            ends += [f"{self._marker(*opener)} calls" for opener in openers]
            taken += [opener.trigger for opener in openers]
        # Models name their tags as they plan a call. Barring that token would end the thought.
        tags = sorted(self._markers.visible_tags - set(map(self._markers.first_token, taken)))
        quoted = f"(<[{','.join(map(str, tags))}]> TEXT)*" * bool(tags)
        reasoning = f"TEXT {quoted} ({' | '.join(ends)})"
        if is_open:
            return f"{begin}? {reasoning}" if reply.think_state is ThinkState.OPEN else reasoning
        return f"{_NEWLINE} {begin} {reasoning} | body"

    def _fixed_bodies(self, reply: AllowedReply) -> list[str]:
        """The alternatives for constrained content: a structured answer, or tool calls alone."""
        gaps = {"", self._features.call_gap}
        bodies = [
            f"{self._marker(gap, *opener)} calls"
            for opener in reply.openers * bool(reply.calls)
            for gap in sorted(gaps)
            if opener.trigger
        ]
        bodies += [
            f"{head} arguments_{n} more"
            for trigger, rest in reply.openers
            if not trigger
            for n, head in enumerate(self._heads(rest, reply))
        ]
        is_required = reply.calls and reply.choice.mode == "required"
        return bodies if is_required or not reply.answer else [reply.answer.rule, *bodies]

    def _free_bodies(self, reply: AllowedReply, rules: list[str]) -> list[str]:
        """The alternatives for free content, which has no trigger in it and may precede calls."""
        bodies, texts, starts = ["PROSE"], ["CONTENT"], []
        if reply.think_state is ThinkState.POSSIBLE and self._markers.first_token(THINK) is None:
            starts.append(f"{_NEWLINE} {lark(THINK)}")
        for index, (trigger, rest) in enumerate(reply.openers):
            first, *others = self._markers.parts(trigger) or ("",)
            if not trigger:
                for n, head in enumerate(self._heads(rest, reply)):
                    rules.append(f"HEAD_{index}_{n}: {self._before_head()} {head}")
                    starts.append(f"HEAD_{index}_{n}")
                    bodies.append(f"HEAD_{index}_{n} arguments_{n} more")
            elif isinstance(first, int):
                bodies += [f"PROSE {self._marker(trigger, rest)} calls"] * bool(reply.calls)
            else:  # the content and the trigger's leading text form one lexeme
                texts += [f"~(TEXT {lark(first)} TEXT)"] * (not others)
                rules.append(f"PREFACE_{index}: (PROSE {lark(first)}) & CONTENT")
                tail = lark(*others, *self._markers.parts(rest), empty="")
                bodies += [f"PREFACE_{index} {tail} calls"] * bool(reply.calls)
        rules.append("CONTENT: TEXT" + f" & ~(({' | '.join(starts)}) TEXT)" * bool(starts))
        rules.append(f"PROSE: {' & '.join(texts)}")
        return bodies

    def _heads(self, lead: str, reply: AllowedReply) -> list[str]:
        tool_format = self._features.tool_format
        assert tool_format
        written = head_lexemes if tool_format.is_bare_json else lark
        return [written(tool_format.head(lead, name)) for name in reply.calls]

    def _before_head(self) -> str:
        assert self._features.tool_format
        return f"/{LEADING_SPACE}/" if self._features.tool_format.is_bare_json else ""

    def _call_rules(self, tool_format: ToolFormat, reply: AllowedReply) -> list[str]:
        names = (self._name(tool_format, name) for name in reply.calls)
        # DeepSeek-V4 leaves an empty line where a call has no arguments.
        blank = _NEWLINE * bool(tool_format.tags)
        end = (
            CLOSING_BRACE if tool_format.is_bare_json else self._marker(tool_format.after_arguments)
        )
        again = ""
        if reply.choice.parallel and tool_format.separator:
            bare = tool_format.separator.lstrip("\n")
            on_new_line = self._marker("\n", bare)
            again = f"(({self._marker(bare)} | {on_new_line}) call)*"
        return [
            "calls: call more",
            # Allow a final newline, or a model that wrote one would be forced to call again.
            f"more: {again} {self._marker(tool_format.closer)} {_NEWLINE}",
            "call: " + "\n  | ".join(f"{name} arguments_{n}" for n, name in enumerate(names)),
            *(f"arguments_{n}: {blank} {c.rule} {end}" for n, c in enumerate(reply.calls.values())),
        ]

    def _name(self, tool_format: ToolFormat, name: str) -> str:
        after = self._markers.parts(tool_format.after_name)
        if not tool_format.has_ids:
            return lark(tool_format.render_name(name), *after)
        # Any call number is allowed, so that one grammar serves every turn.
        escaped = re.sub(r"\W", lambda found: f"\\x{{{ord(found[0]):x}}}", name)
        pattern = regex_to_lark(f"functions\\.{escaped}:[0-9]{{1,6}}")
        return f"/{pattern}/ {lark(*after)}"

    def _marker(self, *texts: str) -> str:
        return lark(*self._markers.parts("".join(texts)), empty="")

    def _is_token(self, opener: Opener) -> bool:
        return is_one_token(self._markers, opener.trigger)


def is_one_token(markers: MarkerCodec, text: str) -> bool:
    return markers.parts(text) == (markers.first_token(text),)


def lark(*parts: str | int, empty: str = '""') -> str:
    """Writes texts and token ids as Lark. Adjacent texts become one lexeme."""
    lexemes = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        items: list[Any] = list(run)
        if not is_text:
            lexemes += [f"<[{token}]>" for token in items]
        elif text := "".join(items):
            lexemes.append(json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f"))
    return " ".join(lexemes) or empty
