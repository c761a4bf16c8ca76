"""Renders as text the past items of hosted tools, which OpenAI runs and Baton does not.

A conversation that began on OpenAI can then continue here, and the model knows what was done.
"""

import json
from typing import Any

import msgspec

from router.api.responses.items import Item
from router.api.responses.parts import ItemPart, Part, normalize_part
from router.errors import invalid
from router.limits import check_nesting
from router.request import ImagePart, UnreadablePart

# These items were part of an assistant's reply.
FROM_SERVER = frozenset(
    {
        *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
        *("mcp_list_tools", "mcp_approval_request", "mcp_call", "computer_call"),
        *("multi_agent_call", "multi_agent_call_output", "program", "program_output"),
        *("clock_call", "clock_call_output", "current_time_reminder", "reasoning_deadline"),
        *("video_metadata_call", "video_read_call"),
    }
)
# These items were the client's answer to such a reply.
FROM_CLIENT = frozenset(
    {
        *("computer_call_output", "mcp_approval_response"),
        *("video_metadata_call_output", "video_read_call_output"),
    }
)
_SHOWN = (
    *("server_label", "name", "action", "actions", "queries", "arguments", "code"),
    *("revised_prompt", "approve", "reason", "current_time", "deadline"),
    *("result", "results", "output", "outputs", "error"),
)


def hosted_parts(item: Item, field: str) -> list[Part]:
    """Returns no parts for an item that records nothing, such as a search without its query."""
    details = {key: value for key in _SHOWN if not _is_blank(value := getattr(item, key))}
    check_nesting(details, field)
    media: list[Part] = []
    if item.type == "image_generation_call" and (image := details.pop("result", None)):
        media = [ImagePart(f"data:image/png;base64,{image}", f"{field}.result")]
    elif item.type == "computer_call_output" and isinstance(item.output, dict):
        media = [normalize_part(_screenshot(details.pop("output", {}), field), f"{field}.output")]
    elif item.type == "video_read_call_output" and isinstance(item.output, dict):
        details.pop("output", None)
        media = [UnreadablePart("a video", f"{field}.output")]
    if isinstance(item.output, list):
        details["output"] = "".join(part.text or "" for part in item.output)
    if isinstance(item.tools, list):
        details["tools"] = [tool.name for tool in item.tools]
    if not (details or media):
        return []
    text = json.dumps(details, ensure_ascii=False) if details else ""
    return [f"[{item.type}] {text}".rstrip() + "\n", *media]


def _is_blank(value: Any) -> bool:
    return value in (None, "", []) or (isinstance(value, dict) and value.keys() <= {"type"})


def _screenshot(output: Any, field: str) -> ItemPart:
    try:
        return msgspec.convert(output | {"type": "computer_screenshot"}, ItemPart)
    except msgspec.ValidationError as error:
        raise invalid(f"{field}.output", str(error)) from None
