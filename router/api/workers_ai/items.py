"""Splits an HTTP batch into items, parses each one, and renders its entry in `responses`."""

from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict
from msgspec import UNSET, Raw, Struct, UnsetType

from baton.v1 import inference_pb2 as pb
from router.api.http.parsing import parse
from router.api.http.types import Json
from router.api.openai.reply_types import NumberedError
from router.api.workers_ai.bodies import read_run
from router.batch.attempt import Runnable
from router.batch.records import Api, Result
from router.batch.submissions import Item, check_count
from router.errors import invalid
from router.fleet.generation import Generation
from router.limits import MAX_BATCH_VALUES
from router.model import Model
from router.request import Delta
from router.settings import QueueSettings
from router.thread_pool import checked

_NOTHING = Raw()


class BatchResponse(Struct):
    id: int
    success: bool
    external_reference: Any = UNSET
    result: Json | UnsetType = UNSET
    error: NumberedError | UnsetType = UNSET


class _Submit(Struct):
    requests: list[Raw] | None = None


class _Outline(Struct):
    """The fields of an item that the queue needs before the item runs."""

    external_reference: Raw = _NOTHING
    tools: Raw = _NOTHING
    messages: Raw = _NOTHING
    prompt: Raw = _NOTHING


def read_items(data: bytearray, settings: QueueSettings) -> list[Item]:
    """Splits a submit into items. Each is validated only when it runs, so that it fails alone."""
    requests = parse(data, _Submit, MAX_BATCH_VALUES).requests
    if requests is None:
        raise invalid("requests", "with `queueRequest` it is required, as a list of request bodies")
    check_count(len(requests), settings)
    return [_item(bytes(raw)) for raw in checked(requests)]


def read_http_item(body: bytes, model: Model) -> Runnable:
    run = read_run(body, model)

    def render(generation: Generation, choices: list[Delta]) -> bytes:
        state = generation.state
        result = run.make_reply(state.submit.request).whole(choices, state.usage).result
        return encode_result(result, generation)

    return Runnable(run.request, render, model.start)


def encode_result(result: Any, generation: Generation) -> bytes:
    if generation.unenforced:  # an item has no reply headers in which to list these
        fields = msgspec.json.decode(msgspec.json.encode(result), type=dict[str, Raw])
        result = {**fields, "unenforced": generation.unenforced}
    return msgspec.json.encode(result)


def response_entry(result: Result, api: Api) -> BatchResponse:
    reference = UNSET if result.reference is None else Raw(result.reference)
    if result.error_code is not None:
        error = NumberedError(result.error_code, result.data.decode())
        return BatchResponse(result.position, False, reference, error=error)
    reply: Any = _as_json(result.data) if api == "grpc" else Raw(result.data)
    return BatchResponse(result.position, True, reference, reply)


def _item(body: bytes) -> Item:
    try:
        outline = msgspec.json.decode(body, type=_Outline)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Item(body, None, b"")
    reference = bytes(outline.external_reference).decode(errors="replace").encode()
    return Item(
        body, reference or None, b"".join((outline.tools, outline.messages, outline.prompt))
    )


def _as_json(data: bytes) -> Any:
    return MessageToDict(pb.ChatResponse.FromString(data), preserving_proto_field_name=True)
