"""A router's control socket, through which its own machine probes and drains it.

It is a Unix socket in a private folder. So it needs no key, does not compete with clients for
connections, and works while Ray does not. `cluster/routers.py` is the other end.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from msgspec import json

from router.service import Service
from router.settings import CONTROL_VARIABLE

logger = logging.getLogger(__name__)


@asynccontextmanager
async def control_socket(service: Service) -> AsyncIterator[None]:
    """Reads a line, `probe` or `drain`, and answers with a line of JSON."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            if await reader.readline() == b"drain\n":
                await service.drain()
            probe = {
                "ready": service.is_ready(),
                "workers": len(service.fleet.workers),
                "requests": len(service.fleet.generations),
            }
            writer.write(json.encode(probe) + b"\n")
            await writer.drain()

    if not (folder := os.environ.get(CONTROL_VARIABLE)):
        yield
        return
    path = Path(folder, f"router-{os.getpid()}.sock")
    try:
        server = await asyncio.start_unix_server(answer, path)
    except OSError as error:  # a full disk must not keep a router from serving
        logger.error("This router cannot be probed or drained: %s", error)
        yield
        return
    with closing(server):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)  # noqa: ASYNC240
