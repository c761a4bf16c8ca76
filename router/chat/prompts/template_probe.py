"""Detects a chat template's features and tool-call format by rendering sample conversations."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Protocol

from baton.tool_format_names import ToolFormatName
from router.chat.tool_formats import GENERIC, TOOL_FORMATS, ToolFormat
from router.request import past_call

Json = dict[str, Any]

THINK, THINK_END = "<think>", "</think>"
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_VALUE = "probe value"  # which no template's own text has
_ID, _NAME, _ARGUMENTS = "functions.probe_tool:0", "probe_tool", {"count": 2, "text": _VALUE}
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
        """Returns "" if the template raises an error."""


@dataclass(frozen=True, kw_only=True)
class TemplateFeatures:
    """What a chat template supports. `template_workarounds.py` makes up for the rest."""

    tool_format: ToolFormat | None  # None if the template uses an unknown tool-call format
    declares_tools: bool = True
    needs_whole_tools: bool = False  # it fails on a tool with no description or parameters
    prints_calls: bool = True
    prints_parallel_calls: bool = True
    prints_results: bool = True
    prints_ids: bool = False  # so a result's call is clear wherever the result is
    takes_arguments_as_text: bool = True
    needs_null_content: bool = False  # in a message that has tool calls
    takes_first_system: bool = True
    takes_later_system: bool = True
    hoists_system: bool = False  # it moves later system messages to the top
    reasons: bool = True
    can_keep_reasoning: bool = True
    # The newlines that the template puts inside `<think>` tags, after `</think>`, and before calls.
    think_pad: str = ""
    answer_gap: str = ""
    call_gap: str = ""
    efforts: tuple[str, ...] = _EFFORTS  # the levels of reasoning that it understands

    def nearest_effort(self, effort: str) -> str:
        """Clients and models name different levels. Of two equally near, this is the higher."""
        if effort not in _EFFORTS:
            return effort
        rank = _EFFORTS.index
        return min(reversed(self.efforts), key=lambda own: abs(rank(own) - rank(effort)))


def thinking_switches(is_on: bool) -> Json:
    """The variable that turns thinking on or off, under every name that templates use."""
    return {"thinking": is_on, "enable_thinking": is_on}


def history_switches(keeps: bool) -> Json:
    """The variable that keeps earlier turns' reasoning, under every name that templates use."""
    dropping = ("clear_thinking", "drop_thinking", "truncate_history_thinking")
    return {"preserve_thinking": keeps} | dict.fromkeys(dropping, not keeps)


def probe(render: Render, source: str, forced: ToolFormatName | None) -> TemplateFeatures:
    """`forced` is the cluster file's `tool_format`, if it gives one."""
    features = _tool_features(render, source, forced)
    if not render([_USER]):  # a template that is only for tools
        render = partial(render, tools=_TOOLS)
    on = thinking_switches(True)
    answered = render([_USER, _REASONED], add_generation_prompt=False, **on)
    instant = render([_USER, _ANSWER], add_generation_prompt=False, **thinking_switches(False))
    gap = re.search(rf"{THINK_END}(\n*)PROBE_ANSWER", answered + instant)
    pad = re.search(rf"{THINK}(\n*)PROBE_REASONING", answered)
    # Models whose templates never show reasoning follow DeepSeek-R1's spacing.
    answer_gap = gap[1] if gap else "\n\n"
    kept = render([_USER, _REASONED, _USER], **on, **history_switches(True))
    takes_first = "PROBE_SYSTEM" in render([_SYSTEM, _USER])
    later = render([*[_SYSTEM] * takes_first, _USER, _ANSWER, _LATER, _USER])
    return replace(
        features,
        prints_ids=_prints_ids(render, features.tool_format),
        takes_first_system=takes_first,
        # DeepSeek-R1's template keeps only the last system message.
        takes_later_system="PROBE_LATER" in later and ("PROBE_SYSTEM" in later) == takes_first,
        hoists_system=later.find("PROBE_LATER") < later.find("PROBE_ANSWER"),
        reasons=THINK in source or THINK_END in source,
        can_keep_reasoning="PROBE_REASONING" in kept,
        think_pad=pad[1] if pad else answer_gap[:1],
        answer_gap=answer_gap,
        efforts=_efforts(partial(render, [_USER], **on)),
    )


def _prints_ids(render: Render, tool_format: ToolFormat | None) -> bool:
    if tool_format and tool_format.has_ids:
        return True
    call_id = "PROBE0ID0"  # Mistral's templates insist on nine letters or digits
    call = _CallForm(False, "").message()
    call["tool_calls"][0]["id"] = call_id
    return render([_USER, call, _RESULT | {"tool_call_id": call_id}]).count(call_id) > 1


def _efforts(render: Callable[..., str]) -> tuple[str, ...]:
    """Qwen3.8's template refuses other levels than its own. GLM-5's reads them all as `max`."""
    prompts = {level: render(reasoning_effort=level) for level in _EFFORTS}
    fallback = render(reasoning_effort="unknown")
    levels = [level for level, prompt in prompts.items() if prompt]
    words = re.findall(r"\w+", fallback.lower())
    if named := [level for level in levels if prompts[level] == fallback and level in words]:
        levels = [level for level in levels if prompts[level] != fallback or level in named]
    return tuple(levels) or _EFFORTS


def _tool_features(render: Render, source: str, forced: ToolFormatName | None) -> TemplateFeatures:
    prompt = render([_USER], tools=_TOOLS)
    declares = _NAME in prompt
    candidates = [each for each in TOOL_FORMATS if forced in (None, each.name)]
    histories = list(_histories(render))
    if forced == "generic" or not (forced or declares or "tool_calls" in source):
        return _with_inline_calls(GENERIC, declares_tools=False, prints_results=False)

    bare_tool = [{"type": "function", "function": {"name": _NAME}}]
    needs_whole_tools = declares and not render([_USER], tools=bare_tool)
    for candidate in candidates:
        # Kimi's API passes arguments as text. For other formats, prefer them parsed, as vLLM does.
        for text, form in sorted(histories, key=lambda h: h[1].is_text != candidate.has_ids):
            if _shows_call(text, candidate, prompt):
                features = _call_features(render, candidate, form)
                return replace(
                    features, declares_tools=declares, needs_whole_tools=needs_whole_tools
                )

    prints_calls = any(_VALUE in text for text, _ in histories)
    hinted = (each for each in candidates if each.hints and all(h in prompt for h in each.hints))
    chosen = next(hinted, candidates[0] if forced else None) if forced or not prints_calls else None
    if chosen is None:
        return TemplateFeatures(tool_format=None, takes_arguments_as_text=False)
    results = render([_USER, _ANSWER, _RESULT], tools=_TOOLS)
    prints_results = (declares or prints_calls) and "PROBE_RESULT" in results
    features = _with_inline_calls(chosen, declares_tools=declares, prints_results=prints_results)
    return replace(features, needs_whole_tools=needs_whole_tools)


def _with_inline_calls(
    tool_format: ToolFormat, *, declares_tools: bool, prints_results: bool
) -> TemplateFeatures:
    """The features of a template that cannot print past calls, so Baton writes them as content."""
    return TemplateFeatures(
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
    call = candidate.render([(_ID if candidate.has_ids else _NAME, _ARGUMENTS)])
    if not candidate.openers[0].trigger:  # other formats have the same JSON inside markers
        return history.startswith(prompt + call)
    # DeepSeek's early templates write the closer only after several calls.
    return call.removesuffix(candidate.closer) in history


def _call_features(render: Render, tool_format: ToolFormat, form: _CallForm) -> TemplateFeatures:
    with_content = render([_USER, form.message() | _ANSWER, _RESULT], tools=_TOOLS)
    gap = re.search(r"PROBE_ANSWER(\n*)", with_content)
    parallel = render([_USER, form.message(2), _RESULT, _RESULT], tools=_TOOLS)
    return TemplateFeatures(
        tool_format=tool_format,
        prints_parallel_calls=parallel.count(_VALUE) == 2,
        prints_results="PROBE_RESULT" in render([_USER, form.message(), _RESULT], tools=_TOOLS),
        takes_arguments_as_text=form.is_text,
        needs_null_content=form.content is None,
        # Hermes's template drops the content of a message that has calls, so it shows no gap.
        call_gap=gap[1] if gap else "\n" * (tool_format.separator or "").startswith("\n"),
    )
