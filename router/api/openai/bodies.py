"""The request bodies of the OpenAI and Workers AI routes. A null field counts as absent."""

from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from baton.specs import SamplingOptions, TokenCount
from router.api.http.types import Json
from router.api.openai.formats import FormatFields
from router.api.openai.messages import Message, normalize_message
from router.api.openai.replies import ReplyStyle
from router.api.openai.thinking import NO_EFFORT, Budget, CustomParams, Reasoning, Thinking
from router.api.openai.tools import ChatToolset, declare_last, normalize_choice
from router.api.openai.unsupported import (
    CHAT_UNSUPPORTED,
    COMPLETION_UNSUPPORTED,
    UnsupportedFields,
)
from router.errors import invalid
from router.limits import MAX_CHOICES, MAX_MESSAGES, check_nesting
from router.request import Chat, Request
from router.thread_pool import checked

StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
CacheSalt = Annotated[
    str,
    Meta(max_length=256, description="Only requests of one account and salt share cached blocks."),
]
_TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
_Count = Annotated[int, Meta(ge=0)]
_BadWords = Annotated[list[Annotated[str, Meta(max_length=256)]], Meta(max_length=1024)]
_TEMPLATE_SWITCHES = {"thinking", "enable_thinking"}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(Struct):
    reject_if_busy: bool | None = msgspec.field(default=None, name="rejectIfBusy")


class Body(FormatFields, kw_only=True):
    model: str | None = None
    max_completion_tokens: TokenCount | None = None
    max_new_tokens: TokenCount | None = None
    min_tokens: _Count | None = None
    min_new_tokens: _Count | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    best_of: int | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=32)] | None = None
    stop_token_ids: Annotated[list[_Count], Meta(max_length=1024)] | None = None
    include_stop_str_in_output: bool | None = None
    no_stop_trim: bool | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    bad_words: _BadWords | None = None
    allowed_token_ids: list[_Count] | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    options: Options | None = None
    prompt_cache_key: str | None = None
    cache_salt: CacheSalt | None = None
    service_tier: str | None = None

    @property
    def is_flex(self) -> bool:
        return self.service_tier == "flex"

    def reply_style(self) -> ReplyStyle:
        stream = self.stream_options or StreamOptions()
        return ReplyStyle(
            usage_chunk=bool(stream.include_usage),
            running_usage=bool(stream.continuous_usage_stats),
            names_tokens_by_id=bool(self.return_tokens_as_token_ids),
            is_flex=self.is_flex,
        )

    def _request(self, prompt: Chat | str | list[int], field: str, logprobs: int | None) -> Request:
        if self.best_of not in (None, self.n or 1):
            raise invalid("best_of", "it must equal `n`")
        caps = self.max_completion_tokens, self.max_tokens, self.max_new_tokens
        cap = next((each for each in caps if each is not None), None)
        return Request(
            prompt=prompt,
            prompt_field=field,
            options=SamplingOptions(max_tokens=cap).over(self),
            format=self.output_format(),
            choices=self.n or 1,
            seed=self.seed,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            includes_stop=bool(self.include_stop_str_in_output or self.no_stop_trim),
            stop_tokens=self.stop_token_ids or [],
            min_tokens=self.min_tokens or self.min_new_tokens or 0,
            bad_words=list(filter(None, self.bad_words or ())),
            allowed_tokens=self.allowed_token_ids or [],
            logit_bias=self.logit_bias or {},
            logprobs=logprobs,
            ignore_eos=bool(self.ignore_eos),
            shows_special_tokens=self.skip_special_tokens is False,
            adds_special_tokens=self.add_special_tokens is not False,
            lists_tokens=bool(self.return_token_ids),
            may_queue=not (self.options and self.options.reject_if_busy),
            session=self.prompt_cache_key,
            salt=self.cache_salt,
            is_background=self.is_flex,
            is_flex=self.is_flex,
        )


class _ScoringBody(Body, kw_only=True):
    prompt_logprobs: _TopLogprobs | None = None

    def reply_style(self) -> ReplyStyle:
        style = super().reply_style()
        style.prompt_logprobs = self.prompt_logprobs
        return style

    def _request(self, prompt: Chat | str | list[int], field: str, logprobs: int | None) -> Request:
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "a stream has no place for them")
        request = super()._request(prompt, field, logprobs)
        request.prompt_logprobs = self.prompt_logprobs
        return request


class ChatBody(_ScoringBody, kw_only=True):
    unsupported: ClassVar[UnsupportedFields] = CHAT_UNSUPPORTED

    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)] | None = None
    logprobs: bool | None = None
    top_logprobs: _TopLogprobs | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[Json] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    thinking: Thinking | bool | None = None
    reasoning: Reasoning | bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | UnsetType | None = UNSET
    include_reasoning: bool | None = None
    thinking_token_budget: Budget | None = None
    thinking_budget: Budget | None = None
    reasoning_budget: Budget | None = None
    max_thinking_tokens: Budget | None = None
    custom_params: CustomParams | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Json] | None = None
    function_call: str | Json | None = None

    @property
    def uses_functions(self) -> bool:
        """Whether the client uses the deprecated `functions`, and so expects `function_call`."""
        return bool(self.functions and not self.tools)

    def request(self) -> Request:
        if self.messages is None:
            raise invalid("messages", "it is required")
        return self._chat_request(self._chat(self.messages), "messages")

    def reply_style(self) -> ReplyStyle:
        style = super().reply_style()
        style.hides_reasoning = self.include_reasoning is False or bool(self._reasoning.exclude)
        return style

    def _chat(self, messages: list[Message]) -> Chat:
        if self.add_special_tokens:
            raise invalid("add_special_tokens", "the chat template adds those that a chat needs")
        toolset = ChatToolset()
        functions = toolset.declare(self.functions or [], "functions")
        tools = toolset.declare(self.tools or [], "tools")
        names = {str(tool["function"].get("name")) for tool in tools}
        tools += [tool for tool in functions if str(tool["function"].get("name")) not in names]
        turns = [
            normalize_message(m, f"messages[{i}]", toolset) for i, m in enumerate(checked(messages))
        ]
        parallel = self.parallel_tool_calls is not False and not self.uses_functions
        continues, effort = self._continues(messages), self._effort
        choice = normalize_choice(self.tool_choice or self.function_call, parallel)
        declare_last(toolset.load(choice.names or ()), turns, continues)
        return Chat(
            turns,
            self._variables(continues),
            tools,
            choice,
            frozenset(toolset.custom),
            frozenset(toolset.with_grammars),
            toolset.fields,
            thinking=self._is_thinking(),
            effort=None if effort in NO_EFFORT else effort,
            keeps_reasoning=self._thinking.keeps_reasoning,
            continues=continues,
        )

    def _continues(self, messages: list[Message]) -> bool:
        last, place = messages[-1], f"messages[{len(messages) - 1}]"
        asks = {
            "continue_final_message": self.continue_final_message,
            f"{place}.partial": last.partial,
            f"{place}.prefix": last.prefix,
        }
        field = next((field for field, value in asks.items() if value), None)
        if field and last.role != "assistant":
            raise invalid(field, "only a last message from the assistant can be continued")
        return field is not None

    def _variables(self, continues: bool) -> Json:
        check_nesting(self.chat_template_kwargs, "chat_template_kwargs")
        check_nesting(self.documents, "documents")
        variables: Json = {"documents": self.documents} if self.documents else {}
        if self.add_generation_prompt is False and not continues:
            variables["add_generation_prompt"] = False
        return variables | (self.chat_template_kwargs or {})

    @property
    def _thinking(self) -> Thinking:
        if isinstance(self.thinking, bool):
            return Thinking("enabled" if self.thinking else "disabled")
        return self.thinking or Thinking()

    @property
    def _reasoning(self) -> Reasoning:
        given = self.reasoning
        return given if isinstance(given, Reasoning) else Reasoning(enabled=given)

    @property
    def _effort(self) -> str | None:
        nested = self._thinking.effort or self._reasoning.effort or self._reasoning.reasoning_effort
        return nested or self.reasoning_effort or None

    def _is_thinking(self) -> bool | None:
        """Whether thinking is on. If the fields that can set it disagree, off wins."""
        by_effort = self._effort not in NO_EFFORT if self._effort else None
        given = {self._thinking.is_enabled, self.enable_thinking, by_effort}
        given |= {self._reasoning.enabled, self._reasoning.enable}
        if self._thinking.budget_tokens or self._reasoning.max_tokens:
            given.add(True)
        return False if False in given else True if True in given else None

    def _budget(self) -> int | None:
        given = (
            *(self._thinking.budget_tokens, self._reasoning.max_tokens, self.thinking_token_budget),
            *(self.thinking_budget, self.reasoning_budget, self.max_thinking_tokens),
            self.custom_params and self.custom_params.thinking_budget,
        )
        return min((each for each in given if type(each) is int and each >= 0), default=None)

    def _chat_request(self, prompt: Chat | str, field: str) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs `logprobs` to be true")
        request = self._request(prompt, field, (self.top_logprobs or 0) if self.logprobs else None)
        request.thinking_budget = self._budget()
        return request


class RunBody(ChatBody, kw_only=True):
    """On Workers AI's run route, `prompt` is a user message unless `raw` is true."""

    prompt: Annotated[str, Meta(min_length=1)] | None = None
    raw: bool | None = None

    def request(self) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("messages", "give either `messages` or `prompt`")
        if self.prompt is None:
            return super().request()
        if not self.raw:
            return self._chat_request(self._chat([Message("user", self.prompt)]), "prompt")
        if self.tools or self.functions or self.documents or self._budget() is not None:
            raise invalid("raw", "`tools`, `documents` and thinking budgets need the chat template")
        return self._chat_request(self.prompt, "prompt")

    def _is_thinking(self) -> bool | None:
        enabled, variables = super()._is_thinking(), self.chat_template_kwargs or {}
        if enabled is None and self.thinking is None and not variables.keys() & _TEMPLATE_SWITCHES:
            return self._thinks_by_default()
        return enabled

    def _thinks_by_default(self) -> bool | None:
        """Cloudflare's AI SDK provider turns thinking off with a null `reasoning_effort`."""
        return False if self.reasoning_effort is None else None


class CompletionBody(_ScoringBody, kw_only=True):
    unsupported: ClassVar[UnsupportedFields] = COMPLETION_UNSUPPORTED

    prompt: str | list[str | int | list[int]] | None = None
    max_tokens: _Count | None = None
    logprobs: _TopLogprobs | None = None
    echo: bool | None = None

    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        if not given:
            raise invalid("prompt", "it is required, and must not be empty")
        if isinstance(given, str) or (kinds := set(map(type, given))) == {int}:
            return [given]
        if int in kinds:
            raise invalid("prompt", "a list has either token ids or prompts, and not both")
        if len(given) * (self.n or 1) > MAX_CHOICES:
            raise invalid("prompt", f"the prompts times `n` must be at most {MAX_CHOICES:,}")
        if not all(given):
            raise invalid(f"prompt[{list(map(bool, given)).index(False)}]", "it must not be empty")
        return given

    def request(self) -> Request:
        """For a caller that runs one prompt only."""
        first, *others = self.prompts()
        if others:
            raise invalid("prompt", "give one string or one list of token ids for each request")
        return self.request_for(first)

    def request_for(self, prompt: str | list[int]) -> Request:
        request = self._request(prompt, "prompt", self.logprobs)
        request.echoes = bool(self.echo)
        if self.echo and self.logprobs is not None:
            request.prompt_logprobs = max(self.logprobs, self.prompt_logprobs or 0)
        return request

    def reply_style(self) -> ReplyStyle:
        style = super().reply_style()
        style.echoes, style.logprobs = bool(self.echo), self.logprobs
        return style


class TokenizeBody(ChatBody, kw_only=True):
    prompt: str | None = None
    return_token_strs: bool | None = None

    def request(self) -> Request:
        if self.messages is None and self.prompt is not None:
            return self._request(self.prompt, "prompt", None)
        return super().request()
