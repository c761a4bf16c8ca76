"""When a template drops past reasoning, the start of the next turn is computed before it comes."""

import asyncio
import json
import shutil

import pytest
from msgspec.structs import replace

from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from cluster.config import Model
from cluster.config.draft import Draft
from cluster.planning.models import resolve_model
from router.dispatch.counters import WARM_UP_OUTCOMES
from tests.support.drafts import write_mla_eagle
from tests.support.grpc import connected
from tests.support.harmony import harmony_says, write_harmony_tokenizer
from tests.support.http import cached, eventually
from tests.support.images import image_part, noise, user
from tests.support.scripted import NAME, ScriptedRig, kimi_says
from tests.support.windows import write_gpt_oss

ANSWER = "The file is fine. " * 5
ASK, MORE = ({"role": "user", "content": text} for text in ("Check a.py", "Why?"))
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
LOOP = [
    {"role": "assistant", "content": "", "reasoning_content": "Let me see.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "x = 1\n" * 25},
]
RESULT = LOOP[1]["content"]


def counts(rig):
    found = rig.service.models[0].routing.counters.counts
    return {key: found["warm_ups", key] for key in WARM_UP_OUTCOMES if found["warm_ups", key]}


async def warmed(rig, count=1):
    await eventually(lambda: sum(counts(rig).values()) >= count)
    assert counts(rig) == {"completed": count}


async def chat(rig, *messages, **fields):
    body = {"messages": messages, "temperature": 0} | fields
    reply = await rig.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def said(reply):
    return reply["choices"][0]["message"]


async def check_next_turn(rig, history, slack, **fields):
    """The turn after a warm-up is cached, and has the logprobs that it has with no cache."""
    first = await chat(rig, *history, **fields)
    await warmed(rig)
    rig.say_nothing()
    turn = *history, said(first), MORE
    fields |= {"max_tokens": 3, "logprobs": True, "top_logprobs": 3}
    warm = await chat(rig, *turn, **fields)
    cold = await chat(rig, *turn, **fields | {"cache_salt": "another"})
    length = len(rig.warm_ups[0].tokens)
    assert cached(warm) >= length - bool(rig.groups[0].model.draft)
    assert length > warm["usage"]["prompt_tokens"] - slack
    assert (cached(cold), cold["choices"]) == (0, warm["choices"])
    assert warm["choices"][0]["logprobs"]


async def test_the_turn_after_a_tool_loop_is_cached_with_its_images_and_salt(scripted):
    scripted.say(kimi_says("Fine.", reasoning="Hm."))
    result = LOOP[1] | {"content": user(RESULT, image_part(noise(56, 56, 1)))["content"]}
    history = [user("Check", image_part(noise(56, 28))), LOOP[0], result]
    await check_next_turn(scripted, history, 40, cache_salt="mine")
    counters = scripted.service.models[0].routing.counters
    await eventually(lambda: counters.counts["requests", "completed"] == 3)
    assert counters.counts["tokens", "input"] == sum(len(s.tokens) for s in scripted.submits)


@pytest.mark.slow
async def test_a_model_with_a_state_gets_a_checkpoint(tmp_path):
    write_gpt_oss(tmp_path, vocab_size=288)
    write_harmony_tokenizer(tmp_path)
    async with ScriptedRig(resolve_model(Model(source=str(tmp_path)))) as rig:
        rig.say(harmony_says("Fine.", None, "Hm."))
        await check_next_turn(rig, [ASK, *LOOP], 64 + 24)


@pytest.mark.slow
async def test_a_draft_models_kv_is_computed_too(agent_kimi, tmp_path):
    source = str(write_mla_eagle(tmp_path, agent_kimi.folder))
    draft = Draft(source=source, fixed_tokens=3, quantize="none")
    async with ScriptedRig(resolve_model(Model(source=agent_kimi.folder, draft=draft))) as rig:
        rig.say(kimi_says(ANSWER, reasoning="Hm."))
        await check_next_turn(rig, [ASK], 40)


@pytest.mark.slow
async def test_moonshots_own_tokenizer(shared_kimi, tmp_path):
    shutil.copytree(shared_kimi / "tiny", tmp_path, dirs_exist_ok=True)
    async with ScriptedRig(resolve_model(Model(source=str(tmp_path), random_weights=True))) as rig:
        rig.say(kimi_says(ANSWER, reasoning="Hm."))
        await check_next_turn(rig, [ASK, *LOOP], 24)


@pytest.mark.slow
async def test_every_api_gets_its_next_turn_cached(scripted):
    async def post(path, **body):
        reply = await scripted.http.post(path, json={"model": NAME} | body)
        assert reply.status_code == 200, reply.text
        return reply

    async def by_streamed_chat(ask):
        await post("/v1/chat/completions", messages=[ask], stream=True)
        yield
        yield cached(await chat(scripted, ask, {"role": "assistant", "content": ANSWER}, MORE))

    async def by_workers_ai(ask):
        path = f"/client/v4/accounts/me/ai/run/{NAME}"
        first = (await post(path, messages=[ask])).json()["result"]
        yield
        yield cached((await post(path, messages=[ask, said(first), MORE])).json()["result"])

    async def by_responses(ask):
        first = (await post("/v1/responses", input=[ask])).json()
        yield
        second = (await post("/v1/responses", input=[ask, *first["output"], MORE])).json()
        yield second["usage"]["input_tokens_details"]["cached_tokens"]

    async def by_anthropic(ask):
        fields = {"max_tokens": 400, "thinking": {"type": "adaptive"}}
        first = (await post("/v1/messages", messages=[ask], **fields)).json()
        yield
        turn = [ask, {"role": "assistant", "content": first["content"]}, MORE]
        second = (await post("/v1/messages", messages=turn, **fields)).json()
        yield second["usage"]["cache_read_input_tokens"]

    async def by_grpc(ask):
        asked, more = (
            {"role": "ROLE_USER", "content": [{"text": m["content"]}]} for m in (ask, MORE)
        )
        async with connected(scripted) as channel:
            call = InferenceStub(channel).Chat
            first = await call(pb.ChatRequest(messages=[asked]))
            yield
            second = await call(pb.ChatRequest(messages=[asked, first.choices[0].message, more]))
        yield second.usage.cached_tokens

    scripted.say(kimi_says(ANSWER, reasoning="Hm."))
    apis = by_streamed_chat, by_workers_ai, by_responses, by_anthropic, by_grpc
    for index, api in enumerate(apis):
        turns = api(ASK | {"content": api.__name__})
        await anext(turns)
        await warmed(scripted, 2 * index + 1)
        length = len(scripted.warm_ups[-1].tokens)
        assert await anext(turns) == length > len(ANSWER), api
        await warmed(scripted, 2 * index + 2)


@pytest.mark.slow
async def test_only_a_finished_chat_with_one_choice_is_warmed_up(scripted):
    scripted.say(kimi_says("Fine.", reasoning="Hm."))
    await chat(scripted, ASK, *LOOP, n=2)
    await chat(scripted, ASK, *LOOP, max_tokens=2)
    await chat(scripted, ASK, *LOOP, thinking={"keep": "all"})
    await chat(scripted, ASK, *LOOP, {"role": "assistant", "content": "It", "partial": True})
    await chat(scripted, MORE)  # too short to matter
    await scripted.post(json.dumps(LOOP))
    await chat(scripted, MORE, *LOOP)
    await warmed(scripted)  # they are rendered in order
    assert [each.request for each in scripted.warm_ups] == [
        f"{scripted.submits[-1].request}/warm-up"
    ]


@pytest.mark.slow
async def test_without_warm_ups_the_next_turn_computes_the_loop_again(agent_kimi):
    async with ScriptedRig(replace(agent_kimi, warm_up=False)) as rig:
        rig.say(kimi_says("Fine.", reasoning="Hm."))
        first = await chat(rig, ASK, *LOOP)
        await asyncio.sleep(0.3)
        assert cached(await chat(rig, ASK, *LOOP, said(first), MORE)) < 48
        assert not rig.warm_ups


@pytest.mark.slow
async def test_a_router_that_is_short_of_memory_drops_them_and_serves_on(agent_kimi):
    async with ScriptedRig(agent_kimi, {"memory": 2 << 20}) as rig:
        rig.say(kimi_says("Fine.", reasoning="Hm."))
        await chat(rig, ASK, *LOOP)
        assert await eventually(lambda: counts(rig)) == {"dropped": 1}
