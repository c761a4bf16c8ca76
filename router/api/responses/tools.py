"""Normalizes the `tools` and `tool_choice` of the Responses API."""

import json
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from router.api.http.types import Json
from router.api.openai.tools import function_tool
from router.api.responses.builtin import BUILT_INS, with_skills
from router.errors import invalid
from router.limits import check_nesting
from router.request import ToolChoice, custom_tool

_NAMED = (None, "function", "custom")


class InputFormat(Struct):
    syntax: str | None = None
    definition: str | None = None


class Environment(Struct):
    type: str | None = None
    skills: list[Json] | None = None


class FlatTool(Struct, kw_only=True):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    output_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None
    format: InputFormat | None = None  # of a custom tool
    execution: Literal["client", "server"] | None = None  # of a tool search
    environment: Environment | str | None = None  # a shell tool gives the object form


class ResponsesTool(FlatTool, kw_only=True):
    tools: list[FlatTool] | None = None  # of a namespace


class NamedTool(Struct, kw_only=True, omit_defaults=True):
    type: str | None = None
    name: str | None = None
    namespace: str | None = None

    @property
    def shown_name(self) -> str:
        """The name that the model sees. It is empty for a tool that OpenAI hosts."""
        if self.type in _NAMED:
            return full_name(self.namespace, self.name)
        return self.type if self.type in BUILT_INS else ""


class ResponsesChoice(NamedTool, kw_only=True):
    mode: Literal["auto", "required"] | None = None
    tools: list[NamedTool] | None = None


@dataclass(frozen=True)
class DeclaredTool:
    """A tool that the model may call."""

    tool: FlatTool
    field: str
    namespace: str | None = None
    preface: str | None = None  # the description of its namespace

    @property
    def name(self) -> str:
        is_named = self.tool.type in _NAMED
        return full_name(self.namespace, self.tool.name) if is_named else str(self.tool.type)

    @property
    def has_grammar(self) -> bool:
        return bool(self.tool.format and self.tool.format.definition)

    def normalized(self) -> Json:
        tool, built_in = self.tool, BUILT_INS.get(self.tool.type or "")
        check_nesting(tool.parameters, f"{self.field}.parameters")
        if tool.type == "custom":
            return custom_tool(self.name, self._description())
        parameters = built_in.parameters if built_in and not tool.parameters else tool.parameters
        return function_tool(self.name, self._description(), parameters, tool.strict)

    def _description(self) -> str | None:
        """The description also carries everything that a chat template has no field for."""
        tool, notes = self.tool, []
        if built_in := BUILT_INS.get(tool.type or ""):
            skills = tool.environment.skills if isinstance(tool.environment, Environment) else None
            check_nesting(skills, f"{self.field}.environment.skills")
            return with_skills(tool.description or built_in.description, skills or [])
        if self.preface:
            notes.append(f"About all `{full_name(self.namespace, '*')}` tools: {self.preface}")
        if tool.output_schema:
            check_nesting(tool.output_schema, f"{self.field}.output_schema")
            schema = json.dumps(tool.output_schema, ensure_ascii=False)
            notes.append(f"The result is JSON with this schema: {schema}")
        # The grammar is not enforced, but it may be all that tells the model what to write.
        if tool.format and tool.format.definition:
            rule = f"The input must match this {tool.format.syntax or 'formal'} grammar:"
            notes += [rule, tool.format.definition]
        return "\n".join(filter(None, (tool.description, *notes))) or tool.description


def declare(tool: ResponsesTool, field: str) -> list[DeclaredTool]:
    """Returns the tool itself, a namespace's members, or nothing for a tool that is left out."""
    if tool.type == "namespace":
        # One member is enough to carry the namespace's description, which may be long.
        members = list(enumerate(tool.tools or ()))
        carrier = next((index for index, member in members if not member.defer_loading), 0)
        return [
            DeclaredTool(member, place, tool.name, tool.description if index == carrier else None)
            for index, member in members
            if _is_shown(member, place := f"{field}.tools[{index}]")
        ]
    return [DeclaredTool(tool, field)] if _is_shown(tool, field) else []


def _is_shown(tool: FlatTool, field: str) -> bool:
    """Rejects a tool that the server would have to run, unless it can be left out."""
    if is_web_search(tool.type):
        return False  # Codex sends this tool with every request, so it cannot be an error.
    if tool.type == "tool_search" and tool.execution != "client":
        # With no search to find them, deferred tools are all declared from the start.
        return tool.execution is None and tool.parameters is not None
    if tool.type not in _NAMED and tool.type not in BUILT_INS:
        complaint = f"{str(tool.type)[:50]!r} tools are not supported; declare a function instead"
        raise invalid(f"{field}.type", complaint)
    if getattr(tool.environment, "type", tool.environment) not in (None, "local"):
        raise invalid(f"{field}.environment", "this server has no containers, so it must be local")
    if tool.allowed_callers and "direct" not in tool.allowed_callers:
        raise invalid(f"{field}.allowed_callers", "this server runs no programs that call tools")
    return True


def is_web_search(kind: str | None) -> bool:
    return (kind or "").startswith("web_search")


def full_name(namespace: str | None, name: str | None) -> str:
    """Chat templates have no namespaces, so the namespace becomes a prefix of the name."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and name else name or ""


def normalize_choice(
    choice: Literal["none", "auto", "required"] | ResponsesChoice, parallel: bool
) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, None, parallel)
    if choice.type == "allowed_tools":
        if choice.tools is None:
            raise invalid("tool_choice.tools", "it is required")
        names = (_chosen(each) for each in choice.tools if not is_web_search(each.type))
        return ToolChoice(choice.mode or "auto", tuple(names), parallel)
    return ToolChoice("required", (_chosen(choice),), parallel=False)


def _chosen(tool: NamedTool) -> str:
    if not tool.shown_name:
        complaint = "it should name a function, a custom tool, or a tool that the client runs"
        raise invalid("tool_choice", complaint)
    return tool.shown_name
