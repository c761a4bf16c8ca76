"""Checks tool calls and structured output. Valid syntax tests Baton; content tests the model."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from cluster.checks.findings import Finding, quoted
from cluster.checks.subject import Message, Subject
from cluster.checks.verify.answers import WRONG_MODEL

# Every value is bounded, so that even a model with random weights must end within the cap.
_City = Literal["Oslo", "Cairo", "Lisbon", "Lima", "Hanoi"]
_TOKENS = 512
_FREE_TOKENS = 256
_GRAMMAR_CAUSE = "Baton's grammar did not hold. Check that the tokenizer is this model's own."
_TEMPLATE_CAUSE = "The chat template may not show tools as the model was trained to see them."
_FORMAT_CAUSE = "Give it `tool_format` or `chat_template` in the cluster file."

_Shape = TypeVar("_Shape")


class _Place(Struct, forbid_unknown_fields=True):
    city: _City


class _Person(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(max_length=20)]
    age: Annotated[int, Meta(ge=0, le=120)]
    city: _City


def _schema(shape: type) -> dict[str, Any]:
    (schema,) = msgspec.json.schema_components([shape])[1].values()
    return {key: value for key, value in schema.items() if key != "title"}


_TOOL = "get_temperature"
_ABOUT = "Get the current temperature in a city."
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _TOOL, "description": _ABOUT, "parameters": _schema(_Place)},
    }
]
_QUESTION = {"role": "user", "content": "What is the temperature in Lisbon right now?"}
_DEGREES = "27"


def check_tools(subject: Subject) -> Iterator[Finding]:
    if not subject.calls_tools:
        detail = "The model refuses tools, since Baton does not know its template's format."
        yield Finding("tools", "fail" if subject.is_strict else "skip", detail, _FORMAT_CAUSE)
        return
    choice = {"type": "function", "function": {"name": _TOOL}}
    forced = subject.chat([_QUESTION], _TOKENS, tools=_TOOLS, tool_choice=choice)
    if not _called_for(forced):
        detail = f"Expected a valid call of {_TOOL} when one was forced, and got {_shown(forced)}."
        yield Finding("tools", "fail", detail, _GRAMMAR_CAUSE)
        return
    yield Finding("tools", "pass", "A forced call has valid arguments.")
    free = subject.chat([_QUESTION], _FREE_TOKENS, tools=_TOOLS)
    if _called_for(free) == "Lisbon":
        yield Finding("tools", "pass", "The model calls a tool by itself, with the right argument.")
    else:
        detail = f"Expected a call of {_TOOL} for Lisbon, and got {_shown(free)}."
        yield subject.wrong_answer("tools", detail, _TEMPLATE_CAUSE)
    yield _check_result(subject, free if _called_for(free) else forced)


def check_structure(subject: Subject) -> Iterator[Finding]:
    question = "Maria is 34 years old and lives in Lisbon. Give her name, age and city as JSON."
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": _schema(_Person)}}
    text = subject.chat(question, _TOKENS, response_format=form).text
    if not (person := _parsed(text, _Person)):
        detail = f"Expected JSON that is valid by a schema, and got {quoted(text)}."
        yield Finding("structured", "fail", detail, _GRAMMAR_CAUSE)
    elif person == _Person("Maria", 34, "Lisbon"):
        yield Finding("structured", "pass", "The reply is valid by its schema, and right.")
    else:
        detail = f"Expected Maria, 34 and Lisbon, and got the valid JSON {quoted(text)}."
        yield subject.wrong_answer("structured", detail, WRONG_MODEL)


def _check_result(subject: Subject, reply: Message) -> Finding:
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f'{{"celsius": {_DEGREES}}}'}
        for call in reply.tool_calls
    ]
    answer = subject.chat(
        [_QUESTION, msgspec.to_builtins(reply), *results], _FREE_TOKENS, tools=_TOOLS
    )
    if _DEGREES in answer.text:
        return Finding("tools", "pass", "The model answers from a tool's result.")
    detail = f"Expected an answer with the tool's {_DEGREES} degrees, and got {_shown(answer)}."
    return subject.wrong_answer("tools", detail, _TEMPLATE_CAUSE)


def _called_for(reply: Message) -> str | None:
    function = reply.tool_calls[0].function if reply.tool_calls else None
    place = _parsed(function.arguments, _Place) if function and function.name == _TOOL else None
    return place.city if place else None


def _parsed(text: str, shape: type[_Shape]) -> _Shape | None:
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.DecodeError:
        return None


def _shown(reply: Message) -> str:
    calls = (f"{call.function.name}({call.function.arguments})" for call in reply.tool_calls)
    return quoted(reply.text + " ".join(calls))
