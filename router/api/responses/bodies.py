"""The body of OpenAI's Responses route. Unknown fields are ignored; null is absent."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.specs import SamplingOptions, TokenCount
from router.api.bodies import CacheSalt
from router.api.delivery import Json
from router.api.responses.items import Item, plain_messages
from router.api.responses.tools import (
    Declared,
    ResponsesChoice,
    ResponsesTool,
    declare,
    plain_choice,
)
from router.errors import invalid
from router.limits import MAX_MESSAGES, check_nesting
from router.request import Chat, OutputFormat, Request

_STATEFUL = {
    "previous_response_id": "send the whole conversation in `input`",
    "conversation": "send the whole conversation in `input`",
    "prompt": "send the prompt's text in `instructions`",
    "background": "wait for the response, or stream it",
}


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] | None = None
    schema: Json | None = None

    def wanted(self) -> OutputFormat | None:
        field = "text.format.schema"
        if self.type != "json_schema":
            return OutputFormat("json", None, "text.format") if self.type == "json_object" else None
        if self.schema is None:
            raise invalid(field, "it is required")
        check_nesting(self.schema, field)
        return OutputFormat("json", self.schema, field)


class TextConfig(Struct):
    format: TextFormat | None = None


class ReasoningConfig(Struct):
    effort: str | None = None
    summary: str | None = None


class ResponsesBody(SamplingOptions, kw_only=True):
    model: str | None = None
    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    stream: bool | None = None
    reasoning: ReasoningConfig | None = None
    text: TextConfig | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ResponsesChoice | None = None
    parallel_tool_calls: bool | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    cache_salt: CacheSalt | None = None
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    prompt: Json | None = None
    background: bool | None = None

    def request(self) -> Request:
        for field, advice in _STATEFUL.items():
            if getattr(self, field):
                raise invalid(field, f"this server keeps no state between requests; {advice}")
        return Request(
            prompt=self._chat(),
            prompt_field="input",
            options=SamplingOptions(max_tokens=self.max_output_tokens).over(self),
            format=self.text.format.wanted() if self.text and self.text.format else None,
            session=self.prompt_cache_key,
            salt=self.cache_salt,
        )

    def declared_tools(self) -> list[Declared]:
        found = declare(self.tools, "tools")
        for index, item in enumerate(self._items()):
            if item.type == "additional_tools":
                found += declare(item.tools, f"input[{index}].tools")
        return found

    def _items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        return self.input or []

    def _chat(self) -> Chat:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = system + plain_messages(self._items())
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise invalid("input", f"with `instructions`, it needs 1 to {MAX_MESSAGES} messages")
        tools = self.declared_tools()
        return Chat(
            messages,
            {"thinking": False} if self.reasoning and self.reasoning.effort == "none" else {},
            [each.plain() for each in tools],
            plain_choice(self.tool_choice or "auto", self.parallel_tool_calls is not False),
            frozenset(each.name for each in tools if each.tool.type == "custom"),
        )
