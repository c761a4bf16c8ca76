"""Normalizes the messages of the OpenAI chat API, and other servers' variants, for `Chat`."""

import base64
import json
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from router.api.http.types import Json
from router.api.openai.tools import ChatToolset
from router.errors import invalid
from router.limits import check_nesting
from router.request import CUSTOM_INPUT, ImagePart, UnreadablePart, past_call
from router.thread_pool import checked

_TEXT_PARTS = ("text", "input_text", "output_text")
_THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking")
_MEDIA_PARTS = {"input_audio": "audio", "audio_url": "audio", "video_url": "a video"}


class ImageUrl(Struct):
    url: str
    detail: str | None = None
    # These are SGLang's fields, which are parsed only so that they can be rejected.
    max_dynamic_patch: int | None = None
    min_dynamic_patch: int | None = None
    max_long_side_pixel: int | None = None


class File(Struct):
    file_data: str | None = None
    filename: str | None = None


class TextChunk(Struct):
    text: str


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    file: File | None = None
    thinking: str | list[TextChunk] | None = None
    name: str | None = None  # of the tool that a `tool_reference` loads


class Called(Struct, kw_only=True):
    name: str | None = None
    arguments: str | Json | None = None
    input: str | None = None


class ToolCall(Called, kw_only=True):
    """A legacy Workers AI call has `name` and `arguments` at the top level."""

    id: str | None = None
    function: Called | None = None
    custom: Called | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part | str] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Called | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    audio: Json | None = None
    tools: list[Json] | None = None  # tools that are declared at this point of the conversation
    partial: bool | None = None  # Moonshot's way to have the last message continued
    prefix: bool | None = None  # DeepSeek's name for `partial`
    task: str | None = None  # parsed only so that it can be rejected


def normalize_message(message: Message, field: str, toolset: ChatToolset) -> Json:
    if message.task:
        raise invalid(f"{field}.task", "it is not supported")
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    if message.content is None and role in ("system", "user") and not message.tools:
        raise invalid(f"{field}.content", "it is required")
    tools = toolset.declare(message.tools or [], f"{field}.tools")
    content: Any = message.content
    thoughts = []
    if isinstance(message.content, list):
        content = []
        for index, part in enumerate(checked(message.content)):
            place = f"{field}.content[{index}]"
            if isinstance(part, str):
                content.append(part)
            elif part.type in _THINKING_PARTS and role == "assistant":
                thoughts.append(_thought(part))
            else:
                content.append(_part(part, place))
                if part.type == "tool_reference":
                    tools += toolset.load([part.name])
    if not content and message.audio:
        content = [UnreadablePart("audio", f"{field}.audio")]
    calls = message.tool_calls or []
    if message.function_call and not calls:
        calls = [ToolCall(function=message.function_call)]
    reasoning = message.reasoning_content or message.reasoning or "\n".join(filter(None, thoughts))
    normalized = {
        "role": role,
        "content": content or message.refusal or "",
        "name": message.name,
        # Legacy calls have no id, and their results give the name instead.
        "tool_call_id": (message.tool_call_id or message.name or "") if role == "tool" else None,
        "tool_calls": [_call(c, f"{field}.tool_calls[{i}]") for i, c in enumerate(checked(calls))]
        or None,
        "reasoning_content": reasoning or message.reasoning,
        "tools": tools or None,
    }
    return {key: value for key, value in normalized.items() if value is not None}


def _call(call: ToolCall, field: str) -> Json:
    called = call.function or call.custom or call
    if not called.name:
        raise invalid(field, "it needs the name of the tool that was called")
    arguments = {CUSTOM_INPUT: called.input or ""} if call.custom else called.arguments or {}
    if not isinstance(arguments, str):
        check_nesting(arguments, field)
        arguments = json.dumps(arguments, ensure_ascii=False)
    return past_call(call.id or called.name, called.name, arguments)


def _thought(part: Part) -> str:
    if isinstance(part.thinking, list):
        return "".join(chunk.text for chunk in part.thinking)
    return part.thinking or part.text or ""


def _part(part: Part, field: str) -> str | ImagePart | UnreadablePart:
    def needed(key: str) -> Any:
        if (value := getattr(part, key)) is None:
            raise invalid(field, f"a part of this type needs `{key}`")
        return value

    if part.type in _TEXT_PARTS:
        return needed("text")
    if part.type == "refusal":
        return part.refusal or ""
    if part.type == "tool_reference":
        return needed("name")
    if part.type in ("image_url", "input_image"):
        return _image(needed("image_url"), field)
    if part.type == "file":
        if (text := file_text(part.file or File())) is not None:
            return text
        return UnreadablePart("a file ('file' parts are not read unless they hold text)", field)
    if part.type in _THINKING_PARTS:
        complaint = f"{part.type!r} parts are not supported outside an assistant's message"
        raise invalid(field, complaint)
    what = _MEDIA_PARTS.get(part.type, "an attachment")
    return UnreadablePart(f"{what} ({part.type[:50]!r} parts are not supported)", field)


def _image(given: str | ImageUrl, field: str) -> ImagePart:
    image = ImageUrl(given) if isinstance(given, str) else given
    for key in ("max_dynamic_patch", "min_dynamic_patch", "max_long_side_pixel"):
        if getattr(image, key):
            raise invalid(f"{field}.image_url.{key}", "scale the image before sending it")
    return ImagePart(image.url, field, low_detail=image.detail == "low")


def file_text(file: File) -> str | None:
    """Returns None unless the file is UTF-8 text, given inline as base64 or a data URL."""
    if not (data := file.file_data):
        return None
    header, _, body = data.partition(",") if data.startswith("data:") else (";base64", "", data)
    try:
        raw = base64.b64decode(body + "==") if "base64" in header else unquote_to_bytes(body)
        text = raw.decode("utf-8-sig")
    except ValueError:
        return None
    # A PDF may be all ASCII, and is still of no use to a model.
    if text.startswith("%PDF-") or "\0" in text or header.startswith("data:application/pdf"):
        return None
    return f"{file.filename}:\n{text}\n" if file.filename else f"{text}\n"
