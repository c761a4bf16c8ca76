"""The shape of a response, whole and streamed."""

import time
from collections.abc import Iterable, Iterator
from itertools import count

from router.api.delivery import Json, Reply
from router.api.responses.bodies import ReasoningConfig, ResponsesBody
from router.api.responses.outputs import (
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


class ResponseReply(Reply):
    names_events = True

    def __init__(self, request: str, model: str, body: ResponsesBody) -> None:
        self._request = request
        self._head = _settings(body) | {
            "id": f"resp_{request}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        }
        self._tools = {each.name: each for each in body.declared_tools()}
        self._is_summary = (body.reasoning or ReasoningConfig()).summary not in (None, "none")
        self._is_packed = "reasoning.encrypted_content" in (body.include or ())
        self._outputs: list[Output] = []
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
            events += self._end_output(status)
            events.append(self._state(status, usage=_usage(usage), incomplete_details=details))
        return self._numbered(events)

    def failure(self, error: RequestError) -> list[Json]:
        # The open item gets no `done` event, on which an agent would run half a call.
        if self._outputs:
            self._outputs[-1].status = "incomplete"
        code = "invalid_prompt" if error.problem is Problem.INVALID else "server_error"
        failed = self._state("failed", error={"code": code, "message": error.message})
        return self._numbered([failed])

    def _events(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            if not self._is_open(Reasoning):
                kind = Summary if self._is_summary else Reasoning
                yield from self._begin(kind(self._request, len(self._outputs), self._is_packed))
            yield self._outputs[-1].add(delta.reasoning)
        if delta.text:
            if not self._is_open(Message):
                yield from self._begin(Message(self._request, len(self._outputs)))
            yield self._outputs[-1].add(delta.text)
        for call in delta.calls:
            yield from self._call_events(call)

    def _call_events(self, call: Call) -> Iterator[Json]:
        if call.name is not None:
            kind, tool = CustomCall if call.is_custom else FunctionCall, self._tools.get(call.name)
            yield from self._begin(kind(self._request, len(self._outputs), call, tool))
        if call.arguments:
            yield self._outputs[-1].add(call.arguments)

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
        output = [each.item() for each in self._outputs]
        return {"type": status, "response": response | {"status": status, "output": output}}

    def _numbered(self, events: Iterable[Json]) -> list[Json]:
        return [
            event | {"type": f"response.{event['type']}", "sequence_number": next(self._numbers)}
            for event in events
        ]


def _settings(body: ResponsesBody) -> Json:
    echoed = ("instructions", "max_output_tokens", "temperature", "top_p", "metadata", "reasoning")
    return {name: getattr(body, name) for name in echoed} | {
        "tools": [_echo(each) for each in body.declared_tools()],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "store": False,
    }


def _echo(declared: Declared) -> Json:
    """A tool as the model was given it."""
    tool = declared.tool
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
