"""The real HAProxy with Baton's settings, before an ASGI app that runs as Serve runs a router.

It is a process of its own, since the hook patches modules: `python -m tests.support.ingress ...`.
"""

import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from router.settings import ACCEPTED_HEADER, FLOODING
from tests.support.paths import ROOT

_proxy = []


@contextmanager
def ingress(folder, descriptors, seconds, strangers=10**6):
    """Yields the address. A slow client gets `seconds`, and a stalled one twice that."""
    command = [sys.executable, "-m", __name__, folder, *map(str, (descriptors, seconds, strangers))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
        try:
            port = process.stdout.readline()
            assert port, (folder / "log").read_text()
            yield "127.0.0.1", int(port)
        finally:
            process.kill()


async def _app(scope, receive, send):
    """/read takes the body, /hold waits for a hang-up, and /status/N gives a plain-text N.

    /accept takes any key, /flooding says that it floods, and /reload reloads HAProxy.
    """
    path, size = scope["path"], 0
    status, kind = 401 if path == "/refuse" else 200, b"application/json"
    while path in ("/read", "/hold"):
        message = await receive()
        size += len(message.get("body", b""))
        if message["type"] == "http.disconnect" or (path == "/read" and not message["more_body"]):
            break
    if path == "/wait":
        await asyncio.sleep(float(scope["query_string"]))
    if path.startswith("/status/"):
        status, kind = int(path[-3:]), b"text/plain; charset=utf-8"
    seen = {"size": size, "headers": [name.decode() for name, _ in scope["headers"]]}
    body = json.dumps(seen).encode() + b" " * (16 << 20) * (path == "/large")
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
    headers += [(ACCEPTED_HEADER.encode(), b"1")] * (path == "/accept")
    headers += [(ACCEPTED_HEADER.encode(), FLOODING.encode())] * (path == "/flooding")
    if path == "/reload":
        await _proxy[0].reload()
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _serve(folder, seconds, strangers):
    import uvicorn
    from ray.serve._private import haproxy
    from ray.serve.config import HTTPOptions

    from cluster import hooks
    from cluster.hardware.machine import hold_port
    from cluster.hooks import ingress_floods, ingress_limits, uploads

    ingress_limits.HEADER_SECONDS = uploads.LINGER_SECONDS = seconds
    ingress_limits.STALL_SECONDS = 2 * seconds
    ingress_floods.PER_SECOND = strangers
    hooks.prepare_worker()
    private, public = socket.create_server(("127.0.0.1", 0), backlog=4096), hold_port()
    private.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(_app, lifespan="off", access_log=False))
    serving = asyncio.create_task(server.serve([private]))
    port = public.getsockname()[1]
    config = haproxy.HAProxyConfig(
        http_options=HTTPOptions(host="127.0.0.1", port=port),
        socket_path=f"{folder}/a.sock",
        exporter_socket_path=f"{folder}/e.sock",
        server_state_file=f"{folder}/state",
        log_target=f"{folder}/log.sock",
        metrics_auth_required=True,
    )
    router = haproxy.ServerConfig("router", *private.getsockname())
    backends = {"app": haproxy.BackendConfig("app", "/", servers=[router])}
    _proxy.append(haproxy.HAProxyApi(config, backends, f"{folder}/haproxy.cfg"))
    await _proxy[0].start()
    print(port, flush=True)
    await serving


if __name__ == "__main__":
    from cluster.hooks import LOG_VARIABLE
    from cluster.launcher.environment import driver_environment

    os.environ |= driver_environment() | {LOG_VARIABLE: str(Path(sys.argv[1], "log"))}
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, int(sys.argv[2])))
    asyncio.run(_serve(sys.argv[1], *map(int, sys.argv[3:])))
