"""The types of Anthropic's turns and content blocks in a request.

Each level of nesting has its own type: a `Turn` holds `Block`s, which hold `Part`s, which hold
`InnerPart`s. `Piece` has the fields that `Block` and `Part` share.
"""

from typing import Any, Literal

from msgspec import Struct

from router.api.anthropic.tools import MessagesTool
from router.api.http.types import Json


class ImageSource(Struct, kw_only=True):
    type: str | None = None
    data: str | None = None
    url: str | None = None
    media_type: str | None = None


class InnerPart(Struct):
    type: str
    text: str | None = None
    source: ImageSource | None = None
    transformations: Json | None = None


class Source(ImageSource, kw_only=True):
    content: str | list[InnerPart] | None = None


class Piece(Struct, kw_only=True):
    type: str
    text: str | None = None
    source: str | Source | None = None
    title: str | None = None
    context: str | None = None
    citations: Json | list[Any] | None = None  # a document's setting, or a past text's citations
    transformations: Json | None = None
    tool_name: str | None = None


class Part(Piece, kw_only=True):
    content: str | list[InnerPart] | Json | None = None
    url: str | None = None
    tabs: list[Json] | None = None
    state_changes: list[Json] | None = None


class ChangedTool(Struct):
    type: str
    name: str | None = None
    definition: MessagesTool | None = None


class ToolChange(Struct):
    type: str
    tool: ChangedTool | None = None


class Block(Piece, kw_only=True):
    content: str | list[Part] | Json | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    status: str | None = None
    tool: ChangedTool | None = None
    tool_changes: list[ToolChange] | None = None


class TurnConfig(Struct):
    effort: str | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None
