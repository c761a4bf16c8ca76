"""One body of the run route, whether it is a request of its own or an item of a batch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from router.api.http.delivery import Reply
from router.api.http.parsing import parse
from router.api.workers_ai.bodies import LegacyBody, WorkersBody
from router.api.workers_ai.legacy import LegacyReply
from router.api.workers_ai.replies import FunctionsRunReply, RunReply
from router.model import Model
from router.request import Request


class Run(NamedTuple):
    request: Request
    stream: bool
    make_reply: Callable[[str], Reply]


def read_run(data: bytes | bytearray, model: Model) -> Run:
    return (_legacy if model.spec.result_shape == "legacy" else _chat)(data, model)


def _chat(data: bytes | bytearray, model: Model) -> Run:
    body, tokenizer = parse(data, WorkersBody), model.encoder.tokenizer
    kind = FunctionsRunReply if body.uses_functions else RunReply
    style = replace(body.reply_style(), usage_chunk=True)
    reply = partial(kind, model=model.spec.name, tokenizer=tokenizer, style=style)
    return Run(body.request(), bool(body.stream), reply)


def _legacy(data: bytes | bytearray, model: Model) -> Run:
    body = parse(data, LegacyBody)
    request = body.request_for(model.spec)
    is_json = request.format is not None and request.format.kind == "json"
    return Run(request, bool(body.stream), lambda _: LegacyReply(is_json, body.reply_style()))
