"""The router's memory budget and its deadlines, over HTTP and gRPC."""

import asyncio
import gc
import json
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton.v1 import inference_pb2, inference_pb2_grpc
from router.dispatch.request_state import RequestState
from router.memory import body_cost
from router.request import Request
from tests.support.batches import Account, item
from tests.support.grpc import connected
from tests.support.http import eventually
from tests.support.rig import Rig, group, paused

MIB = 1 << 20
CHAT = "/baton.v1.Inference/Chat"
CHECK = "/grpc.health.v1.Health/Check"
HELLO = inference_pb2.ChatRequest(
    messages=[{"role": "ROLE_USER", "content": [{"text": "Hi"}]}], max_tokens=1
)


@pytest.fixture
async def rig(tiny, monkeypatch):
    """Its bodies may have 8 MiB."""
    monkeypatch.setattr("router.memory.WAIT_SECONDS", 0.1)
    async with Rig(group(tiny, "decode"), memory=64 * MIB) as rig:
        rig.greedy, rig.other = Account.new(rig, "greedy"), Account.new(rig, "other")
        await rig.service.authenticator.refresh()
        yield rig


def held(rig):
    return rig.service.memory.size - rig.service.memory.free


class Upload:
    def __init__(self, reader, writer):
        self.reader, self.write = reader, writer.write

    async def reply(self):
        head = (await self.reader.readuntil(b"\r\n\r\n")).decode().lower()
        length = int(head.split("content-length: ")[1].split()[0])
        return int(head.split()[1]), json.loads(await self.reader.readexactly(length))


@asynccontextmanager
async def upload(rig, account, size, path="/v1/completions"):
    """Sends only the headers. Without a `size`, the body is chunked."""
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
    length = {"content-length": size} if size else {"transfer-encoding": "chunked"}
    headers = {"host": "localhost"} | length | (account.headers if account else {})
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    writer.write("\r\n".join([*lines, "", ""]).encode())
    try:
        yield Upload(reader, writer)
    finally:
        writer.close()


@asynccontextmanager
async def silent_call(channel, account, method=CHAT):
    """A gRPC call that never sends its message."""
    call = channel.stream_stream(method)(metadata=list(account.headers.items()) if account else [])
    try:
        yield call
    finally:
        call.cancel()


async def test_the_key_and_the_size_are_checked_before_a_body_is_sent(rig):
    async with upload(rig, None, MIB) as keyless, upload(rig, rig.greedy, 8 * MIB + 1) as large:
        assert (await keyless.reply())[0] == 401
        status, body = await large.reply()
        assert (status, "limit of 8 MiB" in body["error"]["message"]) == (413, True)
    async with connected(rig) as channel, silent_call(channel, None) as call:
        assert await call.code() == StatusCode.UNAUTHENTICATED


async def test_stalled_uploads_refuse_only_their_own_accounts_requests(rig):
    async with upload(rig, rig.greedy, 8 * MIB):
        await eventually(lambda: held(rig) == body_cost(8 * MIB))
        async with upload(rig, rig.greedy, 2 * MIB) as second:
            status, body = await second.reply()
            assert (status, body["error"]["code"]) == (429, "capacity_exceeded")
        padded = json.dumps(item("Hi")).encode().ljust(2 * MIB)
        assert (await rig.other.run(padded)).status_code == 200
    await eventually(lambda: not held(rig))
    assert (await rig.greedy.run(padded)).status_code == 200


async def test_a_request_waits_for_memory_that_is_soon_freed(rig, monkeypatch):
    monkeypatch.setattr("router.memory.WAIT_SECONDS", 30)
    async with upload(rig, rig.greedy, 8 * MIB):
        await eventually(lambda: held(rig) == body_cost(8 * MIB))
        padded = json.dumps(item("Hi")).encode().ljust(2 * MIB)
        waiting = asyncio.create_task(rig.greedy.run(padded))
        await eventually(lambda: rig.service.calls.uploads["greedy"] == 2)
    assert (await waiting).status_code == 200


async def test_a_chunked_body_is_charged_as_it_comes_and_has_the_same_limit(rig):
    async with upload(rig, rig.greedy, None) as chunked:
        for number in range(1, 10):
            chunked.write(b"%x\r\n%b\r\n" % (MIB, b" " * MIB))
            if number == 3:
                await eventually(lambda: held(rig) == body_cost(3 * MIB))
        assert (await chunked.reply())[0] == 413


async def test_many_small_values_cost_more_than_their_bytes(rig):
    reply = await rig.greedy.run(json.dumps(item("Hi") | {"x": [[]] * 300_000}).encode())
    assert (reply.status_code, "router_memory" in reply.text) == (413, True)


async def test_an_account_may_have_only_so_many_uploads(rig, monkeypatch):
    monkeypatch.setattr("router.open_calls.MAX_UPLOADS", 1)
    async with upload(rig, rig.greedy, 10):
        await eventually(lambda: held(rig))
        statuses = [(await own.run(item("Hi"))).status_code for own in (rig.greedy, rig.other)]
        assert statuses == [429, 200]


async def test_an_upload_that_stalls_or_trickles_is_ended(rig, monkeypatch):
    monkeypatch.setattr("router.api.http.uploads.STALL_SECONDS", 0.2)
    monkeypatch.setattr("router.api.grpc.calls.UPLOAD_SECONDS", 0.2)
    async with upload(rig, rig.greedy, 4 * MIB) as trickle:
        trickle.write(b" " * 3 * MIB)  # at the lowest rate this would earn six minutes
        reply = asyncio.create_task(trickle.reply())
        await eventually(lambda: trickle.write(b" ") or reply.done())
        status, body = await reply
        assert (status, body["error"]["code"]) == (408, "request_timeout")
    async with connected(rig) as channel, silent_call(channel, rig.greedy) as call:
        assert await call.code() == StatusCode.DEADLINE_EXCEEDED


async def test_grpc_calls_share_the_budget_and_health_checks_need_none(rig):
    async with connected(rig) as channel, upload(rig, rig.greedy, 8 * MIB):
        await eventually(lambda: held(rig) == body_cost(8 * MIB))
        chat = inference_pb2_grpc.InferenceStub(channel).Chat
        calls = [chat(HELLO, metadata=list(own.headers.items())) for own in (rig.greedy, rig.other)]
        assert [await c.code() for c in calls] == [StatusCode.RESOURCE_EXHAUSTED, StatusCode.OK]
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING


async def test_a_burst_of_grpc_calls_takes_turns_to_be_read(rig, monkeypatch):
    monkeypatch.setattr("router.memory.WAIT_SECONDS", 30)
    async with connected(rig) as channel:
        models = inference_pb2_grpc.InferenceStub(channel).ListModels
        request, metadata = inference_pb2.ListModelsRequest(), list(rig.other.headers.items())
        calls = [models(request, metadata=metadata) for _ in range(100)]
        assert {await call.code() for call in calls} == {StatusCode.OK}


async def test_unread_grpc_calls_wait_and_leave_room_for_their_accounts_other_requests(
    rig, monkeypatch
):
    monkeypatch.setattr("router.memory.WAIT_SECONDS", 30)
    async with connected(rig) as channel, AsyncExitStack() as stack:
        calls = [await stack.enter_async_context(silent_call(channel, rig.other)) for _ in range(9)]
        await eventually(lambda: rig.service.calls.uploads["other"] == len(calls))
        assert (await rig.other.run(item("Hi"))).status_code == 200
        assert not any(call.done() for call in calls)


async def test_after_a_large_message_without_a_key_no_more_are_read_and_health_still_answers(rig):
    reflection = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    async with connected(rig) as channel:
        for method, then in ((CHECK, StatusCode.OK), (reflection, StatusCode.UNAVAILABLE)):
            first = await channel.unary_unary(method)(bytes(5000)).code()
            assert first == StatusCode.RESOURCE_EXHAUSTED
            assert await channel.unary_unary(method)(bytes(MIB)).code() == then


async def test_a_health_check_is_answered_even_if_its_message_never_comes(rig):
    async with connected(rig) as channel, silent_call(channel, None, CHECK) as call:
        reply = health_pb2.HealthCheckResponse.FromString(await call.read())
        assert reply.status == reply.SERVING


@pytest.mark.parametrize("stream", [False, True])
async def test_many_logprobs_are_formatted_off_the_event_loop(rig, stream, monkeypatch):
    threads, dumps = set(), msgspec.json.encode

    def encode(value):
        if b'"top_logprobs"' in (data := dumps(value)):
            threads.add(threading.current_thread())
        return data

    monkeypatch.setattr("router.fleet.generation._INLINE_LOGPROBS", 20)
    monkeypatch.setattr(msgspec.json, "encode", encode)
    reply = await rig.post("Hi", logprobs=20, stream=stream, headers=rig.other.headers)
    assert "top_logprobs" in reply.text
    assert threads - {threading.current_thread()}


@pytest.mark.parametrize("path", ["/tokenize", "/v1/completions"])
async def test_a_client_that_leaves_cancels_its_preprocessing(rig, path, monkeypatch):
    began, cancelled = threading.Event(), threading.Event()

    async def slow(request):
        began.set()
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    monkeypatch.setattr(rig.service.models[0]._preprocessor, "fetch_images", slow)
    body = b'{"prompt": "Hi"}'
    async with upload(rig, rig.greedy, len(body), path) as leaving:
        leaving.write(body)
        await eventually(began.is_set)
    await eventually(cancelled.is_set)


async def test_a_request_is_freed_when_it_ends_without_the_garbage_collector(rig):
    def alive():
        return [each for each in gc.get_objects() if type(each) in (Request, RequestState)]

    long, metadata = "a " * 50_000, list(rig.other.headers.items())
    endless = json.dumps(item("Hi", 4000, stream=True)).encode()
    gc.collect()
    before = len(alive())
    gc.disable()
    try:
        for body, status in ((item("Hi"), 200), (item(long), 413), (item("Hi", min_tokens=9), 400)):
            assert (await rig.other.run(body)).status_code == status
        async with upload(rig, rig.other, len(endless)) as leaving:
            leaving.write(endless)
            await leaving.reader.readuntil(b"data:")
        async with connected(rig) as channel:
            stub = inference_pb2_grpc.InferenceStub(channel)
            refused = stub.Tokenize(
                inference_pb2.TokenizeRequest(prompt=long * 30), metadata=metadata
            )
            assert await refused.code() != StatusCode.OK
            request = inference_pb2.ChatRequest(messages=HELLO.messages, ignore_eos=True)
            await (stream := stub.StreamChat(request, metadata=metadata)).read()
            stream.cancel()
            await rig.drained()
            with paused(rig.decode):
                timed = rig.other.run(item("Hi", stream=True), x_request_timeout_seconds="0.2")
                assert "have passed" in (await timed).text
            await eventually(lambda: len(alive()) == before, 5)
    finally:
        gc.enable()
