"""Messages and tools of the OpenAI chat API, in all their spellings, made into one."""

import json
from typing import Any, Literal

from msgspec import Struct

from router.errors import invalid
from router.limits import check_nesting
from router.request import CUSTOM_INPUT, ImagePart, ToolChoice, custom_tool, past_call

Json = dict[str, Any]


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None


class Called(Struct, kw_only=True):
    name: str | None = None
    arguments: str | Json | None = None
    input: str | None = None


class ToolCall(Called, kw_only=True):
    """Workers AI's legacy calls are flat."""

    id: str | None = None
    function: Called | None = None
    custom: Called | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Called | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


def plain_message(message: Message, field: str) -> Json:
    content: Any = message.content
    if content is None and message.role not in ("assistant", "tool", "function"):
        raise invalid(f"{field}.content", "it is required")
    if isinstance(content, list):
        content = [_part(part, f"{field}.content[{i}]") for i, part in enumerate(content)]
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    calls = message.tool_calls or []
    if message.function_call and not calls:
        calls = [ToolCall(function=message.function_call)]
    plain = {
        "role": role,
        "content": content or "",
        "name": message.name,
        # Legacy calls have no id, and their results give the name instead.
        "tool_call_id": (message.tool_call_id or message.name or "") if role == "tool" else None,
        "tool_calls": [_call(c, f"{field}.tool_calls[{i}]") for i, c in enumerate(calls)] or None,
        "reasoning_content": message.reasoning_content or message.reasoning,
    }
    return {key: value for key, value in plain.items() if value is not None}


def plain_tools(tools: list[Json]) -> tuple[list[Json], frozenset[str]]:
    """The tools, and the names of the custom ones."""
    plain, custom = [], set()
    for index, tool in enumerate(tools):
        kind = tool.get("type") or "function"
        if kind not in ("function", "custom"):
            raise invalid(f"tools[{index}].type", "only `function` and `custom` are supported")
        inner = tool.get(kind) or {key: value for key, value in tool.items() if key != "type"}
        if not isinstance(inner, dict):
            raise invalid(f"tools[{index}].{kind}", "it should be an object")
        if kind == "custom":
            plain.append(custom_tool(inner.get("name"), inner.get("description")))
            custom.add(str(inner.get("name")))
        else:
            given = {key: value for key, value in inner.items() if value is not None}
            plain.append({"type": "function", "function": given})
    return plain, frozenset(custom)


def plain_choice(choice: str | Json | None, parallel: bool) -> ToolChoice:
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        match choice.get("allowed_tools") or choice:
            case {"tools": list(tools), **rest} if rest.get("mode") in (None, "auto", "required"):
                names, is_required = tuple(map(_named, tools)), rest.get("mode") == "required"
                return ToolChoice("required" if is_required else "auto", names, parallel)
        raise invalid("tool_choice", "it needs `tools`, and a `mode` of auto or required")
    if isinstance(choice, dict) and choice.get("type") not in ("none", "auto", "required", "any"):
        return ToolChoice("required", (_named(choice),), parallel=False)
    match choice["type"] if isinstance(choice, dict) else choice:
        case None | "auto":
            return ToolChoice("auto", None, parallel)
        case "required" | "any":
            return ToolChoice("required", None, parallel)
        case "none":
            return ToolChoice("none")
    raise invalid(
        "tool_choice", "it should be none, auto, required, or an object that names a tool"
    )


def _named(choice: Any) -> str:
    match choice:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
        case {"name": str(name)}:
            return name
    raise invalid("tool_choice", "it should name a tool, as in `function.name`")


def _call(call: ToolCall, field: str) -> Json:
    called = call.function or call.custom or call
    if not called.name:
        raise invalid(field, "it needs the name of the tool that was called")
    arguments = {CUSTOM_INPUT: called.input or ""} if call.custom else called.arguments or {}
    if not isinstance(arguments, str):
        check_nesting(arguments, field)
        arguments = json.dumps(arguments, ensure_ascii=False)
    return past_call(call.id or called.name, called.name, arguments)


def _part(part: Part, field: str) -> str | ImagePart:
    if part.type == "text" and part.text is not None:
        return part.text
    if part.type == "refusal":
        return part.refusal or ""
    if part.type == "image_url" and part.image_url is not None:
        image = ImageUrl(part.image_url) if isinstance(part.image_url, str) else part.image_url
        return ImagePart(image.url, field, low_detail=image.detail == "low")
    if part.type in ("text", "image_url"):
        raise invalid(field, f"a part of this type needs `{part.type}`")
    supported = "only `text` and `image_url` are: no video, audio or files"
    raise invalid(field, f"{part.type[:50]!r} parts are not supported; {supported}")
