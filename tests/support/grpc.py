from contextlib import asynccontextmanager

import grpc

from cluster.hardware.machine import reserve_ports
from router.api.grpc.server import start_grpc


@asynccontextmanager
async def connected(rig):
    (port,) = reserve_ports(1)
    server = await start_grpc(rig.service, "127.0.0.1", port)
    try:
        options = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
            yield channel
    finally:
        await server.stop(None)
