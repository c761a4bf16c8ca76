"""Makes the input items of the Responses API into a chat's messages."""

import json
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from router.api.delivery import Json
from router.api.responses.reasoning import unpack_reasoning
from router.api.responses.tools import ResponsesTool, full_name
from router.errors import invalid
from router.limits import check_nesting
from router.request import CUSTOM_INPUT, ImagePart, past_call


class ItemPart(Struct):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


class Item(Struct):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[ItemPart] | Json | None = None
    tools: list[ResponsesTool] | None = None


@dataclass
class _Turn:
    """The items that one reply was split into."""

    reasoning: list[str]
    content: list[str | ImagePart]
    calls: list[Json]

    def plain(self) -> Json:
        given = {"reasoning_content": "".join(self.reasoning), "tool_calls": self.calls}
        message = {"role": "assistant", "content": self.content or ""}
        return message | {key: value for key, value in given.items() if value}


def plain_messages(items: list[Item]) -> list[Json]:
    """Items of other types, such as calls of OpenAI's built-in tools, are skipped."""
    messages: list[Json | _Turn] = []
    for index, item in enumerate(items):
        field = f"input[{index}]"
        match item.type or "message":
            case "message" if item.role == "assistant":
                _turn(messages).content += _parts(item.content, f"{field}.content")
            case "message":
                messages.append(_message(item, field))
            case "reasoning":
                if text := _reasoning(item):
                    _turn(messages).reasoning.append(text)
            case "function_call" | "custom_tool_call":
                _turn(messages, is_call=True).calls.append(_call(item, field))
            case "function_call_output" | "custom_tool_call_output":
                messages.append(_result(item, field))
            case "item_reference" | "compaction":
                advice = "send the items themselves, as clients do when `store` is false"
                raise invalid(field, f"this server keeps no items; {advice}")
    return [each.plain() if isinstance(each, _Turn) else each for each in messages]


def _turn(messages: list[Json | _Turn], *, is_call: bool = False) -> _Turn:
    """Text ends a turn unless calls go with it, and nothing may part calls from their results."""
    last = messages[-1] if messages else None
    if not isinstance(last, _Turn) or (last.content and not last.calls and not is_call):
        messages.append(last := _Turn([], [], []))
    return last


def _message(item: Item, field: str) -> Json:
    if item.role is None or item.content is None:
        raise invalid(field, "a message needs `role` and `content`")
    role = "system" if item.role == "developer" else item.role
    return {"role": role, "content": _parts(item.content, f"{field}.content") or ""}


def _reasoning(item: Item) -> str:
    def text(parts: str | list[ItemPart] | None) -> str:
        return parts if isinstance(parts, str) else "\n\n".join(p.text or "" for p in parts or ())

    return text(item.content) or unpack_reasoning(item.encrypted_content) or text(item.summary)


def _call(item: Item, field: str) -> Json:
    if not item.name:
        raise invalid(f"{field}.name", "it is required")
    is_custom = item.type == "custom_tool_call"
    arguments = {CUSTOM_INPUT: item.input or ""} if is_custom else item.arguments or {}
    if not isinstance(arguments, str):
        check_nesting(arguments, f"{field}.arguments")
        arguments = json.dumps(arguments, ensure_ascii=False)
    return past_call(item.call_id or item.name, full_name(item.namespace, item.name), arguments)


def _result(item: Item, field: str) -> Json:
    if item.call_id is None:
        raise invalid(f"{field}.call_id", "it is required")
    if isinstance(item.output, dict):
        raise invalid(f"{field}.output", "it should be a string or a list of parts")
    content = _parts(item.output, f"{field}.output") or ""
    return {"role": "tool", "content": content, "tool_call_id": item.call_id}


def _parts(content: str | list[ItemPart] | None, field: str) -> list[str | ImagePart]:
    if isinstance(content, list):
        return [_part(part, f"{field}[{index}]") for index, part in enumerate(content)]
    return [content] if content else []


def _part(part: ItemPart, field: str) -> str | ImagePart:
    if part.type in ("input_text", "output_text", "text"):
        if part.text is None:
            raise invalid(f"{field}.text", "it is required")
        return part.text
    if part.type == "refusal":
        return part.refusal or ""
    if part.type == "input_image":
        if part.image_url is None:
            raise invalid(f"{field}.image_url", "it is required, since this server keeps no files")
        return ImagePart(part.image_url, f"{field}.image_url", low_detail=part.detail == "low")
    raise invalid(f"{field}.type", "only text and images are supported: no video, audio or files")
