"""Writes the one grammar that holds a whole reply: its reasoning, then content or calls.

llguidance's lexer takes the longest match and never backs up. So wherever free text is followed by
a marker that is text too, both are one lexeme. A control token is no text, and ends any lexeme.
"""

import json
import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from llguidance import regex_to_lark

from router.chat.probe import THINK, THINK_END, Traits
from router.chat.replies.bare_calls import CLOSING_BRACE, LEADING_SPACE, head_lexemes
from router.chat.replies.markers import Markers
from router.chat.replies.parser import Thought
from router.chat.schemas.constraints import Constraint
from router.chat.tool_formats import Opener, ToolFormat
from router.request import ToolChoice

_TEXT = "TEXT: /(?s:.*)/"
_NEWLINE = '"\\n"?'


@dataclass(frozen=True)
class Wanted:
    """What one request lets its reply be."""

    thought: Thought
    choice: ToolChoice
    calls: dict[str, Constraint]  # of the tools that may be called, by name
    openers: tuple[Opener, ...]  # that calls may begin with, if there are tools
    answer: Constraint | None

    @property
    def is_free(self) -> bool:
        """Whether the content may be any text."""
        return not self.answer and not (self.calls and self.choice.mode == "required")


class GrammarWriter:
    def __init__(self, markers: Markers, traits: Traits) -> None:
        self._markers, self._traits = markers, traits

    def write(self, wanted: Wanted) -> str:
        rules = [_TEXT]
        bodies = self._free_bodies(wanted, rules) if wanted.is_free else self._bodies(wanted)
        if wanted.calls:
            assert self._traits.tool_format
            rules += self._call_rules(self._traits.tool_format, wanted)
        start = self._start(wanted, rules)
        constraints = [*wanted.calls.values(), *filter(None, [wanted.answer])]
        rules += dict.fromkeys(line for c in constraints for line in c.definitions.split("\n"))
        return "\n".join([f"start: {start}", f"body: {' | '.join(bodies)}", *rules])

    def _start(self, wanted: Wanted, rules: list[str]) -> str:
        gap = "" if wanted.is_free else _lark(self._traits.answer_gap, empty="")
        if wanted.thought in (Thought.NONE, Thought.CLOSED):
            return f"{gap} body" if wanted.thought is Thought.CLOSED else "body"
        begin, end = self._marker(THINK), self._marker(THINK_END)
        is_open = wanted.thought.is_open
        if self._markers.first_token(THINK_END) is None:
            opening = "" if is_open else f"{_NEWLINE} {_lark(THINK)}"
            rules.append(f"reasoning[lazy]: {opening} TEXT {end}")
            return f"reasoning {gap} body" + " | body" * (not is_open)
        ends = [f"{end} {gap} body"]
        if wanted.calls and self._traits.tool_format and self._traits.tool_format.ends_reasoning:
            ends += [f"{self._marker(*o)} calls" for o in wanted.openers if self._is_token(o)]
        reasoning = f"TEXT ({' | '.join(ends)})"
        if is_open:
            return f"{begin}? {reasoning}" if wanted.thought is Thought.OPEN else reasoning
        return f"{_NEWLINE} {begin} {reasoning} | body"

    def _bodies(self, wanted: Wanted) -> list[str]:
        """A formatted answer, or calls with no content before them."""
        gaps = {"", self._traits.call_gap}
        bodies = [
            f"{self._marker(gap, *opener)} calls"
            for opener in wanted.openers * bool(wanted.calls)
            for gap in sorted(gaps)
            if opener.trigger
        ]
        bodies += [
            f"{head} arguments_{n} more"
            for trigger, rest in wanted.openers
            if not trigger
            for n, head in enumerate(self._heads(rest, wanted))
        ]
        is_required = wanted.calls and wanted.choice.mode == "required"
        return bodies if is_required or not wanted.answer else [wanted.answer.rule, *bodies]

    def _free_bodies(self, wanted: Wanted, rules: list[str]) -> list[str]:
        """Any content, and perhaps calls after it. Content cannot hold what would open a call."""
        bodies, texts, starts = ["PROSE"], ["CONTENT"], []
        if wanted.thought is Thought.POSSIBLE and self._markers.first_token(THINK) is None:
            starts.append(f"{_NEWLINE} {_lark(THINK)}")
        for index, (trigger, rest) in enumerate(wanted.openers):
            first, *others = self._markers.parts(trigger) or ("",)
            if not trigger:
                for n, head in enumerate(self._heads(rest, wanted)):
                    rules.append(f"HEAD_{index}_{n}: {self._before_head()} {head}")
                    starts.append(f"HEAD_{index}_{n}")
                    bodies.append(f"HEAD_{index}_{n} arguments_{n} more")
            elif isinstance(first, int):
                bodies += [f"PROSE {self._marker(trigger, rest)} calls"] * bool(wanted.calls)
            else:  # a lexeme of the content and the text that the trigger begins with
                texts += [f"~(TEXT {_lark(first)} TEXT)"] * (not others)
                rules.append(f"PREFACE_{index}: (PROSE {_lark(first)}) & CONTENT")
                tail = _lark(*others, *self._markers.parts(rest), empty="")
                bodies += [f"PREFACE_{index} {tail} calls"] * bool(wanted.calls)
        rules.append("CONTENT: TEXT" + f" & ~(({' | '.join(starts)}) TEXT)" * bool(starts))
        rules.append(f"PROSE: {' & '.join(texts)}")
        return bodies

    def _heads(self, lead: str, wanted: Wanted) -> list[str]:
        tool_format = self._traits.tool_format
        assert tool_format
        written = head_lexemes if tool_format.is_bare_json else _lark
        return [written(tool_format.head(lead, name)) for name in wanted.calls]

    def _before_head(self) -> str:
        assert self._traits.tool_format
        return f"/{LEADING_SPACE}/" if self._traits.tool_format.is_bare_json else ""

    def _call_rules(self, tool_format: ToolFormat, wanted: Wanted) -> list[str]:
        names = (self._name(tool_format, name) for name in wanted.calls)
        # DeepSeek-V4 leaves an empty line where a call has no arguments.
        blank = _NEWLINE * bool(tool_format.tags)
        end = (
            CLOSING_BRACE if tool_format.is_bare_json else self._marker(tool_format.after_arguments)
        )
        again = ""
        if wanted.choice.parallel and tool_format.separator:
            bare = tool_format.separator.lstrip("\n")
            on_new_line = self._marker("\n", bare)
            again = f"(({self._marker(bare)} | {on_new_line}) call)*"
        return [
            "calls: call more",
            # Without the last newline, a model that wrote one would have to make another call.
            f"more: {again} {self._marker(tool_format.closer)} {_NEWLINE}",
            "call: " + "\n  | ".join(f"{name} arguments_{n}" for n, name in enumerate(names)),
            *(
                f"arguments_{n}: {blank} {c.rule} {end}"
                for n, c in enumerate(wanted.calls.values())
            ),
        ]

    def _name(self, tool_format: ToolFormat, name: str) -> str:
        after = self._markers.parts(tool_format.after_name)
        if not tool_format.has_ids:
            return _lark(tool_format.spell_name(name), *after)
        # The model numbers its calls, so that one grammar serves every turn.
        escaped = re.sub(r"\W", lambda found: f"\\x{{{ord(found[0]):x}}}", name)
        pattern = regex_to_lark(f"functions\\.{escaped}:[0-9]{{1,6}}")
        return f"/{pattern}/ {_lark(*after)}"

    def _marker(self, *texts: str) -> str:
        return _lark(*self._markers.parts("".join(texts)), empty="")

    def _is_token(self, opener: Opener) -> bool:
        return is_one_token(self._markers, opener.trigger)


def is_one_token(markers: Markers, text: str) -> bool:
    return markers.parts(text) == (markers.first_token(text),)


def _lark(*parts: str | int, empty: str = '""') -> str:
    """Neighbouring texts become one lexeme."""
    lexemes = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        items: list[Any] = list(run)
        if not is_text:
            lexemes += [f"<[{token}]>" for token in items]
        elif text := "".join(items):
            lexemes.append(json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f"))
    return " ".join(lexemes) or empty
