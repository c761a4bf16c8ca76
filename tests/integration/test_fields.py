"""Each field of OpenAI, Moonshot, vLLM and SGLang is honoured, refused by name, or harmless."""

import json
import re
from fnmatch import fnmatch

import pytest
from msgspec.structs import replace
from openai.types import completion_create_params as text_params
from openai.types.chat import completion_create_params as chat_params

from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from router.api.openai.bodies import ChatBody, CompletionBody
from tests.router.fixtures import IDS
from tests.support.batches import Account, item
from tests.support.grpc import connected
from tests.support.http import events, streamed_text
from tests.support.paths import ROOT
from tests.support.rig import Rig, group
from tests.support.scripted import NAME, ScriptedRig, kimi_says

CHAT, TEXT, RUN = "/v1/chat/completions", "/v1/completions", "/client/v4/accounts/me/ai/run/kimi"
HI = {"role": "user", "content": "Hi"}
INSTANT = {"thinking": {"type": "disabled"}}
SEVEN = {"type": "object", "properties": {"n": {"const": "7"}}, "required": ["n"]}
SEVEN |= {"additionalProperties": False}
PDF = {"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBERi0x"}}
CALL = {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{}"}}

FORMATS = [
    ({"guided_choice": ["yes", "no"]}, "yes|no"),
    ({"guided_regex": r"\d{3}-x"}, r"\d{3}-x"),
    ({"guided_json": SEVEN}, r'\{\s*"n"\s*:\s*"7"\s*\}'),
    ({"guided_json": json.dumps(SEVEN)}, r'\{\s*"n"\s*:\s*"7"\s*\}'),
    ({"guided_grammar": 'root ::= "go " ("up" | "down")'}, "go (up|down)"),
    ({"guided_grammar": 'start: "go " WAY\nWAY: "up" | "down"'}, "go (up|down)"),
    ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
    ({"structured_outputs": {"regex": "[a-c]{2}"}}, "[a-c]{2}"),
    ({"structured_outputs": {"json": SEVEN}}, r'\{\s*"n"\s*:\s*"7"\s*\}'),
    ({"structured_outputs": {"grammar": 'root ::= [0-9] "!"'}}, r"\d!"),
    ({"structured_outputs": {"json_object": True}, "guided_json": SEVEN}, r'\{\s*"n".*\}'),
    ({"regex": "[x-z]{4}"}, "[x-z]{4}"),
    ({"ebnf": 'root ::= "a" | "b"'}, "a|b"),
    ({"json_schema": json.dumps(SEVEN)}, r'\{\s*"n"\s*:\s*"7"\s*\}'),
    ({"response_format": {"type": "grammar", "grammar": 'root ::= "ok"'}}, "ok"),
]
REFUSED = {
    "use_beam_search": True,
    "length_penalty": 2,
    "truncate_prompt_tokens": 5,
    "stop_regex": "a+",
    "lora_path": "adapter",
    "logits_processors": ["mine"],
    "custom_logit_processor": "mine",
    "guided_whitespace_pattern": " ",
    "structured_outputs.structural_tag": "{}",
    "response_format.type": "structural_tag",
    "stream_options.include_internal_content": True,
    "mm_processor_kwargs": {"max_pixels": 9},
    "return_hidden_states": True,
    "best_of": 3,
    "min_tokens": 9,
    "stop": list("abcdefghijklmnopqrstuvwxyzABCDEFG"),
    "stop_token_ids": [10**6],
    "allowed_token_ids": [10**6],
    "bad_words": ["é" * 256] * 33,
    "guided_json": "{",
}
REFUSED_IN_CHAT = {
    "audio": {"voice": "alloy"},
    "modalities": ["text", "audio"],
    "web_search_options": {},
    "verbosity": "low",
    "chat_template": "{{ 1 }}",
    "documents": [{"title": "a", "text": "b"}],
    "echo": True,
    "separate_reasoning": False,
    "continue_final_message": True,
    "thinking.keep": "some",
}
WITHOUT_EFFECT = {
    "user": "me",
    "metadata": {"a": "b"},
    "store": True,
    "safety_identifier": "me",
    "prediction": {"type": "content", "content": "Hello"},
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {},
    "priority": 3,
    "request_id": "mine",
    "guided_decoding_backend": "xgrammar",
    "stream_reasoning": False,
}
NEUTRAL = {
    "service_tier": "auto",
    "use_beam_search": False,
    "length_penalty": 1.0,
    "prompt_logprobs": None,
    "modalities": ["text"],
    "verbosity": "medium",
    "separate_reasoning": True,
    "echo": False,
    "best_of": 1,
    "min_tokens": 0,
    "bad_words": [],
    "stop_token_ids": [],
    "guided_regex": None,
    "structured_outputs": {"disable_any_whitespace": False},
    "add_generation_prompt": True,
    "add_special_tokens": False,
    "skip_special_tokens": True,
}


def post(rig, path=CHAT, **fields):
    prompt = {"prompt": "Hi"} if path == TEXT else {"messages": [HI]}
    return rig.http.post(path, json=prompt | {"temperature": 0, "max_tokens": 200} | fields)


async def choice(rig, path=CHAT, **fields):
    reply = await post(rig, path, **fields)
    assert reply.status_code == 200, reply.text
    return (reply.json().get("result") or reply.json())["choices"][0]


async def text(rig, path=CHAT, **fields):
    found = await choice(rig, path, **fields)
    return found["text"] if path == TEXT else found["message"]["content"]


def nested(field, value):
    outer, _, inner = field.partition(".")
    return {outer: {inner: value} if inner else value}


async def test_every_spelling_of_a_format_holds_the_reply(scripted):
    scripted.say("Free prose.")
    for fields, pattern in FORMATS:
        for path in (CHAT, TEXT, RUN):
            said = await text(scripted, path, **INSTANT, **fields)
            assert re.fullmatch(pattern, said, re.DOTALL), (fields, path, said)
    two = await post(scripted, guided_regex="a", guided_choice=["b"])
    assert (two.status_code, two.json()["error"]["param"]) == (400, "guided_choice")


async def test_what_is_not_honoured_gets_a_400_that_names_it(scripted):
    for path, own in ((CHAT, REFUSED_IN_CHAT), (TEXT, {"suffix": "end"})):
        for field, value in (REFUSED | own).items():
            reply = await post(scripted, path, max_tokens=8, **nested(field, value))
            assert reply.status_code == 400, (path, field)
            assert reply.json()["error"]["param"] == field
    reply = await post(scripted, RUN, use_beam_search=True)
    assert (reply.status_code, "`use_beam_search`" in reply.text) == (400, True)
    assert not scripted.submits


async def test_neutral_values_and_fields_without_effect_change_nothing(scripted):
    scripted.say(kimi_says("Hello.", reasoning="Hm."))
    assert await choice(scripted, seed=1) == await choice(
        scripted, seed=1, **NEUTRAL, **WITHOUT_EFFECT
    )
    first, second = (replace(each, request="") for each in scripted.submits)
    assert first.tokens == second.tokens
    assert (second.sampling, second.grammar, second.restrictions) == (first.sampling, None, None)


@pytest.mark.parametrize(
    ("body", "params"), [(ChatBody, chat_params), (CompletionBody, text_params)]
)
def test_no_field_of_openais_sdk_is_overlooked(body, params):
    known = {*body.__struct_fields__, *body.unsupported.fields, *WITHOUT_EFFECT}
    assert params.CompletionCreateParamsBase.__annotations__.keys() - known == set()


@pytest.mark.parametrize("body", [ChatBody, CompletionBody])
def test_the_manual_lists_every_refused_and_ignored_field(body):
    manual = (ROOT / "docs/api.md").read_text()
    for fate, fields in (("Refused", body.unsupported.fields), ("Ignored", WITHOUT_EFFECT)):
        listed = re.findall(r"`([\w.*]+)", re.search(rf"\| \| {fate} \|.*", manual)[0])
        missing = {
            field
            for field in fields
            if not any(fnmatch(key, name) for key in (field, *field.split(".")) for name in listed)
        }
        assert missing <= {"thinking_token_budget"}  # which a chat honours


async def test_32_stop_strings_work_and_the_one_found_may_be_kept(scripted):
    scripted.say("one two three")
    stops = [f"never {number}" for number in range(31)] + ["two"]
    assert await text(scripted, TEXT, stop=stops) == "one "
    for keep in ("include_stop_str_in_output", "no_stop_trim"):
        assert await text(scripted, TEXT, stop=stops, **{keep: True}) == "one two"


async def test_a_last_assistant_message_is_continued(scripted):
    scripted.say(" four")
    begun = {"role": "assistant", "content": "One, two, three,"}
    for fields in (
        {"messages": [HI, begun | {"partial": True}]},
        {"messages": [HI, begun | {"prefix": True}]},
        {"messages": [HI, begun], "continue_final_message": True, "add_generation_prompt": False},
    ):
        message = (await choice(scripted, **fields))["message"]
        assert (message["content"], "reasoning" in message) == (" four", False)
        assert scripted.prompts[-1].endswith("</think>One, two, three,")
    await choice(scripted, messages=[HI, begun])
    assert scripted.prompts[-1].endswith("assistant<|im_middle|><think>")


async def test_past_reasoning_is_kept_on_request_however_it_is_spelled(scripted):
    scripted.say(kimi_says("Yes.", reasoning="Hm."))
    parts = [{"type": "thinking", "thinking": "Secret."}, {"type": "text", "text": "Hello."}]
    for past in ({"content": "Hello.", "reasoning_content": "Secret."}, {"content": parts}):
        messages = [HI, {"role": "assistant"} | past, HI]
        await choice(scripted, messages=messages)
        assert "<think></think>Hello." in scripted.prompts[-1]
        await choice(scripted, messages=messages, thinking={"type": "enabled", "keep": "all"})
        assert "<think>Secret.</think>Hello." in scripted.prompts[-1]


async def test_a_pdf_is_a_400_in_the_newest_message_and_a_note_before_it(scripted):
    scripted.say(kimi_says("Fine.", reasoning=""))
    refused = await post(scripted, messages=[{"role": "user", "content": [PDF]}])
    assert (refused.status_code, refused.json()["error"]["param"]) == (
        400,
        "messages[0].content[0]",
    )
    result = {"role": "tool", "tool_call_id": "a", "content": [PDF]}
    for history in (
        [HI, {"role": "assistant", "tool_calls": [CALL]}, result],
        [{"role": "user", "content": [PDF]}, {"role": "assistant", "content": "No."}, HI],
    ):
        assert await text(scripted, messages=history) == "Fine."
        assert "cannot read" in scripted.prompts[-1]
        assert "JVBER" not in scripted.prompts[-1]


async def test_tools_and_functions_in_one_request_are_all_declared(scripted):
    tools = [{"type": "function", "function": {"name": "first"}}]
    await choice(scripted, tools=tools, functions=[{"name": "first"}, {"name": "second"}])
    assert [scripted.prompts[-1].count(name) for name in ("first", "second")] == [1, 1]


@pytest.mark.parametrize("path", [CHAT, TEXT, RUN])
async def test_usage_can_come_in_every_chunk(scripted, path):
    scripted.say("Hello there.")
    options = {"include_usage": True, "continuous_usage_stats": True}
    reply = await post(scripted, path, stream=True, stream_options=options, **INSTANT)
    *frames, done = events(reply.text)
    counts = [frame["usage"]["completion_tokens"] for frame in frames]
    assert (streamed_text(frames), done) == ("Hello there.", "[DONE]")
    assert (counts, counts[-1]) == (sorted(counts), len("Hello there.") + 1)
    assert {frame["usage"]["prompt_tokens"] for frame in frames} == {
        len(scripted.submits[0].tokens)
    }


async def test_a_whole_number_with_a_point_is_an_integer_and_schemas_keep_theirs(scripted):
    scripted.say("x" * 30)
    schema = {"type": "object", "properties": {"scale": {"type": "number", "default": 1.0}}}
    tools = [{"type": "function", "function": {"name": "zoom", "parameters": schema}}]
    for path in (CHAT, RUN):
        assert await text(scripted, path, max_tokens=16.0, tools=tools, **INSTANT) == "x" * 16
        assert "1.0" in scripted.prompts[-1]
    assert (await post(scripted, max_tokens=16.5)).json()["error"]["param"] == "max_tokens"


async def test_token_ids_special_tokens_and_reasoning_are_shown_as_asked(scripted):
    scripted.say("x<|im_user|>y")
    assert await text(scripted, TEXT) == "xy"
    found = await choice(scripted, TEXT, skip_special_tokens=False, return_token_ids=True)
    assert (found["text"], found["prompt_token_ids"]) == ("x<|im_user|>y", [*b"Hi"])
    assert found["token_ids"] == [ord("x"), IDS["<|im_user|>"], ord("y"), IDS["<|im_end|>"]]
    scripted.say(kimi_says("Yes.", reasoning="Hm."))
    message = (await choice(scripted, include_reasoning=False))["message"]
    assert (message["content"], "reasoning" in message) == ("Yes.", False)


async def test_overflow_has_openais_words(scripted):
    error = (await post(scripted, TEXT, prompt=[7] * 9000)).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "maximum context length is 8192 tokens" in error["message"]
    error = (await post(scripted, messages=[HI | {"content": "x" * 9000}])).json()["error"]
    assert re.search(r"However, your messages resulted in 90\d\d tokens\.", error["message"])


async def test_an_alias_pattern_names_the_model_on_every_route(agent_kimi):
    name = "claude-opus-9[1m]"
    chat = {"model": name, "messages": [HI], "max_tokens": 1}
    async with ScriptedRig(replace(agent_kimi, aliases=["claude-*"])) as rig:
        me = Account(rig.http, name)
        replies = [
            *[await rig.http.post(path, json=chat) for path in (CHAT, "/v1/messages", "/tokenize")],
            await rig.http.post("/v1/messages/count_tokens", json=chat),
            await rig.http.post(TEXT, json=chat | {"prompt": "Hi"}),
            await rig.http.post(
                "/v1/responses", json={"model": name, "input": "Hi", "max_output_tokens": 16}
            ),
            await rig.http.get(f"/v1/models/{name}"),
            await me.get("/models/schema", model=name),
            await me.run(chat),
        ]
        assert [reply.status_code for reply in replies] == [200] * len(replies)
        assert (await me.responses([item("Hi")]))[0]["result"]["model"] == NAME
        async with connected(rig) as channel:
            messages = [{"role": "ROLE_USER", "content": [{"text": "Hi"}]}]
            request = pb.ChatRequest(model=name, messages=messages, max_tokens=1)
            assert (await InferenceStub(channel).Chat(request)).model == NAME
        other = await rig.http.post(CHAT, json=chat | {"model": "my-claude-1"})
        assert other.json()["error"]["code"] == "model_not_found"


async def test_a_template_gets_documents_and_may_leave_out_the_generation_prompt(tiny):
    template = (
        "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}"
        "{% for m in messages %}{{ m.content }}{% endfor %}{{ '>' * add_generation_prompt }}"
    )
    async with Rig(group(replace(tiny, chat_template=template), "decode")) as rig:
        for fields, expected in (
            ({"documents": [{"text": "Fact"}]}, b"[Fact]Hi>"),
            ({"add_generation_prompt": False}, b"Hi"),
        ):
            assert bytes((await post(rig, "/tokenize", **fields)).json()["tokens"]) == expected


async def test_a_json_format_never_holds_only_the_end_of_a_message(scripted):
    scripted.say(kimi_says('{"n": "7"}', reasoning=""))
    begun = {"role": "assistant", "content": '{"n":'}
    reply = await post(scripted, messages=[HI, begun | {"partial": True}], guided_json=SEVEN)
    assert (reply.status_code, "already begun" in reply.text) == (400, True)
    body = {"input": [HI, begun | {"status": "incomplete"}], "guided_json": SEVEN}
    assert (await scripted.http.post("/v1/responses", json=body)).status_code == 200
    assert scripted.prompts[-1].endswith("<think>")


async def test_a_part_of_an_unknown_type_in_a_result_becomes_a_note(scripted):
    result = {"role": "tool", "tool_call_id": "a", "content": [{"type": "resource"}]}
    await choice(scripted, messages=[HI, result], max_tokens=1)
    assert "('resource' parts are not supported) was left out here" in scripted.prompts[-1]
