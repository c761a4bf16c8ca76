"""gRPC requests, respelled as HTTP bodies so that one set of checks serves both."""

from typing import Any

import msgspec

from baton.specs import SamplingOptions
from baton.v1 import inference_pb2 as pb
from router.api.http.parsing import MAX_MARKS, refusal
from router.api.openai.bodies import ChatBody
from router.api.openai.messages import Json
from router.errors import Problem, RequestError, invalid
from router.request import Chat, Request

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


def chat_request(given: pb.ChatRequest) -> tuple[str, Request]:
    """The name of the model, and what is asked of it."""
    _check_json_size(given)
    try:
        request = msgspec.convert(_body(given), ChatBody).request()
    except msgspec.ValidationError as error:
        raise refusal(error) from None
    assert isinstance(request.prompt, Chat)
    if given.HasField("keep_reasoning"):
        request.prompt.keeps_reasoning = given.keep_reasoning
    _attach_files(given, request.prompt)
    return given.model, request


def tokenize_request(given: pb.TokenizeRequest) -> tuple[str, Request]:
    if given.HasField("prompt"):
        return given.model, Request(prompt=given.prompt, prompt_field="prompt")
    if not given.HasField("chat"):
        raise invalid("input", "give either `prompt` or `chat`")
    model, request = chat_request(given.chat)
    return given.model or model, request


def _body(given: pb.ChatRequest) -> Json:
    return _present(given, *_SAME_ON_HTTP) | {
        "messages": [_message(each, f"messages[{i}]") for i, each in enumerate(given.messages)],
        "tools": [_tool(each, f"tools[{i}]") for i, each in enumerate(given.tools)],
        "tool_choice": _tool_choice(given.tool_choice),
        "response_format": _format(given.response_format),
        "chat_template_kwargs": _object(given.chat_template_kwargs or "{}", "chat_template_kwargs"),
        **{name: list(getattr(given, name)) for name in _LISTS},
        "logit_bias": dict(given.logit_bias),
        "options": {"rejectIfBusy": given.reject_if_busy},
    }


def _present(given: Any, *names: str) -> Json:
    return {name: getattr(given, name) for name in names if given.HasField(name)}


def _message(given: pb.Message, field: str) -> Json:
    if given.role not in _ROLES:
        raise invalid(f"{field}.role", "it should be system, user, assistant or tool")
    parts = [_part(each, f"{field}.content[{i}]") for i, each in enumerate(given.content)]
    # Some templates render a list of one text differently from that text.
    is_plain = len(parts) == 1 and "text" in parts[0]
    return {
        "role": _ROLES[given.role],
        "content": parts[0]["text"] if is_plain else parts,
        "reasoning_content": given.reasoning or None,
        "tool_calls": list(map(_call, given.tool_calls)),
        "tool_call_id": given.tool_call_id or None,
        "name": given.name or None,
        "tools": [_tool(each, f"{field}.tools[{i}]") for i, each in enumerate(given.tools)],
    }


def _part(given: pb.Part, field: str) -> Json:
    if given.HasField("text"):
        return {"type": "text", "text": given.text}
    if not given.image.WhichOneof("source"):
        raise invalid(field, "it needs `text`, `image.data` or `image.url`")
    detail = "low" if given.image.detail == pb.Image.DETAIL_LOW else None
    return {"type": "image_url", "image_url": {"url": given.image.url, "detail": detail}}


def _attach_files(given: pb.ChatRequest, chat: Chat) -> None:
    """Bytes go around the body, which could hold them only as base64."""
    parts = (part for message in given.messages for part in message.content)
    images = (part.image for part in parts if part.HasField("image"))
    for image, converted in zip(images, chat.images, strict=True):
        if image.HasField("data"):
            converted.fetched = image.data


def _call(given: pb.ToolCall) -> Json:
    kind, key = ("custom", "input") if given.custom else ("function", "arguments")
    return {"id": given.id, kind: {"name": given.name, key: given.arguments}}


def _tool(given: pb.Tool, field: str) -> Json:
    if not (kind := given.WhichOneof("kind")):
        raise invalid(field, "it needs `function` or `custom`")
    tool = getattr(given, kind)
    inner = {"name": tool.name} | _present(tool, "description")
    if kind == "function":
        if tool.parameters:
            inner["parameters"] = _object(tool.parameters, f"{field}.function.parameters")
        inner |= _present(tool, "strict")
    return {"type": kind, kind: inner}


def _tool_choice(given: pb.ToolChoice) -> str | Json:
    if not (mode := _MODES.get(given.mode)):
        raise invalid("tool_choice.mode", "it should be auto, none or required")
    if mode == "none" or not given.names:
        return mode
    return {"type": "allowed_tools", "mode": mode, "tools": [{"name": n} for n in given.names]}


def _format(given: pb.ResponseFormat) -> Json:
    kind = given.WhichOneof("kind")
    body: Json = {"type": kind} | _present(given, "strict")
    if kind == "json_schema":
        body[kind] = {"schema": _object(given.json_schema, "response_format.json_schema")}
    elif kind in ("regex", "grammar"):
        body[kind] = getattr(given, kind)
    elif kind == "choice":
        body[kind] = list(given.choice.texts)
    return body


def _object(text: str, field: str) -> Json:
    try:
        return msgspec.json.decode(text, type=dict)
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(field, f"it should be a JSON object: {error}") from None


def _check_json_size(given: pb.ChatRequest) -> None:
    texts = [given.chat_template_kwargs, given.response_format.json_schema]
    for holder in (given, *given.messages):
        texts += [tool.function.parameters for tool in holder.tools]
    if sum(text.count(mark) for text in texts for mark in ",[{") > MAX_MARKS:
        message = f"The request's JSON has over {MAX_MARKS:,} commas and opening brackets."
        raise RequestError(Problem.TOO_LARGE, message, "body")
