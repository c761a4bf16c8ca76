"""Tools of the Responses API, and the choice among them."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from router.api.delivery import Json
from router.errors import invalid
from router.limits import check_nesting
from router.request import ToolChoice, custom_tool

_CALLABLE = (None, "function", "custom")


class InputFormat(Struct):
    syntax: str | None = None
    definition: str | None = None


class FlatTool(Struct, kw_only=True):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: InputFormat | None = None


class ResponsesTool(FlatTool, kw_only=True):
    tools: list[FlatTool] | None = None  # of a namespace


class NamedTool(Struct, kw_only=True, omit_defaults=True):
    type: str | None = None
    name: str | None = None
    namespace: str | None = None


class ResponsesChoice(NamedTool, kw_only=True):
    mode: Literal["auto", "required"] | None = None
    tools: list[NamedTool] | None = None


@dataclass(frozen=True)
class Declared:
    """A tool that the model may call."""

    tool: FlatTool
    field: str
    namespace: str | None = None

    @property
    def name(self) -> str:
        return full_name(self.namespace, self.tool.name)

    def plain(self) -> Json:
        tool = self.tool
        check_nesting(tool.parameters, f"{self.field}.parameters")
        if tool.type == "custom":
            return custom_tool(self.name, _with_grammar(tool))
        function = {
            "name": self.name,
            "description": tool.description,
            "parameters": tool.parameters,
            "strict": tool.strict,
        }
        given = {key: value for key, value in function.items() if value is not None}
        return {"type": "function", "function": given}


def declare(tools: list[ResponsesTool] | None, field: str) -> list[Declared]:
    """OpenAI's built-in tools are skipped, since agents send them unasked."""
    found = []
    for index, tool in enumerate(tools or ()):
        place = f"{field}[{index}]"
        if tool.type == "namespace":
            members = enumerate(tool.tools or ())
            found += [Declared(member, f"{place}.tools[{i}]", tool.name) for i, member in members]
        else:
            found.append(Declared(tool, place))
    return [each for each in found if each.tool.type in _CALLABLE]


def full_name(namespace: str | None, name: str | None) -> str:
    """Chat formats have no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and name else name or ""


def plain_choice(
    choice: Literal["none", "auto", "required"] | ResponsesChoice, parallel: bool
) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, None, parallel)
    if choice.type == "allowed_tools":
        if choice.tools is None:
            raise invalid("tool_choice.tools", "it is required")
        names = (full_name(t.namespace, t.name) for t in choice.tools if t.type in _CALLABLE)
        return ToolChoice(choice.mode or "auto", tuple(names), parallel)
    if choice.type not in _CALLABLE or not choice.name:
        raise invalid("tool_choice", "it should give the `name` of a function or a custom tool")
    return ToolChoice("required", (full_name(choice.namespace, choice.name),), parallel=False)


def _with_grammar(tool: FlatTool) -> str | None:
    """The grammar is not enforced, but it may be all that tells the model what to write."""
    if not (tool.format and tool.format.definition):
        return tool.description
    rule = f"The input must match this {tool.format.syntax or 'formal'} grammar:"
    return "\n".join(filter(None, (tool.description, rule, tool.format.definition)))
