"""What a grammar cannot enforce is named in the reply, and under `strict` is checked at the end."""

import json
from urllib.parse import unquote

import grpc
import pytest

from baton.v1 import batches_pb2
from baton.v1 import inference_pb2 as pb
from baton.v1.batches_pb2_grpc import BatchesStub
from baton.v1.inference_pb2_grpc import InferenceStub
from tests.integration.test_fields import CHAT, HI, INSTANT, RUN, TEXT, choice, post
from tests.integration.test_grpc import ask, chunks_of, failure
from tests.support.batches import Account
from tests.support.grpc import connected
from tests.support.http import events
from tests.support.scripted import NAME, kimi_says

HEADER = "x-baton-unenforced"
TAGS = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
SCHEMA = {"type": "object", "properties": {"tags": TAGS}, "required": ["tags"]}
GOOD, BAD = '{"tags": ["x", "y"]}', '{"tags": ["x", "x"]}'


def as_format(strict, schema=SCHEMA):
    wrapped = {"name": "tags", "schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": wrapped}, **INSTANT}


def as_tool(strict, schema=SCHEMA):
    function = {"name": "tag", "parameters": schema, "strict": strict}
    return {"tools": [{"type": "function", "function": function}], **INSTANT}


def calling(*arguments):
    return kimi_says("", *(("tag", each) for each in arguments))


async def billed(rig):
    await rig.drained()
    return (await Account(rig.http, NAME).total())["output_tokens"]


@pytest.mark.parametrize(
    ("fields", "spell", "paths"),
    [(as_format, str, (CHAT, RUN, TEXT)), (as_tool, calling, (CHAT, RUN))],
    ids=["format", "tool"],
)
async def test_an_invalid_result_is_an_error_only_if_strict(scripted, fields, spell, paths):
    for path in paths:
        for said, strict, is_error in ((BAD, True, True), (GOOD, True, False), (BAD, False, False)):
            scripted.say(spell(said))
            whole = await post(scripted, path, **fields(strict))
            stream = await post(scripted, path, stream=True, **fields(strict))
            assert whole.status_code == (400 if is_error else 200), whole.text
            assert whole.headers[HEADER] == stream.headers[HEADER]
            assert whole.headers[HEADER].endswith("tags.uniqueItems")
            *frames, last = events(stream.text)
            finishes = [c["finish_reason"] for f in frames for c in f.get("choices", ())]
            assert (last == "[DONE]", any(finishes)) == (not is_error, not is_error)
            if is_error:
                assert "uniqueItems" in last["error"]["message"]


async def test_an_invalid_call_ends_the_reply_at_once_and_its_tokens_are_billed(scripted):
    scripted.say(calling(BAD, GOOD, GOOD))
    assert (await post(scripted, **as_tool(True))).status_code == 400
    first_call = calling(BAD).removesuffix("<|tool_calls_section_end|>")
    assert 0 <= len(scripted._vocabulary.encode(first_call)) - await billed(scripted) <= 1


async def test_a_stop_string_may_cut_a_format_unless_it_is_strict(scripted):
    scripted.say(GOOD)
    cut = await choice(scripted, stop="y", **as_format(None))
    assert (cut["message"]["content"], cut["finish_reason"]) == ('{"tags": ["x", "', "stop")
    assert (await post(scripted, stop="y", **as_format(True))).status_code == 400
    assert (await choice(scripted, max_tokens=5, **as_format(True)))["finish_reason"] == "length"


async def test_grpc_fails_the_call_and_names_the_keywords(scripted):
    tool = {"function": {"name": "tag", "parameters": json.dumps(SCHEMA), "strict": True}}
    form = {"json_schema": json.dumps(SCHEMA)}
    async with connected(scripted) as channel:
        stub = InferenceStub(channel)
        for spell, fields in ((str, {"response_format": form}), (calling, {"tools": [tool]})):
            request = ask(thinking=False, **fields)
            scripted.say(spell(BAD))
            for call in (stub.Chat(request), chunks_of(stub.StreamChat(request))):
                error = await failure(call)
                assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
                assert "uniqueItems" in error.initial_metadata()[HEADER]
            scripted.say(spell(GOOD))
            await (call := stub.Chat(request))
            assert "uniqueItems" in (await call.initial_metadata())[HEADER]


async def test_a_batch_item_fails_alone_is_billed_and_names_the_keywords(scripted):
    scripted.say(BAD)
    me = Account(scripted.http, NAME)
    items = [{"messages": [HI]} | as_format(strict) for strict in (True, False)]
    strict, lax = await me.responses(items)
    assert (strict["success"], "uniqueItems" in strict["error"]["message"]) == (False, True)
    assert ["uniqueItems" in place for place in lax["result"]["unenforced"]] == [True]
    assert await billed(scripted) == 2 * lax["result"]["usage"]["completion_tokens"]
    async with connected(scripted) as channel:
        form = pb.ResponseFormat(json_schema=json.dumps(SCHEMA), strict=False)
        items = [{"request": ask(thinking=False, response_format=form)}]
        batch = await BatchesStub(channel).Submit(batches_pb2.SubmitBatchRequest(requests=items))
    (response,) = (await me.results(batch.request_id))["responses"]
    assert response["result"]["unenforced"] == lax["result"]["unenforced"]


async def test_any_text_in_a_schema_is_safe_in_the_header(scripted):
    name = "é,\r\nset-cookie: a=b\0😀"
    for names in ([name], [f"{name}{number}" for number in range(50)], [name * 60]):
        schema = {"type": "object", "properties": dict.fromkeys(names, TAGS)}
        reply = await post(scripted, max_tokens=1, **as_tool(False, schema))
        assert reply.status_code == 200, reply.text[:300]
        header = reply.headers[HEADER]
        assert "set-cookie" not in reply.headers
        assert (header.isascii(), header.isprintable(), len(header) < 2100) == (True, True, True)
        assert name in unquote(header) or header == "..."
    assert HEADER not in (await post(scripted, max_tokens=1, **as_tool(True, {}))).headers
