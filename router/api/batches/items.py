"""Runs the items of staged batches, with the code of the routes that they are for."""

from collections.abc import Callable
from functools import partial

from router.api.anthropic.bodies import MessagesBody
from router.api.anthropic.replies import anthropic_error
from router.api.anthropic.routes import message_call, message_request
from router.api.batches.downloads import escape_line_breaks
from router.api.http.delivery import GenerationResponse
from router.api.http.parsing import parse
from router.api.openai.bodies import ChatBody, CompletionBody
from router.api.openai.completion_reply import CompletionReply
from router.api.openai.routes import chat_call
from router.api.responses.bodies import ResponsesBody
from router.api.responses.replies import ResponseReply
from router.api.responses.routes import start_response
from router.api.workers_ai.items import encode_result
from router.batch.attempt import ItemParser, Runnable
from router.errors import RequestError, invalid
from router.fleet.generation import Generation
from router.model import Model
from router.request import Delta
from router.service import Service


def item_parsers(service: Service) -> dict[str, ItemParser]:
    return {
        "/v1/chat/completions": _read_chat,
        "/v1/completions": _read_completion,
        "/v1/responses": _read_response,
        "/v1/messages": partial(_read_message, service),
    }


def _read_chat(data: bytes, model: Model) -> Runnable:
    body = parse(data, ChatBody)
    return _runnable(chat_call(body, body.request(), model))


def _read_completion(data: bytes, model: Model) -> Runnable:
    request = (body := parse(data, CompletionBody)).request()
    reply = partial(CompletionReply, model=model, style=body.reply_style())
    return _runnable(GenerationResponse(model.start, request, False, reply))


def _read_response(data: bytes, model: Model) -> Runnable:
    request = (body := parse(data, ResponsesBody)).request()
    if body.background:
        raise invalid("background", "leave it out in a batch, whose output file has the response")
    tokenizer = model.encoder.tokenizer
    reply = partial(ResponseReply, model=model.spec.name, body=body, tokenizer=tokenizer)
    call = GenerationResponse(partial(start_response, model, body), request, False, reply)
    return _runnable(call, body.client_error)


def _read_message(service: Service, data: bytes, model: Model) -> Runnable:
    request, fields = message_request(body := parse(data, MessagesBody))
    service.model(body.model)  # a batch is accepted even if some of its requests name no model

    def reword(error: RequestError) -> RequestError:
        message = anthropic_error(error.renamed(fields))[1]["error"]["message"]
        return RequestError(error.problem, message)

    return _runnable(message_call(body, request, fields, model), reword)


def _runnable(
    call: GenerationResponse, reword: Callable[[RequestError], RequestError] | None = None
) -> Runnable:
    def render(generation: Generation, choices: list[Delta]) -> bytes:
        state = generation.state
        result = call.make_reply(state.submit.request).whole(choices, state.usage)
        # A model's arguments are embedded as it wrote them, and a result must be one line.
        text = encode_result(result, generation).replace(b"\n", b" ").replace(b"\r", b" ")
        return escape_line_breaks(text)

    return Runnable(call.request, render, call.start, reword)
