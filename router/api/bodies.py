"""Bodies of the OpenAI and Workers AI routes. Unknown fields are ignored; null is absent."""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton.specs import SamplingOptions, TokenCount
from router.errors import Problem, RequestError, invalid
from router.request import Chat, ImagePart, Request

MAX_MESSAGES = 32_768
MAX_NESTING = 64
# Decoding holds the GIL for a time that grows with the number of values, and so pauses every
# stream. Commas and opening brackets, in strings too, are a quick upper bound on that number.
MAX_MARKS = 1_000_000
_MENDABLE_MARKS, _MENDABLE_BYTES = 100_000, 4 << 20

_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]
_TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
_ERROR = re.compile(r"(?P<complaint>.*?)(?: - at (?:`key` in )?`\$\.?(?P<field>.*)`)?", re.DOTALL)


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class Part(Struct):
    type: str
    text: str | None = None
    image_url: str | ImageUrl | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class Options(Struct):
    reject_if_busy: bool | None = msgspec.field(default=None, name="rejectIfBusy")


class ResponseFormat(Struct):
    type: str = "text"


class Thinking(Struct):
    type: str | None = None


class Body(SamplingOptions, kw_only=True):
    model: str | None = None
    max_completion_tokens: TokenCount | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=4)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    options: Options | None = None
    prompt_cache_key: str | None = None
    response_format: ResponseFormat | None = None

    def _request(self, prompt: Chat | str | list[int], field: str, logprobs: int | None) -> Request:
        if self.response_format and self.response_format.type != "text":
            raise invalid("response_format", "only the type `text` is supported")
        cap = SamplingOptions(max_tokens=self.max_completion_tokens)
        return Request(
            prompt=prompt,
            prompt_field=field,
            options=cap.over(self),
            choices=self.n or 1,
            seed=self.seed,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            logit_bias=self.logit_bias or {},
            logprobs=logprobs,
            ignore_eos=bool(self.ignore_eos),
            may_queue=not (self.options and self.options.reject_if_busy),
            session=self.prompt_cache_key,
        )


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)] | None = None
    logprobs: bool | None = None
    top_logprobs: _TopLogprobs | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    thinking: Thinking | bool | None = None
    tools: list[dict[str, Any]] | None = None
    functions: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None

    def request(self) -> Request:
        if self.messages is None:
            raise invalid("messages", "it is required")
        return self._chat_request(self._chat(self.messages), "messages")

    def _chat(self, messages: list[Message]) -> Chat:
        _check_nesting(self.chat_template_kwargs, "chat_template_kwargs")
        plain = [_plain(message, f"messages[{i}]") for i, message in enumerate(messages)]
        variables = self.chat_template_kwargs or {}
        if self.thinking in (False, Thinking("disabled")):
            variables |= {"thinking": False}
        return Chat(plain, variables, self._tools())

    def _tools(self) -> list[dict[str, Any]]:
        """Those to declare in the prompt."""
        if (self.tools or self.functions) and self.tool_choice != "none":
            raise invalid("tools" if self.tools else "functions", "tool calling is not supported")
        return []

    def _chat_request(self, prompt: Chat | str, field: str) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs `logprobs` to be true")
        return self._request(prompt, field, (self.top_logprobs or 0) if self.logprobs else None)


class RunBody(ChatBody, kw_only=True):
    """On the run route a `prompt` is a user's message, unless it is `raw`."""

    prompt: Annotated[str, Meta(min_length=1)] | None = None
    raw: bool | None = None

    def request(self) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("messages", "give either `messages` or `prompt`")
        if self.prompt is None:
            return super().request()
        chat = self._chat([Message("user", self.prompt)])
        return self._chat_request(self.prompt if self.raw else chat, "prompt")


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]] | None = None
    logprobs: _TopLogprobs | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None

    def request(self) -> Request:
        if self.echo and self.logprobs is not None:
            raise invalid("echo", "log-probabilities of the prompt are not supported")
        if self.suffix:
            raise invalid("suffix", "it is not supported")
        if self.best_of not in (None, self.n or 1):
            raise invalid("best_of", "it must equal `n`")
        return self._request(_one_prompt(self.prompt), "prompt", self.logprobs)


class TokenizeBody(ChatBody, kw_only=True):
    prompt: str | None = None

    def request(self) -> Request:
        if self.messages is None and self.prompt is not None:
            return Request(prompt=self.prompt, prompt_field="prompt")
        return super().request()

    def _tools(self) -> list[dict[str, Any]]:
        if not self.tools or self.tool_choice == "none":
            return super()._tools()
        _check_nesting(self.tools, "tools")
        return self.tools


_Body = TypeVar("_Body", bound=Body)


def parse(data: bytes, kind: type[_Body]) -> _Body:
    if not data.strip():
        raise RequestError(Problem.NO_BODY, "The request body is empty; it should be JSON.")
    marks = sum(map(data.count, b",[{"))
    if marks > MAX_MARKS:
        message = f"The request body has over {MAX_MARKS:,} commas and opening brackets."
        raise RequestError(Problem.TOO_LARGE, message, "body")
    try:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError):
            if marks > _MENDABLE_MARKS or len(data) > _MENDABLE_BYTES:
                raise
            return msgspec.json.decode(_mend(data), type=kind)
    except msgspec.ValidationError as error:
        found = _ERROR.fullmatch(str(error))
        assert found
        raise invalid(found["field"] or "body", found["complaint"][:200]) from None
    except (ValueError, RecursionError) as error:
        raise invalid("body", f"it is not valid JSON: {error}") from None


def _mend(data: bytes) -> bytes:
    """Accepts what real clients send: a byte-order mark, UTF-16, half an emoji, 16.0 for 16."""

    def number(text: str) -> float:
        value = float(text)
        return int(value) if value.is_integer() and abs(value) < 2**53 else value

    text = json.dumps(json.loads(data, parse_float=number), ensure_ascii=False)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def _plain(message: Message, field: str) -> dict[str, Any]:
    """The message as chat formats expect it."""
    content: Any = message.content
    if content is None and message.role != "assistant":
        raise invalid(f"{field}.content", "it is required")
    if isinstance(content, list):
        content = [_part(part, f"{field}.content[{i}]") for i, part in enumerate(content)]
    _check_nesting(message.tool_calls, f"{field}.tool_calls")
    plain = {
        "role": {"developer": "system", "function": "tool"}.get(message.role, message.role),
        "content": content or "",
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": message.tool_calls or None,
        "reasoning_content": message.reasoning_content or message.reasoning,
    }
    return {key: value for key, value in plain.items() if value is not None}


def _part(part: Part, field: str) -> str | ImagePart:
    if part.type == "text" and part.text is not None:
        return part.text
    if part.type == "image_url" and part.image_url is not None:
        image = ImageUrl(part.image_url) if isinstance(part.image_url, str) else part.image_url
        return ImagePart(image.url, field, low_detail=image.detail == "low")
    if part.type in ("text", "image_url"):
        raise invalid(field, f"a part of this type needs `{part.type}`")
    supported = "only `text` and `image_url` are: no video, audio or files"
    raise invalid(field, f"{part.type[:50]!r} parts are not supported; {supported}")


def _check_nesting(value: Any, field: str, depth: int = 0) -> None:
    if depth > MAX_NESTING:
        raise invalid(field, f"it is nested more than {MAX_NESTING} deep")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, field, depth + 1)


def _one_prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
        prompt = prompt[0]
    if not prompt:
        raise invalid("prompt", "it is required, and must not be empty")
    if isinstance(prompt, list) and not all(isinstance(token, int) for token in prompt):
        raise invalid("prompt", "give one string or one list of token ids for each request")
    return prompt
