"""Tools as clients declare them: under wrong keys, deferred, and referred to many times."""

import pytest
from msgspec.json import encode

from router.api.http.parsing import parse
from router.api.openai.bodies import ChatBody
from router.api.responses.bodies import ResponsesBody
from tests.integration.test_fields import HI, SEVEN
from tests.support.scripted import kimi_says

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
DEFERRED = {"type": "function", "name": "f", "parameters": SEVEN, "defer_loading": True}


def send(rig, path, **fields):
    body = {"input" if path == RESPONSES else "messages": [HI], "max_tokens": 99}
    return rig.http.post(path, json=body | fields)


@pytest.mark.parametrize(
    ("path", "key"),
    [
        (CHAT, "input_shema"),
        (MESSAGES, "parameters"),
        (MESSAGES, "inputSchema"),
        (RESPONSES, "paramters"),
        (RESPONSES, "input_schema"),
    ],
)
async def test_a_schema_under_a_wrong_key_is_refused(scripted, path, key):
    reply = await send(scripted, path, tools=[{"name": "f", key: SEVEN}])
    assert (reply.status_code, key in reply.text) == (400, True)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_other_schemas_beside_a_tools_own_are_accepted(scripted, path):
    own = {"input_schema" if path == MESSAGES else "parameters": SEVEN, "inputSchema": SEVEN}
    tools = [{"name": "f", "outputSchema": SEVEN} | own, {"name": "g", "output_schema": SEVEN}]
    assert (await send(scripted, path, tools=tools)).status_code == 200


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
async def test_a_deferred_tool_is_loaded_by_choosing_it(scripted, path):
    scripted.say(kimi_says("", ("f", {"n": "7"}), reasoning=""))
    search = [{"type": "tool_search", "execution": "client"}] * (path == RESPONSES)
    choice = {"type": "function", "name": "f"}
    reply = await send(scripted, path, tools=[DEFERRED, *search], tool_choice=choice)
    assert (reply.status_code, '"name":"f"' in reply.text) == (200, True)
    assert '"name":"f"' in scripted.prompts[-1].partition("Hi")[2]


async def test_a_deferred_tool_does_not_shift_other_tools_indexes_in_the_header(scripted):
    awkward = {"name": "g", "parameters": {"properties": {"ids": {"uniqueItems": True}}}}
    reply = await send(scripted, CHAT, tools=[DEFERRED, awkward])
    assert reply.headers["x-baton-unenforced"] == "tools[1].parameters.properties.ids.uniqueItems"


async def test_a_web_search_that_is_left_out_is_named_in_the_header(scripted):
    reply = await send(scripted, RESPONSES, tools=[DEFERRED, {"type": "web_search"}])
    assert reply.headers["x-baton-unenforced"] == "tools[1]"


def test_many_references_to_one_tool_declare_it_once():
    loads = {"role": "user", "content": [{"type": "tool_reference", "name": "f"}] * 9}
    adds = {"type": "configuration_update", "tools": {"add": [{"reference": {"name": "f"}}] * 9}}
    for kind, fields in (
        (ChatBody, {"messages": [loads] * 9}),
        (ResponsesBody, {"input": [HI, *[adds] * 9]}),
    ):
        chat = parse(encode(fields | {"tools": [DEFERRED]}), kind).request().prompt
        assert sum(len(message.get("tools", ())) for message in chat.messages) == 1
