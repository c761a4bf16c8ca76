"""The body of Anthropic's Messages routes. Unknown fields are ignored; null is absent."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.specs import SamplingOptions
from router.api.anthropic.turns import Part, Turn, plain_messages
from router.api.bodies import CacheSalt, StopString
from router.api.delivery import Json
from router.errors import invalid
from router.limits import MAX_MESSAGES, check_nesting
from router.request import Chat, OutputFormat, Request, ToolChoice


class MessagesTool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def plain(self, field: str) -> Json:
        check_nesting(self.input_schema, f"{field}.input_schema")
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        given = {key: value for key, value in function.items() if value is not None}
        return {"type": "function", "function": given}


class MessagesChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] | None = None
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def plain(self) -> ToolChoice:
        if self.type == "none":
            return ToolChoice("none")
        if self.type != "tool":
            parallel = not self.disable_parallel_tool_use
            return ToolChoice("required" if self.type == "any" else "auto", None, parallel)
        if self.name is None:
            raise invalid("tool_choice.name", "it is required")
        return ToolChoice("required", (self.name,), parallel=False)


class MessagesFormat(Struct):
    type: Literal["json_schema"] | None = None
    schema: Json | None = None

    def wanted(self, field: str) -> OutputFormat:
        check_nesting(self.schema, field)
        return OutputFormat("json", self.schema, field)


class OutputConfig(Struct):
    format: MessagesFormat | None = None


class ThinkingConfig(Struct):
    type: str | None = None


class MessagesBody(SamplingOptions, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: str | None = None
    system: str | list[Part] | None = None
    stop_sequences: Annotated[list[StopString], Meta(max_length=16)] | None = None
    stream: bool | None = None
    cache_salt: CacheSalt | None = None
    thinking: ThinkingConfig | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesChoice | None = None
    output_config: OutputConfig | None = None
    output_format: MessagesFormat | None = None  # the older place for `output_config.format`

    def request(self) -> Request:
        tools = [tool.plain(field) for field, tool in self.own_tools().items()]
        choice = self.tool_choice.plain() if self.tool_choice else ToolChoice()
        variables = {"thinking": False} if self.thinking == ThinkingConfig("disabled") else {}
        return Request(
            prompt=Chat(plain_messages(self.system, self.messages), variables, tools, choice),
            prompt_field="messages",
            options=SamplingOptions(**self.given()),
            format=self._format(),
            stop=self.stop_sequences or [],
            salt=self.cache_salt,
        )

    def own_tools(self) -> dict[str, MessagesTool]:
        """By field. Anthropic's built-in tools are skipped, since agents send them unasked."""
        tools = enumerate(self.tools or ())
        return {f"tools[{i}]": tool for i, tool in tools if tool.type in (None, "custom")}

    def _format(self) -> OutputFormat | None:
        if self.output_config and self.output_config.format:
            return self.output_config.format.wanted("output_config.format.schema")
        return self.output_format.wanted("output_format.schema") if self.output_format else None
