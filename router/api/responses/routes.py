"""The route of OpenAI's Responses API, which here keeps no state."""

from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.routing import Route

from router.api.delivery import Delivery, Json
from router.api.intake import read_request
from router.api.replies import error_reply
from router.api.responses.bodies import ResponsesBody
from router.api.responses.replies import ResponseReply
from router.errors import RequestError
from router.service import Service


class Responses:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self, base: str) -> list[Route]:
        return [Route(base + "/responses", self.create, methods=["POST"])]

    async def create(self, http: HttpRequest) -> Delivery:
        kind = ResponsesBody
        body, request = await read_request(http, kind, kind.request, self._service.offloads.people)
        http.state.error_reply = partial(_in_own_fields, body)
        model = self._service.model(body.model)
        reply = partial(ResponseReply, model=model.spec.name, body=body)
        return Delivery(model, request, bool(body.stream), reply)


def _in_own_fields(body: ResponsesBody, error: RequestError) -> tuple[int, Json]:
    """The router numbers tools in one flat list, and a chat template speaks of `messages`."""
    fields = {f"tools[{index}]": each.field for index, each in enumerate(body.declared_tools())}
    return error_reply(error.renamed(fields | {"messages": "input"}))
