"""The table of tool-call formats: the markers with which each model family writes its calls.

The grammar writer, the tool-call parser and the template probe are all driven by this table.
Markers are given as text, and the model's tokenizer decides which of them are special tokens.
"""
# ruff: noqa: RUF001, since DeepSeek's markers have full-width bars

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from baton.tool_format_names import ToolFormatName


class Opener(NamedTuple):
    """`trigger` commits the model to a call, and `rest` is the text from there to the tool's name.

    A call with no trigger can only begin the reply, and is recognised by a declared tool's name.
    """

    trigger: str
    rest: str


@dataclass(frozen=True)
class ArgumentTags:
    """The tags of XML-style arguments. String values are unquoted, and other values are JSON."""

    before_key: str
    before_text: str
    before_json: str
    after_value: str
    python_literals: bool = False  # the template prints True, False and None

    def render(self, key: str, value: Any) -> str:
        if isinstance(value, str):
            return f"{self.before_key}{key}{self.before_text}{value}{self.after_value}"
        return f"{self.before_key}{key}{self.before_json}{_dumps(value)}{self.after_value}"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A reply's calls are: opener CALL (separator CALL)* closer.

    A CALL is: NAME after_name ARGUMENTS after_arguments.
    """

    name: ToolFormatName
    openers: tuple[Opener, ...]  # the first is the usual one
    after_name: str
    after_arguments: str
    separator: str | None  # None if a reply has at most one call
    closer: str = ""
    tags: ArgumentTags | None = None
    has_ids: bool = False  # NAME is written as `functions.NAME:0`
    ends_reasoning: bool = False  # a call may come with no `</think>` before it
    # Text in a template's instructions that identifies this format, if it prints no past calls.
    hints: tuple[str, ...] = ()

    @property
    def quotes_name(self) -> bool:
        return self.tags is None and self.after_name.startswith('"')

    @property
    def is_bare_json(self) -> bool:
        return self.quotes_name and not self.openers[0].trigger

    @property
    def inline_ends(self) -> list[str]:
        """The texts that would end a value if the model left out the newline before its tag."""
        if not (self.tags and self.tags.after_value.startswith("\n")):
            return []
        following = self.tags.before_key, self.after_arguments.partition("\n")[0]
        return [self.tags.after_value.lstrip("\n") + text for text in following]

    def render_name(self, name: str) -> str:
        return _dumps(name)[1:-1] if self.quotes_name else name

    def head(self, lead: str, name: str) -> str:
        """The text before a call's arguments, which identifies a call that has no trigger."""
        return lead + self.render_name(name) + self.after_name

    def render(self, calls: Sequence[tuple[str, dict[str, Any] | str]]) -> str:
        """Writes calls as the model would. Each is (name, arguments), or (id, arguments)."""
        rendered = [
            self.render_name(name) + self.after_name + self._arguments(given) + self.after_arguments
            for name, given in calls
        ]
        return "".join(self.openers[0]) + (self.separator or "").join(rendered) + self.closer

    def _arguments(self, given: dict[str, Any] | str) -> str:
        if isinstance(given, str):
            return given
        if self.tags:
            return "".join(self.tags.render(key, value) for key, value in given.items())
        return _dumps(given)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


KIMI = ToolFormat(
    name="kimi",
    openers=(Opener("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),),
    after_name="<|tool_call_argument_begin|>",
    after_arguments="<|tool_call_end|>",
    separator="<|tool_call_begin|>",
    closer="<|tool_calls_section_end|>",
    has_ids=True,
    ends_reasoning=True,
)


def _hermes(newline: str) -> ToolFormat:
    return ToolFormat(
        name="hermes",
        openers=(Opener("<tool_call>", newline + '{"name": "'),),
        after_name='", "arguments": ',
        after_arguments=f"}}{newline}</tool_call>",
        separator=f'\n<tool_call>{newline}{{"name": "',
        hints=(f'<tool_call>{newline}{{"name": ', '"arguments": '),
    )


GENERIC = replace(_hermes("\n"), name="generic")

# The template asks for `<|tool_call|>`, but Granite 3.1 writes one of the other two triggers.
_GRANITE = ToolFormat(
    name="granite",
    openers=tuple(
        Opener(trigger, '[{"name": "')
        for trigger in ("<tool_call>", "<function_call>", "<|tool_call|>")
    ),
    after_name='", "arguments": ',
    after_arguments="}",
    separator=', {"name": "',
    closer="]",
    hints=("<|tool_call|>", "JSON list"),
)

_LLAMA3 = ToolFormat(
    name="llama3",
    openers=(
        Opener("", '{"name": "'),
        Opener("", '{"type": "function", "name": "'),
        Opener("<|python_tag|>", '{"name": "'),
    ),
    after_name='", "parameters": ',
    after_arguments="}",
    separator=None,
)

# Qwen3-Coder often leaves out the first `<tool_call>`.
_QWEN_XML = ToolFormat(
    name="qwen_xml",
    openers=(
        Opener("<tool_call>", "\n<function="),
        Opener("\n<function=", ""),
        Opener("", "<function="),
    ),
    after_name=">\n",
    after_arguments="</function>\n</tool_call>",
    separator="\n<tool_call>\n<function=",
    tags=ArgumentTags("<parameter=", ">\n", ">\n", "\n</parameter>\n", python_literals=True),
    ends_reasoning=True,
)


def _glm(newline: str) -> ToolFormat:
    before_value = f"</arg_key>{newline}<arg_value>"
    return ToolFormat(
        name="glm",
        openers=(Opener("<tool_call>", ""),),
        after_name=newline,
        after_arguments="</tool_call>",
        separator=f"{newline}<tool_call>",
        tags=ArgumentTags("<arg_key>", before_value, before_value, f"</arg_value>{newline}"),
    )


_DEEPSEEK_V31 = ToolFormat(
    name="deepseek_v31",
    openers=(Opener("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),),
    after_name="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    separator="<｜tool▁call▁begin｜>",
    closer="<｜tool▁calls▁end｜>",
)

_DEEPSEEK_V3 = ToolFormat(
    name="deepseek_v3",
    openers=(Opener("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"),),
    after_name="\n```json\n",
    after_arguments="\n```<｜tool▁call▁end｜>",
    separator="\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    closer="<｜tool▁calls▁end｜>",
)


def _dsml(block: str, space: str = "") -> ToolFormat:
    mark = f"｜DSML｜{space}"
    invoke = f'\n<{mark}invoke name="'
    return ToolFormat(
        name="dsml",
        openers=(Opener(f"<{mark}{block}>", invoke),),
        after_name='">\n',
        after_arguments=f"</{mark}invoke>",
        separator=invoke,
        closer=f"\n</{mark}{block}>",
        tags=ArgumentTags(
            f'<{mark}parameter name="',
            '" string="true">',
            '" string="false">',
            f"</{mark}parameter>\n",
        ),
    )


# Harmony has a grammar and a parser of its own, in `replies/harmony.py`, so it is not in the table.
# This is the form in which the model usually writes a call.
HARMONY = ToolFormat(
    name="harmony",
    openers=(Opener("<|channel|>commentary to=functions.", ""),),
    after_name=" <|constrain|>json<|message|>",
    after_arguments="<|call|>",
    separator=None,
)

# A family has one entry for each variant of its format. Its first entry is the default when the
# cluster file names the family and the chat template does not show the variant.
TOOL_FORMATS = (
    KIMI,
    _hermes("\n"),
    _hermes(""),
    _GRANITE,
    _LLAMA3,
    _QWEN_XML,
    _glm(""),  # from GLM-4.7 on
    _glm("\n"),
    _DEEPSEEK_V31,
    _DEEPSEEK_V3,
    _dsml("tool_calls"),  # DeepSeek-V4
    _dsml("function_calls"),  # V3.2
    _dsml("calls", " "),  # V4.1
)
