"""The result shape of older Workers AI models: `response`, and calls with parsed arguments."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from router.api.http.delivery import Reply
from router.api.http.types import Json
from router.api.openai.replies import ReplyStyle, error_chunk, openai_usage
from router.api.openai.reply_types import CompletionUsage, Envelope
from router.api.workers_ai.replies import usage_frames
from router.errors import Problem, RequestError
from router.request import CUSTOM_INPUT, Call, Delta, Usage


class LegacyCall(Struct):
    name: str
    arguments: Json


class LegacyResult(Struct):
    response: Annotated[Any, Meta(description="Text or, in JSON mode, the parsed value.")]
    tool_calls: list[LegacyCall]
    usage: CompletionUsage


class LegacyReply(Reply):
    ending = b"data: [DONE]\n\n"

    def __init__(self, is_json: bool, style: ReplyStyle) -> None:
        self._is_json = is_json
        self.running_usage = openai_usage if style.running_usage else None
        self._unsent = Delta(0)  # arguments are an object, so a call waits until it is whole

    def whole(self, choices: list[Delta], usage: Usage) -> Envelope:
        (choice,) = choices
        calls = [entry for call in choice.calls if (entry := _entry(call))]
        response = _json_answer(choice) if self._is_json and not calls else choice.text
        return Envelope.of(LegacyResult(response, calls, openai_usage(usage)))

    def opening(self, choices: int, usage: Usage) -> list[Json]:
        return []

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        frames: list[Json] = [{"response": delta.text} for delta in deltas if delta.text]
        for call in (call for delta in deltas for call in delta.calls):
            self._unsent.add_call(call)
        calls = self._unsent.calls
        ready, self._unsent.calls = (calls, []) if usage else (calls[:-1], calls[-1:])
        # Without `index`, Cloudflare's provider joins the arguments of all calls.
        entries = [asdict(e) | {"index": call.index} for call in ready if (e := _entry(call))]
        frames += [{"response": "", "tool_calls": [entry]} for entry in entries]
        return frames + usage_frames(usage)

    def failure(self, error: RequestError) -> list[Json]:
        return [error_chunk(error)]


def _entry(call: Call) -> LegacyCall | None:
    """Returns None for a call that `max_tokens` cut short."""
    custom = {CUSTOM_INPUT: call.arguments} if call.arguments else None
    arguments: Any = custom if call.is_custom else _embedded(call.arguments)
    return None if arguments is None else LegacyCall(call.name or "", arguments)


def _json_answer(choice: Delta) -> msgspec.Raw:
    # The finish reason matters too, because a number that was cut off is still valid JSON.
    if choice.finish == "length" or (answer := _embedded(choice.text)) is None:
        message = "JSON Mode couldn't be met: `max_tokens` or `stop` cut the reply short."
        raise RequestError(Problem.INVALID, message, "response_format")
    return answer


def _embedded(text: str) -> msgspec.Raw | None:
    """Puts JSON on one line, as an event needs, without changing how numbers are written."""
    try:
        return msgspec.Raw(msgspec.json.format(text.encode(), indent=-1))
    except (msgspec.DecodeError, RecursionError):
        return None
