"""Converts gRPC requests to OpenAI chat bodies, so that gRPC and HTTP share their validation."""

from typing import Any

import msgspec

from baton.specs import SamplingOptions
from baton.v1 import inference_pb2 as pb
from router.api.http.parsing import refusal
from router.api.http.types import Json
from router.api.openai.bodies import ChatBody
from router.errors import Problem, RequestError, invalid
from router.limits import MAX_VALUES
from router.request import Chat, Request
from router.thread_pool import checked

_SAME_ON_HTTP = (
    *SamplingOptions.__struct_fields__,
    *("parallel_tool_calls", "thinking", "seed", "n", "ignore_eos", "logprobs", "top_logprobs"),
    *("min_tokens", "include_stop_str_in_output", "skip_special_tokens", "return_token_ids"),
    *("reasoning_effort", "thinking_token_budget", "continue_final_message"),
)
_LISTS = ("stop", "stop_token_ids", "bad_words", "allowed_token_ids")
_ROLES: dict[int, str] = {
    pb.ROLE_SYSTEM: "system",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_TOOL: "tool",
}
_MODES: dict[int, str] = {
    pb.ToolChoice.MODE_UNSPECIFIED: "auto",
    pb.ToolChoice.MODE_AUTO: "auto",
    pb.ToolChoice.MODE_NONE: "none",
    pb.ToolChoice.MODE_REQUIRED: "required",
}


def chat_request(proto: pb.ChatRequest) -> tuple[str, Request]:
    """Returns the model's name and the request."""
    _check_json_size(proto)
    try:
        request = msgspec.convert(_body(proto), ChatBody).request()
    except msgspec.ValidationError as error:
        raise refusal(error) from None
    assert isinstance(request.prompt, Chat)
    if proto.HasField("keep_reasoning"):
        request.prompt.keeps_reasoning = proto.keep_reasoning
    _attach_files(proto, request.prompt)
    return proto.model, request


def tokenize_request(proto: pb.TokenizeRequest) -> tuple[str, Request]:
    if proto.HasField("prompt"):
        return proto.model, Request(prompt=proto.prompt, prompt_field="prompt")
    if not proto.HasField("chat"):
        raise invalid("input", "give either `prompt` or `chat`")
    model, request = chat_request(proto.chat)
    return proto.model or model, request


def _body(proto: pb.ChatRequest) -> Json:
    return _present(proto, *_SAME_ON_HTTP) | {
        "messages": [
            _message(each, f"messages[{i}]") for i, each in enumerate(checked(proto.messages))
        ],
        "tools": [_tool(each, f"tools[{i}]") for i, each in enumerate(checked(proto.tools))],
        "tool_choice": _tool_choice(proto.tool_choice),
        "response_format": _format(proto.response_format),
        "chat_template_kwargs": _object(proto.chat_template_kwargs or "{}", "chat_template_kwargs"),
        **{name: list(getattr(proto, name)) for name in _LISTS},
        "logit_bias": dict(proto.logit_bias),
        "options": {"rejectIfBusy": proto.reject_if_busy},
    }


def _present(proto: Any, *names: str) -> Json:
    return {name: getattr(proto, name) for name in names if proto.HasField(name)}


def _message(proto: pb.Message, field: str) -> Json:
    if proto.role not in _ROLES:
        raise invalid(f"{field}.role", "it should be system, user, assistant or tool")
    parts = [_part(each, f"{field}.content[{i}]") for i, each in enumerate(checked(proto.content))]
    # Some templates render a list of one text differently from that text.
    is_plain = len(parts) == 1 and "text" in parts[0]
    return {
        "role": _ROLES[proto.role],
        "content": parts[0]["text"] if is_plain else parts,
        "reasoning_content": proto.reasoning or None,
        "tool_calls": list(map(_call, proto.tool_calls)),
        "tool_call_id": proto.tool_call_id or None,
        "name": proto.name or None,
        "tools": [
            _tool(each, f"{field}.tools[{i}]") for i, each in enumerate(checked(proto.tools))
        ],
    }


def _part(proto: pb.Part, field: str) -> Json:
    if proto.HasField("text"):
        return {"type": "text", "text": proto.text}
    if not proto.image.WhichOneof("source"):
        raise invalid(field, "it needs `text`, `image.data` or `image.url`")
    detail = "low" if proto.image.detail == pb.Image.DETAIL_LOW else None
    return {"type": "image_url", "image_url": {"url": proto.image.url, "detail": detail}}


def _attach_files(proto: pb.ChatRequest, chat: Chat) -> None:
    """Attaches image bytes directly, since the JSON body could only hold them as base64."""
    parts = (part for message in proto.messages for part in message.content)
    images = (part.image for part in parts if part.HasField("image"))
    for image, converted in zip(images, chat.images, strict=True):
        if image.HasField("data"):
            converted.fetched = image.data


def _call(proto: pb.ToolCall) -> Json:
    kind, key = ("custom", "input") if proto.custom else ("function", "arguments")
    return {"id": proto.id, kind: {"name": proto.name, key: proto.arguments}}


def _tool(proto: pb.Tool, field: str) -> Json:
    if not (kind := proto.WhichOneof("kind")):
        raise invalid(field, "it needs `function` or `custom`")
    tool = getattr(proto, kind)
    inner = {"name": tool.name} | _present(tool, "description")
    if kind == "function":
        if tool.parameters:
            inner["parameters"] = _object(tool.parameters, f"{field}.function.parameters")
        inner |= _present(tool, "strict")
    return {"type": kind, kind: inner}


def _tool_choice(proto: pb.ToolChoice) -> str | Json:
    if not (mode := _MODES.get(proto.mode)):
        raise invalid("tool_choice.mode", "it should be auto, none or required")
    if mode == "none" or not proto.names:
        return mode
    return {"type": "allowed_tools", "mode": mode, "tools": [{"name": n} for n in proto.names]}


def _format(proto: pb.ResponseFormat) -> Json:
    kind = proto.WhichOneof("kind")
    body: Json = {"type": kind} | _present(proto, "strict")
    if kind == "json_schema":
        body[kind] = {"schema": _object(proto.json_schema, "response_format.json_schema")}
    elif kind in ("regex", "grammar"):
        body[kind] = getattr(proto, kind)
    elif kind == "choice":
        body[kind] = list(proto.choice.texts)
    return body


def _object(text: str, field: str) -> Json:
    try:
        return msgspec.json.decode(text, type=dict)
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(field, f"it should be a JSON object: {error}") from None


def _check_json_size(proto: pb.ChatRequest) -> None:
    texts = [proto.chat_template_kwargs, proto.response_format.json_schema]
    for holder in (proto, *proto.messages):
        texts += [tool.function.parameters for tool in holder.tools]
    if sum(text.count(mark) for text in texts for mark in ",[{") > MAX_VALUES:
        message = f"The request's JSON has over {MAX_VALUES:,} commas and opening brackets."
        raise RequestError(Problem.TOO_LARGE, message, "body")
