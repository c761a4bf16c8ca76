"""Stored responses, through OpenAI's own package and its Agents SDK."""

import sqlite3
from contextlib import closing
from functools import partial

import openai
import pytest
from msgspec.structs import replace
from openai.types.responses import Response, ResponseItemList

from router.api.responses import storing
from router.responses import space
from router.settings import ResponseSettings
from router.store.database import Unavailable
from tests.integration.test_quotas import company, daily
from tests.support.databases import make_key, query
from tests.support.http import eventually
from tests.support.images import data_url, noise
from tests.support.responses import HELLO, READ, client_of, events_of, rig_on
from tests.support.scripted import kimi_says

INSTANT = HELLO | {"reasoning": {"effort": "none"}}


async def check_a_chain_is_the_whole_history(rig, here, there):
    image = {"type": "input_image", "image_url": data_url(noise(56, 56))}
    question = {"role": "user", "content": [{"type": "input_text", "text": "See\0"}, image]}
    rig.say(kimi_says("Looking.", ("read", '{"path":"é"}'), reasoning="Hm."))
    ask = HELLO | {"tools": [READ], "instructions": "Be brief.", "top_logprobs": 2}
    first = await here.responses.create(**ask | {"input": [question]})
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "42"}
    rig.say(kimi_says("Done.", reasoning="So."))
    chained = ask | {"input": [result], "previous_response_id": first.id}
    async with there.responses.stream(**chained) as stream:
        second = await stream.get_final_response()
    assert (first.store, second.store, second.previous_response_id) == (True, True, first.id)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 16

    last = {"role": "user", "content": "More."}
    outputs = [[item.model_dump(exclude_none=True) for item in r.output] for r in (first, second)]
    references = [[{"type": "item_reference", "id": i["id"]} for i in own] for own in outputs]
    third = await here.responses.create(**HELLO | {"input": [last]}, previous_response_id=second.id)
    for one, two in outputs, references:
        await here.responses.create(**HELLO | {"input": [question, *one, result, *two, last]})
    assert rig.submits[2].tokens == rig.submits[3].tokens == rig.submits[4].tokens
    assert rig.submits[2].images and "Be brief." not in rig.prompts[2]

    raw = await there.responses.with_raw_response.retrieve(first.id)
    assert Response.model_validate(raw.http_response.json()).to_dict() == first.to_dict()
    raw = await there.responses.input_items.with_raw_response.list(third.id, order="asc")
    listed = ResponseItemList.model_validate(raw.http_response.json()).data
    kinds = "message reasoning message function_call function_call_output reasoning message message"
    assert [item.type for item in listed] == kinds.split()
    paged = [item.id async for item in there.responses.input_items.list(third.id, limit=3)]
    assert paged == [item.id for item in reversed(listed)]
    return first, third


async def check_it_is_not_there(client, response):
    own = client.responses
    for call in own.retrieve, own.delete, own.cancel, own.input_items.list:
        with pytest.raises(openai.NotFoundError, match="There is no response"):
            await call(response.id)
    with pytest.raises(openai.BadRequestError) as refusal:
        await own.create(**HELLO, previous_response_id=response.id)
    assert refusal.value.code == "previous_response_not_found"
    with pytest.raises(openai.BadRequestError, match="is no output of a stored response"):
        await own.create(**HELLO | {"input": [{"id": response.output[0].id}]})


async def test_a_conversation_goes_on_at_any_router_for_its_account_alone(agent_kimi, location):
    own, colleague, stranger = (make_key(location, name) for name in ("acme", "acme", "other"))
    admin = make_key(location, "other", is_admin=True)
    async with rig_on(agent_kimi, location) as rig:
        _, http = await rig.start_router()
        here, there = client_of(rig.http, own), client_of(http, colleague)
        first, third = await check_a_chain_is_the_whole_history(rig, here, there)
        for key in stranger, admin:
            await check_it_is_not_there(client_of(http, key), first)
        await here.responses.delete(first.id)
        await check_it_is_not_there(there, first)
        await there.responses.create(**HELLO, previous_response_id=third.id)
        assert "Looking." in rig.prompts[-1]
        await check_it_is_not_there(here, await here.responses.create(**HELLO, store=False))
        with pytest.raises(openai.NotFoundError):
            await here.responses.retrieve("resp_\0é")


@pytest.mark.slow
async def test_the_agents_sdk_chains_its_tool_loop_and_its_runs(agent_kimi, location):
    import agents

    agents.set_tracing_disabled(True)
    async with rig_on(agent_kimi, location) as rig:

        @agents.function_tool
        async def read(path: str) -> str:
            rig.say(kimi_says("It says 42.", reasoning="Found."))
            return f"{path} holds 42"

        model = agents.OpenAIResponsesModel("kimi", client_of(rig.http))
        agent = agents.Agent("reader", instructions="Be brief.", tools=[read], model=model)
        rig.say(kimi_says("", ("read", {"path": "a.txt"}), reasoning="Hm."))
        first = await agents.Runner.run(agent, "Read a.txt.", auto_previous_response_id=True)
        assert first.final_output == "It says 42."
        usages = [each.usage for each in first.raw_responses]
        assert usages[1].input_tokens_details.cached_tokens >= usages[0].total_tokens - 16

        rig.say(kimi_says("Sure.", reasoning=""))
        run = agents.Runner.run_streamed(
            agent, "Sure?", previous_response_id=first.last_response_id
        )
        assert [event async for event in run.stream_events()] and run.final_output == "Sure."
        for text in "Be brief.", "Read a.txt.", "a.txt holds 42", "It says 42.", "Sure?":
            assert rig.prompts[-1].count(text) == 1
    assert query(location, "SELECT count(*), count(previous) FROM responses") == [(3, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("history", ["session", "stored", "background"])
async def test_the_agents_sdk_hands_off_in_a_streamed_run(agent_kimi, history):
    import agents

    agents.set_tracing_disabled(True)
    async with rig_on(agent_kimi) as rig:
        settings = agents.ModelSettings(extra_args={"background": history == "background"})
        model = agents.OpenAIResponsesModel("kimi", client_of(rig.http))
        agent = partial(agents.Agent, model=model, model_settings=settings)
        expert = agent("expert", instructions="Know it all.")
        answer = kimi_says("It is 42.", reasoning="So.")
        handoff = agents.handoff(expert, on_handoff=lambda _: rig.say(answer))
        rig.say(kimi_says("", ("transfer_to_expert", {}), reasoning="Hm."))
        kept = {"session": agents.SQLiteSession("chat")} if history == "session" else {}
        current, chained = agent("triage", handoffs=[handoff]), {"auto_previous_response_id": True}
        for question in "How many?", "Sure?":
            run = agents.Runner.run_streamed(current, question, **kept or chained)
            assert [event async for event in run.stream_events()]
            assert (run.last_agent, run.final_output) == (expert, "It is 42.")
            current, chained = expert, {"previous_response_id": run.last_response_id}
        for text in "Know it all.", "How many?", '{"assistant": "expert"}', "It is 42.", "Sure?":
            assert rig.prompts[-1].count(text) == 1


def full(*_):
    raise Unavailable("its disk is full")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_budget_is_charged_before_the_reply_ends_unless_storing_it_fails(
    tiny, stream, monkeypatch
):
    monkeypatch.setattr("router.accounts.ledger._PAUSE_SECONDS", 60)  # no write happens by chance
    async with company(tiny) as acme:
        headers = (await acme.key(budget=daily(2))).headers
        ask = {"input": "hi", "max_output_tokens": 4, "ignore_eos": True, "stream": stream}

        async def post(http):
            return await http.post("/v1/responses", json=ask | {"store": True}, headers=headers)

        with monkeypatch.context() as patch:
            patch.setattr(space, "save", full)
            assert "full disk" in (await post(acme.clients[0])).text
        replies = [await post(acme.clients[turn % 2]) for turn in range(3)]
        assert [reply.status_code for reply in replies] == [200, 200, 429]


async def test_only_a_request_that_asks_for_storage_fails_with_the_database(
    agent_kimi, monkeypatch
):
    async def ask(**fields):
        return await rig.http.post("/v1/responses", json=INSTANT | fields)

    monkeypatch.setattr(storing, "UNASKED_SECONDS", 0.2)
    async with rig_on(agent_kimi) as rig:
        rig.say("Hi")
        with monkeypatch.context() as patch:
            patch.setattr(space, "save", full)
            assert (await ask()).json()["store"] is False
            assert events_of((await ask(stream=True)).text)[-1]["response"]["store"] is False
            assert "full disk" in (await ask(store=True)).json()["error"]["message"]
            events = events_of((await ask(store=True, stream=True)).text)
            assert [event["sequence_number"] for event in events] == list(range(len(events)))
            assert "full disk" in events[-1]["response"]["error"]["message"]

        with closing(sqlite3.connect(rig.settings.database)) as other:
            other.execute("BEGIN IMMEDIATE")  # so every write hangs
            assert (await ask()).json()["store"] is False
            await eventually(lambda: rig.service.responses.is_down)
            monkeypatch.setattr(storing, "UNASKED_SECONDS", 3600)  # it is no longer waited for
            assert (await ask()).json()["store"] is False
            started = len(rig.submits)
            for field in "store", "background":
                assert (await ask(**{field: True})).status_code == 503
            assert len(rig.submits) == started
        await eventually(lambda: not rig.service.responses.is_down)
        stored = (await ask()).json()
        assert query(rig.settings.database, "SELECT id FROM responses") == [(stored["id"],)]


async def test_stored_items_count_towards_a_requests_limits_and_then_expire(agent_kimi):
    async with rig_on(agent_kimi, memory=8 << 20) as rig:  # so a body may have 1 MiB
        client = client_of(rig.http)
        rig.say("x" * 20)
        heavy = INSTANT | {"input": [{"role": "user", "content": "hi", "unknown": "." * 600_000}]}
        first = await client.responses.create(**heavy)
        repeated = INSTANT | {"input": [{"id": first.output[0].id}] * 7000}
        for ask in heavy | {"previous_response_id": first.id}, repeated:
            with pytest.raises(openai.APIStatusError, match="With its stored items") as refusal:
                await client.responses.create(**ask)
            assert refusal.value.status_code == 413

        rig.settings = replace(rig.settings, responses=ResponseSettings(retention_days=0))
        client = client_of((await rig.start_router())[1])
        await check_it_is_not_there(client, first)
        assert (await client.responses.create(**INSTANT)).store is False
        for field in "store", "background":
            with pytest.raises(openai.BadRequestError, match="stores no responses"):
                await client.responses.create(**INSTANT | {field: True})
        await eventually(lambda: not query(rig.settings.database, "SELECT id FROM responses"))
