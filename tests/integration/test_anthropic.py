"""The Anthropic Messages API, through Anthropic's own Python package."""

import asyncio
import json
import re

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from msgspec.structs import replace

from tests.support.http import eventually
from tests.support.images import data_url, noise
from tests.support.rig import paused
from tests.support.scripted import NAME, ScriptedRig, kimi_says

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ, LIST = ({"name": name, "input_schema": PATH} for name in ("read", "list"))
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
LATE = {"name": "late", "description": "Comes late.", "input_schema": PATH, "defer_loading": True}
HELLO = {"model": "kimi", "max_tokens": 400, "messages": [{"role": "user", "content": "hi"}]}
INSTANT = {"thinking": {"type": "disabled"}}


def connect(rig):
    url = f"http://127.0.0.1:{rig.port}"
    return anthropic.AsyncAnthropic(base_url=url, api_key="any", max_retries=0)


@pytest.fixture
async def client(scripted):
    async with connect(scripted) as client:
        yield client


async def whole(client, **fields):
    reply = await client.messages.with_raw_response.create(**HELLO | fields)
    return Message.model_validate(reply.http_response.json())


async def streamed(client, **fields):
    async with client.messages.stream(**HELLO | fields) as stream:
        return await stream.get_final_message()


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


@pytest.mark.parametrize("ask", [whole, streamed])
async def test_a_tool_loop_renders_as_it_was_generated_and_stays_cached(scripted, client, ask):
    calls = ("read", {"path": "é.py"}), ("list", {"path": "."})
    scripted.say(said := kimi_says("Looking.", *calls, reasoning="Two things.\n", first=7))
    first = await ask(client, tools=[READ, LIST])
    thinking, answer, read, listing = first.content
    assert (thinking.thinking, answer.text) == ("Two things.\n", "Looking.")
    assert thinking.signature
    assert ((read.name, read.input), (listing.name, listing.input)) == calls
    assert re.fullmatch(r"[\w-]+", read.id)
    assert (first.stop_reason, first.model) == ("tool_use", NAME)

    results = user(
        {"type": "tool_result", "tool_use_id": read.id, "content": "pass"},
        {"type": "tool_result", "tool_use_id": listing.id, "content": "no", "is_error": True},
        text("Go on."),
    )
    history = [*HELLO["messages"], {"role": "assistant", "content": first.content}, results]
    scripted.say(kimi_says("Done.", reasoning=""))
    second = await ask(client, tools=[READ, LIST], messages=history)
    assert scripted.prompts[1].startswith(scripted.prompts[0] + said)
    assert re.search(r"read:7\npass<.*list:8\nError: no<.*>Go on\.<", scripted.prompts[1])
    assert ([block.text for block in second.content], second.stop_reason) == (["Done."], "end_turn")
    before, after = (len(submit.tokens) for submit in scripted.submits)
    usage = second.usage
    assert usage.cache_read_input_tokens > before
    assert usage.input_tokens + usage.cache_read_input_tokens == after
    assert 0 < first.usage.output_tokens_details.thinking_tokens < first.usage.output_tokens
    count = await client.messages.count_tokens(model="kimi", tools=[READ, LIST], messages=history)
    assert count.input_tokens == after


async def test_stream_events_are_named_ordered_and_of_the_sdks_types(scripted):
    scripted.say(kimi_says("Hi", ("read", {"path": "a"}), reasoning="Hm"))
    nulls = dict.fromkeys(("system", "tool_choice", "thinking", "temperature", "stop_sequences"))
    body = HELLO | nulls | {"stream": True, "tools": [READ], "unknown": 1}
    reply = await scripted.http.post("/client/v4/accounts/me/ai/v1/messages?beta=true", json=body)
    frames = list(map(json.loads, re.findall("^data: (.*)", reply.text, re.M)))
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(frames)
    assert re.findall("^event: (.*)", reply.text, re.M) == [frame["type"] for frame in frames]
    order = " ".join(f["type"].rpartition("_")[2] + str(f.get("index", "")) for f in frames)
    blocks = "".join(f"start{i} (delta{i} )+stop{i} " for i in range(3))
    assert re.fullmatch(f"start {blocks}delta stop", order)


async def test_blocks_render_as_the_same_chat_does(scripted, client):
    url = data_url(noise(56, 56))
    image = {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}}
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    foreign = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "x"}},
    ]
    call = {"type": "tool_use", "id": "toolu_01", "name": "read", "input": {}}
    messages = [
        user(text("See"), {"type": "image", "source": {"type": "url", "url": url}}),
        user(document),
        {"role": "assistant", "content": [*foreign, text("So")]},
        {"role": "assistant", "content": [call]},
        user({"type": "tool_result", "tool_use_id": "toolu_01", "content": [text("R"), image]}),
        {"role": "system", "content": "Late"},
    ]
    system = [text("x-anthropic-billing-header: cch=1f;"), text("A"), text("B")]
    await whole(client, system=system, messages=messages, max_tokens=1, **INSTANT)

    picture = {"type": "image_url", "image_url": url}
    ran = '[Ran web_search: {}]\n[Result: {"error_code": "x"}]\nSo'
    chat = [
        {"role": "system", "content": "A\n\nB"},
        user(text("See"), picture, text("T\nD\n")),
        {"role": "assistant", "content": ran, "tool_calls": [{"id": "c", "name": "read"}]},
        {"role": "tool", "tool_call_id": "c", "content": [text("R"), picture]},
        {"role": "system", "content": "Late"},
    ]
    expected = await scripted.http.post("/tokenize", json={"messages": chat} | INSTANT)
    assert list(scripted.submits[0].tokens) == expected.json()["tokens"]
    assert len(scripted.submits[0].images) == 2


async def test_tool_choice_limits_what_the_model_may_do(scripted, client):
    async def called(said, **choice):
        scripted.say(said)
        reply = await whole(
            client, tools=[READ, LIST], tool_choice=choice, max_tokens=90, **INSTANT
        )
        return [block.name for block in reply.content if block.type == "tool_use"]

    both = kimi_says("", ("read", {"path": "a"}), ("list", {"path": "b"}))
    assert await called(both, type="auto") == await called(both, type="any") == ["read", "list"]
    assert await called(both, type="auto", disable_parallel_tool_use=True) == ["read"]
    assert await called(both, type="tool", name="list") == ["list"]
    assert await called(both, type="none") == await called("No.", type="auto") == []
    assert await called("No.", type="any")


async def test_an_output_format_is_enforced_in_both_spellings(scripted, client):
    scripted.say("No JSON here.")
    wanted = {"type": "json_schema", "schema": {"const": {"a": 1}}}
    for fields in ({"output_config": {"format": wanted}}, {"output_format": wanted}):
        reply = await whole(client, extra_body=fields, **INSTANT)
        assert json.loads(reply.content[0].text) == {"a": 1}


async def test_a_stop_sequence_and_the_token_cap_end_a_reply(scripted, client):
    for ask in (whole, streamed):
        scripted.say("one END two")
        reply = await ask(client, stop_sequences=[*"?" * 31, "END"], **INSTANT)
        assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")
        assert reply.content[0].text == "one "
        scripted.say(kimi_says("", ("read", {"path": "a/b/c" * 20})))
        reply = await ask(client, tools=[READ], max_tokens=40, **INSTANT)
        assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 40)
        assert [(block.name, block.input) for block in reply.content] == [("read", {})]


@pytest.mark.parametrize("ask", [whole, streamed])
async def test_hidden_thinking_and_a_rewritten_call_render_as_generated(scripted, client, ask):
    """Claude Code asks not to see thinking, reorders a call's keys and fills in its defaults."""
    arguments = {"new": {"type": "string"}, "old": {"type": "string"}, "all": {"default": False}}
    edit = {"name": "edit", "input_schema": {"type": "object", "properties": arguments}}
    fields = {"tools": [edit], "thinking": {"type": "adaptive", "display": "omitted"}}
    calls = ("edit", '{"new":"%s","old":"é"}' % ("n" * 280)), ("edit", '{ "new" : "b"}')
    scripted.say(said := kimi_says("", *calls, reasoning="Secret."))
    thinking, *made = (await ask(client, max_tokens=600, **fields)).content
    assert thinking.thinking == ""
    assert [call.input for call in made] == [json.loads(written) for _, written in calls]
    for call in made:
        call.input = {"all": False} | dict(reversed(call.input.items()))
    results = user(*({"type": "tool_result", "tool_use_id": call.id} for call in made))
    history = [*HELLO["messages"], {"role": "assistant", "content": [thinking, *made]}, results]
    await ask(client, messages=history, max_tokens=1, **fields)
    assert scripted.prompts[1].startswith(scripted.prompts[0] + said)


async def test_a_reply_that_fills_the_context_says_so(agent_kimi):
    async with ScriptedRig(replace(agent_kimi, max_context=64)) as rig, connect(rig) as client:
        rig.say("one two three")
        bare = await client.messages.count_tokens(model="kimi", messages=[user()], **INSTANT)

        def leaving(room):
            return {"messages": [user(text("x" * (64 - room - bare.input_tokens)))]} | INSTANT

        for ask in (whole, streamed):
            reply = await ask(client, **leaving(5))
            assert reply.content[0].text == "one t"
            assert reply.stop_reason == "model_context_window_exceeded"
        assert (await whole(client, max_tokens=5, **leaving(5))).stop_reason == "max_tokens"
        for room, words in ((-3, "67 tokens > 64 maximum"), (0, "64 tokens > 63 maximum")):
            with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {words}"):
                await whole(client, **leaving(room))


async def test_refusals_have_anthropics_shape_and_name_the_clients_field(scripted, client):
    def block(**fields):
        return {"messages": [user(fields)]}

    remote = {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}
    deep = json.loads('{"a":' * 100 + "1" + "}" * 100)
    call = {"type": "tool_use", "name": "read", "input": deep}
    first = "messages[0].content[0]"
    cases = [
        ("max_tokens", {"max_tokens": 0}),
        ("messages", {"messages": [{"role": "assistant", "content": [call | {"input": {}}]}]}),
        ("compaction", {"compaction": {"type": "summarize"}}),
        (f"{first}.input", {"messages": [{"role": "assistant", "content": [call]}]}),
        (f"{first}.type", block(type="audio")),
        (f"{first}.tool_use_id", block(type="tool_result")),
        (f"{first}.source", block(type="image", source={"type": "base64", "data": "AAAA"})),
        (f"{first}.source", block(type="document", source={"type": "base64", "data": "AAAA"})),
        ("tools[1]", {"tools": [LATE, {"name": "a", "input_schema": remote, "strict": True}]}),
        ("tools[1].type", {"tools": [READ, SEARCH]}),
        ("tool_choice", {"tools": [READ], "tool_choice": {"type": "tool", "name": "web_search"}}),
        ("output_config.format.schema", {"output_config": {"format": {"schema": remote}}}),
    ]
    for field, fields in cases:
        reply = await scripted.http.post("/v1/messages", json=HELLO | fields)
        assert (reply.status_code, reply.json()["type"]) == (400, "error")
        assert reply.json()["error"]["type"] == "invalid_request_error"
        assert f"`{field}`" in reply.json()["error"]["message"]
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await whole(client, model="other")
    with pytest.raises(anthropic.BadRequestError, match=r"too long: \d+ tokens > 8192 maximum"):
        await streamed(client, system="a b " * 5000)


async def test_a_lost_worker_fails_a_stream(scripted, client):
    with paused(scripted.decode):
        reply = asyncio.create_task(streamed(client))
        generations = scripted.service.fleet.generations.values()
        await eventually(lambda: any(each.state.accepted for each in generations))
        await scripted.decode._server.stop(None)
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error") as failure:
            await reply
    assert failure.value.status_code == 200
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        await whole(client)
