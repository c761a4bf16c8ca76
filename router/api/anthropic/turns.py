"""Makes Anthropic's turns and content blocks into a chat's messages."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Literal, TypeAlias

from msgspec import Struct

from router.api.anthropic.ids import unwrap_id
from router.api.delivery import Json
from router.errors import invalid
from router.limits import MAX_MESSAGES, check_nesting
from router.request import ImagePart, past_call

# Claude Code starts its system prompt with this block, which can differ in every request.
_BILLING = "x-anthropic-billing-header:"
# Only Anthropic's servers write these, or can read them.
_SKIPPED = ("redacted_thinking", "_tool_use", "_tool_result")


class ImageSource(Struct, kw_only=True):
    type: str | None = None
    data: str | None = None
    url: str | None = None


class InnerPart(Struct):
    type: str
    text: str | None = None
    source: ImageSource | None = None


class Source(ImageSource, kw_only=True):
    content: str | list[InnerPart] | None = None


class _Piece(Struct, kw_only=True):
    type: str
    text: str | None = None
    source: str | Source | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str | None = None


class Part(_Piece, kw_only=True):
    content: str | list[InnerPart] | Json | None = None


class Block(_Piece, kw_only=True):
    content: str | list[Part] | Json | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


_Parts: TypeAlias = list[str | ImagePart]
_Placed: TypeAlias = list[tuple[str, Block]]  # each with its field


def plain_messages(system: str | list[Part] | None, turns: list[Turn]) -> list[Json]:
    messages = _system(_content(system, "system"))
    for role, run in groupby(enumerate(turns), lambda pair: pair[1].role):
        blocks = list(_blocks(run))  # neighbouring turns of one role are one turn
        if role == "system":
            messages += _system(_joined(blocks))
        else:
            messages += _user(blocks) if role == "user" else [_assistant(blocks)]
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise invalid("messages", f"it needs 1 to {MAX_MESSAGES} turns and tool results")
    return messages


def _blocks(turns: Iterable[tuple[int, Turn]]) -> Iterator[tuple[str, Block]]:
    for index, turn in turns:
        field = f"messages[{index}].content"
        if isinstance(turn.content, str):
            yield field, Block(type="text", text=turn.content)
        else:
            kept = ((i, b) for i, b in enumerate(turn.content) if not b.type.endswith(_SKIPPED))
            yield from ((f"{field}[{i}]", block) for i, block in kept)


def _system(parts: _Parts) -> list[Json]:
    texts = []
    for part in parts:
        if isinstance(part, ImagePart):
            raise invalid(part.field, "a system prompt takes only text")
        texts.append(part.partition("\n")[2] if part.startswith(_BILLING) else part)
    text = "\n\n".join(filter(None, texts))
    return [{"role": "system", "content": text}] if text else []


def _user(blocks: _Placed) -> list[Json]:
    """Results come first, since chat formats want them straight after their calls."""
    results = [_result(block, field) for field, block in blocks if block.type == "tool_result"]
    rest = [(field, block) for field, block in blocks if block.type != "tool_result"]
    if results and not rest:
        return results
    return [*results, {"role": "user", "content": _joined(rest) or ""}]


def _assistant(blocks: _Placed) -> Json:
    said = [(field, block) for field, block in blocks if block.type not in ("thinking", "tool_use")]
    message: Json = {"role": "assistant", "content": _joined(said) or ""}
    if reasoning := "".join(b.thinking or "" for _, b in blocks if b.type == "thinking"):
        message["reasoning_content"] = reasoning
    if calls := [_call(block, field) for field, block in blocks if block.type == "tool_use"]:
        message["tool_calls"] = calls
    return message


def _call(block: Block, field: str) -> Json:
    if not block.name:
        raise invalid(f"{field}.name", "it is required")
    check_nesting(block.input, f"{field}.input")
    # Models write a space after each comma and colon, and do not escape other scripts.
    arguments = json.dumps(block.input or {}, ensure_ascii=False)
    return past_call(unwrap_id(block.id or block.name), block.name, arguments)


def _result(block: Block, field: str) -> Json:
    if block.tool_use_id is None:
        raise invalid(f"{field}.tool_use_id", "it is required")
    parts = _content(block.content, f"{field}.content")
    if block.is_error:  # no chat format has a place for the flag
        parts.insert(0, "Error: ")
    return {"role": "tool", "content": parts or "", "tool_call_id": unwrap_id(block.tool_use_id)}


def _content(content: str | Sequence[Part | InnerPart] | Json | None, field: str) -> _Parts:
    if isinstance(content, dict):
        raise invalid(field, "it should be a string or a list of blocks")
    if content is None or isinstance(content, str):
        return [content] if content else []
    return _joined((f"{field}[{index}]", part) for index, part in enumerate(content))


def _joined(blocks: Iterable[tuple[str, Block | Part | InnerPart]]) -> _Parts:
    return [part for field, block in blocks for part in _parts(block, field)]


def _parts(block: Block | Part | InnerPart, field: str) -> _Parts:
    match block:
        case _Piece(type="text") | InnerPart(type="text"):
            if block.text is None:
                raise invalid(f"{field}.text", "it is required")
            return [block.text]
        case _Piece(type="image") | InnerPart(type="image"):
            return [_image(block.source, f"{field}.source")]
        case _Piece(type="document"):
            body = _document(block.source, f"{field}.source")
            return [*_lines(block.title, block.context), *body, "\n"]
        case Block(type="search_result") | Part(type="search_result"):
            body = _content(block.content, f"{field}.content")
            return [*_lines(block.title, block.source), *body, "\n"]
        case _Piece(type="tool_reference"):
            return _lines(block.tool_name)
    raise invalid(f"{field}.type", f"{block.type[:50]!r} blocks are not supported here")


def _lines(*values: object) -> _Parts:
    return [f"{value}\n" for value in values if isinstance(value, str)]


def _image(source: str | ImageSource | None, field: str) -> ImagePart:
    match source:
        case ImageSource(type="base64", data=str(data)):
            return ImagePart(f"data:;base64,{data}", field)
        case ImageSource(type="url", url=str(url)):
            return ImagePart(url, field)
    raise invalid(field, "it should be of type `base64` with `data`, or `url` with `url`")


def _document(source: str | Source | None, field: str) -> _Parts:
    match source:
        case Source(type="text", data=str(text)):
            return [text]
        case Source(type="content"):
            return _content(source.content, f"{field}.content")
    raise invalid(field, "only `text` and `content` documents are supported: no PDFs or files")
