"""The shape of a response, whole and streamed."""

import time
from collections.abc import Iterable, Iterator
from itertools import count

from baton.vocabulary.base import Vocabulary
from router.api.http.delivery import Json, Reply
from router.api.responses.bodies import ResponsesBody
from router.api.responses.builtin import BUILT_INS
from router.api.responses.logprobs import TextLogprobs
from router.api.responses.outputs import (
    BuiltInCall,
    CustomCall,
    FunctionCall,
    Message,
    Output,
    Reasoning,
    Summary,
)
from router.api.responses.tools import Declared
from router.errors import Problem, RequestError
from router.request import Call, Delta, Usage

_CALLS: dict[str, type[FunctionCall]] = {"custom": CustomCall}
_CALLS |= dict.fromkeys(BUILT_INS, BuiltInCall)


class ResponseReply(Reply):
    names_events = True

    def __init__(
        self, request: str, model: str, body: ResponsesBody, tokenizer: Vocabulary
    ) -> None:
        self._request, self._body = request, body
        self._head = _settings(body) | {
            "id": f"resp_{request}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        }
        self._tools = body.history.tools.known
        self._is_checked = any(each.tool.strict for each in self._tools.values())
        self._is_packed = body.includes("reasoning.encrypted_content")
        self._logprobs = TextLogprobs(tokenizer)
        self._outputs: list[Output] = []
        self._held: list[Json] = []
        self._numbers = count()

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        return self.chunks(choices, usage)[-1]["response"]

    def opening(self, choices: int, usage: Usage) -> list[Json]:
        started = self._state("in_progress")
        return self._numbered([started | {"type": "created"}, started])

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        events = [event for delta in deltas for event in self._events(delta)]
        if usage:
            is_cut = deltas[-1].finish == "length"
            status = "incomplete" if is_cut else "completed"
            details = {"reason": "max_output_tokens"} if is_cut else None
            # A stop token that the client chose can end a reply within a call.
            is_half_call = self._is_open(FunctionCall) and deltas[-1].finish != "tool_calls"
            events += self._held + self._end_output("incomplete" if is_half_call else status)
            events.append(self._state(status, usage=_usage(usage), incomplete_details=details))
        return self._numbered(events)

    def failure(self, error: RequestError) -> list[Json]:
        # The open item gets no `done` event, on which an agent would run half a call. Neither do
        # the calls whose events were held.
        held = [each for each in self._outputs if self._held and isinstance(each, FunctionCall)]
        for output in held + self._outputs[-1:]:
            output.status = "incomplete"
        code = "invalid_prompt" if error.problem is Problem.INVALID else "server_error"
        message = self._body.in_own_words(error).message
        return self._numbered([self._state("failed", error={"code": code, "message": message})])

    def _events(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning and self._body.include_reasoning is not False:
            if not self._is_open(Reasoning):
                kind = Summary if self._body.wants_summary else Reasoning
                yield from self._begin(kind(self._request, len(self._outputs), self._is_packed))
            yield from self._outputs[-1].add(delta.reasoning)
        logprobs = self._logprobs.take(delta) if self._body.wants_logprobs else []
        if delta.text and not self._is_open(Message):
            yield from self._begin(Message(self._request, len(self._outputs)))
        if (delta.text or logprobs) and isinstance(message := self._outputs[-1], Message):
            yield from message.add_scored(delta.text, logprobs)
        for call in delta.calls:
            # An agent runs a call as soon as it is done, and strict tools are checked only when
            # the reply ends. So all that follows the first call's arguments waits for that.
            is_next = call.name is not None and self._is_open(FunctionCall)
            if self._is_checked and (self._held or is_next):
                self._held += self._call_events(call)
            else:
                yield from self._call_events(call)

    def _call_events(self, call: Call) -> Iterator[Json]:
        if call.name is not None:
            tool = self._tools.get(call.name)
            kind = _CALLS.get((tool and tool.tool.type) or "", FunctionCall)
            yield from self._begin(kind(self._request, len(self._outputs), call, tool))
        if call.arguments:
            yield from self._outputs[-1].add(call.arguments)

    def _is_open(self, kind: type[Output]) -> bool:
        return bool(self._outputs) and isinstance(self._outputs[-1], kind)

    def _begin(self, output: Output) -> list[Json]:
        events = self._end_output("completed") + output.begin()
        self._outputs.append(output)
        return events

    def _end_output(self, status: str) -> list[Json]:
        return self._outputs[-1].end(status) if self._outputs else []

    def _state(self, status: str, **fields: Json | None) -> Json:
        response = self._head | dict.fromkeys(("usage", "error", "incomplete_details")) | fields
        output = [each.item() for each in self._outputs if each.is_listed]
        return {"type": status, "response": response | {"status": status, "output": output}}

    def _numbered(self, events: Iterable[Json]) -> list[Json]:
        return [
            event | {"type": f"response.{event['type']}", "sequence_number": next(self._numbers)}
            for event in events
        ]


def _settings(body: ResponsesBody) -> Json:
    echoed = ("instructions", "max_output_tokens", "temperature", "top_p", "metadata", "reasoning")
    return {name: getattr(body, name) for name in echoed} | {
        "tools": [_echo(each) for each in body.history.tools.first],
        "truncation": body.truncation or "disabled",
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "store": False,
    }


def _echo(declared: Declared) -> Json:
    """A tool as the model was given it."""
    tool = declared.tool
    if tool.type in BUILT_INS:
        return {"type": tool.type} | BUILT_INS[tool.type].extra
    head = {"type": tool.type or "function", "name": declared.name, "description": tool.description}
    if tool.type == "custom":
        return head
    return head | {"parameters": tool.parameters, "strict": bool(tool.strict)}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
