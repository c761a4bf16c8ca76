"""Converts protobuf batch items: for storage, into requests, and into `BatchResult`s."""

from collections.abc import Iterator

import msgspec

from baton.v1 import batches_pb2 as pb
from baton.v1.inference_pb2 import ChatRequest
from router.api.grpc.replies import GrpcReply
from router.api.grpc.requests import chat_request
from router.api.grpc.wire import decode
from router.batch.attempt import Runnable
from router.batch.records import Api, Result
from router.batch.submissions import Item
from router.fleet.generation import Generation
from router.model import Model
from router.request import Delta


def as_item(proto: pb.BatchItem) -> Item:
    has_reference = proto.HasField("external_reference")
    reference = msgspec.json.encode(proto.external_reference) if has_reference else None
    body = proto.request.SerializeToString(deterministic=True)
    return Item(body, reference, b"\0".join(_prompt(proto.request)))


def read_grpc_item(body: bytes, model: Model) -> Runnable:
    def render(generation: Generation, choices: list[Delta]) -> bytes:
        state = generation.state
        reply = GrpcReply(state.submit.request, model.spec.name, model.encoder.tokenizer)
        result = reply.whole(choices, state.usage)
        result.unenforced.extend(generation.unenforced)
        return result.SerializeToString()

    return Runnable(chat_request(decode(body, ChatRequest))[1], render, model.start)


def as_result(result: Result, api: Api) -> pb.BatchResult:
    message = pb.BatchResult(id=result.position)
    if (text := (result.reference or b"null").decode()) != "null":
        message.external_reference = msgspec.json.decode(text) if text[0] == '"' else text
    if result.error_code is not None:
        message.error.code, message.error.message = result.error_code, result.data.decode()
    elif api == "grpc":
        message.response.MergeFromString(result.data)
    else:
        message.json = result.data.decode()
    return message


def _prompt(request: ChatRequest) -> Iterator[bytes]:
    """The prompt's parts, for sorting by prefix. The wire format would put lengths first."""
    yield from (tool.SerializeToString(deterministic=True) for tool in request.tools)
    for part in (part for message in request.messages for part in message.content):
        yield part.text.encode() or part.image.data or part.image.url.encode()
