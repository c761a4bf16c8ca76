"""`min_tokens`, stop tokens, bad words and thinking budgets, however a request is served."""

import asyncio

import pytest

from baton.specs import GroupSpec
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from cluster.config import Model
from cluster.planning.models import resolve_model
from tests.integration.test_failover import counts, forgiving, lost_after_each_token
from tests.integration.test_fields import HI, INSTANT, SEVEN, TEXT, choice, post, text
from tests.router.fixtures import IDS
from tests.support.batches import Account
from tests.support.grpc import connected
from tests.support.hermes import TEMPLATE, write_hermes
from tests.support.http import eventually
from tests.support.models import write_tiny_model
from tests.support.rig import Rig, group, paused
from tests.support.scripted import NAME, ScriptedRig, kimi_says
from tests.support.submits import prompt

END, AB = IDS["<|im_end|>"], 256
PING = [{"type": "function", "function": {"name": "ping", "parameters": SEVEN}}]


def biased(biases):
    """Makes the model generate whichever allowed letter or token has the highest bias."""
    return {"logit_bias": {ord(k) if isinstance(k, str) else k: v for k, v in biases.items()}}


async def test_min_tokens_puts_off_every_kind_of_stop(scripted):
    for ending, fields in (
        (END, {}),
        ("!", {"stop_token_ids": [ord("!")]}),
    ):
        fields |= biased({ending: 100, "x": 50})
        assert await text(scripted, TEXT, **fields) == ""
        found = await choice(scripted, TEXT, min_tokens=5, **fields)
        assert (found["text"], found["finish_reason"]) == ("xxxxx", "stop")
    scripted.say("x.y.z.w.")
    assert await text(scripted, TEXT, min_tokens=4, stop=".") == "x.y.z"
    assert await text(scripted, TEXT, min_tokens=9, guided_choice=["no"]) == "no"


async def test_a_stop_token_ends_the_reply_and_is_left_out(scripted):
    scripted.say("one; two")
    stop = {"stop_token_ids": [ord(";")], **INSTANT}
    for fields in ({}, {"ignore_eos": True}, {"tools": PING}, {"guided_regex": "[a-z]+"}):
        found = await choice(scripted, **stop | fields)
        assert (found["message"]["content"], found["finish_reason"]) == ("one", "stop"), fields
    assert await text(scripted, **stop, include_stop_str_in_output=True) == "one;"


async def test_a_bad_word_cannot_be_spelled_in_any_tokens(scripted):
    fields = biased({AB: 100, "a": 70, "b": 40}) | {"max_tokens": 3}
    assert await text(scripted, TEXT, **fields) == "ababab"
    assert await text(scripted, TEXT, bad_words=["ab"], **fields) == "aaa"
    assert await text(scripted, TEXT, bad_words=["abab", "aba"], **fields) == "abbab"
    scripted.say("a cat")
    fallback = biased({"r": 50}) | {"max_tokens": 5}
    assert await text(scripted, TEXT, bad_words=["cat", "dog"], **fallback) == "a car"
    scripted._script = [*b"ab"]  # the tokenizer itself would make this one token
    assert await text(scripted, TEXT, bad_words=["ab"], **fallback) == "arrrr"


async def test_restrictions_that_leave_no_token_are_an_error(scripted):
    reply = await post(scripted, TEXT, guided_choice=["no"], bad_words=["no"])
    assert (reply.status_code, "`bad_words`" in reply.text) == (400, True)


async def test_only_allowed_tokens_come(scripted):
    said = await text(scripted, TEXT, allowed_token_ids=[*b"xy"], temperature=2, seed=1)
    assert (set(said), len(said)) == ({"x", "y"}, 200)


async def test_an_answer_follows_reasoning_that_its_budget_has_cut(scripted):
    scripted.say("Let me think:Yes.")
    for fields in (
        {"thinking": {"type": "enabled", "budget_tokens": 12}},
        {"thinking_token_budget": 12},
        {"reasoning": {"max_tokens": 12}},
        {"chat_template_kwargs": {"thinking_budget": 12}},
        {"custom_params": {"thinking_budget": 12}},
        {"thinking_token_budget": 12, "tools": PING},
        {"thinking_token_budget": 12, "guided_choice": ["Yes.", "No."]},
    ):
        found = await choice(scripted, **fields)
        message = found["message"]
        assert (message["reasoning"], message["content"]) == ("Let me think", "Yes."), fields
        assert found["finish_reason"] == "stop"
    scripted.say(kimi_says("A long answer.", reasoning="Hm."))
    assert await text(scripted, thinking_token_budget=5) == "A long answer."
    scripted.say("x€:Yes.")  # the budget runs out within the euro sign
    assert (await choice(scripted, thinking_token_budget=2))["message"]["reasoning"] == "x€"


@pytest.mark.parametrize("tags", ["tokens", "text"])
async def test_a_budget_counts_from_where_the_model_opens_its_reasoning(tmp_path, tags):
    if tags == "tokens":
        spec = write_hermes(tmp_path)
    else:
        (write_tiny_model(tmp_path) / "chat_template.jinja").write_text(TEMPLATE)
        spec = resolve_model(Model(source=str(tmp_path), name="plain"))
    replaced = "-" * (1 if tags == "tokens" else len("</think>"))
    async with ScriptedRig(spec) as rig:
        for lead, fields in (("", {}), ("\n", {}), ("", {"tools": PING})):
            rig.say(f"{lead}<think>Well{replaced}Yes.")
            message = (await choice(rig, thinking_token_budget=4, **fields))["message"]
            assert (message["reasoning"], message["content"]) == ("Well", "Yes.")
        for said in ("No reasoning at all.", "<think>Hm</think>A long enough answer."):
            rig.say(said)
            assert await text(rig, thinking_token_budget=12) == said.rpartition(">")[2]


# Unrestricted, the model would stop at once or repeat "x". The prompt supplies n-gram drafts.
RESTRICTED = {
    "messages": [HI | {"content": "xxyxxyxxz" * 30}],
    "thinking_token_budget": 20,
    "min_tokens": 60,
    "bad_words": ["xxx", "yy"],
    "stop_token_ids": [ord("!")],
    "temperature": 1,
    "seed": 3,
    "n": 2,
    "logprobs": True,
    "return_token_ids": True,
} | biased({"!": 100, "x": 60, "y": 40, "z": 39})


async def restricted(rig):
    reply = await post(rig, **RESTRICTED)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


@pytest.fixture
async def expected(agent_kimi):
    async with Rig(group(agent_kimi, "decode")) as rig:
        choices = await restricted(rig)
    for each in choices:
        reasoning, content = each["message"]["reasoning"], each["message"]["content"]
        assert (len(reasoning), len(content), each["finish_reason"]) == (20, 39, "stop")
        assert (reasoning[:2], "xxx" in reasoning, "xxx" in content) == ("xx", False, False)
    assert choices[0]["message"] != choices[1]["message"]
    return choices


@pytest.mark.parametrize("overlaps", [False, True])
async def test_restrictions_survive_remote_prefill_speculation_and_failover(
    agent_kimi, expected, overlaps, monkeypatch
):
    monkeypatch.setattr(GroupSpec, "overlaps", overlaps)
    model = forgiving(agent_kimi)
    async with Rig(group(model, "prefill"), group(model, "decode", draft_tokens=8)) as rig:
        assert await restricted(rig) == expected
        load = rig.decode.load()
        assert load.kv_bytes_received > 0
        assert load.accepted_drafts > 0
        with lost_after_each_token(rig):
            assert await restricted(rig) == expected
        assert counts(rig)["failovers"] > 10


async def test_restrictions_survive_preemption(agent_kimi, expected):
    async with Rig(group(agent_kimi, "decode", kv_blocks=28)) as rig:
        with paused(rig.decode):  # so that all are batched, and ours is the one preempted
            others = [rig.post(prompt(20, seed), max_tokens=100) for seed in (1, 2, 3)]
            await eventually(lambda: len(rig.decode.scheduler._requests) == 3)
            ours = asyncio.create_task(restricted(rig))
            await eventually(lambda: len(rig.decode.scheduler._requests) == 4)
        assert await ours == expected
        assert rig.decode.load().preemptions > 0
        await asyncio.gather(*others)


async def test_restrictions_hold_in_a_batch_and_over_grpc(agent_kimi, expected):
    async with Rig(group(agent_kimi, "decode")) as rig, connected(rig) as channel:
        (response,) = await Account(rig.http, NAME).responses([RESTRICTED])
        assert response["result"]["choices"] == expected
        content = [{"text": RESTRICTED["messages"][0]["content"]}]
        fields = RESTRICTED | {"messages": [{"role": "ROLE_USER", "content": content}]}
        request, stub = (
            pb.ChatRequest(**fields, continuous_usage_stats=True),
            InferenceStub(channel),
        )
        whole = await stub.Chat(request)
        assert [[*c.token_ids] for c in whole.choices] == [c["token_ids"] for c in expected]
        totals = [chunk.usage.completion_tokens async for chunk in stub.StreamChat(request)]
        assert (totals[0] > 0, totals[-1]) == (True, 2 * 61)


async def test_a_stop_token_that_is_sent_is_no_part_of_the_format(scripted):
    scripted.say("one; two")
    fields = {"stop_token_ids": [ord(";")], "include_stop_str_in_output": True, **INSTANT}
    assert await text(scripted, guided_regex="[a-z]+", **fields) == "one;"


async def test_a_stop_token_within_a_call_is_an_error(scripted):
    tools = [{"name": "run", "parameters": {"properties": {"line": {"type": "string"}}}}]
    scripted.say(kimi_says("", ("run", {"line": "a; b"}), reasoning=""))
    reply = await post(scripted, tools=tools, stop_token_ids=[ord(";")])
    assert (reply.status_code, "`stop_token_ids`" in reply.text) == (400, True)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
async def test_a_budget_among_the_templates_variables_holds_in_every_api(scripted, path):
    scripted.say(kimi_says("Yes.", reasoning="Hmmmmmm."))
    body = {"input" if "responses" in path else "messages": [HI], "max_tokens": 9}
    body["chat_template_kwargs"] = {"thinking_budget": 2.0}
    said = (await scripted.http.post(path, json=body)).text
    assert '"Hm"' in said
