"""What a worker and a grammar's process tell each other, over a Unix socket."""

import struct

import msgspec
from msgspec import Struct

HEADER = struct.Struct("<I")  # the length of the message that follows


class TokenizerSpec(Struct, frozen=True):
    folder: str
    vocab_size: int
    stop_tokens: tuple[int, ...]


class Compile(Struct):
    """The first message. Its answer is an empty list."""

    grammar: str
    urgent_seconds: float  # of CPU time, after which compiling goes on only on idle cores


class Query(Struct, array_like=True):
    """Asks what may follow a sequence's first `kept` tokens of output and then `tokens`."""

    sequence: int
    kept: int
    tokens: list[int]
    guess: list[int] | None  # with draft tokens, it asks for a `Lookahead` and not for a mask


class Queries(Struct, array_like=True):
    """They are answered in order, in one or more lists."""

    queries: list[Query]
    finished: list[int]  # sequences whose state is no longer needed


class Answer(Struct, array_like=True):
    mask: bytes = b""
    error: str | None = None
    forced: list[int] = []
    num_allowed: int = 0


def framed(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
