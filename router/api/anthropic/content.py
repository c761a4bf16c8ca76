"""Converts Anthropic's content blocks to the parts of a `Chat` message."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from router.api.anthropic.blocks import Block, ImageSource, InnerPart, Part, Piece, Source
from router.api.http.types import Json
from router.errors import invalid
from router.limits import check_nesting
from router.request import ImagePart, UnreadablePart
from router.thread_pool import checked

Parts: TypeAlias = list[str | ImagePart | UnreadablePart]
_AnyBlock: TypeAlias = Block | Part | InnerPart

# `Conversation` consumes these in turns of the right role, so any that get here are misplaced.
_MISPLACED = ("thinking", "tool_use", "tool_result", "tool_addition", "tool_removal")


def content_parts(content: str | Sequence[Part | InnerPart] | Json | None, field: str) -> Parts:
    if isinstance(content, dict):
        raise invalid(field, "it should be a string or a list of blocks")
    if content is None or isinstance(content, str):
        return [content] if content else []
    return block_parts((f"{field}[{index}]", part) for index, part in enumerate(checked(content)))


def block_parts(blocks: Iterable[tuple[str, _AnyBlock]]) -> Parts:
    return [part for field, block in blocks for part in _parts(block, field)]


def _parts(block: _AnyBlock, field: str) -> Parts:
    match block:
        case Piece(type="text") | InnerPart(type="text"):
            if block.text is None:
                raise invalid(f"{field}.text", "it is required")
            return [block.text]
        case Piece(type="image") | InnerPart(type="image"):
            return [_image(block, field)]
        case Piece(type="document"):
            return [*_lines(block.title, block.context), *_document(block, field)]
        case Block(type="search_result") | Part(type="search_result"):
            _reject_citations(block, field)
            body = content_parts(block.content, f"{field}.content")
            return [*_lines(block.title, block.source), *body, "\n"]
    return _tool_parts(block, field)


def _tool_parts(block: _AnyBlock, field: str) -> Parts:
    match block:
        case Piece(type="tool_reference"):
            return _lines(block.tool_name)
        case Piece(type="container_upload"):
            return [UnreadablePart("an uploaded file", field)]
        case Part(type="web_search_result"):  # the page itself is encrypted
            return _lines(block.title, block.url)
        case Part(type="browser_state"):
            state = {"tabs": block.tabs, "state_changes": block.state_changes or []}
            return _lines(_json_text(state, field))
        case Block(type="server_tool_use" | "mcp_tool_use"):
            given = _json_text(block.input or {}, f"{field}.input")
            return _lines(f"[Ran {block.name}: {given}]")
        case Block() if block.type.endswith("_tool_result"):
            return _server_result(block, f"{field}.content")
    if block.type in _MISPLACED:
        raise invalid(f"{field}.type", f"{block.type!r} blocks are not supported here")
    return [UnreadablePart(f"a block of type {block.type[:50]!r}", f"{field}.type")]


def _lines(*values: object) -> Parts:
    return [f"{value}\n" for value in values if isinstance(value, str)]


def _image(block: _AnyBlock, field: str) -> ImagePart | UnreadablePart:
    if (block.transformations or {}).get("oversized_image") == "error":
        complaint = "images are always resized to suit the model"
        raise invalid(f"{field}.transformations.oversized_image", complaint)
    field += ".source"
    match block.source:
        case ImageSource(type="base64", data=str(data)):
            return ImagePart(f"data:;base64,{data}", field)
        case ImageSource(type="url", url=str(url)):
            return ImagePart(url, field)
        case ImageSource(type="file"):
            return UnreadablePart("an uploaded file", field)
        case None:  # as in an MCP server's result that was passed on unchanged
            return UnreadablePart("an image with no `source`", field)
    raise invalid(field, "it should be of type `base64` with `data`, or `url` with `url`")


def _document(block: Piece, field: str) -> Parts:
    match source := block.source:
        case Source(type="text", data=str(text)):
            body: Parts = [text]
        case Source(type="content"):
            body = content_parts(source.content, f"{field}.source.content")
        case Source(type="base64" | "url" | "file"):
            is_pdf = source.type != "file" and source.media_type in (None, "application/pdf")
            return [UnreadablePart("a PDF" if is_pdf else "a file", f"{field}.source")]
        case _:
            raise invalid(f"{field}.source", "it should be of type `text` or `content`")
    _reject_citations(block, field)
    return [*body, "\n"]


def _reject_citations(block: Piece, field: str) -> None:
    if isinstance(block.citations, dict) and block.citations.get("enabled"):
        raise invalid(f"{field}.citations", "replies here cannot carry citations")


def _server_result(block: Block, field: str) -> Parts:
    """Renders the result of a tool that another server ran as text in the assistant's turn."""
    if isinstance(block.content, dict):
        check_nesting(block.content, field)
        body: Parts = [_json_text(_readable(block.content), field)]
    else:
        # Chat templates have no place for an image in the assistant's turn.
        parts = content_parts(block.content, field)
        body = [
            UnreadablePart("an image", p.field) if isinstance(p, ImagePart) else p for p in parts
        ]
    return ["[Error: " if block.is_error else "[Result: ", *body, "]\n"]


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return "A file was left out here: this model cannot read it."
    return {k: _readable(v) for k, v in value.items() if not k.startswith("encrypted_")}


def _json_text(value: Any, field: str) -> str:
    check_nesting(value, field)
    return json.dumps(value, ensure_ascii=False)
