"""The Workers AI envelope, and a chat completion inside it."""

from router.api.http.types import Json
from router.api.openai.replies import ChatReply, FunctionsReply, error_reply, openai_usage
from router.api.openai.reply_types import Envelope
from router.errors import Problem, RequestError
from router.request import Delta, Usage


def error_envelope(error: RequestError) -> tuple[int, Json]:
    status, body = error_reply(error)
    del body["error"]
    return 413 if error.problem is Problem.TOO_LONG else status, body


def usage_frames(usage: Usage | None) -> list[Json]:
    """Returns the last frame of a stream, which is the same for both result shapes."""
    return [{"response": "", "usage": openai_usage(usage)}] if usage else []


class RunReply(ChatReply):
    def whole(self, choices: list[Delta], usage: Usage) -> Envelope:
        return Envelope.of(super().whole(choices, usage))

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        return super().chunks(deltas, usage) + usage_frames(usage)


class FunctionsRunReply(RunReply, FunctionsReply):
    """Answers clients that send the deprecated `functions`."""
