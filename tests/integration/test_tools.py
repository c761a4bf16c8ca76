"""Tool calls and reasoning through real workers, with a model whose output is scripted."""

import json
from itertools import permutations

import jsonschema
import msgspec
import openai
import pytest

from tests.support import families
from tests.support.families import FAMILIES
from tests.support.hermes import MARKUP, write_hermes
from tests.support.http import cached, events
from tests.support.models import write_tiny_model
from tests.support.rig import Rig, group
from tests.support.scripted import NAME, ScriptedRig, kimi_says

CHAT, RUN = "/v1/chat/completions", f"/client/v4/accounts/me/ai/run/{NAME}"
ASK = [{"role": "user", "content": "Check a.py"}]


def tool(name, strict=None, **schema):
    function = {"name": name, "parameters": {"type": "object", **schema}, "strict": strict}
    return {"type": "function", "function": function}


PATH = {"properties": {"path": {"type": "string", "maxLength": 8}}, "additionalProperties": False}
TOOLS = [tool("read", True, required=["path"], **PATH), tool("run-tests", True, **PATH)]
TWO_CALLS = ("read", '{"path":"é.py"}'), ("run-tests", "{ }")


async def chat(rig, messages=ASK, path=CHAT, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 400} | fields
    reply = await rig.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json().get("result") or reply.json()


def calls_of(reply):
    calls = reply["choices"][0]["message"].get("tool_calls", [])
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]


def with_results(message):
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": "ok"} for c in message["tool_calls"]
    ]
    return [*ASK, message, *results]


async def assert_loop_stays_cached(rig, output, calls, stream):
    """Returns the first turn's message."""
    client = openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{rig.port}/v1", api_key="any")
    ask = {"model": rig.groups[0].model.name, "tools": TOOLS, "max_tokens": 400}
    rig.say(output)
    if stream:
        async with client.chat.completions.stream(messages=ASK, **ask) as chunks:
            first = await chunks.get_final_completion()
    else:
        first = await client.chat.completions.create(messages=ASK, **ask)
    await client.close()
    reply = first.model_dump(exclude_none=True)
    message = reply["choices"][0]["message"]
    assert (calls_of(reply), first.choices[0].finish_reason) == (list(calls), "tool_calls")
    second = await chat(rig, with_results(message), tools=TOOLS, max_tokens=1)
    assert rig.prompts[-1].startswith(rig.prompts[-2] + output)
    assert cached(second) >= (first.usage.total_tokens - 1) // 16 * 16
    return message


@pytest.mark.parametrize("stream", [False, True])
async def test_kimis_tool_loop_renders_as_it_was_generated(scripted, stream):
    output = kimi_says(" Reading.\n", *TWO_CALLS, reasoning="\nFirst read. ")
    message = await assert_loop_stays_cached(scripted, output, TWO_CALLS, stream)
    assert (message["reasoning_content"], message["reasoning"]) == ("\nFirst read. ",) * 2
    assert message["content"] == " Reading.\n"
    assert [c["id"] for c in message["tool_calls"]] == ["functions.read:0", "functions.run-tests:1"]


SPACED = ("read", '{"path": "é, :.py"}'), ("run-tests", "{}")
OBJECTS = [f'{{"name": "{name}", "arguments": {given}}}' for name, given in SPACED]
TAGGED = "Reading." + "".join(f"\n<tool_call>\n{each}\n</tool_call>" for each in OBJECTS)


@pytest.fixture(scope="module")
def hermes(tmp_path_factory):
    return write_hermes(tmp_path_factory.mktemp("hermes"))


@pytest.mark.parametrize("stream", [False, True])
async def test_the_hermes_and_generic_loops_render_as_they_were_generated(hermes, tiny, stream):
    async with ScriptedRig(hermes) as rig:
        message = await assert_loop_stays_cached(
            rig, f"<think>\nHm.\n</think>\n\n{TAGGED}", SPACED, stream
        )
        assert (message["reasoning"], message["content"]) == ("Hm.", "Reading.")
        message["tool_calls"][0]["function"]["arguments"] = '{\n"path":"é, :.py" }'
        await chat(rig, with_results(message), tools=TOOLS, max_tokens=1)
        assert rig.prompts[-1] == rig.prompts[-2]
    async with ScriptedRig(tiny) as rig:
        assert (await assert_loop_stays_cached(rig, TAGGED, SPACED, stream))[
            "content"
        ] == "Reading."
        assert "<|start|>user\n<tool_response>\nok\n</tool_response>\n<tool_re" in rig.prompts[-1]


async def test_markup_that_is_not_special_still_cannot_be_typed(hermes):
    def everywhere(typed):
        call = {"id": "a", "function": {"name": "read", "arguments": json.dumps({typed: typed})}}
        message = {"role": "assistant", "content": typed, "reasoning": typed, "tool_calls": [call]}
        return {"messages": [message, {"role": "tool", "content": typed}], "tools": [tool(typed)]}

    async with Rig(group(hermes, "decode")) as rig:
        replies = [
            await rig.http.post("/tokenize", json=everywhere(text))
            for text in ("x", "".join(MARKUP))
        ]
    harmless, typed = ([t for t in reply.json()["tokens"] if t >= 256] for reply in replies)
    assert typed == harmless


async def test_forced_calls_are_valid_on_the_default_model(smol):
    city = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = tool("get_weather", additionalProperties=False, **city)
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    async with Rig(group(smol, "decode")) as rig:
        choice = {"type": "function", "function": {"name": "get_weather"}}
        reply = await chat(rig, question, tools=[weather], tool_choice=choice)
    ((name, arguments),) = calls_of(reply)
    assert (name, json.loads(arguments)) == ("get_weather", {"city": "Paris"})


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(named, names)]}}


async def test_every_tool_choice_is_enforced_whatever_the_model_wants(scripted):
    async def outcome(output, **fields):
        scripted.say(output)
        # When the grammar forbids the scripted text, the model ends as soon as it may.
        ends = (
            "<|im_end|>",
            "<|tool_calls_section_end|>",
            "<|tool_call_argument_begin|>",
            "}",
            '"',
        )
        bias = {scripted._vocabulary.encode(text)[0]: 100 for text in ends}
        reply = await chat(scripted, tools=TOOLS, thinking=False, logit_bias=bias, **fields)
        for name, arguments in calls_of(reply):
            schema = next(
                t["function"]["parameters"] for t in TOOLS if t["function"]["name"] == name
            )
            jsonschema.validate(json.loads(arguments), schema)
        assert "<|" not in (reply["choices"][0]["message"]["content"] or "")
        return [name for name, _ in calls_of(reply)]

    both = kimi_says("", *TWO_CALLS)
    assert (
        await outcome(both) == await outcome(both, tool_choice="required") == ["read", "run-tests"]
    )
    assert await outcome(both, parallel_tool_calls=False) == ["read"]
    assert await outcome(both, tool_choice=named("run-tests")) == ["run-tests"]
    assert set(await outcome(both, tool_choice=allowed("auto", "run-tests"))) == {"run-tests"}
    assert await outcome(both, tool_choice="none") == await outcome("No.") == []
    assert await outcome("No.", tool_choice=allowed("auto", "read")) == []
    assert await outcome("No.", tool_choice=allowed("required", "read")) == ["read"]
    assert len(await outcome("No.", tool_choice="required")) == 1
    assert len(await outcome(kimi_says("", ("erase", {"path": 5})))) >= 1  # as a declared tool


async def test_kimis_sorted_declarations_do_not_fix_the_order_of_arguments(scripted):
    inner = {"type": "object", "properties": dict.fromkeys("yx", True)}
    fields = {"unit": {"type": "string"}, "zone": inner, "days": {"type": "integer"}}
    tools = [tool("f", properties=fields, required=["zone"])]
    for keys in permutations(fields):
        values = {"unit": "\x1b[31mred", "zone": {"y": 2, "x": 1}, "days": 3}
        arguments = json.dumps({key: values[key] for key in keys})
        scripted.say(kimi_says("", ("f", arguments), reasoning=""))
        assert calls_of(await chat(scripted, tools=tools)) == [("f", arguments)]
    assert "  zone: {\n    x?" in scripted.prompts[-1]


@pytest.mark.parametrize("name", ["qwen3.5", "glm-4.7", "deepseek-v4"])
async def test_a_loop_of_tagged_calls_stays_cached(tiny, tmp_path, name):
    family = FAMILIES[name]
    write_tiny_model(tmp_path, vocab_size=288)
    async with ScriptedRig(family.write(tiny, tmp_path)) as rig:
        settings = {"tools": families.TOOLS, "reasoning_effort": "high"}
        rig.say(output := family.reply("<think>", "Hm.", "Reading." + family.calls_text))
        first = await chat(rig, **settings)
        assert calls_of(first) == [("read", families.JSON), ("read_all", "{}")]
        message = first["choices"][0]["message"]
        second = await chat(rig, with_results(message), max_tokens=1, **settings)
    assert rig.prompts[1].startswith(rig.prompts[0] + output)
    assert cached(second) >= (first["usage"]["total_tokens"] - 1) // 16 * 16


async def test_foreign_ids_are_renamed_for_kimi_and_new_ids_are_unique(scripted):
    calls = [{"id": "call_x", "function": {"name": n, "arguments": a}} for n, a in TWO_CALLS]
    scripted.say(kimi_says("", TWO_CALLS[0], reasoning=""))  # it numbers its call 0 again
    reply = await chat(
        scripted, with_results({"role": "assistant", "tool_calls": calls}), tools=TOOLS
    )
    prompt = scripted.prompts[-1]
    for name in ("functions.read:0", "functions.run-tests:1"):
        assert f"<|tool_call_begin|>{name}<|" in prompt
        assert f"## Return of {name}\n" in prompt
    assert reply["choices"][0]["message"]["tool_calls"][0]["id"] == "functions.read:2"


async def test_a_call_that_is_cut_off_finishes_with_length(scripted):
    scripted.say(kimi_says("", *TWO_CALLS, reasoning=""))
    reply = await chat(scripted, tools=TOOLS, max_tokens=25)
    assert (calls_of(reply), reply["choices"][0]["finish_reason"]) == (
        [("read", '{"pat')],
        "length",
    )


async def test_each_chunk_has_one_kind_of_delta_and_calls_stream_in_order(scripted):
    scripted.say(kimi_says("Hi", *TWO_CALLS, reasoning="Hm"))
    reply = await scripted.http.post(CHAT, json={"messages": ASK, "tools": TOOLS, "stream": True})
    deltas = [frame["choices"][0]["delta"] for frame in events(reply.text)[1:-2]]
    assert {*map(tuple, deltas)} == {
        ("reasoning_content", "reasoning"),
        ("content",),
        ("tool_calls",),
    }
    parts = [part for delta in deltas for part in delta.get("tool_calls", [])]
    assert [part["index"] for part in parts] == sorted(part["index"] for part in parts)
    assert [part["function"]["name"] for part in parts if "id" in part] == ["read", "run-tests"]
    assert all(part["function"]["arguments"] for part in parts if "id" not in part)


async def test_flat_tools_legacy_functions_and_custom_tools_can_be_called(scripted):
    scripted.say(kimi_says("", TWO_CALLS[0], reasoning=""))
    flat = [TOOLS[0]["function"]]
    assert calls_of(await chat(scripted, tools=flat)) == [TWO_CALLS[0]]
    (choice,) = (await chat(scripted, functions=flat, function_call={"name": "read"}))["choices"]
    assert choice["finish_reason"] == "function_call"
    assert choice["message"]["function_call"] == {"name": "read", "arguments": TWO_CALLS[0][1]}
    await chat(scripted, [choice["message"], {"role": "function", "name": "read", "content": "ok"}])
    assert "## Return of functions.read:0\nok" in scripted.prompts[-1]

    scripted.say(kimi_says("", ("shell", {"input": 'ls "a"\n'}), reasoning=""))
    custom = {"type": "custom", "custom": {"name": "shell"}}
    reply = await chat(scripted, tools=[custom], tool_choice=custom)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "shell", "input": 'ls "a"\n'})


async def test_a_custom_tools_grammar_is_shown_and_named_as_unenforced(scripted):
    rules = {"type": "grammar", "grammar": {"syntax": "lark", "definition": 'start: "ls"'}}
    tools = [{"type": "custom", "custom": {"name": "note", "format": {"type": "text"}}}]
    tools += [{"type": "custom", "custom": {"name": "shell", "format": rules}}]
    reply = await scripted.http.post(CHAT, json={"messages": ASK, "tools": tools, "max_tokens": 1})
    assert reply.headers["x-baton-unenforced"] == "tools[1].format"
    assert 'start: "ls"' in scripted.prompts[-1]


async def test_only_a_strict_tools_call_fails_on_an_unenforced_keyword(scripted, caplog):
    awkward = {"properties": {"ids": {"type": "array", "uniqueItems": True}}}
    scripted.say(kimi_says("", ("f", {"ids": [1, 1]}), reasoning=""))
    reply = await scripted.http.post(CHAT, json={"messages": ASK, "tools": [tool("f", **awkward)]})
    assert calls_of(reply.json()) == [("f", '{"ids": [1, 1]}')]
    assert reply.headers["x-baton-unenforced"] == "tools[0].parameters.properties.ids.uniqueItems"
    assert (await scripted.http.get("/admin/status")).json()["tool_schema_fallbacks"] == 1
    tools = [*TOOLS, tool("f", True, **awkward)]
    reply = await scripted.http.post(CHAT, json={"messages": ASK, "tools": tools})
    assert "tools[2].parameters.properties.ids.uniqueItems" in reply.json()["error"]["message"]
    assert "uniqueItems" not in caplog.text  # a schema is part of the prompt
    scripted.say(kimi_says("", ("f", {"ids": [1, 2]}), reasoning=""))
    assert calls_of(await chat(scripted, tools=tools)) == [("f", '{"ids": [1, 2]}')]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"tools": [tool(f"t{i}") for i in range(1025)]}, "over the limit of 1024"),
        ({"tools": [tool("f", description="x" * (1 << 20))]}, "over the limit of 1 MiB"),
        ({"tools": [tool(f"t{i}", title="x" * 900_000) for i in range(10)]}, "limit of 8 MiB"),
        ({"tools": [tool("a\nb")]}, "printable"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "no tool is called 'other'"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tools": TOOLS, "tool_choice": "always"}, "none, auto, required"),
    ],
)
async def test_tools_that_cannot_be_served_are_refused(scripted, fields, complaint):
    reply = await scripted.http.post(CHAT, json={"messages": ASK} | fields)
    assert (reply.status_code, complaint in reply.text) == (400, True), reply.text


@pytest.mark.parametrize(("count", "extra", "all_fit"), [(1000, 0, True), (500, 30, False)])
async def test_hundreds_of_tools_are_never_refused(agent_kimi, count, extra, all_fit):
    def fields(index):
        more = {f"p{number}": {"type": "string"} for number in range(extra)}
        return {f"f{index}": {"type": "string"}, "n": {"type": "integer", "maximum": index}} | more

    tools = [tool(f"t{index}", index == 487, properties=fields(index)) for index in range(count)]
    async with ScriptedRig(msgspec.structs.replace(agent_kimi, max_context=200_000)) as rig:
        # Only the grammar is of interest, and the declarations would take minutes to prefill.
        declare = rig.service.models[0].encoder._format
        declare._encode = lambda text, count, encode=declare._encode: encode(text[:100], count)
        rig.say(kimi_says("", ("t487", {"f487": "x", "n": 400}), reasoning=""))
        assert calls_of(await chat(rig, tools=tools)) == [("t487", '{"f487": "x", "n": 400}')]
        assert (rig.service.status().tool_schema_fallbacks > 0) != all_fit
        assert rig.service.status().tool_schema_fallbacks < count / 2


async def test_without_tools_no_call_can_begin(scripted):
    scripted.say(kimi_says("Hi", TWO_CALLS[0], reasoning=""))
    reply = await chat(scripted, max_tokens=4, logprobs=True)
    tokens = [entry["token"] for entry in reply["choices"][0]["logprobs"]["content"]]
    assert tokens[:3] == ["</think>", "H", "i"]
    assert "<|tool_calls_section_begin|>" not in tokens


async def test_a_sub_agent_starts_on_its_parent_sessions_worker(tiny):
    async with Rig(group(tiny, "decode", replicas=2)) as rig:
        rig.service.fleet.sessions.settle({rig.session_key("parent"): 0}, "decode-1")
        reply = await rig.post(
            "Hi", headers={"x-session-affinity": "child", "x-parent-session-id": "parent"}
        )
        assert reply.headers["x-baton-decode"] == "decode-1"


@pytest.mark.parametrize(
    ("path", "fields", "thinks"),
    [
        (CHAT, {}, True),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, False),
        (CHAT, {"chat_template_kwargs": {"thinking": False}}, False),
        (CHAT, {"reasoning_effort": "none"}, False),
        (CHAT, {"thinking": {"type": "disabled"}}, False),
        (RUN, {"reasoning_effort": None}, False),
        (CHAT, {"reasoning_effort": None}, True),
        (RUN, {"reasoning_effort": None, "chat_template_kwargs": {"thinking": True}}, True),
        (RUN, {"reasoning_effort": "high"}, True),
    ],
)
async def test_each_request_field_that_turns_thinking_off_works(scripted, path, fields, thinks):
    scripted.say("Hm.</think>Yes" if thinks else "Yes")
    reply = await chat(scripted, path=path, **fields)
    message, usage = reply["choices"][0]["message"], reply["usage"]
    assert scripted.prompts[-1].endswith("<think>" if thinks else "<think></think>")
    assert (message.get("reasoning"), message["content"]) == ("Hm." if thinks else None, "Yes")
    reasoned = usage["completion_tokens_details"]["reasoning_tokens"]
    assert (reasoned, usage["completion_tokens"]) == (4 * thinks, 4 * thinks + 4)
