"""Replies, as the document describes them. Routes build plain dicts; tests hold those to these."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from router.accounts.report import Report
from router.api.http.delivery import Json
from router.batch.records import Status as BatchStatus
from router.placement.decisions import Decision


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str


class NumberedError(Struct):
    code: int
    message: str


class Envelope(Struct):
    """Workers AI's wrapper, of results and of errors."""

    result: Any
    success: bool
    errors: list[NumberedError]
    messages: list[Any]


class Error(Envelope):
    """Has the keys of both OpenAI's errors and Workers AI's."""

    error: ErrorDetail


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicError(Struct):
    type: Literal["error"]
    error: AnthropicErrorDetail


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None]]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"]
    token_ids: list[int] | UnsetType = UNSET


class Completion(Struct):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: CompletionUsage
    prompt_token_ids: list[int] | UnsetType = UNSET


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class AnthropicUsage(Struct):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class AnthropicMessage(Struct, tag="message"):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[ThinkingBlock | TextBlock | ToolUseBlock]
    stop_reason: Literal[
        "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
    ]
    stop_sequence: str | None
    usage: AnthropicUsage


class InputTokens(Struct):
    input_tokens: int


class OutputItem(Struct):
    """A call of a built-in tool has that tool's own fields too."""

    type: Literal[
        "reasoning", "message", "function_call", "custom_tool_call",
        "tool_search_call", "shell_call", "local_shell_call", "apply_patch_call",
    ]  # fmt: skip
    id: str
    content: list[Json] | UnsetType = UNSET
    summary: list[Json] | UnsetType = UNSET
    call_id: str | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | Json | UnsetType = UNSET
    input: str | UnsetType = UNSET


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]


class ResponseObject(Struct):
    """The request's settings are echoed too."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    output: list[OutputItem]
    usage: ResponseUsage


class ModelCard(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelCard]


class CatalogEntry(Struct):
    """With `format=openrouter`, the fields after `description` are OpenRouter's instead."""

    id: str
    name: str
    description: str
    aliases: list[str] | UnsetType = UNSET
    task: dict[str, str] | UnsetType = UNSET
    properties: list[Json] | UnsetType = UNSET


class PageInfo(Struct):
    page: int
    per_page: int
    count: int
    total_count: int


class CatalogPage(Envelope):
    result: list[CatalogEntry]
    result_info: PageInfo


class ModelSchemas(Struct):
    input: Json
    output: Json


class SchemaEnvelope(Envelope):
    result: ModelSchemas


class BatchSubmit(Struct):
    """With `queueRequest`. Each is a body of this route, and may have an `external_reference`."""

    requests: list[Json]


class BatchPoll(Struct):
    request_id: str


class BatchProgress(Struct):
    """A submit's reply has only the first three."""

    status: BatchStatus
    request_id: str
    model: str
    total: int | UnsetType = UNSET
    succeeded: int | UnsetType = UNSET
    failed: int | UnsetType = UNSET
    cancelled: int | UnsetType = UNSET
    created_at: str | UnsetType = UNSET
    ended_at: str | UnsetType | None = UNSET


class BatchEnvelope(Envelope):
    result: BatchProgress


class BatchPage(Envelope):
    result: list[BatchProgress]
    result_info: dict[Literal["has_more"], bool]


class BatchResponse(Struct):
    id: int
    success: bool
    external_reference: Any = UNSET
    result: Json | UnsetType = UNSET
    error: NumberedError | UnsetType = UNSET


class BatchResults(Struct):
    responses: list[BatchResponse]
    usage: CompletionUsage


class UsageEnvelope(Envelope):
    result: Report


class TokenIds(Struct):
    tokens: list[int]
    count: int
    token_strs: list[str] | UnsetType = UNSET


class Health(Struct):
    status: Literal["ok", "unavailable"]


class Placements(Struct):
    placements: list[Decision]
