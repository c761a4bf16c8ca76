"""The request body of OpenAI's Responses route. A null field counts as absent."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from baton.specs import SamplingOptions, TokenCount
from router.api.http.types import Json
from router.api.openai.bodies import Body
from router.api.openai.thinking import NO_EFFORT, Budget
from router.api.openai.tools import client_paths, client_tool_fields, declare_last
from router.api.openai.unsupported import CHAT_UNSUPPORTED, UnsupportedFields, reject
from router.api.responses.history import NO_STATE, History
from router.api.responses.items import Item, ReasoningConfig, TextConfig
from router.api.responses.tools import (
    ResponsesChoice,
    ResponsesTool,
    is_web_search,
    normalize_choice,
)
from router.api.responses.toolset import ResponsesToolset
from router.errors import ContextOverflow, RequestError, invalid
from router.limits import MAX_MESSAGES, check_nesting
from router.request import Chat, OutputFormat, Request
from router.thread_pool import checked

_UNSUPPORTED = UnsupportedFields(
    CHAT_UNSUPPORTED.fields
    | reject("only chat and text completions score a prompt", "prompt_logprobs", neutral=())
    | reject(
        "use `previous_response_id`, or send the whole conversation in `input`",
        *("conversation", "previous_input_messages"),
    )
    | reject("this server keeps no prompts; send the text in `instructions`", "prompt")
    | reject("this server does not compact; use `truncation`", "context_management")
    | reject("this server runs no agents; let the client start them", "multi_agent.enabled")
    | reject("send the request with `max_output_tokens: 1`", "prompt_cache_options.prewarm")
    | reject("only the standard mode is supported", "reasoning.mode", neutral=("standard",))
    | reject("images are not compressed", "image.context_compression", neutral=("auto", "disabled"))
    | reject("a response has only one output", "n", neutral=(1,))
    | reject("the chat template adds those that a chat needs", "add_special_tokens")
    | reject(
        "a response cannot include this",
        *("enable_response_messages", "return_token_ids", "return_tokens_as_token_ids"),
        "stream_options.continuous_usage_stats",
    )
    | reject(
        "it is a field of chat completions; use `reasoning.effort` or `thinking_token_budget`",
        *("reasoning_effort", "thinking", "enable_thinking", "thinking_budget"),
        *("reasoning.max_tokens", "reasoning_budget", "max_thinking_tokens"),
        "custom_params.thinking_budget",
        neutral=(),
    )
    | reject("use `reasoning.effort`", "reasoning.enabled", neutral=(True,))
    | reject("use `include_reasoning`", "reasoning.exclude")
    | reject("use `continue_final_message`", "add_generation_prompt", neutral=(True,))
    | reject("put the conversation and its documents in `input`", "messages", "documents")
)
_OPEN_CHOICES = (None, "auto", "required", "allowed_tools")
KEEPS_REASONING = {"all_turns": True, "current_turn": False, "auto": None}
# Open models have no verbosity setting, but Codex always sends one, so it becomes an instruction.
_VERBOSITY = {"low": "Keep your answers concise.", "high": "Give detailed answers."}


class ResponsesBody(Body, kw_only=True, dict=True):
    unsupported: ClassVar[UnsupportedFields] = _UNSUPPORTED
    tool_schema_key: ClassVar[str] = "parameters"

    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    background: bool | None = None
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    reasoning: ReasoningConfig | None = None
    text: TextConfig | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ResponsesChoice | None = None
    parallel_tool_calls: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: list[str] | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: Budget | None = None

    def request(self) -> Request:
        logprobs = (self.top_logprobs or 0) if self.wants_logprobs else None
        request = self._request(self._chat, "input", logprobs)
        request.options = SamplingOptions(max_tokens=self.max_output_tokens).over(request.options)
        if self.thinking_token_budget != -1:
            request.thinking_budget = self.thinking_token_budget
        return request

    def references(self) -> dict[int, str]:
        """The ids of the stored items that `input` refers to, by their place in it."""
        items = enumerate(checked(self.input)) if isinstance(self.input, list) else ()
        return {index: item.id or "" for index, item in items if item.is_reference}

    @cached_property
    def earlier(self) -> list[Item]:
        """The items of the turns before. A caller that can load them sets this."""
        if self.previous_response_id:
            raise invalid("previous_response_id", NO_STATE)
        return []

    def includes(self, name: str) -> bool:
        return name in (self.include or ())

    @cached_property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or self.includes("message.output_text.logprobs")

    @property
    def wants_summary(self) -> bool:
        given = self.reasoning or ReasoningConfig()
        return (given.summary or given.generate_summary) not in (None, "none")

    @cached_property
    def history(self) -> History:
        history = History(
            ResponsesToolset(self.tools or []),
            self.reasoning.checked_effort("reasoning") if self.reasoning else None,
            self.text.format.normalized("text.format") if self.text and self.text.format else None,
        )
        given = self.input
        items = [Item(role="user", content=given)] if isinstance(given, str) else given or []
        if len(self.earlier) + len(items) > MAX_MESSAGES:
            raise invalid("input", f"with the earlier turns, it has over {MAX_MESSAGES} items")
        for index, item in enumerate(checked(self.earlier)):
            history.add(item, f"previous_response_id[{index}]")
        for index, item in enumerate(checked(items)):
            history.add(item, f"input[{index}]")
        return history

    def client_error(self, error: RequestError) -> RequestError:
        """Rewrites an error to name this API's fields, such as `input` for `messages`."""
        if isinstance(error, ContextOverflow):  # Clients look for OpenAI's words.
            message = f"Your input exceeds the context window of this model. {error.message}"
            return RequestError(error.problem, message, error.field)
        return error.renamed(self._tool_fields(self._chat) | {"messages": "input"})

    def unenforced(self, chat: Chat, places: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the client's paths for unenforced keywords, and for tools that were left out."""
        own = client_paths(places, self._tool_fields(chat), "parameters")
        may_search = getattr(self.tool_choice, "type", self.tool_choice) in _OPEN_CHOICES
        tools = enumerate(self.tools or ()) if may_search else ()
        return (*own, *(f"tools[{index}]" for index, tool in tools if is_web_search(tool.type)))

    def _tool_fields(self, chat: Chat) -> dict[str, str]:
        return client_tool_fields(chat, {n: t.field for n, t in self.history.tools.known.items()})

    def _formats(self) -> Iterator[OutputFormat]:
        if self.history.format:
            yield self.history.format
        yield from super()._formats()

    @cached_property
    def _chat(self) -> Chat:
        history, tools = self.history, self.history.tools
        choice = normalize_choice(self.tool_choice or "auto", self.parallel_tool_calls is not False)
        messages = history.messages()
        # A grammar constrains only new text, so JSON that was cut off is generated again.
        resumes = history.is_unfinished and not (self.output_format() and messages[-1]["content"])
        continues = resumes or bool(self.continue_final_message)
        length = _VERBOSITY.get((self.text and self.text.verbosity) or "")
        if self.instructions or (messages and length):
            system = "\n\n".join(filter(None, (self.instructions, length)))
            messages.insert(0, {"role": "system", "content": system})
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise invalid("input", f"with `instructions`, it needs 1 to {MAX_MESSAGES} messages")
        if self.continue_final_message and messages[-1]["role"] != "assistant":
            complaint = "only a last message from the assistant can be continued"
            raise invalid("continue_final_message", complaint)
        check_nesting(self.chat_template_kwargs, "chat_template_kwargs")
        chosen = [each.normalized() for each in tools.load_deferred(choice.names or ())]
        declare_last(chosen, messages, continues)
        # `custom_tools` stays empty, because `CustomCall` needs the JSON that the model generated.
        return Chat(
            messages,
            self.chat_template_kwargs or {},
            [each.normalized() for each in tools.initial],
            tools.restrict(choice),
            tools_with_grammars=frozenset(n for n, each in tools.known.items() if each.has_grammar),
            thinking=history.effort not in NO_EFFORT if history.effort else None,
            effort=None if history.effort in NO_EFFORT else history.effort,
            keeps_reasoning=KEEPS_REASONING.get((self.reasoning and self.reasoning.context) or ""),
            continues=continues,
        )
