"""`deploy/nginx.conf` under the real nginx. Only its addresses and file names are changed."""

import asyncio
import os
import re
import socket
import ssl
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import grpc
import httpx
import pytest

from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from cluster.hardware.machine import reserve_ports
from router.api.grpc.server import start_grpc
from router.limits import MAX_BODY_BYTES
from router.settings import QueueSettings
from tests.support.databases import make_key
from tests.support.http import events, eventually, streamed_text
from tests.support.needs import need_program
from tests.support.paths import ROOT
from tests.support.rig import Rig, group, paused
from tests.support.server import run_baton

pytestmark = pytest.mark.ops

SITE = ROOT / "deploy" / "nginx.conf"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "ignore_eos": True}
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


def make_certificate(folder):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=baton "
    command += "-addext subjectAltName=IP:127.0.0.1 -keyout privkey.pem -out fullchain.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "fullchain.pem"


def start_nginx(folder, changes):
    site = SITE.read_text()
    for old, new in changes.items():
        assert old in site
        site = site.replace(old, new)
    paths = "".join(f"{name}_temp_path {folder}/{name};" for name in TEMPORARY)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}\n"
        f"http {{ access_log off; {paths}\n{site}}}"
    )
    return subprocess.Popen(["nginx", "-p", folder, "-c", folder / "nginx.conf"])


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@pytest.fixture
async def proxy(tiny, tmp_path):
    need_program("nginx")
    need_program("openssl")
    certificate, (plain, https, secure) = make_certificate(tmp_path), reserve_ports(3)
    async with Rig(group(tiny, "decode")) as rig:
        server = await start_grpc(rig.service, "127.0.0.1", plain)
        changes = {
            "127.0.0.1:8000;": f"127.0.0.1:{rig.port};",
            "127.0.0.1:9000;": f"127.0.0.1:{plain};",
            "listen 443 ": f"listen 127.0.0.1:{https} ",
            "listen 9443 ": f"listen 127.0.0.1:{secure} ",
            "/etc/baton/tls": str(tmp_path),
        }
        nginx, url = start_nginx(tmp_path, changes), f"https://127.0.0.1:{https}"
        trust = ssl.create_default_context(cafile=certificate)
        credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
        options = [("grpc.enable_http_proxy", 0)]
        try:
            await eventually(lambda: is_listening(https) and is_listening(secure))
            async with (
                httpx.AsyncClient(base_url=url, verify=trust, trust_env=False, timeout=60) as http,
                grpc.aio.secure_channel(f"127.0.0.1:{secure}", credentials, options) as channel,
            ):
                stub = InferenceStub(channel)
                yield SimpleNamespace(rig=rig, url=url, ca=certificate, http=http, stub=stub)
        finally:
            nginx.terminate()
            nginx.wait(10)
            await server.stop(None)


def chat(text="Hi", **fields):
    return pb.ChatRequest(messages=[{"role": "ROLE_USER", "content": [{"text": text}]}], **fields)


async def require_a_key(rig, **options):
    key = make_key(rig.settings.database, "acme", **options)
    await rig.service.authenticator.refresh()
    return key


async def test_a_stream_arrives_while_it_is_made(proxy):
    body = CHAT | {"max_tokens": 30}
    whole = (await proxy.rig.http.post("/v1/chat/completions", json=body)).json()
    request = proxy.http.build_request("POST", "/v1/chat/completions", json=body | {"stream": True})
    with paused(proxy.rig.decode):
        reply = await proxy.http.send(request, stream=True)
        pieces = reply.aiter_text()
        text = await asyncio.wait_for(anext(pieces), 5)
    assert "[DONE]" not in text
    text += "".join([piece async for piece in pieces])
    assert reply.headers["x-baton-decode"] == "decode-0"
    assert events(text)[-1] == "[DONE]"
    assert streamed_text(events(text)) == whole["choices"][0]["message"]["content"]


async def test_grpc_streams_and_a_cancel_reaches_the_worker(proxy):
    call = proxy.stub.StreamChat(chat(ignore_eos=True, max_tokens=4000))
    await call.read()
    with paused(proxy.rig.decode):
        assert proxy.rig.service.fleet.generations
        call.cancel()
        await eventually(lambda: not proxy.rig.service.fleet.generations)
    assert (await proxy.stub.Chat(chat(max_tokens=3, ignore_eos=True))).usage.completion_tokens == 3


async def test_the_proxy_makes_an_open_cluster_public_until_it_has_a_key(proxy):
    assert (await proxy.http.get("/admin/status")).status_code == 200
    header = {"authorization": f"Bearer {await require_a_key(proxy.rig)}"}
    assert (await proxy.http.get("/v1/models")).status_code == 401
    assert (await proxy.http.get("/v1/models", headers=header)).status_code == 200
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await proxy.stub.Chat(chat(max_tokens=1))
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert (await proxy.stub.Chat(chat(max_tokens=1), metadata=tuple(header.items()))).choices


async def test_bodies_over_the_default_limit_of_nginx_reach_baton(proxy):
    limits = re.findall(r"client_max_body_size (\w+);", SITE.read_text())
    assert limits == [f"{(QueueSettings().max_file_size >> 20) + 1}m", str(MAX_BODY_BYTES + 5)]
    padding = "x" * (3 << 20)
    body = CHAT | {"max_tokens": 1, "unknown": padding}
    assert (await proxy.http.post("/v1/chat/completions", json=body)).status_code == 200
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await proxy.stub.Chat(chat(model=padding))
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND


async def test_commands_trust_a_private_authority_only_when_told_to(proxy):
    key = await require_a_key(proxy.rig, is_admin=True)
    arguments = "verify", proxy.url, "--api-key", key, "--only", "cache"
    trusting = os.environ | {"SSL_CERT_FILE": str(proxy.ca)}
    refused = await asyncio.to_thread(run_baton, *arguments)
    assert refused.returncode == 1 and "certificate verify failed" in refused.stderr
    trusted = await asyncio.to_thread(run_baton, *arguments, env=trusting)
    assert trusted.returncode == 0, trusted.stdout + trusted.stderr
