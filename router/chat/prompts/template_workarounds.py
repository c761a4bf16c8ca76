"""Rewrites messages so that a chat template neither drops nor refuses any of them.

Each workaround runs only if `template_probe.py` found that the template needs it. Otherwise the
template gets the same input as in transformers.
"""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from router.chat.prompts.template_probe import Json, TemplateFeatures
from router.chat.tool_formats import ToolFormat
from router.thread_pool.checkpoints import checked

_DECLARATION = (
    "You can call these functions, each given with a JSON Schema of its arguments:\n{tools}\n\n"
    "To call one, write:\n{example}"
)
_RESULTS_NOTE = "\nIts result will come back inside <tool_response> tags."
_WHOLE_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


def adapt_to_template(
    messages: list[Json], tools: list[Json], features: TemplateFeatures
) -> tuple[list[Json], list[Json]]:
    """Returns the messages and tools to render. It adds markers, so mask client text first."""
    would_hoist_tools = features.hoists_system and any(
        message["role"] == "system" and "tools" in message for message in messages[1:]
    )
    if tool_format := features.tool_format:
        messages = [_with_loaded_tools(message, tool_format, features) for message in messages]
        if not features.prints_calls:
            messages = [_with_calls_inline(m, tool_format, features.call_gap) for m in messages]
        if not features.prints_results:
            messages = list(_results_as_user(messages))
        if tools and not features.declares_tools:
            messages, tools = _with_system(messages, _declaration(tools, tool_format, features)), []
    if features.needs_whole_tools:
        tools = list(map(whole_tool, tools))
    if would_hoist_tools or not features.takes_later_system:
        messages = _system_as_user(messages, keeps_first=features.takes_first_system)
    return messages, tools


def whole_tool(tool: Json) -> Json:
    return tool | {"function": _WHOLE_FUNCTION | tool["function"]}


def parts_of(message: Json) -> list[Any]:
    return message["content"] if isinstance(message["content"], list) else [message["content"]]


def with_content(message: Json, *parts: Any) -> Json:
    """Replaces the content. Adjacent texts are joined, so that no separator comes between them."""
    runs = groupby(parts, lambda part: isinstance(part, str))
    fused = [part for is_text, run in runs for part in (["".join(run)] if is_text else run)]
    return message | {"content": fused}


def _appended(message: Json, gap: str, *parts: Any) -> Json:
    own = parts_of(message)
    return with_content(message, *own, gap * any(own), *parts)


def _declaration(tools: list[Json], tool_format: ToolFormat, features: TemplateFeatures) -> str:
    lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    name = "functions.its_name:0" if tool_format.has_ids else "its name"
    example = tool_format.render([(name, {"key": "value"} if tool_format.tags else "{...}")])
    note = "" if features.prints_results else _RESULTS_NOTE
    return _DECLARATION.format(tools=lines, example=example) + note


def _with_loaded_tools(message: Json, tool_format: ToolFormat, features: TemplateFeatures) -> Json:
    """Declares tools that load mid-chat in place. At the top they would break the prefix cache."""
    if not (tools := message.get("tools")):
        return message
    rest = {key: value for key, value in message.items() if key != "tools"}
    return _appended(rest, "\n\n", _declaration(tools, tool_format, features))


def _with_system(messages: list[Json], text: str) -> list[Json]:
    if messages[0]["role"] == "system":
        return [_appended(messages[0], "\n\n", text), *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _with_calls_inline(message: Json, tool_format: ToolFormat, gap: str) -> Json:
    if not (calls := message.get("tool_calls")):
        return message
    named = [
        (c["id"] if tool_format.has_ids else c["function"]["name"], c["function"]["arguments"])
        for c in checked(calls)
    ]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return _appended(rest, gap, tool_format.render(named))


def _results_as_user(messages: list[Json]) -> Iterator[Json]:
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if not is_result:
            yield from run
            continue
        parts: list[Any] = []
        for result in checked(run):
            parts += ["\n" * bool(parts), "<tool_response>\n", *parts_of(result)]
            parts.append("\n</tool_response>")
        yield with_content({"role": "user"}, *parts)


def _system_as_user(messages: list[Json], *, keeps_first: bool) -> list[Json]:
    """Merges leading system messages, and folds later ones into the adjacent user turn."""
    runs: list[list[Json]] = []
    was_system = False
    for message in checked(messages):
        is_system, last_role = message["role"] == "system", runs[-1][0]["role"] if runs else None
        if is_system and not (keeps_first and last_role in (None, "system")):
            message = message | {"role": "user"}
        if (is_system or was_system) and message["role"] == last_role:
            runs[-1].append(message)
        else:
            runs.append([message])
        was_system = is_system
    return [run[0] if len(run) == 1 else _merged(run) for run in runs]


def _merged(messages: list[Json]) -> Json:
    parts = [part for message in messages for part in ("\n\n", *parts_of(message))]
    return with_content(messages[0], *parts[1:])
