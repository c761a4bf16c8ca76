"""The ways in which a hostile client sends. Each runs until it is cancelled, counting outcomes."""

import asyncio
import json
import select
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import aiohttp
import grpc
from msgspec import Struct

from cluster.processes import raise_open_files

_PAUSE_SECONDS = 0.25  # before a client repeats what has ended
_CONNECTS_PER_ROUND = 200
_CHUNK = 256 << 10


class Door(Struct):
    """Where a cluster on this machine listens, and the hostile account's key."""

    port: int
    grpc_port: int
    key: str
    model: str


@dataclass
class Sockets:
    """Holds connections that send `first` and no more, and replaces those that are closed."""

    number: int
    first: bytes = b""
    is_grpc: bool = False
    processes: int = 1  # each holds `number`, since one may not have enough descriptors

    async def run(self, door: Door, seen: Counter[str]) -> None:
        limit = raise_open_files()
        address = "127.0.0.1", door.grpc_port if self.is_grpc else door.port
        first = self.first.replace(b"$KEY", door.key.encode())
        held: dict[int, socket.socket] = {}
        with select.epoll() as poll:
            while True:
                for _ in range(min(_CONNECTS_PER_ROUND, min(self.number, limit - 100) - len(held))):
                    own = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                    own.connect_ex(address)
                    held[own.fileno()] = own
                    poll.register(own, select.EPOLLOUT)
                seen["connections at once"] = max(seen["connections at once"], len(held))
                for number, event in poll.poll(0, len(held)):
                    if event == select.EPOLLOUT:
                        with suppress(OSError):  # the next poll reports it
                            held[number].send(first)
                        poll.modify(number, select.EPOLLIN)
                    elif not _read(held[number], seen):
                        held.pop(number).close()
                await asyncio.sleep(0.05)


def _read(connection: socket.socket, seen: Counter[str]) -> bool:
    """Returns whether the connection is still open."""
    data = b""
    with suppress(OSError):
        data = connection.recv(1 << 16)
    if data.startswith(b"HTTP/"):
        seen[data.split()[1].decode()] += 1
    return bool(data)


@dataclass
class Posts:
    """Keeps `streams` requests in flight."""

    body: Callable[[], dict[str, Any] | bytes]
    streams: int = 4
    path: str = "/v1/chat/completions"
    has_key: bool = True
    patience: float | None = None  # it hangs up after this many seconds
    stalls: bool = False  # it never sends the body's last byte
    processes = 1

    async def run(self, door: Door, seen: Counter[str]) -> None:
        body = self.body()
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        url = f"http://127.0.0.1:{door.port}{self.path.format(model=door.model)}"
        headers = {"authorization": f"Bearer {door.key}"} if self.has_key else {}
        headers["content-length"] = str(len(data))
        numbers, mark = count(), data.find(b"########")

        async def chunks() -> Any:
            # A new number in each request defeats the caches.
            head = b"" if mark < 0 else data[:mark] + b"%08d" % next(numbers)
            yield head
            rest = memoryview(data)[len(head) : len(data) - self.stalls]
            for start in range(0, len(rest), _CHUNK):
                yield rest[start : start + _CHUNK]
            if self.stalls:
                await asyncio.Event().wait()

        async def post() -> str:
            try:
                async with session.post(url, data=chunks(), headers=headers) as reply:
                    await reply.read()
                    return str(reply.status)
            except TimeoutError:
                return "hung up"
            except aiohttp.ClientError:
                return "closed"

        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(self.patience)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            await _repeat(post, self.streams, seen)


@dataclass
class GrpcCalls:
    method: str
    message: Callable[[], bytes]
    streams: int
    has_key: bool = True
    processes = 1

    async def run(self, door: Door, seen: Counter[str]) -> None:
        data = self.message()
        metadata = [("authorization", f"Bearer {door.key}")] if self.has_key else []
        options = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{door.grpc_port}", options) as channel:

            async def call() -> str:
                return (await channel.unary_unary(self.method)(data, metadata=metadata).code()).name

            await _repeat(call, self.streams, seen)


async def _repeat(send: Callable[[], Awaitable[str]], streams: int, seen: Counter[str]) -> None:
    async def stream() -> None:
        while True:
            seen["sent"] += 1
            outcome = await send()
            seen[outcome] += 1
            await asyncio.sleep(_PAUSE_SECONDS)

    await asyncio.gather(*(stream() for _ in range(streams)))
