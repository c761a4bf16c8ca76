"""JSON Schemas of what the run route takes and of its `result`."""

import msgspec

from baton.specs import ResultShape
from router.api.http.delivery import Json
from router.api.workers_ai.bodies import LegacyBody, WorkersBody


def model_schema(shape: ResultShape) -> Json:
    if shape == "legacy":
        return {"input": _input(LegacyBody), "output": _legacy_output()}
    return {"input": _input(WorkersBody), "output": _chat_output()}


def _input(body: type[WorkersBody]) -> Json:
    definitions = msgspec.json.schema(body)["$defs"]
    schema = definitions.pop(body.__name__)  # clients look for `properties` at the top
    del schema["properties"]["lora"]  # it is read only to be refused
    forms = [
        {"required": [name], "properties": {name: {"type": kind}}}
        for name, kind in (("messages", "array"), ("prompt", "string"))
    ]
    return schema | {"additionalProperties": True, "oneOf": forms, "$defs": definitions}


def _chat_output() -> Json:
    function = _object({"name": _of("string"), "arguments": _of("string")})
    call = _object({"id": _of("string"), "type": _of("string")}, function=function)
    message = _object(
        {"role": {"const": "assistant"}, "content": {"type": ["string", "null"]}},
        reasoning_content=_of("string"),
        reasoning=_of("string"),
        tool_calls=_list(call),
        function_call=function,
    )
    finish = {"enum": ["stop", "length", "tool_calls", "function_call"]}
    ids = _list(_of("integer"))
    choice = _object(
        {"index": _of("integer"), "message": message, "finish_reason": finish}, token_ids=ids
    )
    fields = {
        "id": _of("string"),
        "object": {"const": "chat.completion"},
        "created": _of("integer"),
        "model": _of("string"),
        "choices": _list(choice),
        "usage": _usage(),
    }
    return _object(fields, prompt_token_ids=ids) | {"description": "A chat completion."}


def _legacy_output() -> Json:
    fields = {
        "response": {"description": "Text or, in JSON mode, the parsed value."},
        "tool_calls": _list(_object({"name": _of("string"), "arguments": _of("object")})),
        "usage": _usage(),
    }
    return _object(fields) | {"description": "A result in the legacy shape."}


def _usage() -> Json:
    return _object(
        dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), _of("integer")),
        prompt_tokens_details=_object({"cached_tokens": _of("integer")}),
        completion_tokens_details=_object({"reasoning_tokens": _of("integer")}),
    )


def _object(required: Json, **optional: Json) -> Json:
    members = {"properties": required | optional, "required": list(required)}
    return _of("object") | members | {"additionalProperties": True}


def _list(item: Json) -> Json:
    return _of("array") | {"items": item}


def _of(kind: str) -> Json:
    return {"type": kind}
