"""The routes of Workers AI."""

from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.routing import Route

from router.api.bodies import RunBody
from router.api.delivery import Delivery, Json
from router.api.intake import read_request
from router.api.replies import ChatReply, error_reply, openai_usage
from router.errors import Problem, RequestError, invalid
from router.request import Delta, Usage
from router.service import Service


class WorkersAi:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self, base: str) -> list[Route]:
        return [Route(base + "/run/{model:path}", self.run, methods=["POST"])]

    async def run(self, http: HttpRequest) -> Delivery:
        http.state.error_reply = _run_error
        model = self._service.model(http.path_params["model"])
        if http.query_params.get("queueRequest") == "true":
            raise invalid("queueRequest", "the asynchronous API is not supported")
        body, request = await read_request(http, RunBody, RunBody.request, self._service.offload)
        tokenizer = model.prompter.tokenizer
        reply = partial(RunReply, model=model.spec.name, tokenizer=tokenizer, usage_chunk=True)
        return Delivery(model, request, bool(body.stream), reply)


class RunReply(ChatReply):
    """A chat completion in the Workers AI envelope. Its stream ends with a frame of totals."""

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        result = super().whole(choices, usage)
        return {"result": result, "success": True, "errors": [], "messages": []}

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        tail = [{"response": "", "usage": openai_usage(usage)}] if usage else []
        return super().chunks(deltas, usage) + tail


def _run_error(error: RequestError) -> tuple[int, Json]:
    status, body = error_reply(error)
    del body["error"]
    return 413 if error.problem is Problem.TOO_LONG else status, body
