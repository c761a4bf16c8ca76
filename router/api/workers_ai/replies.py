"""The Workers AI envelope, and a chat completion inside it."""

from typing import Any

from router.api.http.delivery import Json
from router.api.openai.replies import ChatReply, FunctionsReply, error_reply, openai_usage
from router.errors import Problem, RequestError
from router.request import Delta, Usage


def envelope(result: Any) -> Json:
    return {"result": result, "success": True, "errors": [], "messages": []}


def error_envelope(error: RequestError) -> tuple[int, Json]:
    status, body = error_reply(error)
    del body["error"]
    return 413 if error.problem is Problem.TOO_LONG else status, body


def totals(usage: Usage | None) -> list[Json]:
    """The frame that ends a stream of either shape."""
    return [{"response": "", "usage": openai_usage(usage)}] if usage else []


class RunReply(ChatReply):
    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        return envelope(super().whole(choices, usage))

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        return super().chunks(deltas, usage) + totals(usage)


class FunctionsRunReply(RunReply, FunctionsReply):
    """For clients that send `functions`."""
