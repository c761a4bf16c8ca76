"""Validates a chat's tools and `tool_choice`, for every API alike."""

from typing import Any

import msgspec

from router.errors import invalid
from router.limits import MAX_TOOL_NAME, MAX_TOOLS, MAX_TOOLS_BYTES, check_nesting
from router.request import ToolChoice


def check_tools(tools: list[dict[str, Any]]) -> frozenset[str]:
    """Returns the tools' names."""
    if len(tools) > MAX_TOOLS:
        raise invalid("tools", f"there are {len(tools)}, over the limit of {MAX_TOOLS}")
    if len(msgspec.json.encode(tools)) > MAX_TOOLS_BYTES:
        raise invalid("tools", f"they are over the limit of {MAX_TOOLS_BYTES >> 20} MiB")
    check_nesting(tools, "tools")
    names: set[str] = set()
    for index, tool in enumerate(tools):
        name, field = tool["function"].get("name"), f"tools[{index}]"
        is_text = isinstance(name, str) and name.isprintable() and name == name.strip()
        if not is_text or not 0 < len(name) <= MAX_TOOL_NAME:
            raise invalid(field, f"it needs a `name` of 1 to {MAX_TOOL_NAME} printable characters")
        if name in names:
            raise invalid(field, f"another tool is also called {name!r}")
        if not isinstance(tool["function"].get("parameters", {}), dict):
            raise invalid(field, "its parameters should be a JSON schema object")
        names.add(name)
    return frozenset(names)


def check_choice(choice: ToolChoice, names: frozenset[str]) -> None:
    for name in choice.names or ():
        if name not in names:
            raise invalid("tool_choice", f"no tool is called {name[:MAX_TOOL_NAME]!r}")
    if choice.mode == "required" and (not names or choice.names == ()):
        raise invalid("tool_choice", "it requires a call, and there is no tool to call")
