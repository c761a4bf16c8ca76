"""Background responses, with routers that are lost at chosen moments."""

import asyncio
import time
from decimal import Decimal
from functools import partial
from itertools import cycle

import openai
import pytest
from msgspec.structs import replace
from sqlalchemy import update

from baton.specs import Price
from router.accounts.keys import id_of, revoke_key
from router.api.responses import following
from router.responses import endings, runner, runs
from router.settings import Limits
from router.store.database import Unavailable
from router.store.tables import response_runs
from tests.integration.test_quotas import company, daily
from tests.support.databases import make_key, query
from tests.support.http import eventually
from tests.support.responses import HELLO, READ, check_whole, client_of, events_of, rig_on
from tests.support.rig import Rig, group, impatient, paused
from tests.support.scripted import kimi_says

ENDLESS = {"input": "hi", "background": True, "extra_body": {"ignore_eos": True}, "model": "kimi"}
USAGE = "SELECT outcome, output_tokens, kind FROM usage ORDER BY time"


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    for module in runner, following:
        monkeypatch.setattr(module, "STEP_SECONDS", 0.002)
    monkeypatch.setattr(runner, "_RETRY_SECONDS", 0.05)


async def follow(http, response, after=None, headers=None):
    params = {"stream": True} | ({} if after is None else {"starting_after": after})
    reply = await http.get(f"/v1/responses/{response}", params=params, headers=headers)
    return events_of(reply.text)


async def running(client, **fields):
    """Returns a background response's id once it has text, and the rest of its stream."""
    stream = await client.responses.create(**ENDLESS | fields, stream=True)
    response = (await anext(stream)).response.id
    while not (await anext(stream)).type.endswith(".delta"):
        pass
    return response, stream


def crash_at_every_write(service):
    """Loses all that the runner has in memory, before a commit and after one in turn."""
    write, commits, crashes = service.responses.write_now, cycle([False, True]), []

    async def crashing(job, *arguments):
        has_step = job is runs.advance and any(arguments[0].values())
        if not (has_step or job is endings.finish):
            return await write(job, *arguments)
        crashes.append(job)
        if next(commits):
            await write(job, *arguments)
        service.runner._stop_all()
        await service.database.write(
            lambda db: db.execute(update(response_runs).values(expires=time.time()))
        )
        service.responses.changed.set()
        raise Unavailable("the router is lost")

    service.responses.write_now = crashing
    return crashes


@pytest.mark.slow
async def test_a_stream_resumes_from_every_event_whenever_its_runs_were_lost(
    agent_kimi, location, monkeypatch
):
    monkeypatch.setattr(runner, "POLL_SECONDS", 0.01)
    spec = replace(agent_kimi, price=Price(input=Decimal(1), output=Decimal(2)))
    async with rig_on(spec, location) as rig:
        rig.say(kimi_says("é!", ("read", {"path": "a"}), ("read", {"path": "b"}), reasoning="Hm"))
        ask = HELLO | {"tools": [READ | {"strict": True}], "top_logprobs": 1}
        plain = (await rig.http.post("/v1/responses", json=ask)).json()
        crashes = crash_at_every_write(rig.service)
        live = await rig.http.post("/v1/responses", json=ask | {"background": True, "stream": True})
        check_whole(events := events_of(live.text))
        opening = [(event["type"], event["response"]["status"]) for event in events[:3]]
        assert opening == [
            ("response.created", "queued"),
            ("response.queued", "queued"),
            ("response.in_progress", "in_progress"),
        ]
        assert (
            endings.finish in crashes
            and len({(s.outputs and len(s.outputs[0])) or 0 for s in rig.submits}) > 3
        )

        final, name = events[-1]["response"], events[0]["response"]["id"]
        unnamed = [[item | {"id": ""} for item in each["output"]] for each in (final, plain)]
        assert unnamed[0] == unnamed[1] and final["status"] == "completed"
        _, http = await rig.start_router()
        assert (await http.get(f"/v1/responses/{name}")).json() == final
        for after in range(len(events) + 1):
            assert await follow(http, name, after) == events[after + 1 :]
        await rig.service.ledger.flush()
    assert query(location, USAGE) == [("completed", plain["usage"]["output_tokens"], "sync")] * 2


async def test_a_takeover_goes_on_from_the_stored_tokens_with_the_same_seed(agent_kimi):
    async with rig_on(agent_kimi) as rig:
        rig.say("q" * 100)
        client, limit = client_of(rig.http), {"reasoning": {"effort": "none"}}
        name, stream = await running(client, **limit, max_output_tokens=100)
        await rig.service.drain()
        with pytest.raises(openai.APIError, match="router is stopping"):
            [event async for event in stream]
        rig.say("z" * 100)  # as if rounding changed every token of a second run
        client = client_of((await rig.start_router())[1])
        async with client.responses.stream(response_id=name, starting_after=3) as stream:
            response = [e async for e in stream][-1].response
        first, second = rig.submits
        done = len(second.outputs[0])
        assert done and response.output_text == "q" * done + "z" * (100 - done)
        assert first.sampling.seed == second.sampling.seed
        assert response.usage.input_tokens_details.cached_tokens == 0


async def test_cancel_delete_and_revocation_stop_it_from_another_router(agent_kimi, location):
    key, other = make_key(location, "acme"), make_key(location, "acme")
    async with rig_on(agent_kimi, location) as rig:
        service, http = await rig.start_router()
        await service.runner.drain(0)  # so the first router runs them all
        here, there = client_of(rig.http, key), client_of(http, other)
        name, stream = await running(here)
        assert (await there.responses.retrieve(name)).status == "in_progress"
        with pytest.raises(openai.BadRequestError, match="has not ended"):
            await there.responses.create(**HELLO, previous_response_id=name)
        with pytest.raises(openai.NotFoundError):
            await client_of(http, make_key(location, "other")).responses.cancel(name)
        for _ in range(2):
            assert (await there.responses.cancel(name)).status == "cancelled"
        assert [event async for event in stream][-1].response.status == "cancelled"
        await rig.drained()

        name, stream = await running(here)
        await there.responses.delete(name)
        with pytest.raises(openai.APIError, match="no response"):
            [event async for event in stream]
        await rig.drained()

        name, stream = await running(here)
        await stream.close()
        await service.database.write(revoke_key, id_of(key), time.time())
        await rig.drained()
        assert (await there.responses.retrieve(name)).status == "cancelled"
    bills = query(location, USAGE)
    assert [outcome for outcome, tokens, _ in bills if 0 < tokens < 4000] == ["aborted"] * 3


@pytest.mark.parametrize(
    ("said", "reasoning", "kinds"),
    [
        ("q" * 3000, {}, ["reasoning"]),
        ("q" * 3000, {"summary": "auto"}, ["reasoning"]),
        (kimi_says("q" * 3000, reasoning="Hm"), {}, ["reasoning", "message"]),
        (
            kimi_says("So", ("read", {"path": "q" * 3000}), reasoning="Hm"),
            {},
            ["reasoning", "message", "function_call"],
        ),
    ],
    ids=["reasoning", "summary", "message", "call"],
)
async def test_a_cancelled_response_keeps_what_its_events_showed(
    agent_kimi, said, reasoning, kinds
):
    async with rig_on(agent_kimi) as rig:
        rig.say(said)
        client = client_of(rig.http)
        name, stream = await running(client, reasoning=reasoning, tools=[READ], top_logprobs=1)
        async with stream:
            while "q" not in getattr(await anext(stream), "delta", ""):
                pass
        await client.responses.cancel(name)
        events = await follow(rig.http, name)
        output = events[-1]["response"]["output"]
        assert [item["type"] for item in output] == kinds
        assert [item["status"] for item in output] == ["completed"] * len(kinds[1:]) + [
            "incomplete"
        ]
        for item in output:
            shown = "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"])
            parts = item.get("summary" if reasoning else "content")
            assert shown == (parts[0]["text"] if parts else item["arguments"])

        ask, question = HELLO | {"max_output_tokens": 1}, {"role": "user", "content": "hi"}
        await client.responses.create(**ask, previous_response_id=name)
        await client.responses.create(**ask | {"input": [question, *output, question]})
        assert rig.prompts[-2] == rig.prompts[-1]


async def test_faults_are_refused_at_once_and_a_lack_of_workers_is_waited_out(tiny):
    spec = group(impatient(tiny), "decode")
    async with Rig(spec, limits=Limits(requests_per_minute=2)) as rig:
        create = client_of(rig.http).responses.create
        ask = {"input": "hi", "background": True, "max_output_tokens": 4, "model": "tiny"}
        await rig.stop("decode-0")
        await eventually(lambda: "decode-0" not in rig.directory._listings)
        with pytest.raises(openai.BadRequestError, match="context window"):
            await create(**ask | {"input": "hi " * tiny.max_context})
        waiting = [await create(**ask, service_tier=tier) for tier in ("auto", "flex")]
        assert [(r.status, r.service_tier) for r in waiting] == [
            ("queued", "default"),
            ("queued", "flex"),
        ]
        with pytest.raises(openai.RateLimitError):
            await create(**ask)
        await eventually(lambda: len(rig.service.runner._tasks) == 2)
        await rig.start("decode-0", spec)
        for events in await asyncio.gather(*(follow(rig.http, each.id) for each in waiting)):
            check_whole(events)
        assert {kind for *_, kind in query(rig.settings.database, USAGE)} == {"sync", "flex"}


async def queue_up(account, count, **fields):
    """With `company`'s prices, each costs a dollar."""
    ask = {"input": "hi", "background": True, "max_output_tokens": 4, "ignore_eos": True} | fields
    post = partial(account.http.post, "/v1/responses", json=ask, headers=account.headers)
    return [(await post()).json()["id"] for _ in range(count)]


async def ends_of(account, names):
    streams = [await follow(account.http, name, headers=account.headers) for name in names]
    return [events[-1]["response"] for events in streams]


@pytest.mark.parametrize("tier", ["default", "flex"])
async def test_a_backlog_waits_in_the_database_and_stops_at_the_budget(tiny, tier, monkeypatch):
    monkeypatch.setattr(runner, "_WAITING", 3)
    async with company(tiny, max_running=1) as acme:
        await acme.rig.service.runner.drain(0)  # which leaves the other router
        capped = await acme.key(budget=daily("0.5"))
        with paused(acme.rig.decode):
            names = await queue_up(capped, 12, service_tier=tier, max_output_tokens=40)
        ends = await ends_of(capped, names)
        refused = [each["error"]["message"] for each in ends if each["status"] == "failed"]
        assert all("budget" in message for message in refused)
        assert len(ends) - len(refused) in (1, 2)  # the second may start as the first is billed
        bills = query(acme.rig.settings.database, "SELECT outcome, output_price FROM usage")
        assert len(bills) <= 2 + 3  # the others never reached the worker
        assert all(price == "0" for outcome, price in bills if outcome == "failed")


async def test_a_backlog_waits_for_its_keys_token_limit_and_holds_up_no_other_key(
    tiny, monkeypatch
):
    monkeypatch.setattr(runner, "_WAITING", 1)
    async with company(tiny, max_running=1) as acme:
        await acme.rig.service.runner.drain(0)
        slow, other = await acme.key(tokens_per_minute=100), await acme.key()
        with paused(acme.rig.decode):
            names = await queue_up(slow, 3, max_output_tokens=150)
        await ends_of(slow, names[:1])  # the second may have been sent before this was charged
        await ends_of(other, await queue_up(other, 1))
        last = await slow.http.get(f"/v1/responses/{names[2]}", headers=slow.headers)
        assert last.json()["status"] == "queued"
        await acme.call("PATCH", f"/admin/keys/{slow.key_id}", tokens_per_minute=None)
        assert (await ends_of(slow, names[2:]))[0]["usage"]["output_tokens"] == 150


@pytest.mark.slow
async def test_lost_workers_count_against_it_even_if_each_is_replaced_late(tiny):
    spec = group(impatient(tiny), "decode")
    async with Rig(spec) as rig:
        _, stream = await running(client_of(rig.http), model="tiny")
        for _ in range(tiny.failover.max_tries):
            await eventually(lambda: rig.decode.load().running)
            await rig.restart("decode-0", spec)
        last = [event async for event in stream][-1]
        assert last.type == "response.failed" and "workers were lost" in last.response.error.message
        assert [row[0] for row in query(rig.settings.database, USAGE)] == ["failed"]


@pytest.mark.slow
async def test_it_outlives_a_crash_of_postgresql_while_other_requests_go_on(tiny, postgres):
    location = postgres.fresh()
    async with Rig(group(tiny, "decode"), database=location) as rig:
        client = client_of(rig.http)
        name, stream = await running(client, model="tiny", max_output_tokens=500)
        with paused(rig.decode):
            await asyncio.to_thread(postgres.stop)
        try:
            ask = {"model": "tiny", "input": "hi", "max_output_tokens": 2}
            assert (await client.responses.create(**ask)).store is False
            for field in {"store": True}, {"background": True}, {"previous_response_id": name}:
                with pytest.raises(openai.InternalServerError, match="database is unavailable"):
                    await client.responses.create(**ask | field)
        finally:
            await asyncio.to_thread(postgres.start)
        assert [event async for event in stream][-1].response.usage.output_tokens == 500
        check_whole(await follow(rig.http, name))
        assert query(location, USAGE).count(("completed", 500, "sync")) == 1
