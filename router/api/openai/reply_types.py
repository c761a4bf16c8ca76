"""The types of OpenAI's non-streamed replies and errors. The published schemas derive from them."""

from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar

from msgspec import UNSET, Struct, UnsetType

_Result = TypeVar("_Result")


class NumberedError(Struct):
    code: int
    message: str


class Envelope(Struct, Generic[_Result]):
    """The object in which Workers AI wraps results and errors."""

    result: _Result
    success: bool
    errors: list[NumberedError]
    messages: list[Any]

    @classmethod
    def of(cls, result: _Result, **fields: Any) -> Self:
        return cls(result, True, [], [], **fields)


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str


class Error(Envelope):
    """Has the keys of both OpenAI's errors and Workers AI's."""

    error: ErrorDetail


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    reasoning_tokens: int


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class TopLogprob(Struct):
    token: str
    logprob: float | None  # minus infinity is encoded as null
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]
    refusal: None


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class PromptLogprob(Struct):
    logprob: float | None
    rank: int
    decoded_token: str


# For each token of a prompt, that token and the likeliest ones, by id.
PromptLogprobs: TypeAlias = list[dict[int, PromptLogprob] | None]


class CalledFunction(Struct):
    name: str
    arguments: str


class ChatToolCall(Struct):
    """`custom` has a `name` and an `input`."""

    id: str
    type: Literal["function", "custom"]
    function: CalledFunction | UnsetType = UNSET
    custom: dict[str, str] | UnsetType = UNSET


class ChatMessage(Struct, tag_field="role", tag="assistant"):
    content: str | None
    refusal: None
    reasoning_content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET
    tool_calls: list[ChatToolCall] | UnsetType = UNSET
    function_call: CalledFunction | UnsetType = UNSET


class _Choice(Struct, kw_only=True):
    index: int
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class ChatChoice(_Choice):
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"]
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class _Completion(Struct, kw_only=True, tag_field="object"):
    id: str
    created: int
    model: str
    usage: CompletionUsage
    service_tier: Literal["flex"] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class ChatCompletion(_Completion, kw_only=True, tag="chat.completion"):
    choices: list[ChatChoice]
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class Completion(_Completion, kw_only=True, tag="text_completion"):
    choices: list[CompletionChoice]
