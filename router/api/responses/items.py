"""The input items of the Responses API, and the settings that an item or the body can give."""

from typing import Any, Literal

from msgspec import Struct

from router.api.http.types import Json
from router.api.responses.parts import ItemPart
from router.api.responses.tools import ResponsesTool
from router.api.responses.toolset import ToolUpdate
from router.errors import invalid
from router.limits import check_nesting
from router.request import OutputFormat


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] | None = None
    schema: Json | None = None
    strict: bool | None = None

    def normalized(self, field: str) -> OutputFormat | None:
        if self.type == "text" or (self.type is None and self.schema is None):
            return None
        if self.type == "json_object":
            return OutputFormat("json", None, field, may_be_cut=True)
        if self.schema is None:
            raise invalid(f"{field}.schema", "it is required")
        check_nesting(self.schema, f"{field}.schema")
        is_strict, may_be_cut = self.strict is not False, not self.strict
        return OutputFormat("json", self.schema, f"{field}.schema", is_strict, may_be_cut)


class TextConfig(Struct):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningConfig(Struct):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None  # the older name of `summary`
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    experimental: Json | None = None

    def checked_effort(self, field: str) -> str | None:
        if any((self.experimental or {}).values()):
            raise invalid(f"{field}.experimental", "it is not supported")
        return self.effort


class Item(Struct):
    """Has the fields of every type of item."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    encrypted_content: str | None = None
    author: str | None = None
    recipient: str | None = None
    # These belong to tool calls and their results.
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    action: str | Json | None = None
    operation: Json | None = None
    output: str | list[ItemPart] | Json | None = None
    # These change the configuration.
    tools: list[ResponsesTool] | ToolUpdate | None = None
    reasoning: ReasoningConfig | None = None
    text: str | TextConfig | None = None
    # These belong to tools that OpenAI hosts. The model sees them only as text.
    actions: Any = None
    queries: Any = None
    code: Any = None
    server_label: Any = None
    approve: Any = None
    reason: Any = None
    revised_prompt: Any = None
    current_time: Any = None
    deadline: Any = None
    result: Any = None
    results: Any = None
    outputs: Any = None
    error: Any = None

    @property
    def is_reference(self) -> bool:
        is_bare = bool(self.id) and self.role is None and self.content is None
        return self.type == "item_reference" if self.type else is_bare

    @property
    def is_unfinished(self) -> bool:
        return self.status in ("in_progress", "incomplete")
