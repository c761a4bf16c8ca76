"""Each current family's reasoning and tool loop through every API, with scripted output."""

import json
import shutil

import anthropic
import openai
import pytest
from msgspec.structs import replace

from cluster.config import Model
from cluster.planning.models import resolve_model
from tests.support.families import FAMILIES, write_deepseek_v32, write_smollm3_chat
from tests.support.harmony import NEXT, harmony_says, write_harmony, write_harmony_tokenizer
from tests.support.http import cached, events
from tests.support.scripted import ScriptedRig
from tests.support.windows import write_gpt_oss

ASK = {"role": "user", "content": "Check a.py"}
ARGUMENTS = {"path": "é.py"}
SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}},
    "required": ["path"],
    "additionalProperties": False,
}
FUNCTION = {"name": "read", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
EXPECTED = "Hm.", "Reading.", [("read", ARGUMENTS)]

# For each family: how its folder is written, and what it generates before and after its reasoning.
CASES = {
    "qwen3.5": (FAMILIES["qwen3.5"].write, "", "\n</think>\n\nReading.\n\n"),
    "glm": (FAMILIES["glm-4.7"].write, "", "</think>Reading."),
    "deepseek": (write_deepseek_v32, "", "</think>Reading.\n\n"),
    "smollm3": (write_smollm3_chat, "<think>\n", "\n</think>\nReading.\n"),
    "harmony": (
        lambda base, folder: write_harmony(folder),
        "<|channel|>analysis<|message|>",
        f"{NEXT}<|channel|>commentary<|message|>Reading.{NEXT}",
    ),
}


async def by_chat(rig, stream):
    """Each function like this returns the first turn's reply, and then sends the call's result."""
    ask = {"model": "m", "tools": TOOLS, "reasoning_effort": "high"}
    ask["extra_body"] = {"thinking": {"keep": "all"}}
    async with openai.AsyncOpenAI(base_url=f"{rig.http.base_url}/v1", api_key="any") as client:
        if stream:
            async with client.chat.completions.stream(messages=[ASK], **ask) as chunks:
                first = await chunks.get_final_completion()
        else:
            first = await client.chat.completions.create(messages=[ASK], **ask)
        message = first.choices[0].message.model_dump(exclude_none=True)
        assert first.choices[0].finish_reason == "tool_calls"
        assert first.usage is None or first.usage.completion_tokens_details.reasoning_tokens >= 3
        await client.chat.completions.create(messages=with_result(message), max_tokens=1, **ask)
    return reply_of(message)


def with_result(message):
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "FOUND"}
    return [ASK, message, result]


def reply_of(message):
    calls = [each["function"] for each in message["tool_calls"]]
    parsed = [(call["name"], json.loads(call["arguments"])) for call in calls]
    return message["reasoning_content"], message["content"], parsed


async def by_workers_ai(rig, stream):
    path = "/client/v4/accounts/me/ai/run/m"
    ask = {"tools": TOOLS, "thinking": {"type": "enabled", "keep": "all"}}
    reply = await rig.http.post(path, json=ask | {"messages": [ASK], "stream": stream})
    if stream:
        frames = [frame for frame in events(reply.text) if isinstance(frame, dict)]
        deltas = [choice["delta"] for frame in frames for choice in frame.get("choices", ())]
        texts = ("content", "reasoning_content")
        message = {key: "".join(delta.get(key) or "" for delta in deltas) for key in texts}
        calls = [call for delta in deltas for call in delta.get("tool_calls") or ()]
        calls[0]["function"]["arguments"] = "".join(c["function"]["arguments"] for c in calls)
        message |= {"role": "assistant", "tool_calls": calls[:1]}
    else:
        message = reply.json()["result"]["choices"][0]["message"]
    await rig.http.post(path, json=ask | {"messages": with_result(message), "max_tokens": 1})
    return reply_of(message)


async def by_responses(rig, stream):
    ask = {"model": "m", "tools": [{"type": "function"} | FUNCTION]}
    ask["reasoning"] = {"effort": "high", "context": "all_turns"}
    async with openai.AsyncOpenAI(base_url=f"{rig.http.base_url}/v1", api_key="any") as client:
        first = await client.responses.create(input=[ASK], stream=stream, **ask)
        if stream:
            first = [event async for event in first][-1].response
        thought, _, call = first.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "FOUND"}
        items = [ASK, *(item.model_dump(exclude_none=True) for item in first.output), result]
        await client.responses.create(input=items, max_output_tokens=16, **ask)
    reasoning = "".join(part.text for part in thought.content or thought.summary)
    return reasoning, first.output_text, [(call.name, json.loads(call.arguments))]


async def by_anthropic(rig, stream):
    ask = {"model": "m", "tools": [{"name": "read", "input_schema": SCHEMA}]}
    ask["thinking"] = {"type": "adaptive", "keep": "all"}
    async with anthropic.AsyncAnthropic(base_url=str(rig.http.base_url), api_key="any") as client:
        if stream:
            async with client.messages.stream(messages=[ASK], max_tokens=400, **ask) as chunks:
                first = await chunks.get_final_message()
        else:
            first = await client.messages.create(messages=[ASK], max_tokens=400, **ask)
        thought, text, call = first.content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "FOUND"}
        turns = [{"role": "assistant", "content": first.content}, ASK | {"content": [result]}]
        await client.messages.create(messages=[ASK, *turns], max_tokens=1, **ask)
    return thought.thinking, text.text, [(call.name, call.input)]


def serve(name, tiny, folder):
    shutil.copy(f"{tiny.folder}/config.json", folder)
    return ScriptedRig(replace(CASES[name][0](tiny, folder), name="m"))


def output_of(rig, name, reasoning):
    _, before, after = CASES[name]
    call = rig.service.models[0].encoder.tool_format.render([("read", ARGUMENTS)])
    return before + reasoning + after + call.removesuffix("<|call|>")


@pytest.mark.parametrize(
    "name", [n if n == "harmony" else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
async def test_a_tool_loop_runs_through_every_api_and_extends_its_prompt(name, tiny, tmp_path):
    async with serve(name, tiny, tmp_path) as rig:
        rig.say(output := output_of(rig, name, "Hm."))
        for api in (by_chat, by_workers_ai, by_responses, by_anthropic):
            for stream in (False, True):
                assert await api(rig, stream) == EXPECTED
                first, second = rig.prompts[-2:]
                assert (second.startswith(first + output), "FOUND" in second) == (True, True), api


@pytest.mark.parametrize("tools", [None, TOOLS])
async def test_a_budget_ends_harmonys_analysis_for_good(tiny, tmp_path, tools):
    async def reply(budget):
        body = {"messages": [ASK], "tools": tools, "thinking_budget": budget, "max_tokens": 60}
        answer = await rig.http.post("/v1/chat/completions", json=body | {"temperature": 0})
        message = answer.json()["choices"][0]["message"]
        return message.get("reasoning_content"), message["content"]

    async with serve("harmony", tiny, tmp_path) as rig:
        # Each script has the budget's tokens, one that `<|end|>` replaces, and then a header.
        for budget in (0, 4):
            rig.say(harmony_says("Yo", None, "abcd"[:budget]).replace("<|end|>", "e"))
            assert await reply(budget) == ("abcd"[:budget] or None, "Yo")
        rig.say(harmony_says("Longer than four", None, "ab"))
        assert await reply(4) == ("ab", "Longer than four")
        rig.say(
            f"<|channel|>analysis<|message|>abcde<|start|>assistant{harmony_says('', None, 'z')}"
        )
        assert (await reply(4))[0] == "abcd"


async def test_a_response_has_the_logprobs_of_harmonys_answer_only(tiny, tmp_path):
    async with serve("harmony", tiny, tmp_path) as rig:
        rig.say(harmony_says("Yes", None, "Hm."))
        body = {"input": "Hi", "include": ["message.output_text.logprobs"]}
        (part,) = (await rig.http.post("/v1/responses", json=body)).json()["output"][-1]["content"]
        assert [each["token"] for each in part["logprobs"]] == list("Yes")


async def test_gpt_oss_resumes_a_tool_loop_and_shares_its_system_prompt(tmp_path):
    write_gpt_oss(tmp_path, vocab_size=288)
    write_harmony_tokenizer(tmp_path)
    system = {"role": "system", "content": "Be brief. " * 30}
    async with ScriptedRig(resolve_model(Model(source=str(tmp_path)))) as rig:

        async def turn(*messages, **fields):
            body = {"messages": [system, *messages], "tools": TOOLS} | fields
            return (await rig.http.post("/v1/chat/completions", json=body)).json()

        rig.say(harmony_says("", ("read", '{"path":"a.py"}'), "Hm. " * 40))
        first = await turn(ASK | {"content": "Check a.py. " * 12})
        _, call, result = with_result(first["choices"][0]["message"])
        second = await turn(ASK | {"content": "Check a.py. " * 12}, call, result, max_tokens=1)
        assert cached(second) >= first["usage"]["total_tokens"] - 65
        other = await turn(ASK | {"content": "Why?"}, max_tokens=1)
        assert cached(other) == rig.submits[-1].shared_tokens // 64 * 64 > 300
