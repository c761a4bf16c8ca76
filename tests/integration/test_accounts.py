"""Keys, limits, bills, and what accounts do not share."""

import asyncio
import csv
import time
from collections import defaultdict
from contextlib import closing
from decimal import Decimal

import anthropic
import grpc
import openai
import pytest
from msgspec.structs import replace

from baton.specs import Price
from baton.v1 import batches_pb2, batches_pb2_grpc, inference_pb2, inference_pb2_grpc
from router.accounts.keys import id_of, revoke_key
from router.accounts.limits import Limiter
from router.accounts.quotas import Quotas
from router.api.app import build_app
from router.errors import RequestError
from router.request import Caller
from router.settings import Limits, Settings
from router.store.database import Database
from tests.support.batches import Account, item
from tests.support.databases import make_key, query
from tests.support.grpc import connected
from tests.support.http import cached, eventually
from tests.support.rig import Rig, group, paused

KIMI_PRICE = Price(input=Decimal("0.60"), cached_input=Decimal("0.10"), output=Decimal("3.00"))


async def accounts(rig, *names):
    made = [Account.new(rig, name, is_admin=name == "root") for name in names]
    for service in rig.router_tasks:
        await service.authenticator.refresh()
    return made


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def test_a_first_key_closes_every_route_and_revoking_it_opens_none(tiny, location):
    async with Rig(group(tiny, "decode"), database=location) as rig:

        async def status(path="/v1/models", headers=None):
            return (await rig.http.get(path, headers=headers)).status_code

        assert await status(headers=bearer("anything")) == 200
        key = make_key(location, "acme")
        await rig.service.authenticator.refresh()
        assert key.split("_")[2] not in repr(query(location, "SELECT * FROM keys"))
        for route in build_app(rig.service).routes:
            path = route.path_format.format_map(defaultdict(lambda: "x", account="acme"))
            # The console's files hold no data, and must load in order to ask for a key.
            is_console = path == "/" or path.startswith("/console/")
            is_public = is_console or path in ("/health", "/version", "/openapi.json")
            for method in route.methods:
                reply = await rig.http.request(method, path, headers=bearer(key[:-1] + "x"))
                assert reply.status_code == (200 if is_public else 401), path
                for other in ("/admin/", "/acme/"):
                    if other in path:
                        url = path.replace("acme", "other")
                        reply = await rig.http.request(method, url, headers=bearer(key))
                        assert reply.status_code == 403
        assert await status(headers={"x-api-key": key} | bearer("placeholder")) == 200
        admin = make_key(location, "ops", is_admin=True)
        assert await status("/admin/status", bearer(admin)) == 200, "a new key works at once"

        with closing(Database(location)) as database, database.writing() as connection:
            for each in (key, admin):
                revoke_key(connection, id_of(each), time.time())
        await rig.service.authenticator.refresh()
        assert [await status(headers=given) for given in (bearer(key), None)] == [401, 401]


@pytest.mark.parametrize(("is_open", "status"), [(False, 401), (True, 200)])
async def test_on_another_address_no_key_is_enough_only_if_asked_for(tiny, is_open, status):
    async with Rig(group(tiny, "decode"), is_loopback=False, is_open=is_open) as rig:
        assert (await rig.http.get("/v1/models")).status_code == status
        await accounts(rig, "acme")
        assert (await rig.http.get("/v1/models")).status_code == 401


async def test_real_clients_and_grpc_have_the_same_rules(tiny):
    async with Rig(group(tiny, "decode")) as rig, connected(rig) as channel:
        (acme,), url = await accounts(rig, "acme"), f"http://127.0.0.1:{rig.port}"
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="wrong") as client:
            with pytest.raises(openai.AuthenticationError, match="unknown or revoked"):
                await client.models.list()
        async with anthropic.AsyncAnthropic(base_url=url, api_key="wrong") as client:
            with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                await client.messages.create(model="tiny", max_tokens=1, messages=[])
        chat = inference_pb2_grpc.InferenceStub(channel).Chat
        user = {"role": "ROLE_USER", "content": [{"text": "Hi"}]}
        request = inference_pb2.ChatRequest(messages=[user], max_tokens=1)
        listing = batches_pb2_grpc.BatchesStub(channel).List(batches_pb2.ListBatchesRequest())
        for call in (chat(request), listing):
            assert await call.code() == grpc.StatusCode.UNAUTHENTICATED
        await chat(request, metadata=list(acme.headers.items()))
        assert (await acme.total())["requests"] == 1


async def test_accounts_share_no_cache_session_batch_or_usage(tiny, location):
    async with Rig(group(tiny, "decode"), database=location) as rig:
        ab, a = await accounts(rig, "ab", "a")
        request = item("b" + "x" * 100)
        replies = [await own.run(request, x_session_affinity="s") for own in (ab, a, a)]
        assert [cached(reply.json()["result"]) for reply in replies] == [0, 0, 96]
        homes = [each.home for each in rig.service.fleet.decisions.newest_first()]
        assert homes == ["decode-0", None, None]

        mine = await ab.submit([item("x")], idempotency_key="k")
        assert (await a.get("/batches")).json()["result"] == []
        for call in (a.run({"request_id": mine}), a.get(f"/batches/{mine}"), a.cancel(mine)):
            assert (await call).status_code == 404
        theirs = await a.submit([item("y")], idempotency_key="k")
        await asyncio.gather(ab.results(mine), a.results(theirs))
        assert [(await own.total())["requests"] for own in (ab, a)] == [2, 3]
        assert (await a.get("/usage", account="ab")).status_code == 403


async def test_a_dedicated_group_serves_its_accounts_and_no_other(tiny):
    own = group(tiny, "decode", name="own", accounts=["vip"])
    async with Rig(own, group(tiny, "decode")) as rig:
        vip, other = await accounts(rig, "vip", "other")
        for account, worker in ((vip, "own-0"), (other, "decode-0")):
            replies = await asyncio.gather(*(account.run(item(text)) for text in "abcdef"))
            assert {reply.headers["x-baton-decode"] for reply in replies} == {worker}
        with paused(rig.workers["own-0"]):
            waiting = await vip.submit([item("x")])
            assert all(r["success"] for r in await other.responses([item(t) for t in "abcdef"]))
            assert not (await vip.progress(waiting))["succeeded"]
        await vip.results(waiting)
    async with Rig(own) as rig:
        (other,) = await accounts(rig, "other")
        for reply in (await other.run(item("x")), await other.offer([item("x")])):
            assert (reply.status_code, "dedicated" in reply.text) == (403, True)


async def test_limits_hold_across_routers_and_point_to_the_queue(tiny, location, monkeypatch):
    monkeypatch.setattr("router.accounts.limits.TIMEOUT_SECONDS", 30)  # for a busy machine
    limits = {"limits": Limits(requests_per_minute=3), "account_limits": {}}
    limits["account_limits"]["wordy"] = Limits(requests_per_minute=0, tokens_per_minute=100)
    async with Rig(group(tiny, "decode"), database=location, **limits) as rig:
        clients = [rig.http, (await rig.start_router())[1]]
        eager, wordy, calm = await accounts(rig, "eager", "wordy", "calm")

        async def by_turns(account, requests):
            replies = []
            for number, request in enumerate(requests):
                account.http = clients[number % 2]
                replies.append(await account.run(request))
            return [reply.status_code for reply in replies], replies[-1]

        statuses, last = await by_turns(eager, [item("x")] * 5)
        assert statuses == [200, 200, 200, 429, 429]
        assert 1 <= int(last.headers["retry-after"]) <= 20
        assert "3 requests a minute" in last.text and "queueRequest" in last.text
        assert all(each["success"] for each in await eager.responses([item("x")] * 5))
        assert (await calm.run(item("x"))).status_code == 200

        assert (await wordy.run(item("x" * 10, 80))).status_code == 200
        full_at = "SELECT tokens FROM buckets WHERE name > 'wordy'"
        await eventually(lambda: query(location, full_at)[0][0] > time.time() + 20)
        statuses, last = await by_turns(wordy, [item("x" * 60)] * 2)
        assert (statuses, "100 tokens a minute" in last.text) == ([429, 429], True)


async def test_a_new_limit_resets_the_bucket_and_a_locked_database_blocks_nobody(location):
    def limiter(tokens):
        limits = Limits(tokens_per_minute=tokens)
        return Limiter(database, Quotas(Settings(database=location, limits=limits)))

    with closing(Database(location)) as database:
        await limiter(1000).admit(Caller("acme"), 200_000)
        await eventually(lambda: query(location, "SELECT * FROM buckets"))
        raised = limiter(2000)
        await raised.admit(Caller("acme"), 10)
        await eventually(lambda: not raised._overdue)
        with database.writing() as connection:
            connection.exec_driver_sql("UPDATE buckets SET tokens = tokens")
            for _ in range(3):
                await raised.admit(Caller("acme"), 600)
            with pytest.raises(RequestError, match="2,000 tokens"):
                await raised.admit(Caller("acme"), 600)
        await eventually(lambda: not raised._overdue)
        await raised.admit(Caller("acme"), 1)
        full_at = "SELECT tokens FROM buckets WHERE name = 'acme (0, 2000)'"
        await eventually(lambda: query(location, full_at)[0][0] > time.time() + 30)


async def test_an_account_that_floods_a_worker_does_not_keep_another_out(tiny):
    async with Rig(group(tiny, "decode", max_running=2, max_queued=10)) as rig:
        loud, quiet = await accounts(rig, "loud", "quiet")
        with paused(rig.decode):
            flood = [asyncio.create_task(loud.run(item(str(n), 50))) for n in range(13)]
            (refused,), _ = await asyncio.wait(flood, return_when=asyncio.FIRST_COMPLETED)
            assert refused.result().status_code == 429
            own = asyncio.create_task(quiet.run(item("mine")))
            await eventually(lambda: len(rig.service.fleet.generations) == 13)
        assert (await own).status_code == 200
        assert sum(not each.done() for each in flood) >= 6
        await asyncio.gather(*flood)


async def test_the_bill_is_exact_and_has_aborted_requests(tiny, location):
    model = replace(tiny, name="@cf/test/tiny", aliases=["tiny"], price=KIMI_PRICE)
    async with Rig(group(model, "decode"), database=location) as rig:
        acme, root = await accounts(rig, "acme", "root")
        await acme.run(item("x" * 1024 + "y", 1))
        await acme.run(item("x" * 1024 + "z" * 176, 40))
        (line,) = (await acme.get("/usage", model="tiny")).json()["result"]["usage"]
        assert line == {
            **{"day": time.strftime("%F", time.gmtime()), "account": "acme", "model": model.name},
            **{"requests": 2, "input_tokens": 2225, "cached_tokens": 1024, "output_tokens": 41},
            **{"hit_rate": 0.4602, "cost": "0.000946", "saved": "0.000512"},
        }

        endless = item("w" * 10, 4000, stream=True, n=8)
        url = f"{root.base}/run/tiny"
        async with rig.http.stream("POST", url, json=endless, headers=root.headers):
            (generation,) = rig.service.fleet.generations.values()
            await eventually(lambda: generation.state.usage.completion_tokens)
        await rig.drained()
        made = generation.state.usage.completion_tokens
        assert Decimal((await root.total())["cost"]) == Decimal(6 + 3 * made) / 10**6
        assert query(location, "SELECT outcome FROM usage WHERE account = 'root'") == [("aborted",)]

        sheet = await rig.http.get("/admin/usage?format=csv", headers=root.headers)
        rows = list(csv.DictReader(sheet.text.splitlines()))
        assert [(row["account"], row["model"]) for row in rows] == [
            (name, "'@cf/test/tiny") for name in ("acme", "root")
        ]
        assert (await acme.get("/usage", until="2001-01-01")).json()["result"]["usage"] == []
        (entry,) = (await acme.get("/models/search")).json()["result"]
        assert [each["price"] for each in entry["properties"][-1]["value"]] == [0.6, 0.1, 3]
