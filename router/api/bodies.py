"""Bodies of the OpenAI and Workers AI routes. Unknown fields are ignored; null is absent."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from baton.specs import SamplingOptions, TokenCount
from router.api.messages import Json, Message, plain_choice, plain_message, plain_tools
from router.api.replies import ReplyStyle
from router.errors import invalid
from router.limits import MAX_MESSAGES, check_nesting
from router.request import Chat, OutputFormat, Request

StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
CacheSalt = Annotated[
    str,
    Meta(max_length=256, description="Only requests of one account and salt share cached blocks."),
]
_TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
_Choices = Annotated[list[str], Meta(min_length=1)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(Struct):
    reject_if_busy: bool | None = msgspec.field(default=None, name="rejectIfBusy")


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "regex", "choice"] | None = None
    json_schema: Json | None = None
    regex: str | None = None
    choice: _Choices | None = None

    def wanted(self) -> OutputFormat | None:
        field = f"response_format.{self.type}"
        if self.type in ("regex", "choice"):
            if (value := getattr(self, self.type)) is None:
                raise invalid(field, "it is required")
            return OutputFormat(self.type, value, field)
        if self.type == "json_schema" and (given := self.json_schema):
            is_wrapped = isinstance(given.get("schema"), dict | bool)
            if is_wrapped or given.keys() - {"name", "description", "strict", "schema"}:
                return OutputFormat("json", given["schema"] if is_wrapped else given, field)
        return None if self.type in (None, "text") else OutputFormat("json", None, field)


class StructuredOutputs(Struct):
    """vLLM's spelling."""

    json: Json | None = None
    regex: str | None = None
    choice: _Choices | None = None


class Thinking(Struct):
    type: str | None = None


class Body(SamplingOptions, kw_only=True):
    model: str | None = None
    max_completion_tokens: TokenCount | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=4)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    options: Options | None = None
    prompt_cache_key: str | None = None
    cache_salt: CacheSalt | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    def reply_style(self) -> ReplyStyle:
        stream = self.stream_options or StreamOptions()
        return ReplyStyle(bool(stream.include_usage), bool(stream.continuous_usage_stats))

    def _format(self) -> OutputFormat | None:
        wanted = [self.response_format.wanted()] if self.response_format else []
        for kind in ("json", "regex", "choice"):
            if (value := getattr(self.structured_outputs, kind, None)) is not None:
                wanted.append(OutputFormat(kind, value, f"structured_outputs.{kind}"))
        given = [each for each in wanted if each]
        if len(given) > 1:
            raise invalid("structured_outputs", "a reply can have only one format")
        return given[0] if given else None

    def _request(self, prompt: Chat | str | list[int], field: str, logprobs: int | None) -> Request:
        cap = SamplingOptions(max_tokens=self.max_completion_tokens)
        return Request(
            prompt=prompt,
            prompt_field=field,
            options=cap.over(self),
            format=self._format(),
            choices=self.n or 1,
            seed=self.seed,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            logit_bias=self.logit_bias or {},
            logprobs=logprobs,
            ignore_eos=bool(self.ignore_eos),
            may_queue=not (self.options and self.options.reject_if_busy),
            session=self.prompt_cache_key,
            salt=self.cache_salt,
        )


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)] | None = None
    logprobs: bool | None = None
    top_logprobs: _TopLogprobs | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    thinking: Thinking | bool | None = None
    reasoning_effort: str | UnsetType | None = UNSET
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Json] | None = None
    function_call: str | Json | None = None

    @property
    def uses_functions(self) -> bool:
        """Whether the client speaks of tools in the oldest way, and expects its reply so."""
        return bool(self.functions and not self.tools)

    def request(self) -> Request:
        if self.messages is None:
            raise invalid("messages", "it is required")
        return self._chat_request(self._chat(self.messages), "messages")

    def _chat(self, messages: list[Message]) -> Chat:
        plain = [plain_message(message, f"messages[{i}]") for i, message in enumerate(messages)]
        tools, custom = plain_tools(self.tools or self.functions or [])
        parallel = self.parallel_tool_calls is not False and not self.uses_functions
        choice = plain_choice(self.tool_choice or self.function_call, parallel)
        return Chat(plain, self._variables(), tools, choice, custom)

    def _variables(self) -> Json:
        check_nesting(self.chat_template_kwargs, "chat_template_kwargs")
        variables = self.chat_template_kwargs or {}
        if self.thinking in (False, Thinking("disabled")) or self.reasoning_effort == "none":
            return variables | {"thinking": False}
        return variables

    def _chat_request(self, prompt: Chat | str, field: str) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs `logprobs` to be true")
        return self._request(prompt, field, (self.top_logprobs or 0) if self.logprobs else None)


class RunBody(ChatBody, kw_only=True):
    """On the run route a `prompt` is a user's message, unless it is `raw`."""

    prompt: Annotated[str, Meta(min_length=1)] | None = None
    raw: bool | None = None

    def request(self) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("messages", "give either `messages` or `prompt`")
        if self.prompt is None:
            return super().request()
        chat = self._chat([Message("user", self.prompt)])
        return self._chat_request(self.prompt if self.raw else chat, "prompt")

    def _variables(self) -> Json:
        """Cloudflare's provider turns thinking off with a null effort. Any other switch wins."""
        variables = super()._variables()
        is_set = self.thinking is not None or variables.keys() & {"thinking", "enable_thinking"}
        is_off = self.reasoning_effort is None and not is_set
        return variables | {"thinking": False} if is_off else variables


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]] | None = None
    logprobs: _TopLogprobs | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None

    def request(self) -> Request:
        if self.echo and self.logprobs is not None:
            raise invalid("echo", "log-probabilities of the prompt are not supported")
        if self.suffix:
            raise invalid("suffix", "it is not supported")
        if self.best_of not in (None, self.n or 1):
            raise invalid("best_of", "it must equal `n`")
        return self._request(_one_prompt(self.prompt), "prompt", self.logprobs)


class TokenizeBody(ChatBody, kw_only=True):
    prompt: str | None = None

    def request(self) -> Request:
        if self.messages is None and self.prompt is not None:
            return Request(prompt=self.prompt, prompt_field="prompt")
        return super().request()


def _one_prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]
    if not prompt:
        raise invalid("prompt", "it is required, and must not be empty")
    if isinstance(prompt, list) and not all(isinstance(token, int) for token in prompt):
        raise invalid("prompt", "give one string or one list of token ids for each request")
    return prompt
