"""Normalizes the `tools` and `tool_choice` of the OpenAI chat API, and other servers' variants."""

from collections.abc import Iterable
from typing import Any

from router.api.http.misspellings import check_schema_key, check_spelling
from router.api.http.types import Json
from router.errors import invalid
from router.request import Chat, ToolChoice, custom_tool
from router.thread_pool import checked

_KEYS = ("name", "description", "parameters", "strict")
_OTHER_SCHEMA_KEYS = ("input_schema", "inputSchema")  # Anthropic's and MCP's


class ChatToolset:
    """The tools of one request, wherever in it they are declared."""

    def __init__(self) -> None:
        self.custom: set[str] = set()  # the names of the tools that take free text
        self.with_grammars: set[str] = set()  # the custom tools whose text has a grammar
        self.fields: dict[str, str] = {}  # by name, the request field that last declared a tool
        self.deferred: dict[str, Json] = {}  # by name, the tools that wait for a `tool_reference`

    def declare(self, tools: list[Json], field: str) -> list[Json]:
        """Registers the tools, and returns those that are not deferred."""
        loaded = []
        for index, tool in enumerate(checked(tools)):
            normalized = self._normalize(tool, f"{field}[{index}]")
            name = str(normalized["function"].get("name"))
            self.fields[name] = f"{field}[{index}]"
            if normalized["function"].pop("defer_loading", None) or tool.get("defer_loading"):
                self.deferred[name] = normalized
            else:
                loaded.append(normalized)
        return loaded

    def load(self, names: Iterable[str | None]) -> list[Json]:
        """Returns the named tools that were still deferred, and marks them as loaded."""
        return [self.deferred.pop(name) for name in names if name in self.deferred]

    def _normalize(self, tool: Json, field: str) -> Json:
        kind = tool.get("type") or "function"
        if kind not in ("function", "custom"):
            raise invalid(f"{field}.type", "only `function` and `custom` are supported")
        outer = {k: v for k, v in tool.items() if k not in ("type", kind) and v is not None}
        inner = tool.get(kind) or outer
        if not isinstance(inner, dict):
            raise invalid(f"{field}.{kind}", "it should be an object")
        given = {key: value for key, value in inner.items() if value is not None}
        # Some clients put `strict` or the schema beside `function` and not in it.
        for key in (*_KEYS, *_OTHER_SCHEMA_KEYS):
            if key in outer:
                given.setdefault(key, outer[key])
        if kind == "custom":
            name, description = given.get("name"), _with_grammar(given, field)
            self.custom.add(str(name))
            if description != given.get("description"):
                self.with_grammars.add(str(name))
            return custom_tool(name, description)
        function = _with_parameters(given)
        every = outer | function
        check_spelling(every, _KEYS, field)
        check_schema_key(every, "parameters", field)
        return {"type": "function", "function": function}


def function_tool(name: str, description: str | None, schema: Json | None, strict: Any) -> Json:
    fields = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def declare_last(tools: list[Json], messages: list[Json], continues: bool) -> None:
    """Declares tools at the end of the chat, but before a message that the reply continues."""
    if tools:
        loading = {"role": "system", "content": "", "tools": tools}
        messages.insert(len(messages) - continues, loading)


def client_tool_fields(chat: Chat, by_name: dict[str, str]) -> dict[str, str]:
    """Maps the router's `tools[i]`, which counts only callable tools, to the client's field."""
    names = (tool["function"]["name"] for tool in chat.callable_tools)
    return {f"tools[{index}]": by_name[name] for index, name in enumerate(names)}


def client_paths(paths: Iterable[str], fields: dict[str, str], schema_key: str) -> tuple[str, ...]:
    """Rewrites paths such as `tools[0].parameters.x` with the result of `client_tool_fields`."""
    return tuple(
        fields[head] + dot + rest.replace("parameters", schema_key, 1) if head in fields else path
        for path in paths
        for head, dot, rest in [path.partition(".")]
    )


def _with_parameters(given: Json) -> Json:
    """Renames another API's schema key in place, because key order shows in the prompt."""
    other = next((key for key in _OTHER_SCHEMA_KEYS if key in given), None)
    if not other or given.get("parameters"):
        return given
    return {"parameters" if k == other else k: v for k, v in given.items() if k != "parameters"}


def _with_grammar(tool: Json, field: str) -> Any:
    """Appends a custom tool's grammar to its description, which may not explain the input."""
    match tool.get("format"):
        case None | {"type": "text"}:
            return tool.get("description")
        case {"grammar": {"definition": str(text), **rest}} | {"definition": str(text), **rest}:
            rule = f"The input must match this {rest.get('syntax') or 'formal'} grammar:"
            return "\n".join(filter(None, (str(tool.get("description", "")), rule, text)))
    raise invalid(f"{field}.custom.format", "it should be text, or have `grammar.definition`")


def normalize_choice(choice: str | Json | None, parallel: bool) -> ToolChoice:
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
