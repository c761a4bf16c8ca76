"""Learns what a chat template does, by rendering small conversations with it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Protocol

from baton.specs import ToolFormatName
from router.chat.tool_formats import GENERIC, TOOL_FORMATS, ToolFormat
from router.request import past_call

Json = dict[str, Any]

THINK, THINK_END = "<think>", "</think>"

_ID, _NAME, _ARGUMENTS = "functions.probe_tool:0", "probe_tool", {"count": 2, "text": "a b"}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A number"},
        "text": {"type": "string", "description": "A text"},
    },
    "required": ["count", "text"],
}
_FUNCTION = {"name": _NAME, "description": "A tool", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_SYSTEM = {"role": "system", "content": "PROBE_SYSTEM"}
_LATER = {"role": "system", "content": "PROBE_LATER"}
_USER = {"role": "user", "content": "PROBE_USER"}
_ANSWER = {"role": "assistant", "content": "PROBE_ANSWER"}
_REASONED = _ANSWER | {"reasoning_content": "PROBE_REASONING"}
_RESULT = {"role": "tool", "content": "PROBE_RESULT", "tool_call_id": _ID, "name": _NAME}


class Render(Protocol):
    def __call__(self, messages: list[Json], **variables: Any) -> str:
        """Empty if the template refuses."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a chat format does by itself. `history.py` makes up for what it lacks."""

    tool_format: ToolFormat | None  # None if it has tools in a format that Baton does not know
    declares_tools: bool = True
    needs_whole_tools: bool = False  # it fails on one with no description or parameters
    prints_calls: bool = True
    prints_parallel_calls: bool = True
    prints_results: bool = True
    takes_arguments_as_text: bool = True
    needs_null_content: bool = False  # beside calls
    takes_first_system: bool = True
    takes_later_system: bool = True
    hoists_system: bool = False  # it moves a later one to the top
    reasons: bool = True
    can_keep_reasoning: bool = True
    # The newlines that it puts inside `<think>` tags, after `</think>`, and before calls.
    reasoning_pad: str = ""
    answer_gap: str = ""
    call_gap: str = ""


def thinking_switches(is_on: bool) -> Json:
    """Every name by which templates know the switch."""
    return {"thinking": is_on, "enable_thinking": is_on}


def keeping_switches(keeps: bool) -> Json:
    """The same, for keeping the reasoning of earlier turns."""
    dropping = ("clear_thinking", "drop_thinking", "truncate_history_thinking")
    return {"preserve_thinking": keeps} | dict.fromkeys(dropping, not keeps)


def probe(render: Render, source: str, wanted: ToolFormatName | None) -> Traits:
    """`wanted` is the cluster file's `tool_format`, if it gives one."""
    traits = _tool_traits(render, source, wanted)
    if not render([_USER]):  # a template that is only for tools
        render = partial(render, tools=_TOOLS)
    on = thinking_switches(True)
    answered = render([_USER, _REASONED], add_generation_prompt=False, **on)
    instant = render([_USER, _ANSWER], add_generation_prompt=False, **thinking_switches(False))
    gap = re.search(rf"{THINK_END}(\n*)PROBE_ANSWER", answered + instant)
    pad = re.search(rf"{THINK}(\n*)PROBE_REASONING", answered)
    # Models whose templates never show reasoning follow DeepSeek-R1's spacing.
    answer_gap = gap[1] if gap else "\n\n"
    kept = render([_USER, _REASONED, _USER], **on, **keeping_switches(True))
    takes_first = "PROBE_SYSTEM" in render([_SYSTEM, _USER])
    later = render([*[_SYSTEM] * takes_first, _USER, _ANSWER, _LATER, _USER])
    return replace(
        traits,
        takes_first_system=takes_first,
        # DeepSeek-R1's template keeps only the last one.
        takes_later_system="PROBE_LATER" in later and ("PROBE_SYSTEM" in later) == takes_first,
        hoists_system=later.find("PROBE_LATER") < later.find("PROBE_ANSWER"),
        reasons=THINK in source or THINK_END in source,
        can_keep_reasoning="PROBE_REASONING" in kept,
        reasoning_pad=pad[1] if pad else answer_gap[:1],
        answer_gap=answer_gap,
    )


def _tool_traits(render: Render, source: str, wanted: ToolFormatName | None) -> Traits:
    prompt = render([_USER], tools=_TOOLS)
    declares = _NAME in prompt
    candidates = [each for each in TOOL_FORMATS if wanted in (None, each.name)]
    histories = list(_histories(render))
    if wanted == "generic" or not (wanted or declares or "tool_calls" in source):
        return _unaided(GENERIC, declares_tools=False, prints_results=False)

    bare_tool = [{"type": "function", "function": {"name": _NAME}}]
    needs_whole_tools = declares and not render([_USER], tools=bare_tool)
    for candidate in candidates:
        # Kimi's own API leaves arguments as they were written. Others parse them, as vLLM does.
        for text, form in sorted(histories, key=lambda h: h[1].is_text != candidate.has_ids):
            if _shows_call(text, candidate, prompt):
                traits = _call_traits(render, candidate, form)
                return replace(traits, declares_tools=declares, needs_whole_tools=needs_whole_tools)

    prints_calls = any("a b" in text for text, _ in histories)
    hinted = (each for each in candidates if each.hints and all(h in prompt for h in each.hints))
    chosen = next(hinted, candidates[0] if wanted else None) if wanted or not prints_calls else None
    if chosen is None:
        return Traits(tool_format=None, takes_arguments_as_text=False)
    results = render([_USER, _ANSWER, _RESULT], tools=_TOOLS)
    prints_results = (declares or prints_calls) and "PROBE_RESULT" in results
    traits = _unaided(chosen, declares_tools=declares, prints_results=prints_results)
    return replace(traits, needs_whole_tools=needs_whole_tools)


def _unaided(tool_format: ToolFormat, *, declares_tools: bool, prints_results: bool) -> Traits:
    """For a template that does not print past calls in this format."""
    return Traits(
        tool_format=tool_format,
        declares_tools=declares_tools,
        prints_calls=False,
        prints_parallel_calls=tool_format.separator is not None,
        prints_results=prints_results,
        takes_arguments_as_text=False,
        call_gap="\n" * (tool_format.separator or "").startswith("\n"),
    )


@dataclass(frozen=True)
class _CallForm:
    """One of the ways in which templates expect a past call."""

    is_text: bool
    content: str | None

    def message(self, count: int = 1) -> Json:
        arguments: Any = json.dumps(_ARGUMENTS) if self.is_text else _ARGUMENTS
        calls = [past_call(_ID, _NAME, arguments)] * count
        return {"role": "assistant", "content": self.content, "tool_calls": calls}


def _histories(render: Render) -> Iterator[tuple[str, _CallForm]]:
    for content, is_text in product(("", None), (False, True)):
        form = _CallForm(is_text, content)
        yield render([_USER, form.message(), _RESULT], tools=_TOOLS), form


def _shows_call(history: str, candidate: ToolFormat, prompt: str) -> bool:
    call = candidate.spell([(_ID if candidate.has_ids else _NAME, _ARGUMENTS)])
    if not candidate.openers[0].trigger:  # other formats have the same JSON inside markers
        return history.startswith(prompt + call)
    # DeepSeek's first templates close only a list of several calls.
    return call.removesuffix(candidate.closer) in history


def _call_traits(render: Render, tool_format: ToolFormat, form: _CallForm) -> Traits:
    said = render([_USER, form.message() | _ANSWER, _RESULT], tools=_TOOLS)
    gap = re.search(r"PROBE_ANSWER(\n*)", said)
    parallel = render([_USER, form.message(2), _RESULT, _RESULT], tools=_TOOLS)
    return Traits(
        tool_format=tool_format,
        prints_parallel_calls=parallel.count("a b") == 2,
        prints_results="PROBE_RESULT" in render([_USER, form.message(), _RESULT], tools=_TOOLS),
        takes_arguments_as_text=form.is_text,
        needs_null_content=form.content is None,
        # Hermes's template drops content that stands beside calls.
        call_gap=gap[1] if gap else "\n" * (tool_format.separator or "").startswith("\n"),
    )
