"""A link is a long-lived, two-way gRPC stream of msgspec messages, authenticated by a key."""

import asyncio
import hmac
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

import grpc
from msgspec import msgpack

from baton.messages import Peer
from baton.protocol import PROTOCOL_VERSION

logger = logging.getLogger(__name__)

ROUTER_PURPOSE = "Requests"

_SERVICE = "baton.Link"
_KEY_HEADER, _VERSION_HEADER = "baton-key", "baton-protocol"
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.so_reuseport", 0),
    # Keepalive pings close the link to a frozen or unreachable peer.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.bdp_probe", 0),
]
_MISMATCH = grpc.StatusCode.FAILED_PRECONDITION
_CLOSED = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Link:
    """One end of a link. Sending never blocks, and reading ends when the link does."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._writer = asyncio.create_task(self._write())

    def send(self, message: object) -> None:
        if not self._writer.done():
            self._outbox.put_nowait(msgpack.encode(message))

    async def read(self, kind: Any) -> AsyncIterator[Any]:
        decoder = msgpack.Decoder(kind)
        try:
            while (data := await self._stream.read()) is not grpc.aio.EOF:
                yield decoder.decode(data)
        except grpc.aio.AioRpcError as error:
            if error.code() is _MISMATCH:
                logger.error("%s", error.details())
        except _CLOSED:
            pass

    def close(self) -> None:
        self._writer.cancel()

    async def _write(self) -> None:
        with suppress(*_CLOSED):
            while True:
                await self._stream.write(await self._outbox.get())


Handler: TypeAlias = Callable[[Link], Awaitable[None]]


@asynccontextmanager
async def dial(peer: Peer, purpose: str) -> AsyncIterator[Link]:
    """An unreachable peer raises no error: reading from the link just ends."""
    async with grpc.aio.insecure_channel(peer.address, _OPTIONS) as channel:
        handshake = [(_KEY_HEADER, peer.key), (_VERSION_HEADER, str(PROTOCOL_VERSION))]
        link = Link(channel.stream_stream(f"/{_SERVICE}/{purpose}")(metadata=handshake))
        try:
            yield link
        finally:
            link.close()


async def listen(
    host: str, key: str, handlers: Mapping[str, Handler]
) -> tuple[grpc.aio.Server, str]:
    """Serves links on a free port, with a handler for each purpose. Also returns the address."""

    def guarded(handler: Handler) -> grpc.RpcMethodHandler:
        async def serve(_: object, context: Any) -> None:
            await _check_handshake(context, key)
            link = Link(context)
            try:
                await handler(link)
            finally:
                link.close()

        return grpc.stream_stream_rpc_method_handler(serve)

    methods = {purpose: guarded(handler) for purpose, handler in handlers.items()}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(_SERVICE, methods)], options=_OPTIONS
    )
    port = server.add_insecure_port(host_port(host, 0))
    await server.start()
    return server, host_port(host, port)


async def _check_handshake(context: Any, key: str) -> None:
    offered = dict(context.invocation_metadata())
    if not hmac.compare_digest(offered.get(_KEY_HEADER, "").encode(), key.encode()):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong key")
    if (version := offered.get(_VERSION_HEADER, "0")) != str(PROTOCOL_VERSION):
        reason = (
            f"A link was refused: the caller has protocol version {version}, and the worker has "
            f"{PROTOCOL_VERSION}. Install the same release of Baton on every node."
        )
        logger.error("%s", reason)
        await context.abort(_MISMATCH, reason)
