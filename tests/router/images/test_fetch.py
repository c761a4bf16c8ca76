import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from msgspec.structs import replace

from router.errors import RequestError
from router.images import fetch
from router.request import ImagePart
from tests.router.fixtures import client
from tests.support.images import image_part, noise, saved, user

PICTURE = saved(noise(56, 56))


class Host:
    """An image server on loopback that records its requests."""

    def __init__(self):
        self.requested = []

    async def answer(self, request):
        self.requested.append(request.path)
        if request.path == "/picture":
            return web.Response(body=PICTURE)
        if request.path == "/moved":
            raise web.HTTPFound(request.query.get("to", "/moved"))
        if request.path not in ("/slow", "/endless", "/cut"):
            raise web.HTTPNotFound
        response = web.StreamResponse()
        await response.prepare(request)
        while request.path != "/cut":
            await response.write(b"a" if request.path == "/slow" else bytes(1 << 20))
            await asyncio.sleep(0.001)
        request.transport.close()
        return response


@asynccontextmanager
async def hosting():
    host = Host()
    runner = web.ServerRunner(web.Server(host.answer, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    host.port = runner.addresses[0][1]
    host.name = f"127.0.0.1:{host.port}"
    try:
        yield host
    finally:
        await runner.cleanup()


@pytest.fixture
async def host():
    async with hosting() as host:
        yield host


@pytest.fixture
async def other():
    async with hosting() as host:
        yield host


async def tokenize(spec, hosts, *images):
    async with client(replace(spec, image_hosts=hosts)) as http:
        body = {"messages": [user(*map(image_part, images))]}
        return (await http.post("/tokenize", json=body)).json()


async def test_a_listed_host_is_fetched_from_without_a_proxy(byte_spec, host, other, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{other.name}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    urls = [f"HTTP://localHost:{host.port}/picture", f"http://{host.name}/moved?to=picture"]
    reply = await tokenize(byte_spec, [f"LOCALhost:{host.port}", host.name], *urls)
    assert reply["tokens"] == (await tokenize(byte_spec, [], PICTURE, PICTURE))["tokens"]
    assert other.requested == []


async def test_no_other_host_or_port_is_asked(byte_spec, host, other):
    for hosts, url in [
        ([], f"http://{other.name}/picture"),
        (["127.0.0.1"], f"http://{other.name}/picture"),
        ([host.name], f"http://{other.name}/picture"),
        ([host.name], f"http://{host.name}@{other.name}/picture"),
        ([host.name], f"http://{host.name}/moved?to=http://{other.name}/picture"),
        ([host.name], f"http://{host.name}/moved?to=ftp://{host.name}/picture"),
    ]:
        error = (await tokenize(byte_spec, hosts, url))["error"]
        assert ("`image_hosts`" in error["message"], error["param"]) == (
            True,
            "messages[0].content[0]",
        )
    assert other.requested == []


def test_a_bare_host_means_the_default_ports():
    downloads, part = fetch._Downloads(["localhost", "[::1]"]), ImagePart("")
    for url in ("http://localhost/a", "https://localhost:443/a", "https://[::1]/a"):
        assert downloads.allowed(part, url).path == "/a"
    for url in ("http://localhost:443/a", "http://a.localhost/a"):
        with pytest.raises(RequestError, match="image_hosts"):
            downloads.allowed(part, url)
    for url in ("http://localhost:99999/", "http://[", "http://"):
        with pytest.raises(RequestError):
            downloads.allowed(part, url)


async def test_nothing_is_fetched_for_a_request_that_is_refused_anyway(tiny, byte_spec, host):
    url = f"http://{host.name}/picture"
    assert "only text" in (await tokenize(tiny, [host.name], url))["error"]["message"]
    assert "too many" in (await tokenize(byte_spec, [host.name], *[url] * 129))["error"]["message"]
    assert host.requested == []


@pytest.mark.parametrize(
    ("path", "seconds", "complaint"),
    [
        ("missing", 20, "answered 404"),
        ("moved", 20, "redirected more than 5 times"),
        ("endless", 20, "32 MiB"),
        ("cut", 20, "could not be fetched"),
        ("slow", 0.5, "took over 0.5 s"),
    ],
)
async def test_a_failed_fetch_says_why(byte_spec, host, monkeypatch, path, seconds, complaint):
    monkeypatch.setattr(fetch, "FETCH_SECONDS", seconds)
    error = (await tokenize(byte_spec, [host.name], PICTURE, f"http://{host.name}/{path}"))["error"]
    assert (complaint in error["message"], error["param"]) == (True, "messages[0].content[1]")


async def test_an_earlier_image_that_cannot_be_fetched_becomes_a_note(
    byte_spec, host, other, monkeypatch
):
    monkeypatch.setattr(fetch, "MAX_FETCHED_BYTES", 2 * len(PICTURE))
    good, note = f"http://{host.name}/picture", "[An image was left out here: it could not be "
    urls = [good, f"http://{host.name}/missing", f"http://{other.name}/picture", good, good]
    noted = [user(note + "fetched.]\n")] * 3 + [user(image_part(PICTURE))] * 2
    async with client(replace(byte_spec, image_hosts=[host.name])) as http:
        got, expected = [
            (await http.post("/tokenize", json={"messages": messages})).json()["tokens"]
            for messages in ([user(image_part(url)) for url in urls], noted)
        ]
    assert got == expected  # the newest images get the byte limit first
    assert other.requested == []


async def test_fetched_files_are_bounded_in_all_and_freed_once_decoded(
    byte_spec, host, monkeypatch
):
    monkeypatch.setattr(fetch, "_MAX_ACCOUNT_BYTES", 2 * len(PICTURE))
    url = f"http://{host.name}/picture"
    refused = await tokenize(byte_spec, [host.name], url, url, url)
    assert refused["error"]["code"] == "capacity_exceeded"
    for _ in range(2):
        assert "tokens" in await tokenize(byte_spec, [host.name], url, url)
    assert not fetch._open
