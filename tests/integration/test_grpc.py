"""The gRPC API through a real client, against an in-process cluster."""

import asyncio
import json
import re
import threading

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from msgspec.structs import replace

from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from router.api.grpc import inference
from router.errors import Problem, RequestError
from router.limits import MAX_BODY_BYTES, MAX_VALUES
from tests.support.grpc import connected
from tests.support.http import eventually
from tests.support.images import image_part, noise, saved, user
from tests.support.rig import paused
from tests.support.scripted import NAME, ScriptedRig, kimi_says

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 7}},
    "required": ["city"],
}
WEATHER = {"function": {"name": "weather", "description": "Sky", "parameters": json.dumps(SCHEMA)}}
SHELL = {"custom": {"name": "shell"}}
ENDLESS = {"ignore_eos": True, "n": 2}
CHAT = "/baton.v1.Inference/Chat"


@pytest.fixture
async def channel(scripted):
    async with connected(scripted) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return InferenceStub(channel)


def said(*parts, role="ROLE_USER", **fields):
    content = [{"text": part} if isinstance(part, str) else part for part in parts]
    return pb.Message(role=role, content=content, **fields)


def ask(*messages, **fields):
    return pb.ChatRequest(messages=messages or [said("Hi")], **fields)


def text(choice):
    return "".join(part.text for part in choice.message.content)


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value


async def chunks_of(call):
    return [chunk async for chunk in call]


def assembled(chunks, index):
    """A choice, put together as the comments in the .proto file say."""
    choice, content = pb.Choice(index=index, message={"role": "ROLE_ASSISTANT"}), ""
    for delta in (d for chunk in chunks for d in chunk.choices if d.index == index):
        assert not choice.finish_reason
        choice.finish_reason = delta.finish_reason
        choice.message.reasoning += delta.reasoning
        choice.logprobs.extend(delta.logprobs)
        content += delta.text
        for call in delta.tool_calls:
            if call.HasField("name"):
                choice.message.tool_calls.add(id=call.id, name=call.name, custom=call.custom)
            choice.message.tool_calls[call.index].arguments += call.arguments
    choice.message.content.add(text=content)
    return choice


async def test_a_tool_loop_stays_cached_when_the_reply_is_sent_back(scripted, stub):
    calls = ("weather", {"city": "Zürich"}), ("shell", {"input": "ls -l"})
    scripted.say(kimi_says("Looking.", *calls, reasoning="Two tools."))
    request = ask(tools=[WEATHER, SHELL], model="kimi")
    call = stub.Chat(request, metadata=[("authorization", "Bearer any")])
    reply = await call
    (choice,) = reply.choices
    assert (reply.model, choice.finish_reason) == (NAME, pb.FINISH_REASON_TOOL_CALLS)
    assert (choice.message.reasoning, text(choice)) == ("Two tools.", "Looking.")
    assert [(c.name, c.arguments, c.custom) for c in choice.message.tool_calls] == [
        ("weather", '{"city": "Zürich"}', False),
        ("shell", "ls -l", True),
    ]
    assert 0 < reply.usage.reasoning_tokens < reply.usage.completion_tokens
    metadata = await call.initial_metadata()
    assert metadata["x-request-id"] == reply.id == scripted.submits[0].request
    assert metadata["x-baton-decode"] == "decode-0"
    assert metadata["x-baton-prefill"] in ("prefill-0", "local")

    request.messages.append(choice.message)
    for made in choice.message.tool_calls:
        request.messages.append(said("ok", role="ROLE_TOOL", tool_call_id=made.id))
    scripted.say(kimi_says("Sunny.", reasoning=""))
    second = await stub.Chat(request)
    assert text(second.choices[0]) == "Sunny."
    so_far = reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert second.usage.cached_tokens >= (so_far - 1) // 16 * 16


async def test_a_stream_adds_up_to_the_whole_reply(scripted, stub):
    scripted.say(kimi_says("Grüße 🌍", ("weather", {"city": "Bern"}), reasoning="Hm."))
    request = ask(tools=[WEATHER], n=2, seed=1)
    whole, chunks = await stub.Chat(request), await chunks_of(stub.StreamChat(request))
    assert len(chunks) > 5
    assert [assembled(chunks, index) for index in range(2)] == list(whole.choices)
    assert [chunk for chunk in chunks if chunk.HasField("usage")] == chunks[-1:]
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens


async def test_the_worker_gets_the_same_submit_as_from_http(scripted, stub):
    same = {
        **{"max_tokens": 3, "temperature": 0, "top_p": 0.7, "top_k": 5, "min_p": 0.1, "n": 2},
        **{"repetition_penalty": 0.01, "frequency_penalty": 0.3, "presence_penalty": -0.4},
        **{"seed": -(2**62) - 1, "logit_bias": {7: -1.5}, "logprobs": True, "top_logprobs": 2},
        **{"ignore_eos": True, "parallel_tool_calls": False},
    }
    picture, variables = noise(600, 500), {"preserve_thinking": True}
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "Hello.", "reasoning_content": "Greet.", "name": "Al"},
        user("See", image_part(picture), image_part(picture, detail="low")),
    ]
    function = WEATHER["function"] | {"parameters": SCHEMA, "strict": True}
    body = same | {
        "messages": history,
        "tools": [{"type": "function", "function": function}, {"type": "custom"} | SHELL],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "chat_template_kwargs": variables,
        "options": {"rejectIfBusy": True},
    }
    assert (await scripted.http.post("/v1/chat/completions", json=body)).status_code == 200
    low = {"url": image_part(picture)["image_url"]["url"], "detail": "DETAIL_LOW"}
    request = ask(
        said("Be brief.", role="ROLE_SYSTEM"),
        said("Hello.", role="ROLE_ASSISTANT", reasoning="Greet.", name="Al"),
        said("See", {"image": {"data": saved(picture, compress_level=1)}}, {"image": low}),
        tools=[{"function": WEATHER["function"] | {"strict": True}}, SHELL],
        tool_choice={"mode": "MODE_REQUIRED", "names": ["weather"]},
        chat_template_kwargs=json.dumps(variables),
        reject_if_busy=True,
        **same,
    )
    await stub.Chat(request)
    by_http, by_grpc = (
        replace(order, request="", source=None, promise=None, deadline=None)
        for order in scripted.submits
    )
    assert by_grpc == by_http
    tokenized = await stub.Tokenize(pb.TokenizeRequest(chat=request))
    assert tokenized.tokens == by_http.tokens


async def test_stop_strings_logprobs_and_the_length_limit(scripted, stub):
    scripted.say("one two three")
    request = ask(thinking=False, stop=[" two"], logprobs=True, top_logprobs=3)
    (choice,) = (await stub.Chat(request)).choices
    assert (text(choice), choice.stop) == ("one", " two")
    assert choice.finish_reason == pb.FINISH_REASON_STOP
    assert b"".join(position.chosen.piece for position in choice.logprobs) == b"one"
    assert all(len(p.top) == 3 and p.chosen.logprob < 0 for p in choice.logprobs)
    streamed = assembled(await chunks_of(stub.StreamChat(request)), 0)
    assert streamed.logprobs == choice.logprobs
    (choice,) = (await stub.Chat(ask(max_tokens=2))).choices
    assert (choice.finish_reason, choice.HasField("stop")) == (pb.FINISH_REASON_LENGTH, False)


async def test_formats_and_tool_choice_constrain_the_reply(scripted, stub):
    ordered = {
        "type": "object",
        "properties": {"z": {"const": 2**40 + 1}, "a": {"const": 1}},
        "required": ["z", "a"],
        "additionalProperties": False,
    }
    scripted.say('{"x": 1}')
    form = {"json_schema": json.dumps(ordered)}
    reply = await stub.Chat(ask(thinking=False, response_format=form, max_tokens=200))
    assert list(json.loads(text(reply.choices[0])).items()) == [("z", 2**40 + 1), ("a", 1)]
    for wanted, pattern in [
        ({"json_object": {}}, r'\{"x":1\}'),
        ({"grammar": 'root ::= "up" | "down"'}, "up|down"),
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"choice": {"texts": ["yes", "no"]}}, "yes|no"),
    ]:
        reply = await stub.Chat(ask(thinking=False, response_format=wanted, max_tokens=200))
        assert re.fullmatch(pattern, "".join(text(reply.choices[0]).split()))
    scripted.say("[1]")
    reply = await stub.Chat(ask(thinking=False, response_format={"json_object": {}}, max_tokens=1))
    assert text(reply.choices[0]).startswith("{")
    scripted.say(kimi_says("", ("weather", {"city": "Bern"})))
    for mode, calls in [("MODE_AUTO", 1), ("MODE_NONE", 0)]:
        request = ask(thinking=False, tools=[WEATHER], tool_choice={"mode": mode}, max_tokens=99)
        assert len((await stub.Chat(request)).choices[0].message.tool_calls) == calls


async def test_tokenize_and_models(scripted, stub):
    by_http = (await scripted.http.post("/tokenize", json={"prompt": "héllo"})).json()
    assert (await stub.Tokenize(pb.TokenizeRequest(prompt="héllo"))).tokens == by_http["tokens"]
    for request, code in [
        (pb.TokenizeRequest(), StatusCode.INVALID_ARGUMENT),
        (pb.TokenizeRequest(chat=ask(model="other")), StatusCode.NOT_FOUND),
    ]:
        assert (await failure(stub.Tokenize(request))).code() == code
    card = pb.Model(name=NAME, aliases=["kimi"], max_context=8192, takes_images=True, reasons=True)
    assert (await stub.ListModels(pb.ListModelsRequest())).models == [card]


async def test_a_session_is_read_from_metadata(scripted, stub):
    sessions, key = scripted.service.fleet.sessions, scripted.session_key
    await stub.Chat(ask(max_tokens=1), metadata=[("x-session-affinity", "ses_1")])
    assert (sessions.home(key("ses_1")), sessions.home(key("ses_2"))) == ("decode-0", None)


async def test_a_bad_request_names_its_field(stub):
    def tool(parameters):
        return [{"function": {"name": "f", "parameters": parameters}}]

    for field, request in [
        ("messages", pb.ChatRequest()),
        ("messages[0].role", ask(said("Hi", role="ROLE_UNSPECIFIED"))),
        ("messages[0].role", ask(said("Hi", role=99))),
        ("messages[0].content[1]", ask(said("Hi", {}))),
        ("messages[0].content[0]", ask(said({"image": {"data": b""}}))),
        ("messages[0].content[0]", ask(said({"image": {"data": b"not a picture"}}))),
        ("temperature", ask(temperature=9)),
        ("temperature", ask(temperature=float("nan"))),
        ("max_tokens", ask(max_tokens=0)),
        ("n", ask(n=0)),
        ("stop", ask(stop=["a"] * 33)),
        ("min_tokens", ask(min_tokens=9, max_tokens=8)),
        ("logit_bias", ask(logit_bias={-1: 1})),
        ("top_logprobs", ask(top_logprobs=1)),
        ("tools[0]", ask(tools=[{}])),
        ("tools[0].function.parameters", ask(tools=tool("[]"))),
        ("tools[0].function.parameters", ask(tools=tool('{"a":' * 99_999))),
        ("tools", ask(tools=tool('{"a":' * 99 + "1" + "}" * 99))),
        ("tool_choice", ask(tools=[WEATHER], tool_choice={"names": ["🌍" * 999]})),
        ("tool_choice.mode", ask(tool_choice={"mode": 99})),
        ("chat_template_kwargs", ask(chat_template_kwargs="{")),
        ("response_format.json_schema", ask(response_format={"json_schema": ""})),
        ("response_format.choice", ask(response_format={"choice": {}})),
    ]:
        for call in (stub.Chat(request), chunks_of(stub.StreamChat(request))):
            error = await failure(call)
            assert error.code() == StatusCode.INVALID_ARGUMENT, error
            assert error.trailing_metadata()["x-baton-field"] == field
            assert f"`{field}`" in error.details()


async def test_size_limits_and_broken_bytes(channel, stub):
    send, empty_message = channel.unary_unary(CHAT), b"\x12\x00"
    many_parts = pb.ChatRequest(messages=[said(*[""] * (MAX_VALUES // 2))]).SerializeToString()
    for data, code in [
        (b"\xff", StatusCode.INVALID_ARGUMENT),
        (b"\xff" * (4 << 20), StatusCode.INVALID_ARGUMENT),
        (empty_message * (MAX_VALUES + 1), StatusCode.RESOURCE_EXHAUSTED),
        (many_parts, StatusCode.RESOURCE_EXHAUSTED),
        (bytes(MAX_BODY_BYTES + 1), StatusCode.RESOURCE_EXHAUSTED),
    ]:
        assert (await failure(send(data))).code() == code
    for request, code in [
        (ask(chat_template_kwargs="," * (MAX_VALUES + 1)), StatusCode.RESOURCE_EXHAUSTED),
        # Over gRPC's default limit on a message, and within ours.
        (ask(said("a" * (8 << 20))), StatusCode.OUT_OF_RANGE),
    ]:
        assert (await failure(stub.Chat(request))).code() == code


async def test_a_large_request_is_decoded_off_the_event_loop(stub, monkeypatch):
    threads, decode = [], inference.decode

    def noted(*arguments):
        threads.append(threading.current_thread())
        return decode(*arguments)

    monkeypatch.setattr(inference, "decode", noted)
    await stub.Tokenize(pb.TokenizeRequest(prompt="a b " * 2000))
    assert threads[0] is not threading.current_thread()


async def test_every_problem_has_a_status(scripted, stub, monkeypatch):
    async def fail(request, record):
        raise cause

    monkeypatch.setattr(scripted.service.models[0], "start", fail)
    codes = {}
    for problem in Problem:
        cause = RequestError(problem, "🌍" * 9999, "\n🌍" * 9999)
        error = await failure(stub.Chat(ask()))
        assert error.trailing_metadata()["x-baton-error"] == problem.code
        codes[problem] = error.code()
    assert StatusCode.UNKNOWN not in codes.values()
    assert codes[Problem.UNAVAILABLE] == StatusCode.UNAVAILABLE
    cause = ValueError("a secret")
    error = await failure(stub.Chat(ask()))
    assert (error.code(), "secret" in error.details()) == (StatusCode.INTERNAL, False)


async def test_reject_if_busy(agent_kimi):
    async with ScriptedRig(agent_kimi, max_running=1) as rig, connected(rig) as channel:
        stub = InferenceStub(channel)
        running = stub.StreamChat(ask(ignore_eos=True))
        await running.read()
        error = await failure(stub.Chat(ask(reject_if_busy=True)))
        running.cancel()
        assert error.code() == StatusCode.RESOURCE_EXHAUSTED
        assert error.trailing_metadata()["retry-after"] == "2"


@pytest.mark.parametrize("method", ["Chat", "StreamChat"])
@pytest.mark.parametrize("seconds", [None, 1.5], ids=["cancelled", "deadline"])
async def test_a_call_that_ends_early_frees_its_blocks(scripted, stub, method, seconds, caplog):
    steps, run = [], scripted.decode.runner.run
    scripted.decode.runner.run = lambda spans: steps.append(None) or run(spans)
    call = getattr(stub, method)(ask(**ENDLESS), timeout=seconds)
    await eventually(lambda: steps)
    if seconds is None:
        call.cancel()
    assert await call.code() == (StatusCode.DEADLINE_EXCEEDED if seconds else StatusCode.CANCELLED)
    await scripted.drained()
    assert len(steps) < scripted.submits[0].max_tokens  # it did not just run to its end
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_a_deadline_ends_a_call_that_has_no_output_yet(scripted, stub):
    with paused(scripted.decode):
        error = await failure(chunks_of(stub.StreamChat(ask(**ENDLESS), timeout=0.5)))
        assert error.code() == StatusCode.DEADLINE_EXCEEDED
        await eventually(lambda: not scripted.service.fleet.generations)


async def test_a_lost_worker_fails_the_stream_and_the_health_watch_says_so(scripted, channel, stub):
    health, states = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse
    named = [health_pb2.HealthCheckRequest(service=n) for n in ("", "baton.v1.Inference", "other")]
    assert [(await health.Check(each)).status for each in named[:2]] == [states.SERVING] * 2
    assert (await failure(health.Check(named[2]))).code() == StatusCode.NOT_FOUND
    watches = list(map(health.Watch, named))
    first = [(await watch.read()).status for watch in watches]
    assert first == [states.SERVING, states.SERVING, states.SERVICE_UNKNOWN]

    call = stub.StreamChat(ask(**ENDLESS))
    await call.read()
    await scripted.stop("decode-0")
    assert (await failure(read_to_end(call))).code() == StatusCode.UNAVAILABLE
    async with asyncio.timeout(10):
        assert [(await watch.read()).status for watch in watches[:2]] == [states.NOT_SERVING] * 2
    assert (await failure(stub.Chat(ask()))).code() == StatusCode.UNAVAILABLE
    scripted.service.is_stopping = True
    assert (await failure(watches[0].read())).code() == StatusCode.UNAVAILABLE


async def read_to_end(call):
    while (chunk := await call.read()) is not grpc.aio.EOF:
        assert not chunk.HasField("usage")


async def test_reflection_describes_every_service(channel):
    async def reflect(**question):
        stub = reflection_pb2_grpc.ServerReflectionStub(channel)
        request = reflection_pb2.ServerReflectionRequest(**question)
        (answer,) = await chunks_of(stub.ServerReflectionInfo(iter([request])))
        return answer

    names = [s.name for s in (await reflect(list_services="")).list_services_response.service]
    assert {"baton.v1.Inference", "grpc.health.v1.Health"} <= set(names)
    for name in names:
        files = (await reflect(file_containing_symbol=name)).file_descriptor_response
        described = FileDescriptorProto.FromString(files.file_descriptor_proto[0])
        assert f"{described.package}.{described.service[0].name}" == name
