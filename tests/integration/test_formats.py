"""Structured output through real workers, from models with random weights."""

import asyncio
import json
import re
import socket

import jsonschema
import pytest
from msgspec.structs import replace

from cluster.config import Model
from cluster.planning.models import resolve_model
from engine.runner.masks.compiled import CompiledGrammar
from tests.support.hermes import write_hermes
from tests.support.http import events, eventually
from tests.support.rig import Rig, group, paused
from tests.support.scripted import ScriptedRig, kimi_says
from tests.support.submits import prompt

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Answer."}]
SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": 10, "maximum": 99},
        "c": {"enum": ["é", "b"]},
    },
    "required": ["n", "c"],
    "additionalProperties": False,
}


def bare(schema):
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


def post(rig, messages=ASK, **fields):
    body = {"messages": messages, "max_tokens": 300, "seed": 1} | fields
    return asyncio.create_task(rig.http.post(CHAT, json=body))


async def contents(pending):
    reply = await pending
    assert reply.status_code == 200, reply.text
    assert {choice["finish_reason"] for choice in reply.json()["choices"]} == {"stop"}
    return [choice["message"]["content"] for choice in reply.json()["choices"]]


@pytest.fixture
async def rig(tiny):
    async with Rig(group(tiny, "prefill"), group(tiny, "decode")) as running:
        yield running


async def test_every_spelling_of_a_format_is_enforced_for_every_choice(rig):
    for fields in (
        bare(SCHEMA),
        bare({"name": "x", "schema": SCHEMA}),
        {"structured_outputs": {"json": SCHEMA}},
    ):
        for text in await contents(post(rig, n=4, ignore_eos=True, **fields)):
            jsonschema.validate(json.loads(text), SCHEMA)
    assert rig.decode.load().grammars_compiled == 1
    closing = {ord('"'): 6, ord("}"): 6}
    for wanted in (
        {"type": "json_object"},
        {"type": "json_schema"},
        {"type": "json_schema", "json_schema": {"name": "x"}},
    ):
        for text in await contents(post(rig, n=4, response_format=wanted, logit_bias=closing)):
            assert isinstance(json.loads(text), dict)
    for text in await contents(
        post(rig, n=4, response_format={"type": "regex", "regex": r"\d\d/[a-c]"})
    ):
        assert re.fullmatch("[0-9]{2}/[a-c]", text)
    options = ['a "b"', "a", "ü\n", "", "/*"]
    chosen = await contents(post(rig, n=40, response_format={"type": "choice", "choice": options}))
    assert len(set(chosen)) > 2 and set(chosen) <= set(options)
    plain = await rig.post("Hi", structured_outputs={"choice": ["yes", "no"]})
    assert plain.json()["choices"][0]["text"] in ("yes", "no")


async def test_the_grammar_starts_after_reasoning_and_leaves_room_for_calls(scripted):
    scripted.say('Not {JSON.</think>{"n": 42, "c": "b"}')
    message = (await post(scripted, **bare(SCHEMA))).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Not {JSON.", '{"n": 42, "c": "b"}')
    tools = [{"name": "f"}]
    assert await contents(post(scripted, tools=tools, **bare(SCHEMA))) == [message["content"]]
    scripted.say(kimi_says("", ("f", {}), reasoning="Hm."))
    reply = await post(scripted, tools=tools, **bare(SCHEMA))
    assert reply.json()["choices"][0]["finish_reason"] == "tool_calls"


async def test_whitespace_cannot_run_on(rig):
    whitespace = dict.fromkeys(map(ord, " \n\t\r"), 100)
    loosened = SCHEMA | {"x-guidance": {"whitespace_pattern": r"\s+"}}
    (text,) = await contents(post(rig, logit_bias=whitespace, **bare(loosened)))
    jsonschema.validate(json.loads(text), SCHEMA)


LINKS = [
    lambda to: {"type": "array", "items": to},
    lambda to: to,
    lambda to: {"type": "object", "properties": {"a": to}},
    lambda to: {"anyOf": [to, {"type": "null"}]},
    lambda to: {"allOf": [to, {"type": "object"}]},
]


def chain(length, link):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "object"}}}


@pytest.mark.parametrize("link", LINKS)
async def test_a_long_chain_of_references_crashes_nothing(rig, link):
    assert (await post(rig, max_tokens=2, **bare(chain(30, link)))).status_code == 200
    reply = await post(rig, max_tokens=2, **bare(chain(2000, link)))
    assert "x-baton-unenforced" in reply.headers or "leads through over 64" in reply.text


async def test_escaped_keys_and_newlines_after_reasoning_obey_the_grammar(scripted, tmp_path):
    open_object = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 2**63}}}
    scripted.say('</think>{"n":1,"\\u006e":"x"}')
    closing = {ord('"'): 30, ord("}"): 30}
    (text,) = await contents(post(scripted, logit_bias=closing, **bare(open_object)))
    assert json.loads(text)["n"] == 1
    async with ScriptedRig(write_hermes(tmp_path)) as rig:
        rig.say("<think>a</think>\n\n\nb\x7f\n")
        for wanted in ({"regex": "[^x]{4}"}, {"choice": ["\nb\x7f\n", "b"]}):
            assert await contents(post(rig, structured_outputs=wanted)) == ["\nb\x7f\n"]


async def test_a_regex_beside_calls_that_open_with_text_is_refused(rig):
    reply = await post(rig, tools=[{"name": "f"}], structured_outputs={"regex": ".+"})
    assert reply.json()["error"]["param"] == "structured_outputs.regex"


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"not": {}, "x-guidance": {"lenient": True}}, "no value is valid"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "no value is valid"),
        ({"$ref": "#/$defs/absent"}, "`$ref`"),
        ({"type": "strng"}, "`type`"),
        ({"anyOf": [{}] * 10_000}, "over 10,000 parts"),
    ],
)
async def test_a_schema_that_no_reply_could_meet_is_refused(rig, schema, keyword):
    reply = await post(rig, stream=True, **bare(schema))
    assert (reply.status_code, keyword in reply.json()["error"]["message"]) == (400, True), (
        reply.text
    )


async def test_an_unenforced_keyword_is_named_in_a_header_and_checked_at_the_end(scripted):
    names = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    schema = {"properties": {"é, \n": names}}

    async def reply_to(items, **fields):
        scripted.say("</think>" + json.dumps({"é, \n": items}))
        return await post(scripted, **bare({"name": "x", "schema": schema} | fields))

    valid, invalid = await reply_to(["a", "b"]), await reply_to(["a", "a"])
    assert valid.json()["choices"][0]["finish_reason"] == "stop"
    assert valid.headers["x-baton-unenforced"] == (
        "response_format.json_schema.properties.%C3%A9%2C%20%0A.uniqueItems"
    )
    assert invalid.is_error and "uniqueItems" in invalid.json()["error"]["message"]
    streamed = await post(scripted, stream=True, **bare(schema))
    assert "uniqueItems" in events(streamed.text)[-1]["error"]["message"]
    assert '"stop"' not in streamed.text
    assert (await reply_to(["a", "a"], strict=False)).status_code == 200
    assert "x-baton-unenforced" not in (await post(scripted, max_tokens=1, **bare(SCHEMA))).headers


async def test_a_control_character_in_a_format_is_kept(rig):
    (text,) = await contents(post(rig, **bare({"enum": ["a\x01b"]})))
    assert json.loads(text) == "a\x01b"


async def test_a_reference_is_never_fetched(rig, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        for target in (url, (tmp_path / "schema.json").as_uri()):
            reply = await post(rig, **bare({"$ref": target}))
            assert (reply.status_code, "`$ref`" in reply.text) == (400, True)
        with pytest.raises(BlockingIOError):
            server.accept()


async def test_a_grammar_that_fails_on_the_worker_is_an_error_and_not_a_bad_answer(rig):
    matchers, grammars = rig.decode.grammars.matchers, rig.decode.grammars
    grammars.matchers = lambda submit: matchers(replace(submit, grammar="start: undefined"))
    reply = await post(rig, n=2, **bare(SCHEMA))
    assert (reply.status_code, "could not be held" in reply.text) == (400, True)


async def test_streams_run_on_while_a_grammar_compiles(rig, monkeypatch):
    gate, compile_ = asyncio.Event(), CompiledGrammar._compile

    async def gated(*arguments):
        await gate.wait()
        await compile_(*arguments)

    monkeypatch.setattr(CompiledGrammar, "_compile", gated)
    waiting = post(rig, **bare(SCHEMA))
    try:
        await eventually(lambda: rig.decode.load().running)
        assert (await rig.post("Hi")).json()["usage"]["completion_tokens"] == 8
        assert not waiting.done()
    finally:
        gate.set()
    await contents(waiting)


LONG = [{"role": "user", "content": bytes(prompt(280)).decode()}]
LIST = bare({"type": "array", "items": SCHEMA, "minItems": 3, "maxItems": 3})
FORCED = {"tools": [{"name": "f", "parameters": SCHEMA}], "tool_choice": {"name": "f"}}


def said(reply):
    """Returns each choice's tokens with their log-probabilities, and how it ended."""
    return [(c["logprobs"], c["finish_reason"]) for c in reply.json()["choices"]]


@pytest.mark.parametrize(
    "fields", [LIST, FORCED, LIST | {"max_tokens": 1}, FORCED | {"max_tokens": 1}]
)
async def test_the_grammar_sees_each_token_once_across_remote_prefill(tiny, rig, fields):
    async with Rig(group(tiny, "decode")) as alone:
        expected = said(await post(alone, LONG, n=2, logprobs=True, **fields))
    reply = await post(rig, LONG, n=2, logprobs=True, **fields)
    assert (reply.headers["x-baton-prefill"], said(reply)) == ("prefill-0", expected)
    assert {finish for _, finish in expected} <= {
        "length" if "max_tokens" in fields else "stop",
        "tool_calls",
    }


async def test_the_grammar_sees_each_token_once_across_a_preemption(tiny, rig):
    expected = said(await post(rig, LONG, logprobs=True, max_tokens=120, **LIST))
    async with Rig(group(tiny, "decode", kv_blocks=27)) as small:
        with paused(small.decode):
            others = [small.post(prompt(20, seed), max_tokens=150) for seed in (1, 2, 3)]
            await eventually(lambda: len(small.decode.scheduler._requests) == 3)
            ours = post(small, LONG, logprobs=True, max_tokens=120, **LIST)
            await eventually(lambda: len(small.decode.scheduler._requests) == 4)
        assert said(await ours) == expected
        assert small.decode.load().preemptions > 0
        await asyncio.gather(*others)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["tool", "format"])
async def test_moonshots_schemas_end_by_themselves_and_are_valid(shared_kimi, way):
    rows = [json.loads(line) for line in (shared_kimi / "schemas.jsonl").read_text().splitlines()]
    spec = resolve_model(Model(source=str(shared_kimi / "tiny"), random_weights=True))
    async with Rig(group(spec, "decode", kv_blocks=4096, max_queued=128)) as rig:
        # Random weights would never choose to close a string or a number.
        encode = rig.service.models[0].encoder.tokenizer.encode
        closers = ['"', "}", "]", ",", "<|tool_call_argument_begin|>"]
        bias = {
            encode(text)[0]: strength
            for text, strength in zip(closers, [14, 12, 12, 10, 12], strict=True)
        }

        async def attempt(schema):
            function = {"name": "submit", "parameters": schema, "strict": True}
            forced = {"tools": [function], "tool_choice": {"name": "submit"}}
            fields = forced if way == "tool" else bare({"name": "answer", "schema": schema})
            # Random weights would also never write a required key if other keys may precede it.
            keys = re.findall(
                r'"(\w+)', "".join(re.findall(r'"required": (.*?\])', json.dumps(schema)))
            )
            fields["logit_bias"] = {encode(key)[0]: 13 for key in keys} | bias
            reply = await post(rig, thinking=False, temperature=1, max_tokens=600, **fields)
            if reply.status_code != 200:
                return reply.json()["error"]["message"]
            (choice,) = reply.json()["choices"]
            if choice["finish_reason"] == "length":
                return "length"
            calls = choice["message"].get("tool_calls")
            text = (
                calls[0]["function"]["arguments"] if way == "tool" else choice["message"]["content"]
            )
            jsonschema.Draft202012Validator(schema).validate(json.loads(text))
            return "valid"

        results = await asyncio.gather(*(attempt(row["parameters"]) for row in rows))
    others = {
        row["id"]: result for row, result in zip(rows, results, strict=True) if result != "valid"
    }
    assert set(others.values()) <= {"length"}, others
    assert results.count("valid") >= 0.95 * len(rows), others
