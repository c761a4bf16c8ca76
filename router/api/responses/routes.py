"""The route of OpenAI's Responses API, which here keeps no state."""

from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.routing import Route

from router.api.delivery import Delivery
from router.api.intake import read_request
from router.api.replies import error_reply
from router.api.responses.bodies import ResponsesBody
from router.api.responses.replies import ResponseReply
from router.api.responses.truncation import TruncatingDelivery
from router.service import Service


class Responses:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self, base: str) -> list[Route]:
        return [Route(base + "/responses", self.create, methods=["POST"])]

    async def create(self, http: HttpRequest) -> Delivery:
        kind = ResponsesBody
        body, request = await read_request(http, kind, kind.request, self._service.offloads.people)
        http.state.error_reply = lambda error: error_reply(body.in_own_words(error))
        model = self._service.model(body.model)
        tokenizer = model.prompter.tokenizer
        reply = partial(ResponseReply, model=model.spec.name, body=body, tokenizer=tokenizer)
        delivery = TruncatingDelivery if body.truncation == "auto" else Delivery
        return delivery(model, request, bool(body.stream), reply)
