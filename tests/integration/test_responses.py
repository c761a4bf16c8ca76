"""The Responses API, through OpenAI's own Python package."""

import asyncio
import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.http import eventually
from tests.support.images import data_url, image_part, noise, user
from tests.support.rig import paused
from tests.support.scripted import NAME, kimi_says

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ, LIST = ({"type": "function", "name": name, "parameters": PATH} for name in ("read", "list"))
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCH = {"type": "custom", "name": "patch", "format": GRAMMAR}
FILES = {"type": "namespace", "name": "files", "description": "", "tools": [LIST]}
SEARCH = {"type": "web_search"}
HELLO = {"model": "kimi", "max_output_tokens": 400, "input": "hi"}
INSTANT = {"reasoning": {"effort": "none"}}
EVENTS = pydantic.TypeAdapter(list[ResponseStreamEvent])


@pytest.fixture
async def client(scripted):
    url = f"http://127.0.0.1:{scripted.port}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key="any", max_retries=0) as client:
        yield client


async def whole(client, **fields):
    reply = await client.responses.with_raw_response.create(**HELLO | fields)
    return Response.model_validate(reply.http_response.json())


async def streamed(client, **fields):
    async with client.responses.stream(**HELLO | fields) as stream:
        return [event async for event in stream][-1].response


async def frames_of(scripted, **fields):
    reply = await scripted.http.post("/v1/responses", json=HELLO | fields | {"stream": True})
    frames = list(map(json.loads, re.findall("^data: (.*)", reply.text, re.M)))
    EVENTS.validate_python(frames)
    assert re.findall("^event: (.*)", reply.text, re.M) == [frame["type"] for frame in frames]
    assert [frame["sequence_number"] for frame in frames] == list(range(len(frames)))
    return frames


@pytest.mark.parametrize("ask", [whole, streamed])
async def test_a_tool_loop_renders_as_it_was_generated_and_stays_cached(scripted, client, ask):
    calls = ("read", '{"path":"é"}'), ("patch", {"input": "+é\n"}), ("files__list", {"path": "."})
    scripted.say(said := kimi_says("Looking.", *calls, reasoning="Three things.\n", first=7))
    tools = [SEARCH, READ, PATCH, FILES]
    first = await ask(client, tools=tools, store=True)
    reasoning, _, read, patch, listing = first.output
    assert (first.status, first.model, first.output_text) == ("completed", NAME, "Looking.")
    assert reasoning.content[0].text == "Three things.\n"
    assert (read.name, read.arguments) == calls[0]
    assert (patch.type, patch.input) == ("custom_tool_call", "+é\n")
    assert (listing.namespace, listing.name) == ("files", "list")
    assert GRAMMAR["definition"] in scripted.prompts[0]

    results = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": f"got {call.name}"}
        for call in (read, patch, listing)
    ]
    scripted.say(kimi_says("Done.", reasoning=""))
    history = [{"role": "user", "content": "hi"}, *first.output, *results]
    second = await ask(client, tools=tools, input=history)
    assert scripted.prompts[1].startswith(scripted.prompts[0] + said)
    assert re.search("read:7\ngot read<.*patch:8\ngot patch<.*t:9\ngot list<", scripted.prompts[1])
    before, after = (len(submit.tokens) for submit in scripted.submits)
    usage = second.usage
    assert before < usage.input_tokens_details.cached_tokens < usage.input_tokens == after
    assert usage.total_tokens == after + usage.output_tokens
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens


@pytest.mark.parametrize("summary", [None, "auto"])
async def test_stream_events_are_ordered_and_add_up_to_the_response(scripted, summary):
    calls = ("read", {"path": "a"}), ("patch", {"input": "b"})
    scripted.say(kimi_says("Hi", *calls, reasoning="Hm"))
    nulls = dict.fromkeys(("instructions", "tool_choice", "text", "previous_response_id"))
    frames = await frames_of(
        scripted, tools=[READ, PATCH], reasoning={"summary": summary}, unknown=1, **nulls
    )

    def item(text, part=None):
        inner = f"({text}.delta )+{text}.done "
        inner = f"{part}.added {inner}{part}.done " if part else inner
        return f"output_item.added {inner}output_item.done "

    summarised = item("reasoning_summary_text", "reasoning_summary_part")
    order = summarised if summary else item("reasoning_text", "content_part")
    order += item("output_text", "content_part")
    order += item("function_call_arguments") + item("custom_tool_call_input")
    kinds = " ".join(frame["type"].removeprefix("response.") for frame in frames)
    assert re.fullmatch(f"created in_progress {order}completed", kinds)
    done = [frame["item"] for frame in frames if frame["type"] == "response.output_item.done"]
    assert done == frames[-1]["response"]["output"]
    texts = [
        "".join(f.get("delta", "") for f in frames if f.get("item_id") == i["id"]) for i in done
    ]
    assert texts == ["Hm", "Hi", '{"path": "a"}', "b"]


async def test_reasoning_comes_back_from_whichever_field_a_client_keeps(scripted, client):
    scripted.say(said := kimi_says("", ("read", {"path": "a"}), reasoning="Hmé"))
    asked = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    reasoning, call = (await whole(client, tools=[READ], **asked)).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": ""}
    for kept in (
        {"encrypted_content": reasoning.encrypted_content},
        {"summary": reasoning.summary, "encrypted_content": "another server's"},
    ):
        history = [{"role": "user", "content": "hi"}, {"type": "reasoning"} | kept, call, result]
        await whole(client, tools=[READ], input=history, max_output_tokens=1)
        assert scripted.prompts[-1].startswith(scripted.prompts[0] + said)


async def test_items_render_as_the_same_chat_does(scripted, client):
    url = data_url(noise(56, 56))
    parts = [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": url}]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [READ]},
        {"role": "developer", "content": "B"},
        {"type": "message", "role": "user", "content": parts},
        {"type": "web_search_call", "id": "ws", "action": {"type": "search"}},
        {"role": "assistant", "content": "One"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Two"}]},
        {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": parts},
    ]
    await whole(client, instructions="A", input=items, max_output_tokens=1, **INSTANT)

    chat = [
        {"role": "system", "content": "A"},
        {"role": "system", "content": "B"},
        user("See", image_part(url)),
        {"role": "assistant", "content": "One"},
        {"role": "assistant", "content": "Two", "tool_calls": [{"id": "c", "name": "read"}]},
        user("See", image_part(url)) | {"role": "tool", "tool_call_id": "c"},
    ]
    body = {"messages": chat, "tools": [READ], "reasoning_effort": "none"}
    expected = await scripted.http.post("/tokenize", json=body)
    assert list(scripted.submits[0].tokens) == expected.json()["tokens"]
    assert len(scripted.submits[0].images) == 2


async def test_built_in_tools_that_the_client_runs_have_their_own_items(scripted, client):
    change = {"diff": "+a\n", "path": "b", "type": "create_file"}
    calls = ("shell", {"commands": ["ls"]}), ("local_shell", {"command": ["pwd"]})
    scripted.say(said := kimi_says("", *calls, ("apply_patch", change)))
    fields = {"tools": [{"type": kind} for kind in ("shell", "local_shell", "apply_patch")]}
    shell, local, patch = output = (await whole(client, **fields | INSTANT)).output
    assert (shell.action.commands, local.action.command) == (["ls"], ["pwd"])
    assert patch.operation.to_dict() == change
    frames = await frames_of(scripted, **fields | INSTANT)
    assert frames[-2]["item"]["operation"] == change

    ran = {"stdout": "a.txt", "stderr": "oops", "outcome": {"type": "exit", "exit_code": 2}}
    results = [
        {"type": "shell_call_output", "call_id": shell.call_id, "output": [ran]},
        {"type": "local_shell_call_output", "id": local.call_id, "output": "/home"},
        {"type": "apply_patch_call_output", "call_id": patch.call_id, "status": "failed"},
    ]
    history = [{"role": "user", "content": "hi"}, *output, *results]
    forced = await whole(client, input=history, tool_choice={"type": "shell"}, **fields | INSTANT)
    assert [item.type for item in forced.output] == ["shell_call"]
    assert scripted.prompts[-1].startswith(scripted.prompts[0] + said)
    shown = ":0\na.txt\nstderr:\noops\nExit code: 2\n<.*:1\n/home<.*:2\nStatus: failed"
    assert re.search(shown, scripted.prompts[-1])


async def test_a_reply_that_was_cut_off_can_be_continued(scripted, client):
    scripted.say(kimi_says("One, two, three", reasoning="Hm"))
    first = await whole(client, max_output_tokens=10, include=["message.output_text.logprobs"])
    text = first.output[-1].content[0]
    assert text.text and "".join(entry.token for entry in text.logprobs) == text.text
    scripted.say(" four")
    second = await whole(client, input=[{"role": "user", "content": "hi"}, *first.output])
    assert scripted.prompts[1] == f"{scripted.prompts[0]}Hm</think>{text.text}"
    assert second.output_text == " four"


async def test_truncation_drops_the_oldest_turns_and_keeps_what_is_in_use(scripted, client):
    def round_of(number):
        call = {"type": "function_call", "call_id": f"c{number}", "name": "read"}
        result = {"type": "function_call_output", "call_id": f"c{number}"}
        return [call, result | {"output": f"page {number}. " + "x" * 4000}]

    history = [
        {"role": "user", "content": "Old question"},
        {"type": "tool_search_call", "call_id": "s", "arguments": {}},
        {"type": "tool_search_output", "call_id": "s", "tools": [READ]},
        {"role": "user", "content": "New question"},
        *(item for number in range(3) for item in round_of(number)),
    ]
    history[-1]["output"] = "last page"
    fields = {"instructions": "Be brief.", "max_output_tokens": 1, "truncation": "auto"}
    await whole(client, input=history, tool_choice={"type": "function", "name": "read"}, **fields)
    prompt = scripted.prompts[0]
    assert all(kept in prompt for kept in ("Be brief.", "New question", "page 1", "last page"))
    assert "Old question" not in prompt and "page 0" not in prompt
    assert prompt.count("<|tool_call_begin|>") == prompt.count("## Return of") == 2
    with pytest.raises(openai.BadRequestError, match="exceeds the context window"):
        await whole(client, input=[*history, {"role": "user", "content": "x" * 9000}], **fields)


async def test_tool_choice_limits_what_the_model_may_do(scripted, client):
    async def called(said, choice, **fields):
        scripted.say(said)
        fields |= {"tools": [READ, LIST, SEARCH], "max_output_tokens": 90} | INSTANT
        reply = await whole(client, tool_choice=choice, **fields)
        return [item.name for item in reply.output if item.type == "function_call"]

    both = kimi_says("", ("read", {"path": "a"}), ("list", {"path": "b"}))
    named = {"type": "function", "name": "list"}
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [named, SEARCH]}
    assert await called(both, "auto") == ["read", "list"]
    assert await called(both, "auto", parallel_tool_calls=False) == ["read"]
    assert await called(both, named) == ["list"]
    assert await called(both, allowed) == ["list", "list"]
    assert await called(both, "none") == await called("No.", allowed) == []
    assert await called("No.", "required")


async def test_a_text_format_is_enforced(scripted, client):
    class Answer(pydantic.BaseModel):
        sure: bool

    scripted.say("No JSON here.")
    reply = await client.responses.parse(text_format=Answer, **HELLO | INSTANT)
    assert isinstance(reply.output_parsed, Answer)
    wanted = {"format": {"type": "json_object"}}
    reply = await whole(client, text=wanted, max_output_tokens=3, **INSTANT)
    assert reply.output_text.startswith("{")


UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
NUMBERS = {"type": "object", "properties": {"n": UNIQUE}, "required": ["n"]}


async def test_a_header_names_what_is_not_enforced_by_the_clients_own_places(scripted):
    loose = READ | {"parameters": NUMBERS}
    late = {"type": "additional_tools", "tools": [loose]}
    body = HELLO | {
        "input": [{"role": "user", "content": "hi"}, late],
        "tools": [SEARCH, FILES | {"tools": [LIST, loose]}, PATCH],
        "text": {"format": {"type": "json_schema", "schema": NUMBERS}},
        "max_output_tokens": 1,
    }
    schemas = "tools[1].tools[1].parameters", "input[1].tools[0].parameters", "text.format.schema"
    places = [f"{schema}.properties.n.uniqueItems" for schema in schemas]
    for stream in (False, True):
        reply = await scripted.http.post("/v1/responses", json=body | {"stream": stream})
        assert reply.headers["x-baton-unenforced"].split(", ") == [
            *places,
            "tools[2].format",
            "tools[0]",
        ]
    body |= {"text": None, "tool_choice": {"type": "function", "name": "files__list"}}
    reply = await scripted.http.post("/v1/responses", json=body)
    assert reply.status_code == 200 and "x-baton-unenforced" not in reply.headers


@pytest.mark.parametrize("is_call", [False, True])
async def test_what_breaks_a_strict_schema_is_an_error(scripted, client, is_call):
    def asked(strict):
        wanted = {"type": "json_schema", "name": "n", "schema": NUMBERS, "strict": strict}
        tool = READ | {"parameters": NUMBERS, "strict": strict}
        return INSTANT | ({"tools": [tool]} if is_call else {"text": {"format": wanted}})

    def say(text):
        scripted.say(kimi_says("", ("read", text)) if is_call else text)

    say('{"n": [1, 2]}')
    assert (await whole(client, **asked(True))).status == "completed"
    say('{"n": [1, 1]}')
    assert (await whole(client, **asked(False))).status == "completed"
    with pytest.raises(openai.BadRequestError, match="reply is invalid"):
        await whole(client, **asked(True))
    *rest, last = await frames_of(scripted, **asked(True))
    assert last["type"] == "response.failed"
    assert "reply is invalid" in last["response"]["error"]["message"]
    assert not [frame for frame in rest if frame["type"].endswith(".done")]


async def test_a_call_cut_off_by_the_token_cap_is_incomplete(scripted, client):
    scripted.say(kimi_says("So", ("read", {"path": "a/b/c" * 20})))
    for ask in (whole, streamed):
        reply = await ask(client, tools=[READ], max_output_tokens=40, **INSTANT)
        assert (reply.status, reply.incomplete_details.reason) == (
            "incomplete",
            "max_output_tokens",
        )
        assert [item.status for item in reply.output] == ["completed", "incomplete"]
        assert reply.usage.output_tokens == 40


async def test_refusals_name_the_clients_field(client):
    def part(**fields):
        return {"input": [{"role": "user", "content": [fields]}]}

    remote = {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}
    strict = READ | {"parameters": remote, "strict": True}
    deep = json.loads('{"a":' * 100 + "1" + "}" * 100)
    late = {"type": "additional_tools", "tools": [strict]}
    cases = {
        "previous_response_id": {"previous_response_id": "resp_1"},
        "conversation": {"conversation": {"id": "conv_1"}},
        "background": {"background": True, "store": False},
        "max_output_tokens": {"max_output_tokens": 0},
        "input": {"input": []},
        "input[0]": {"input": [{"type": "item_reference", "id": "msg_1"}]},
        "input[0].call_id": {"input": [{"type": "function_call_output", "output": "a"}]},
        "input[0].content[0].type": part(type="input_file", file_id="f"),
        "input[0].content[1].type": {"input": [user("See", {"type": "input_smell"})]},
        "input[0].content[0].image_url": part(type="input_image", image_url="data:,AAAA"),
        "tools[0].parameters": {"tools": [READ | {"parameters": deep}]},
        "tools[1].tools[0]": {"tools": [SEARCH, FILES | {"tools": [strict]}]},
        "input[1].tools[0]": {"input": [{"role": "user", "content": "hi"}, late], "tools": [LIST]},
        "tool_choice": {"tools": [SEARCH], "tool_choice": SEARCH},
        "text.format.schema": {"text": {"format": {"type": "json_schema", "schema": remote}}},
    }
    for field, fields in cases.items():
        with pytest.raises(openai.BadRequestError, match=re.escape(f"`{field}`")) as refusal:
            await whole(client, **fields)
        assert refusal.value.param == field
    with pytest.raises(openai.BadRequestError) as refusal:
        await streamed(client, input="a b " * 5000)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    assert "Your input exceeds the context window of this model." in refusal.value.message


async def test_a_worker_lost_within_a_call_fails_the_stream_and_never_finishes_the_call(scripted):
    scripted.say(kimi_says("", ("read", {"path": "a/b/c" * 1000})))
    fields = {"tools": [READ], "max_output_tokens": None} | INSTANT
    reply = asyncio.create_task(frames_of(scripted, **fields))
    generations = scripted.service.fleet.generations.values()
    await eventually(lambda: any(g.state.usage.completion_tokens > 40 for g in generations))
    with paused(scripted.decode):
        await scripted.decode._server.stop(None)
        *rest, last = await reply
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")
    assert [item["status"] for item in last["response"]["output"]] == ["incomplete"]
    assert not [frame for frame in rest if frame["type"].endswith(".done")]
