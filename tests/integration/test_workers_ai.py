"""The Workers AI routes, through Cloudflare's own Python package."""

import asyncio
import json
from contextlib import asynccontextmanager

import cloudflare
import httpx
import jsonschema
import pytest
from msgspec.structs import replace

from baton.specs import SamplingOptions
from tests.support.http import events, eventually
from tests.support.rig import Rig, group, paused
from tests.support.scripted import NAME, ScriptedRig, kimi_says

AI = "/client/v4/accounts/me/ai"
HELLO = [{"role": "user", "content": "hi"}]
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"name": "read", "description": "Reads a file.", "parameters": PATH}
CALLS = [("read", {"path": "a.py"}), ("read", {"path": "é.py"})]
JSON_MODE = {"type": "json_schema", "json_schema": PATH}


@asynccontextmanager
async def connected(rig):
    async with (
        rig,
        cloudflare.AsyncCloudflare(
            api_token="any",
            base_url=f"http://127.0.0.1:{rig.port}/client/v4",
            max_retries=0,
            http_client=httpx.AsyncClient(trust_env=False),
        ) as client,
    ):
        rig.ai = client.ai
        yield rig


@pytest.fixture
async def chat(agent_kimi):
    async with connected(ScriptedRig(agent_kimi)) as rig:
        yield rig


@pytest.fixture
async def legacy(agent_kimi):
    spec = replace(
        agent_kimi, result_shape="legacy", defaults=SamplingOptions(), instant_defaults=None
    )
    async with connected(ScriptedRig(spec)) as rig:
        yield rig


@pytest.fixture
async def three_models(agent_kimi, tiny):
    specs = [agent_kimi, replace(tiny, name="@cf/meta/one"), replace(tiny, name="Meta/two")]
    groups = [group(spec, "decode", name=f"decode{i}") for i, spec in enumerate(specs)]
    async with connected(Rig(*groups)) as rig:
        yield rig


async def run(rig, model=NAME, **fields):
    fields = fields if "prompt" in fields else {"messages": HELLO} | fields
    return await rig.ai.run(model, account_id="me", **fields)


async def stream(rig, **fields):
    call = rig.ai.with_streaming_response.run
    async with call(NAME, account_id="me", messages=HELLO, stream=True, **fields) as reply:
        return events("".join([line + "\n" async for line in reply.iter_lines()]))


async def refusal(call):
    with pytest.raises(cloudflare.APIStatusError) as caught:
        await call
    body = caught.value.response.json()
    assert (body["success"], "error" in body) == (False, False)
    return caught.value.status_code, body["errors"][0]["code"]


async def schemas(rig):
    found = await rig.ai.models.schema.get(account_id="me", model="kimi")
    assert (found.input.type, found.output.type) == ("object", "object")
    return [jsonschema.Draft202012Validator(part.to_dict()) for part in (found.input, found.output)]


async def test_the_catalog_is_paged_and_filtered(three_models):
    async def names(**query):
        found = three_models.ai.models.list(account_id="me", **query)
        async with asyncio.timeout(20):
            return [entry["name"] async for entry in found]

    everything = [NAME, "@cf/meta/one", "Meta/two"]
    assert await names() == await names(per_page=2) == await names(per_page=1) == everything
    page = await three_models.ai.models.list(account_id="me", page=2, per_page=2)
    assert [entry["name"] for entry in page.result] == ["Meta/two"]
    assert await names(page=3, per_page=2) == []
    assert await names(search="KIMI") == [NAME]
    assert await names(author="meta", per_page=1) == everything[1:]
    assert await names(task="Text Generation", source=1, hide_experimental=True) == everything
    assert await names(task="Translation") == await names(source=2) == []
    assert await names(format="openrouter", search="two") == ["Meta/two"]
    for bad in ({"page": 0}, {"per_page": "many"}, {"page": 10**30}, {"format": "xml"}):
        assert await refusal(names(**bad)) == (400, 5006)


async def test_catalog_entries_say_what_each_model_can_do(three_models):
    entries = (await three_models.ai.models.list(account_id="me")).result
    kimi, tiny, _ = ({p["property_id"]: p["value"] for p in e["properties"]} for e in entries)
    assert tiny == {"context_window": "4096", "async_queue": "true", "function_calling": "true"}
    assert kimi == tiny | {"context_window": "8192", "reasoning": "true", "vision": "true"}
    assert len({entry["id"] for entry in entries}) == 3
    assert entries[0]["aliases"] == ["kimi"]


async def test_a_tool_loop_under_an_alias_fits_the_schemas(chat):
    takes, gives = await schemas(chat)
    chat.say(kimi_says("", *CALLS, reasoning="Need them."))
    first = await run(chat, "kimi", tools=[READ])
    message = first["choices"][0]["message"]
    assert (first["model"], message["reasoning_content"]) == (NAME, "Need them.")
    assert [json.loads(c["function"]["arguments"]) for c in message["tool_calls"]] == [
        arguments for _, arguments in CALLS
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "pass"}
        for call in message["tool_calls"]
    ]
    body = {"messages": [*HELLO, message, *results], "tools": [READ]}
    chat.say(kimi_says("Both pass.", reasoning=""))
    second = await run(chat, **body)
    assert second["choices"][0]["message"]["content"] == "Both pass."
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    takes.validate(body)
    gives.validate(first)
    gives.validate(second)
    assert not gives.is_valid({"response": "hi"})
    for bad in ({}, body | {"prompt": "hi"}, body | {"temperature": 3}, {"messages": [{}]}):
        assert not takes.is_valid(bad)


async def test_functions_get_a_function_call(chat):
    chat.say(kimi_says("", CALLS[0], reasoning=""))
    (choice,) = (await run(chat, functions=[READ]))["choices"]
    assert choice["finish_reason"] == "function_call"
    assert choice["message"]["function_call"] == {"name": "read", "arguments": '{"path": "a.py"}'}
    *chunks, _, tail, _ = await stream(chat, functions=[READ])
    pieces = [chunk["choices"][0]["delta"].get("function_call", {}) for chunk in chunks]
    assert "".join(piece.get("arguments", "") for piece in pieces) == '{"path": "a.py"}'
    assert tail["response"] == ""


async def test_each_refusal_has_its_code(chat):
    assert await refusal(run(chat, "@cf/test/other")) == (400, 5007)
    for name in ("@cf/kimi", "@cf//kimi", "two words"):
        assert await refusal(run(chat, name)) == (404, 3042)
    assert await refusal(chat.ai.models.schema.get(account_id="me", model="other")) == (400, 5007)
    assert await refusal(run(chat, prompt="hi", lora="mine")) == (405, 5005)
    assert await refusal(run(chat, temperature=3)) == (400, 5006)
    assert await refusal(run(chat, prompt="a " * 9000)) == (413, 5021)
    assert not chat.submits


async def test_reject_if_busy_refuses_what_would_have_waited(tiny):
    impatient = {"max_tokens": 1, "extra_body": {"options": {"rejectIfBusy": True}}}
    async with connected(Rig(group(tiny, "decode", max_running=1))) as rig:
        with paused(rig.decode):
            first = rig.post("hi")
            await eventually(lambda: rig.decode.load().running)
            assert await refusal(run(rig, "tiny", **impatient)) == (429, 3040)
            patient = asyncio.create_task(run(rig, "tiny", max_tokens=1))
            await eventually(lambda: rig.decode.load().waiting)
        await asyncio.gather(first, patient)
        await rig.drained()
        assert (await run(rig, "tiny", **impatient))["usage"]["completion_tokens"] == 1


async def test_legacy_calls_have_object_arguments_whole_and_streamed(legacy):
    legacy.say(kimi_says("Reading.", *CALLS))
    calls = [{"name": name, "arguments": arguments} for name, arguments in CALLS]
    whole = await run(legacy, tools=[READ])
    assert whole == {"response": "Reading.", "tool_calls": calls, "usage": whole["usage"]}
    (await schemas(legacy))[1].validate(whole)
    *frames, tail, done = await stream(legacy, tools=[READ])
    assert "".join(frame["response"] for frame in frames) == "Reading."
    streamed = [call for frame in frames for call in frame.get("tool_calls", ())]
    assert streamed == [call | {"index": index} for index, call in enumerate(calls)]
    assert not any("choices" in frame for frame in frames)
    assert (tail["usage"]["total_tokens"], done) == (whole["usage"]["total_tokens"], "[DONE]")


async def test_a_legacy_call_that_is_cut_short_is_left_out(legacy):
    legacy.say(kimi_says("", *CALLS))
    cap = (await run(legacy, tools=[READ]))["usage"]["completion_tokens"] - 6
    whole = await run(legacy, tools=[READ], max_tokens=cap)
    assert whole["tool_calls"] == [{"name": "read", "arguments": {"path": "a.py"}}]
    *frames, _, _ = await stream(legacy, tools=[READ], max_tokens=cap)
    assert [frame["tool_calls"] for frame in frames] == [[whole["tool_calls"][0] | {"index": 0}]]


async def test_legacy_json_mode_gives_a_value_or_fails(legacy):
    legacy.say('{"path": "a.py"}')
    assert (await run(legacy, response_format=JSON_MODE))["response"] == {"path": "a.py"}
    assert (await run(legacy))["response"] == '{"path": "a.py"}'
    *frames, _ = await stream(legacy, response_format=JSON_MODE)
    assert "".join(frame["response"] for frame in frames) == '{"path": "a.py"}'
    for cut in ({"max_tokens": 5}, {"extra_body": {"stop": ".py"}}):
        with pytest.raises(cloudflare.BadRequestError, match=r"JSON Mode couldn.*t be met"):
            await run(legacy, response_format=JSON_MODE, **cut)


async def test_legacy_defaults_and_ranges_hold_on_the_run_route_only(legacy):
    def last():
        order = legacy.submits[-1]
        return order.max_tokens, order.sampling.temperature, order.sampling.repetition_penalty

    legacy.say("Hi.")
    await run(legacy)
    assert last() == (256, 0.6, 1)
    await run(legacy, max_tokens=300, temperature=5, repetition_penalty=0)
    assert last() == (300, 5, 1)
    takes, _ = await schemas(legacy)
    for bad in ({"temperature": 5.1}, {"top_k": 51}, {"presence_penalty": -1}, {"n": 2}):
        assert await refusal(run(legacy, extra_body=bad)) == (400, 5006)
        assert not takes.is_valid({"messages": HELLO} | bad)
    reply = await legacy.http.post(AI + "/v1/chat/completions", json={"messages": HELLO})
    assert "choices" in reply.json()
    assert last()[0] > 8000


async def test_a_models_own_defaults_come_before_the_legacy_ones(agent_kimi):
    own = SamplingOptions(max_tokens=7)
    spec = replace(agent_kimi, result_shape="legacy", defaults=own, instant_defaults=None)
    async with connected(ScriptedRig(spec)) as rig:
        await run(rig)
        assert (rig.submits[0].max_tokens, rig.submits[0].sampling.temperature) == (7, 0.6)


async def test_a_legacy_model_takes_any_role_and_thinks_only_if_asked(legacy):
    legacy.say("Hi.")
    await run(legacy)
    await run(legacy, messages=[{"role": "customer", "content": "hi"}])
    assert legacy.prompts[0] == legacy.prompts[1]
    assert legacy.prompts[0].endswith("</think>")
    legacy.say(kimi_says("Hi.", reasoning="Greet."))
    assert (await run(legacy, extra_body={"reasoning_effort": "high"}))["response"] == "Hi."
    assert legacy.prompts[2].endswith("<think>")
