"""Builds the response object of the Responses API, and its streamed events."""

import time
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from baton.vocabulary.base import Vocabulary
from router.api.http.delivery import Reply
from router.api.http.types import Json
from router.api.responses import outputs
from router.api.responses.bodies import ResponsesBody
from router.api.responses.builtin import BUILT_INS
from router.api.responses.items import ReasoningConfig
from router.api.responses.logprobs import TextLogprobs
from router.api.responses.tools import DeclaredTool, ResponsesChoice
from router.errors import RequestError
from router.request import Call, Delta, Usage
from router.responses.endings import failure_of
from router.responses.partial_output import Change

_CALLS: dict[str, type[outputs.FunctionCall]] = {"custom": outputs.CustomCall}
_CALLS |= dict.fromkeys(BUILT_INS, outputs.BuiltInCall)


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]


class ResponseObject(Struct, tag_field="object", tag="response"):
    id: str
    created_at: int
    model: str
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    incomplete_details: dict[str, str] | None
    error: dict[str, str] | None
    output: list[outputs.OutputItem]
    usage: ResponseUsage | None
    # The remaining fields echo the request.
    instructions: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    metadata: dict[str, str] | None
    reasoning: ReasoningConfig | None
    tools: list[Json]
    truncation: str
    tool_choice: str | ResponsesChoice
    parallel_tool_calls: bool
    store: bool
    background: bool
    previous_response_id: str | None
    service_tier: Literal["default", "flex"]


class ResponseReply(Reply):
    names_events = True

    def __init__(
        self, request_id: str, model: str, body: ResponsesBody, tokenizer: Vocabulary, **head: Any
    ) -> None:
        """`head` overrides fields of the response object."""
        self._request_id, self._body = request_id, body
        self._head = _settings(
            body, id=f"resp_{request_id}", created_at=int(time.time()), model=model
        )
        self._head |= head
        self._tools = body.history.tools.known
        self._is_checked = any(each.tool.strict for each in self._tools.values())
        self._is_packed = body.includes("reasoning.encrypted_content")
        self._logprobs = TextLogprobs(tokenizer)
        self._outputs: list[outputs.Output] = []
        self._held: list[Json] = []
        self.count = 0  # of the events so far

    def whole(self, choices: list[Delta], usage: Usage) -> ResponseObject:
        return self.chunks(choices, usage)[-1]["response"]

    def opening(self, choices: int, usage: Usage) -> list[Json]:
        started = self._state("in_progress")
        return self._numbered([started | {"type": "created"}, started])

    def queued(self) -> list[Json]:
        """With `started`, the opening of a background response."""
        queued = self._state("queued")
        return self._numbered([queued | {"type": "created"}, queued])

    def started(self) -> list[Json]:
        return self._numbered([self._state("in_progress")])

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        events = [event for delta in deltas for event in self._events(delta)]
        if usage:
            is_cut = deltas[-1].finish == "length"
            status = "incomplete" if is_cut else "completed"
            details = {"reason": "max_output_tokens"} if is_cut else None
            # A stop token that the client chose can end a reply within a call.
            is_half_call = self._is_open(outputs.FunctionCall) and deltas[-1].finish != "tool_calls"
            events += self._held + self._end_output("incomplete" if is_half_call else status)
            events.append(self._state(status, usage=_usage(usage), incomplete_details=details))
        return self._numbered(events)

    def failure(self, error: RequestError) -> list[Json]:
        # The open item gets no `done` event, on which an agent would run half a call. Neither do
        # the calls whose events were held.
        held = [
            each for each in self._outputs if self._held and isinstance(each, outputs.FunctionCall)
        ]
        for output in held + self._outputs[-1:]:
            output.status = "incomplete"
        cause = failure_of(self._body.client_error(error))
        return self._numbered([self._state("failed", error=cause)])

    def _events(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning and self._body.include_reasoning is not False:
            if not self._is_open(outputs.Reasoning):
                kind = outputs.Summary if self._body.wants_summary else outputs.Reasoning
                yield from self._begin(kind(self._request_id, len(self._outputs), self._is_packed))
            yield from self._outputs[-1].add(delta.reasoning)
        logprobs = self._logprobs.take(delta) if self._body.wants_logprobs else []
        if delta.text and not self._is_open(outputs.Message):
            yield from self._begin(outputs.Message(self._request_id, len(self._outputs)))
        if (delta.text or logprobs) and isinstance(message := self._outputs[-1], outputs.Message):
            yield from message.add_with_logprobs(delta.text, logprobs)
        for call in delta.calls:
            # An agent runs a call as soon as it is done, and strict tools are checked only when
            # the reply ends. So every event after the first call's arguments is held until then.
            is_next = call.name is not None and self._is_open(outputs.FunctionCall)
            if self._is_checked and (self._held or is_next):
                self._held += self._call_events(call)
            else:
                yield from self._call_events(call)

    def _call_events(self, call: Call) -> Iterator[Json]:
        if call.name is not None:
            tool = self._tools.get(call.name)
            kind = _CALLS.get((tool and tool.tool.type) or "", outputs.FunctionCall)
            yield from self._begin(kind(self._request_id, len(self._outputs), call, tool))
        if call.arguments:
            yield from self._outputs[-1].add(call.arguments)

    def _is_open(self, kind: type[outputs.Output]) -> bool:
        return bool(self._outputs) and isinstance(self._outputs[-1], kind)

    def _begin(self, output: outputs.Output) -> list[Json]:
        events = self._end_output("completed") + output.begin()
        self._outputs.append(output)
        return events

    def _end_output(self, status: str) -> list[Json]:
        return self._outputs[-1].end(status) if self._outputs else []

    def _state(self, status: Any, **fields: Any) -> Json:
        fields = self._head | dict.fromkeys(("usage", "error", "incomplete_details")) | fields
        output = [each.item() for each in self._outputs if each.is_listed]
        return {"type": status, "response": ResponseObject(status=status, output=output, **fields)}

    def _numbered(self, events: list[Json]) -> list[Json]:
        first, self.count = self.count, self.count + len(events)
        return [
            event | {"type": f"response.{event['type']}", "sequence_number": number}
            for number, event in enumerate(events, first)
        ]


def past_items(response: ResponseObject) -> bytes:
    """Its output for later turns to load, without the log-probabilities, which can dwarf it."""
    return msgspec.json.encode(list(map(_without_logprobs, response.output)))


def output_changes(events: list[Json]) -> bytes:
    changes = []
    for event in events:
        if item := event.get("item"):
            changes.append(Change(event["output_index"], _without_logprobs(item)))
        elif event["type"].endswith("part.added"):
            changes.append(Change(event["output_index"], part=event["part"]))
        elif "delta" in event:
            changes.append(Change(event["output_index"], delta=event["delta"]))
    return msgspec.json.encode(changes)


def _without_logprobs(item: outputs.OutputItem) -> outputs.OutputItem:
    parts: list[Json] = [part | {"logprobs": []} for part in item.content or ()]
    return msgspec.structs.replace(item, content=parts) if item.type == "message" else item


def _settings(body: ResponsesBody, **head: Any) -> Json:
    echoed = ("instructions", "max_output_tokens", "temperature", "top_p", "metadata", "reasoning")
    head |= {name: getattr(body, name) for name in echoed}
    return head | {
        "tools": [_echo(each) for each in body.history.tools.initial],
        "truncation": body.truncation or "disabled",
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "store": False,
        "background": False,
        "previous_response_id": body.previous_response_id or None,
        "service_tier": "flex" if body.is_flex else "default",
    }


def _echo(declared: DeclaredTool) -> Json:
    """Describes a tool, as it was declared to the model, for the response's `tools`."""
    tool = declared.tool
    if tool.type in BUILT_INS:
        return {"type": tool.type} | BUILT_INS[tool.type].extra
    head = {"type": tool.type or "function", "name": declared.name, "description": tool.description}
    if tool.type == "custom":
        return head
    return head | {"parameters": tool.parameters, "strict": bool(tool.strict)}


def _usage(usage: Usage) -> ResponseUsage:
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    cached = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
    reasoning = {"reasoning_tokens": usage.reasoning_tokens}
    return ResponseUsage(prompt, completion, prompt + completion, cached, reasoning)
