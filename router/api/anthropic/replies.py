"""Builds Anthropic's replies, streamed events and errors."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import msgspec
from msgspec import Struct

from router.api.anthropic.formatting import record_formatting
from router.api.anthropic.ids import MAX_GAP, CallOrigin, wrap_id
from router.api.http.delivery import Reply
from router.api.http.types import Json
from router.api.responses.reasoning import pack_reasoning
from router.errors import ContextOverflow, Problem, RequestError, UnreadableContent
from router.request import Call, Delta, Usage

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# Claude Code removes a rejected attachment from its history only if the error has these words.
_UNPROCESSED = {"a PDF": " Could not process PDF.", "an image": " Could not process image."}
_HIDDEN_DELTAS_PER_EVENT = 64
# A tool call's id records the JSON formatting of its arguments. The call is therefore held back
# until it is complete, or until this many characters of the arguments have been generated.
_HELD_CHARACTERS = 256
# With `holds_calls`, a call is held until it is complete, but for no longer than this, because
# Claude Code gives up after ten minutes without an event.
_HELD_SECONDS = 240


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class TextBlock(Struct, tag="text"):
    text: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


_Block = ThinkingBlock | TextBlock | ToolUseBlock


class AnthropicUsage(Struct):
    """The three input counts add up to the prompt's length. Cache writes are not counted."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[str, int]


class AnthropicMessage(Struct, tag="message"):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[_Block]
    usage: AnthropicUsage
    stop_reason: Literal[
        "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
    ]
    stop_sequence: str | None


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicError(Struct, tag="error"):
    error: AnthropicErrorDetail


class MessageReply(Reply):
    names_events = True

    def __init__(
        self,
        request_id: str,
        model: str,
        *,
        context: int,
        max_tokens: int | None,
        hides_thinking: bool,
        holds_calls: bool,
    ) -> None:
        self._id, self._model = f"msg_{request_id}", model
        self._signature = request_id  # never checked, but clients drop thinking that has none
        self._context, self._max_tokens = context, max_tokens
        self._hides_thinking, self._holds_calls = hides_thinking, holds_calls
        self._text = ""  # the start of the reply's text, to tell whether it is only whitespace
        self._hidden: list[str] = []  # the reasoning so far, if it is not shown
        self._held: list[Call] = []  # the pieces of a call whose block has not started
        self._held_characters, self._held_until = 0, 0.0
        self._index = -1
        self._open: type[_Block] | None = None  # the type of the block being streamed

    def whole(self, choices: list[Delta], usage: Usage) -> AnthropicMessage:
        (reply,) = choices
        blocks: list[_Block] = []
        if reply.reasoning and self._hides_thinking:
            # The signature brings the reasoning back with the history, which then stays cached.
            blocks.append(ThinkingBlock("", pack_reasoning(reply.reasoning)))
        elif reply.reasoning:
            blocks.append(ThinkingBlock(reply.reasoning, self._signature))
        if reply.text:
            blocks.append(TextBlock(reply.text))
        blocks += [_tool_use(call, reply.text, _input(call.arguments)) for call in reply.calls]
        stop = self._stop(reply, usage)
        return AnthropicMessage(self._id, "assistant", self._model, blocks, _usage(usage), **stop)

    def opening(self, choices: int, usage: Usage) -> list[Json]:
        nothing_yet = Usage(usage.prompt_tokens, usage.cached_tokens, 0)
        return [{"type": "message_start", "message": self.whole([Delta(0)], nothing_yet)}]

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        events = [event for delta in deltas for event in self._events(delta)]
        if usage:
            stop = self._stop(deltas[-1], usage)
            totals = {"type": "message_delta", "delta": stop, "usage": _usage(usage)}
            events += [*self._release(), *self._close(), totals, {"type": "message_stop"}]
        return events

    def failure(self, error: RequestError) -> list[Json]:
        return [anthropic_error(error)[1]]

    def _events(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            if self._open is not ThinkingBlock:
                yield from self._start(ThinkingBlock("", ""))
            if not self._hides_thinking:
                yield self._delta("thinking_delta", thinking=delta.reasoning)
            else:
                self._hidden.append(delta.reasoning)
                # Clients do not see keep-alive comments, and may give up on a silent stream.
                if len(self._hidden) % _HIDDEN_DELTAS_PER_EVENT == 0:
                    yield self._delta("thinking_delta", thinking="")
        if delta.text:
            if self._open is not TextBlock:
                yield from self._start(TextBlock(""))
            yield self._delta("text_delta", text=delta.text)
            self._text = (self._text + delta.text)[: MAX_GAP + 1]
        for call in delta.calls:
            yield from self._call_events(call)

    def _call_events(self, call: Call) -> Iterator[Json]:
        if call.name is not None:
            yield from self._release()
            self._held_until = time.monotonic() + _HELD_SECONDS * self._holds_calls
        if call.name is not None or self._held:
            self._held.append(call)
            self._held_characters += len(call.arguments)
            if self._held_characters >= _HELD_CHARACTERS and time.monotonic() >= self._held_until:
                yield from self._release()
        elif call.arguments:
            yield self._delta("input_json_delta", partial_json=call.arguments)

    def _release(self) -> Iterator[Json]:
        held, self._held, self._held_characters = self._held, [], 0
        if held:
            pieces = [piece.arguments for piece in held if piece.arguments]
            call = replace(held[0], arguments="".join(pieces))
            yield from self._start(_tool_use(call, self._text, {}))
            yield from (self._delta("input_json_delta", partial_json=piece) for piece in pieces)

    def _start(self, block: _Block) -> Iterator[Json]:
        yield from self._close()
        self._index, self._open = self._index + 1, type(block)
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind} | fields
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open is ThinkingBlock:
            signature = pack_reasoning("".join(self._hidden)) if self._hidden else self._signature
            yield self._delta("signature_delta", signature=signature)
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}

    def _stop(self, delta: Delta, usage: Usage) -> Json:
        reason = "stop_sequence" if delta.stop else _STOP_REASONS.get(delta.finish or "")
        is_full = usage.prompt_tokens + usage.completion_tokens >= self._context
        if reason == "max_tokens" and is_full and usage.completion_tokens != self._max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": delta.stop}


def anthropic_error(error: RequestError) -> tuple[int, Json]:
    status = 404 if error.problem is Problem.NO_MODEL else error.problem.status
    kind, message = _ERROR_TYPES.get(status, "invalid_request_error"), error.message
    if isinstance(error, ContextOverflow):
        # Agents parse these words to decide how much to compact. A prompt that exactly fills the
        # context is one token too long.
        most = min(error.limit, error.tokens - 1)
        message = f"prompt is too long: {error.tokens} tokens > {most} maximum"
    elif isinstance(error, UnreadableContent):
        message += _UNPROCESSED.get(error.what, "")
    return status, msgspec.to_builtins(AnthropicError(AnthropicErrorDetail(kind, message)))


def _tool_use(call: Call, text: str, arguments: Any) -> ToolUseBlock:
    gap = text if not call.index and len(text) <= MAX_GAP and text.isspace() else ""
    wrapped = wrap_id(CallOrigin(call.id or "", record_formatting(call.arguments), gap))
    return ToolUseBlock(wrapped, call.name or "", arguments)


def _input(arguments: str) -> msgspec.Raw | Json:
    """Embeds the model's own text, so no number is rounded. Cut-off arguments become `{}`."""
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(arguments), dict):
            return msgspec.Raw(arguments)
    return {}


def _usage(usage: Usage) -> AnthropicUsage:
    cached, details = usage.cached_tokens, {"thinking_tokens": usage.reasoning_tokens}
    return AnthropicUsage(usage.prompt_tokens - cached, cached, 0, usage.completion_tokens, details)
