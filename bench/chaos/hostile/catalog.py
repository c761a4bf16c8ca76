"""The hostile clients: one at each stated limit and one past it, with the replies they may get."""

import base64
import io
import json
from typing import Any, NamedTuple

from PIL import Image

from baton.v1.inference_pb2 import TokenizeRequest
from bench.chaos.hostile.senders import GrpcCalls, Posts, Sockets
from router import limits
from router.open_calls import MAX_UPLOADS

_MIB = 1 << 20
_NEW = "########"  # each request has its own number here
_HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"
_UPLOAD = _HEAD + b"authorization: Bearer $KEY\r\ncontent-length: 100\r\n\r\n{"
_WRONG = _UPLOAD.replace(b"$KEY", b"baton_" + b"0" * 12 + b"_" + b"0" * 48)
_HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"
_MODELS = (
    b"GET /v1/models HTTP/1.1\r\nhost: localhost\r\n"
    b"authorization: Bearer $KEY\r\nconnection: close\r\n\r\n"
)
_TOKENIZE, _CHECK = "/baton.v1.Inference/Tokenize", "/grpc.health.v1.Health/Check"
_BATCH = "/client/v4/accounts/hostile/ai/run/{model}?queueRequest=true"
_FULL = "RESOURCE_EXHAUSTED"


class Hostile(NamedTuple):
    sender: Sockets | Posts | GrpcCalls
    replies: str  # the statuses that it may get
    needs_vision: bool = False


def _chat(content: Any = f"{_NEW} Hi", **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 4} | fields


def _text(size: int, piece: str = "lorem ipsum ") -> bytes:
    """A body of exactly `size` bytes."""
    body = json.dumps(_chat(_NEW + piece * ((size - 200) // len(piece)))).encode()
    return body.ljust(size)


def _values(number: int) -> dict[str, Any]:
    return _chat(unknown=[0] * number)


def _messages(number: int) -> dict[str, Any]:
    return _chat() | {"messages": [{"role": "user", "content": _NEW}] * number}


def _tools(number: int) -> dict[str, Any]:
    schema = {"properties": {f"key_{n}": {"type": "string", "maxLength": 9} for n in range(150)}}
    functions = ({"name": f"f{_NEW}_{n}", "parameters": schema} for n in range(number))
    return _chat(tools=[{"type": "function", "function": each} for each in functions])


def _choices(number: int) -> dict[str, Any]:
    choices = [_NEW, *(f"{n:x}" for n in range(number))]
    return _chat("Hi", response_format={"type": "choice", "choice": choices})


def _images(side: int, number: int = 1) -> dict[str, Any]:
    Image.new("RGB", (side, side), "white").save(file := io.BytesIO(), "WEBP", lossless=True)
    url = f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
    part = {"type": "image_url", "image_url": url}
    return _chat([{"type": "text", "text": _NEW}, *[part] * number])


def _regex() -> dict[str, Any]:
    slow = {"type": "regex", "regex": r"(\w{1,20}\W?){1,300}"}
    return _chat(response_format=slow, n=128, max_tokens=200, temperature=1)


def _logprobs() -> dict[str, Any]:
    return _chat(logprobs=True, top_logprobs=20, max_tokens=750, n=4, ignore_eos=True)


def _prompt(size: int) -> bytes:
    return TokenizeRequest(prompt="lorem ipsum " * (size // 12)).SerializeToString()


CLIENTS = {
    "20,000 idle connections": Hostile(Sockets(10_000, processes=2), "408"),
    "26,000 idle connections": Hostile(Sockets(13_000, processes=2), "408 503"),
    "26,000 unfinished headers": Hostile(Sockets(13_000, _HEAD, processes=2), "408 503"),
    "26,000 idle keep-alives": Hostile(Sockets(13_000, _HEALTH, processes=2), "200 408 503"),
    "26,000 requests with a wrong key": Hostile(Sockets(13_000, _WRONG, processes=2), "401 503"),
    "26,000 idle gRPC connections": Hostile(Sockets(13_000, is_grpc=True, processes=2), ""),
    "A flood of cheap requests with a key": Hostile(Sockets(4000, _MODELS), "200 429"),
    "4,096 small uploads that stall": Hostile(Sockets(4 * MAX_UPLOADS, _UPLOAD), "408 429"),
    "20 uploads of 120 MiB that stall": Hostile(
        Posts(lambda: _text(120 * _MIB), 20, stalls=True), "408 429"
    ),
    "Bodies of 120 MiB with no key": Hostile(
        Posts(lambda: _text(120 * _MIB), has_key=False), "401"
    ),
    "gRPC messages of 100 MiB with no key": Hostile(
        GrpcCalls(_TOKENIZE, lambda: _prompt(100 * _MIB), 12, has_key=False), "UNAUTHENTICATED"
    ),
    "gRPC health checks of 100 MiB": Hostile(
        GrpcCalls(_CHECK, lambda: _prompt(100 * _MIB), 12, has_key=False), f"{_FULL} OK"
    ),
    "gRPC messages of 100 MiB": Hostile(
        GrpcCalls(_TOKENIZE, lambda: _prompt(100 * _MIB), 12), f"{_FULL} OUT_OF_RANGE"
    ),
    "Messages of 30 MB": Hostile(Posts(lambda: _text(30 * 10**6)), "400 429"),
    "One word of 1 MB": Hostile(Posts(lambda: _text(10**6, "ab"), path="/tokenize"), "200 400"),
    "Prompts of 7,000 words": Hostile(Posts(lambda: _text(14_000, "a ")), "200 429"),
    "Prompts of 200,000 words": Hostile(Posts(lambda: _text(4 * 10**5, "a ")), "200 400 429"),
    "Bodies at the limit": Hostile(Posts(lambda: _text(limits.MAX_BODY_BYTES), 8), "400 429"),
    "Bodies past the limit": Hostile(Posts(lambda: _text(limits.MAX_BODY_BYTES + 1), 8), "413"),
    "Broken JSON of 30 MB": Hostile(Posts(lambda: _text(30 * 10**6) + b"x"), "400 429"),
    "JSON values at the limit": Hostile(Posts(lambda: _values(limits.MAX_VALUES - 20)), "200 429"),
    "JSON values past the limit": Hostile(Posts(lambda: _values(limits.MAX_VALUES)), "413"),
    "Messages at the limit": Hostile(Posts(lambda: _messages(limits.MAX_MESSAGES)), "400 429"),
    "Messages past the limit": Hostile(Posts(lambda: _messages(limits.MAX_MESSAGES + 1)), "400"),
    "Tools at the limit": Hostile(Posts(lambda: _tools(limits.MAX_TOOLS)), "400 429"),
    "Tools past the limit": Hostile(Posts(lambda: _tools(limits.MAX_TOOLS + 1)), "400 429"),
    "120,000 choices": Hostile(Posts(lambda: _choices(120_000)), "200 400 429"),
    "120,000 choices, and a hang-up": Hostile(
        Posts(lambda: _choices(120_000), patience=0.5), "200 400 429"
    ),
    "Choices past the limit": Hostile(Posts(lambda: _choices(200_000)), "400"),
    "Batches of 120,000 choices": Hostile(
        Posts(lambda: {"requests": [_choices(120_000)] * 4}, 1, _BATCH), "202 429"
    ),
    "A slow regex with 128 choices": Hostile(Posts(_regex, 1), "200 429"),
    "Replies with 60,000 logprobs": Hostile(Posts(_logprobs, 1), "200"),
    "Blank images at the limit": Hostile(Posts(lambda: _images(8000), 8), "200 429", True),
    "Blank images past the limit": Hostile(Posts(lambda: _images(8000, 5), 8), "400", True),
}
