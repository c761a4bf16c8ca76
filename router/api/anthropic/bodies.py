"""The request body of Anthropic's Messages routes. A null field counts as absent."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton.specs import SamplingOptions
from router.api.anthropic.blocks import Part, Turn
from router.api.anthropic.tools import MessagesChoice, MessagesTool, MessagesToolset
from router.api.anthropic.turns import Conversation
from router.api.http.types import Json
from router.api.openai.bodies import CacheSalt, StopString
from router.errors import Problem, RequestError, invalid
from router.limits import MAX_MESSAGES, check_nesting
from router.request import Chat, OutputFormat, Request, ToolChoice
from router.thread_pool import checked


class MessagesFormat(Struct):
    type: Literal["json_schema"] | None = None
    schema: Json | None = None

    def normalized(self, field: str) -> OutputFormat:
        if self.schema is None:
            raise invalid(field, "it is required")
        check_nesting(self.schema, field)
        return OutputFormat("json", self.schema, field)


class OutputConfig(Struct):
    format: MessagesFormat | None = None
    effort: str | None = None
    task_budget: Json | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None
    keep: Literal["all"] | None = None  # Moonshot's extension


class KeptTurns(Struct):
    type: str
    value: Annotated[int, Meta(ge=0)] = 1


class ContextEdit(Struct):
    type: str
    keep: Literal["all"] | KeptTurns | None = None


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None

    def thinking_turns(self) -> int | None:
        """Returns how many of the last turns keep their reasoning, or None if no edit says."""
        turns = None
        for index, edit in enumerate(checked(self.edits or ())):
            field = f"context_management.edits[{index}]"
            if edit.type != "clear_thinking_20251015":
                # Claude Code looks for this wording, and then sends its request without the edit.
                strategy = f"the {edit.type[:50]!r} context management strategy"
                message = f"Baton does not support {strategy}, which `{field}` asks for."
                raise RequestError(Problem.INVALID, message, field)
            match edit.keep:
                case "all" | KeptTurns(type="all"):
                    turns = MAX_MESSAGES
                case None:
                    turns = 1
                case KeptTurns(type="thinking_turns", value=value):
                    turns = value
                case _:
                    raise invalid(f"{field}.keep.type", "it should be `thinking_turns` or `all`")
        return turns


class MessagesBody(SamplingOptions, kw_only=True):
    tool_schema_key: ClassVar[str] = "input_schema"

    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: str | None = None
    system: str | list[Part] | None = None
    stop_sequences: Annotated[list[StopString], Meta(max_length=32)] | None = None
    stream: bool | None = None
    cache_salt: CacheSalt | None = None
    chat_template_kwargs: Json | None = None  # vLLM's extension
    thinking: ThinkingConfig | None = None
    context_management: ContextManagement | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesChoice | None = None
    output_config: OutputConfig | None = None
    output_format: MessagesFormat | None = None  # the older place for `output_config.format`
    # These are parsed only so that they can be rejected.
    compaction: Json | None = None
    container: str | Json | None = None
    mcp_servers: list[Any] | None = None
    resumption: Json | None = None
    thread: Json | None = None

    def request(self, tools: MessagesToolset) -> Request:
        self._reject_server_features()
        thinking = self.thinking or ThinkingConfig()
        is_thinking = None if thinking.type is None else thinking.type != "disabled"
        conversation = Conversation(self.system, self.messages, tools)
        choice = self.tool_choice.normalized() if self.tool_choice else ToolChoice()
        conversation.load(choice.names or ())
        kept = self.context_management.thinking_turns() if self.context_management else None
        if kept is not None:
            conversation.keep_thinking(kept)
        last = conversation.messages[-1]
        continues = last["role"] == "assistant" and "tool_calls" not in last
        check_nesting(self.chat_template_kwargs, "chat_template_kwargs")
        chat = Chat(
            conversation.messages,
            variables=self.chat_template_kwargs or {},
            tools=tools.initial,
            tool_choice=tools.restrict(choice),
            thinking=is_thinking,
            effort=self._effort(),
            keeps_reasoning=True if kept is not None or thinking.keep else None,
            continues=continues,
        )
        return Request(
            prompt=chat,
            prompt_field="messages",
            options=SamplingOptions(**self.given()),
            format=self._format(),
            stop=self.stop_sequences or [],
            thinking_budget=None if is_thinking is False else thinking.budget_tokens,
            salt=self.cache_salt,
        )

    @property
    def hides_thinking(self) -> bool:
        """`updates` and `titles` hide the reasoning too, and no served model writes either."""
        return bool(self.thinking and self.thinking.display not in (None, "summarized"))

    def _reject_server_features(self) -> None:
        stateless = "Baton keeps no conversations, so each request needs all its messages"
        config = self.output_config or OutputConfig()
        for field, is_asked, why in (
            ("container", self.container, "Baton runs no code for a model"),
            ("mcp_servers", self.mcp_servers, "Baton does not connect to MCP servers"),
            ("resumption", (self.resumption or {}).get("type") == "enabled", stateless),
            ("thread", self.thread, stateless),
            ("output_config.task_budget", config.task_budget, "use `max_tokens` instead"),
        ):
            if is_asked:
                raise invalid(field, f"it is not supported; {why}")

    def _effort(self) -> str | None:
        """The latest turn that sets an effort overrides the request's."""
        configs = (*(turn.output_config for turn in reversed(self.messages)), self.output_config)
        return next((config.effort for config in configs if config and config.effort), None)

    def _format(self) -> OutputFormat | None:
        if self.output_config and self.output_config.format:
            return self.output_config.format.normalized("output_config.format.schema")
        return self.output_format.normalized("output_format.schema") if self.output_format else None
