"""A request's tools: which are declared at the top of the prompt, and which are loaded later."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from msgspec import Struct

from router.api.anthropic.builtin_tools import BuiltinTool, declare_builtin
from router.api.http.types import Json
from router.api.openai.tools import function_tool
from router.errors import invalid
from router.limits import MAX_TOOL_NAME, check_nesting
from router.request import ToolChoice
from router.thread_pool import checked


class MessagesTool(BuiltinTool, kw_only=True):
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None

    @property
    def is_search(self) -> bool:
        return (self.type or "").startswith("tool_search_tool_")

    def normalized(self, field: str) -> Json:
        description, schema = self._declaration(field)
        if not self.name:
            raise invalid(f"{field}.name", "it is required")
        if self.allowed_callers and "direct" not in self.allowed_callers:
            complaint = "it needs `direct`, because Baton runs no code that could call a tool"
            raise invalid(f"{field}.allowed_callers", complaint)
        check_nesting(schema, f"{field}.input_schema")
        if self.input_examples:
            check_nesting(self.input_examples, f"{field}.input_examples")
            examples = (json.dumps(each, ensure_ascii=False) for each in self.input_examples)
            description = "\n".join(filter(None, (description, "Example inputs:", *examples)))
        return function_tool(self.name, description, schema, self.strict)

    def _declaration(self, field: str) -> tuple[str | None, Json | None]:
        if self.type in (None, "custom"):
            return self.description, self.input_schema
        if builtin := declare_builtin(self):
            return builtin
        raise invalid(
            f"{field}.type",
            f"{self.type!r:.60} is not available: Baton runs no tools itself, and declares only "
            "the client's own and `bash`, `text_editor`, `memory`, `computer` and `wait`",
        )


class MessagesChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] | None = None
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def normalized(self) -> ToolChoice:
        if self.type == "none":
            return ToolChoice("none")
        if self.type != "tool":
            parallel = not self.disable_parallel_tool_use
            return ToolChoice("required" if self.type == "any" else "auto", None, parallel)
        if self.name is None:
            raise invalid("tool_choice.name", "it is required")
        return ToolChoice("required", (self.name,), parallel=False)


class MessagesToolset:
    """Tracks which tools are defined, declared and removed as a conversation is read."""

    def __init__(self, tools: list[MessagesTool]) -> None:
        self.initial: list[Json] = []  # the tools at the top of the prompt
        self.fields: dict[str, str] = {}  # by name, the request field that defined a tool
        self._known: dict[str, Json] = {}
        self._declared: set[str] = set()
        self._removed: set[str] = set()
        # Baton does not run Anthropic's tool search, so it declares every tool a search could find.
        defers = not any(tool.is_search for tool in tools)
        for index, tool in enumerate(checked(tools)):
            if tool.is_search:
                continue
            if tool.name in self._known:
                complaint = f"another tool is also called {tool.name[:MAX_TOOL_NAME]!r}"
                raise invalid(f"tools[{index}]", complaint)
            name = self.define(tool, f"tools[{index}]")
            if not (defers and tool.defer_loading):
                self.initial += self.load([name])

    def define(self, tool: MessagesTool, field: str) -> str:
        """Returns the tool's name. Once loaded, it replaces any earlier tool of that name."""
        normalized = tool.normalized(field)
        name: str = normalized["function"]["name"]
        self._known[name], self.fields[name] = normalized, field
        self._declared.discard(name)
        return name

    def load(self, names: Iterable[str | None]) -> list[Json]:
        """Returns the tools to declare now. It skips those that the client no longer offers."""
        new = [n for n in dict.fromkeys(names) if n in self._known and n not in self._declared]
        self._declared.update(new)
        return [self._known[name] for name in new]

    def schema(self, name: str) -> Json | None:
        return self._known[name]["function"].get("parameters") if name in self._known else None

    def set_removed(self, name: str, is_removed: bool) -> None:
        (self._removed.add if is_removed else self._removed.discard)(name)

    def restrict(self, choice: ToolChoice) -> ToolChoice:
        """A removed tool stays declared, so the prompt stays cached, but it cannot be called."""
        if not self._removed or choice.mode == "none":
            return choice
        names = choice.names or sorted(self._declared)
        return replace(choice, names=tuple(name for name in names if name not in self._removed))
