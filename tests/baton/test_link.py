import asyncio

import pytest

from baton.link import dial, listen
from baton.messages import Peer


@pytest.mark.parametrize(("key", "expected"), [("secret", [b"x" * 5_000_000]), ("guess", [])])
async def test_only_the_right_key_opens_a_link(key, expected):
    async def echo(link):
        async for message in link.read(bytes):
            link.send(message)

    server, address = await listen("127.0.0.1", "secret", {"Echo": echo})
    received = []
    async with dial(Peer("peer", address, key), "Echo") as link:
        link.send(b"x" * 5_000_000)  # over gRPC's default limit, as a long prompt may be
        async for message in link.read(bytes):
            received.append(message)
            break
    await server.stop(None)
    assert received == expected


async def test_a_link_of_another_protocol_version_is_refused_with_the_reason(monkeypatch, caplog):
    async def greet(link):
        link.send("hello")
        await asyncio.Event().wait()

    server, address = await listen("127.0.0.1", "secret", {"Greet": greet})
    monkeypatch.setattr("baton.link.PROTOCOL_VERSION", 98)
    async with dial(Peer("peer", address, "secret"), "Greet") as link:
        monkeypatch.setattr("baton.link.PROTOCOL_VERSION", 99)  # before the listener has the call
        assert [message async for message in link.read(str)] == []
    await server.stop(None)
    assert caplog.text.count("the caller has protocol version 98, and the worker has 99") == 2
