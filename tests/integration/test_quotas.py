"""Budgets, keys' own limits, rate-limit headers and usage by key, as an admin sets them."""

import asyncio
import csv
import threading
import time
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime
from decimal import Decimal

import anthropic
import grpc
import openai
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from baton.specs import Bounds, Price
from baton.v1 import inference_pb2, inference_pb2_grpc
from cluster.cli import app
from router.accounts import report as report_module
from router.accounts.budgets import budget_status
from router.accounts.ledger import Ledger
from router.accounts.quotas import Budget
from router.accounts.usage import Entry, record
from router.errors import busy
from router.request import Caller, Usage
from router.store.database import Database, Unavailable
from tests.support.batches import Account, item
from tests.support.grpc import connected
from tests.support.http import eventually
from tests.support.rig import Rig, group, impatient, paused

# Prompts are free and an output token is 25 cents, so `item(...)` costs a dollar.
PRICE = Price(input=Decimal(0), output=Decimal(250_000), batch_discount=Decimal("0.5"))
HI = [{"role": "user", "content": "Hi"}]


def daily(amount):
    return {"amount": amount, "period": "day"}


class Company:
    def __init__(self, rig, clients):
        self.rig, self.clients = rig, clients
        self.admin = Account.new(rig, "ops", is_admin=True).headers

    async def call(self, method, path, **body):
        reply = await self.rig.http.request(method, path, json=body or None, headers=self.admin)
        assert reply.status_code == 200, reply.text
        for service in self.rig.router_tasks:
            await service.authenticator.refresh()
        return reply.json()

    async def key(self, **fields):
        made = await self.call("POST", "/admin/keys", account="acme", **fields)
        return Account(self.rig.http, "tiny", "acme", made["key"])

    async def by_turns(self, account, requests):
        """Sends each request to another router than the last, as soon as that has ended."""
        replies = []
        for number, request in enumerate(requests):
            account.http = self.clients[number % 2]
            replies.append(await account.run(request))
        return replies


@asynccontextmanager
async def company(model, location=None, **options):
    async with Rig(
        group(replace(model, price=PRICE), "decode", **options), database=location
    ) as rig:
        own = Company(rig, [rig.http, (await rig.start_router())[1]])
        await rig.service.authenticator.refresh()
        yield own


def statuses(replies):
    return [reply.status_code for reply in replies]


@pytest.mark.parametrize("stream", [False, True])
async def test_requests_in_turn_never_overshoot_a_budget(tiny, location, stream, monkeypatch):
    monkeypatch.setattr("router.accounts.ledger._PAUSE_SECONDS", 60)  # no write happens by chance
    async with company(tiny, location) as acme:
        capped, other = await acme.key(budget=daily(3)), await acme.key()
        await acme.call("PATCH", "/admin/accounts/acme", budget={"amount": 5, "period": "month"})
        replies = await acme.by_turns(capped, [item("x", stream=stream)] * 5)
        assert statuses(replies) == [200, 200, 200, 429, 429]
        assert f"The key {capped.key_id} has spent $3 of its budget of $3 a day" in replies[3].text
        assert 1 <= int(replies[3].headers["retry-after"]) <= 86_400

        replies = await acme.by_turns(other, [item("x", stream=stream)] * 3)
        assert statuses(replies) == [200, 200, 429]
        assert "The account acme has spent $5" in replies[2].text
        shown = (await acme.rig.http.get("/account", headers=capped.headers)).json()
        assert (shown["budget"]["spent"], shown["key_budget"]["spent"]) == ("5", "3")

        await acme.call("PATCH", "/admin/accounts/acme", budget=None)
        assert statuses([await own.run(item("x")) for own in (capped, other)]) == [429, 200]


async def test_a_budget_covers_batches_at_their_price(tiny, location):
    async with company(tiny, location, max_running=2) as acme:
        capped, other = await acme.key(budget=daily(3)), await acme.key()
        long = await capped.submit([item(str(n)) for n in range(40)])
        assert all(each["success"] for each in await other.responses([item("x")] * 4))
        responses = (await capped.results(long))["responses"]
        done = sum(each["success"] for each in responses)
        assert 6 <= done <= 6 + 2 * 2 * 2  # each router: two running, and two about to be written
        assert all(
            "budget" in each["error"]["message"] for each in responses if not each["success"]
        )
        usage = (await capped.get("/usage", key=capped.key_id)).json()["result"]["total"]
        assert (usage["requests"], Decimal(usage["cost"])) == (done, Decimal(done) / 2)
        assert (await capped.offer([item("x")])).status_code == 429


async def test_real_clients_do_not_retry_a_spent_budget(tiny):
    async with company(tiny) as acme, connected(acme.rig) as channel:
        headers = (await acme.key(budget=daily(0))).headers
        url, key = f"http://127.0.0.1:{acme.rig.port}", headers["authorization"].split()[1]
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key) as client:
            with pytest.raises(openai.RateLimitError) as first:
                await client.chat.completions.create(model="tiny", messages=HI, service_tier="flex")
        async with anthropic.AsyncAnthropic(base_url=url, api_key=key) as client:
            with pytest.raises(anthropic.RateLimitError, match="budget") as second:
                await client.messages.create(model="tiny", max_tokens=1, messages=HI)
        assert first.value.code == "insufficient_quota"
        assert {e.value.request.headers["x-stainless-retry-count"] for e in (first, second)} == {
            "0"
        }
        user = {"role": "ROLE_USER", "content": [{"text": "Hi"}]}
        call = inference_pb2_grpc.InferenceStub(channel).Chat(
            inference_pb2.ChatRequest(messages=[user]), metadata=list(headers.items())
        )
        assert await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


async def test_no_request_runs_under_a_budget_while_usage_cannot_be_written(tiny, monkeypatch):
    def refuse(connection, entries):
        raise Unavailable("its disk is full")

    async with company(tiny) as acme:
        capped, free = await acme.key(budget=daily(100)), await acme.key()
        with monkeypatch.context() as patch:
            patch.setattr("router.accounts.ledger.record", refuse)
            replies = [await own.run(item("x")) for own in (capped, capped, free)]
            assert (await acme.rig.http.get("/account", headers=capped.headers)).status_code == 200
        assert statuses(replies) == [200, 503, 200]
        assert (await capped.run(item("x"))).status_code == 200
        assert (await capped.total())["cost"] == "3"


async def test_a_client_that_leaves_during_a_write_of_usage_fails_no_other(location, monkeypatch):
    writes, may_commit = [], threading.Event()

    def slow(connection, entries):
        writes.append(entries)
        record(connection, entries)
        may_commit.wait(30)

    monkeypatch.setattr("router.accounts.ledger.record", slow)
    with closing(Database(location)) as database:
        ledger, used = Ledger(database), Usage(1, 0, 4)
        ledger.add(Entry("id", 0, Caller("acme"), "tiny", "sync", "completed", PRICE, used))
        leaving, other = (asyncio.create_task(ledger.flush("acme")) for _ in range(2))
        await eventually(lambda: writes)
        leaving.cancel()
        assert not (await asyncio.wait([other], timeout=0.1))[0]
        may_commit.set()
        await other
    assert len(writes) == 1


@pytest.mark.parametrize(
    ("period", "now", "spent", "resets"),
    [
        ("day", "2028-02-29T23:59:59", "4", "2028-03-01"),
        ("month", "2028-02-29T23:59:59", "6", "2028-03-01"),
        ("month", "2028-01-31T00:00:00", "1", "2028-02-01"),
        ("month", "2028-12-31T12:00:00", "0", "2029-01-01"),
    ],
)
def test_a_period_is_a_calendar_day_or_month_in_utc(location, period, now, spent, resets):
    def at(text):
        return datetime.fromisoformat(text).replace(tzinfo=UTC)

    costs = {"2028-01-31T23:59:59": 1, "2028-02-01": 2, "2028-02-29": 4, "2028-03-01": 8}
    caller, budget = Caller("acme", "k"), Budget(Decimal(9), period)
    entries = [
        Entry(day, at(day).timestamp(), caller, "m", "sync", "completed", PRICE, Usage(0, 0, 4 * n))
        for day, n in costs.items()
    ]
    with closing(Database(location)) as database, database.writing() as connection:
        record(connection, entries)
        for key in (None, "k"):
            status = budget_status(connection, "acme", key, budget, at(now).timestamp())
            assert (status.spent, status.resets_at) == (spent, at(resets))


async def test_a_request_must_fit_its_keys_limit_and_its_accounts(tiny, location, monkeypatch):
    monkeypatch.setattr("router.accounts.limits.TIMEOUT_SECONDS", 30)  # for a busy machine
    monkeypatch.setattr("router.accounts.limits._MINUTE", 60_000)  # so that nothing refills
    async with company(tiny, location) as acme:
        slow, other = await acme.key(requests_per_minute=2), await acme.key()
        assert "x-ratelimit-limit-requests" not in (await other.run(item("x"))).headers
        await acme.call("PATCH", "/admin/accounts/acme", requests_per_minute=4)

        replies = await acme.by_turns(slow, [item("x")] * 4)
        assert statuses(replies) == [200, 200, 429, 429]
        assert f"The key {slow.key_id} is over its limit of 2 requests" in replies[2].text
        replies += await acme.by_turns(other, [item("x", stream=True)] * 3)
        assert statuses(replies[4:]) == [200, 200, 429], "refusals cost the account nothing"
        assert "The account acme is over" in replies[-1].text
        for name in ("x-ratelimit-{}-requests", "anthropic-ratelimit-requests-{}"):
            left = [[r.headers[name.format(n)] for n in ("remaining", "limit")] for r in replies]
            assert list(map("/".join, left)) == ["1/2", "0/2", "0/2", "0/2", "1/4", "0/4", "0/4"]
        assert "x-ratelimit-limit-tokens" not in replies[0].headers


async def test_the_headers_say_when_the_tokens_are_back(tiny):
    async with company(tiny) as acme:
        own, began = await acme.key(tokens_per_minute=10), time.time()
        headers = (await own.run(item("x" * 15))).headers
        took = time.time() - began
        assert headers["anthropic-ratelimit-tokens-remaining"] == "0"
        minutes, seconds = headers["x-ratelimit-reset-tokens"].removesuffix("s").split("m")
        assert 90 - took <= 60 * int(minutes) + float(seconds) <= 90.001
        moment = datetime.fromisoformat(headers["anthropic-ratelimit-tokens-reset"])
        assert 90 <= moment.timestamp() - began <= 91 + took


async def test_usage_by_key_adds_up_to_the_accounts(tiny, location):
    async with company(tiny, location) as acme:
        one, two = await acme.key(), await acme.key()
        for own in (one, two, two):
            await own.run(item("x"))
        keyless = Entry(
            *("id", time.time(), Caller("acme"), "tiny"),
            "sync",
            "completed",
            PRICE,
            Usage(1, 0, 16),
        )
        acme.rig.service.ledger.add(keyless)
        report = await acme.call("GET", "/admin/usage?group_by=key")
        costs = {one.key_id: "1", two.key_id: "2", None: "4"}
        assert {line["key"]: line["cost"] for line in report["usage"]} == costs
        assert report["total"] == (await acme.call("GET", "/admin/usage"))["total"]

        flags = ["usage", "--database", location, "--format", "csv"]
        sheet = CliRunner().invoke(app, [*flags, "--by-key"]).stdout.splitlines()
        assert {row["key"] or None: row["cost"] for row in csv.DictReader(sheet)} == costs
        sheet = CliRunner().invoke(app, [*flags, "--key", two.key_id]).stdout.splitlines()
        assert [row["cost"] for row in csv.DictReader(sheet)] == ["2"]
        stranger = Account.new(acme.rig, "other")
        assert (await stranger.get("/usage", key=two.key_id)).json()["result"]["usage"] == []


async def test_a_long_report_holds_no_transaction_and_stays_within_memory(tiny, monkeypatch):
    seen, sums = set(), report_module._sums

    def watched(rows):
        seen.add(threading.current_thread().name)
        return sums(rows)

    monkeypatch.setattr(report_module, "_sums", watched)
    async with Rig(group(tiny, "decode"), memory=4 << 20) as rig:
        for number in range(2000):  # a key for each, on 20 days
            when, caller = number % 20 * 86_400, Caller("default", f"{number:012x}")
            used = "tiny", "sync", "completed", PRICE, Usage(1, 0, 4)
            rig.service.ledger.add(Entry(str(number), when, caller, *used))
        refused = await rig.http.get("/admin/usage?group_by=key")
        assert (refused.status_code, refused.json()["error"]["param"]) == (413, "since")
        report = (await rig.http.get("/admin/usage?group_by=key&since=1970-01-16")).json()
        assert (len(report["usage"]), report["total"]["cost"]) == (500, "500")
    assert seen and not any("database" in name or "Main" in name for name in seen)


async def test_flex_requests_wait_where_others_are_refused_and_pay_the_batch_price(tiny):
    async with company(tiny, max_running=2, max_queued=1) as acme:
        own, rig = await acme.key(), acme.rig
        with paused(rig.decode):
            ordinary = [asyncio.create_task(own.run(item(str(n)))) for n in range(4)]
            (refused,), _ = await asyncio.wait(ordinary, return_when=asyncio.FIRST_COMPLETED)
            assert refused.result().status_code == 429
            flex = [asyncio.create_task(own.run(item("x", service_tier="flex"))) for _ in range(8)]
            await eventually(lambda: rig.service.models[0].flex.accounts == {"acme"})
            hasty = item("x", service_tier="flex", options={"rejectIfBusy": True})
            assert (await own.run(hasty)).status_code in (429, 503)
            assert not any(each.done() for each in flex)
        replies = await asyncio.gather(*flex)
        assert {reply.json()["result"]["service_tier"] for reply in replies} == {"flex"}
        served = statuses(await asyncio.gather(*ordinary)).count(200)
        assert Decimal((await own.total())["cost"]) == served + 4


async def test_a_flex_request_waits_for_its_rate_limit(tiny, monkeypatch):
    monkeypatch.setattr("router.flex._LONGEST_BACKOFF_SECONDS", 0.01)
    async with company(tiny) as acme:
        own = await acme.key(requests_per_minute=1)
        assert statuses([await own.run(item("x")) for _ in range(2)]) == [200, 429]
        waiting = asyncio.create_task(own.run(item("x", service_tier="flex")))
        assert not (await asyncio.wait([waiting], timeout=0.2))[0]
        await acme.call("PATCH", f"/admin/keys/{own.key_id}", requests_per_minute=None)
        assert (await waiting).status_code == 200


async def test_a_list_of_prompts_ends_at_its_budget(tiny, monkeypatch):
    monkeypatch.setattr("router.api.openai.prompt_list._RUNNING_CHOICES", 1)
    async with company(tiny) as acme:
        capped = await acme.key(budget=daily(3))
        reply = await acme.rig.post(["x"] * 10, max_tokens=4, headers=capped.headers)
        assert (reply.status_code, reply.json()["error"]["code"]) == (429, "insufficient_quota")
        assert (await acme.call("GET", f"/admin/keys/{capped.key_id}"))["budget"]["spent"] == "3"


@pytest.mark.parametrize("quota", [{"budget": daily(1)}, {"requests_per_minute": 1}])
async def test_a_list_of_prompts_is_not_tokenized_for_a_key_that_must_wait(tiny, quota):
    async with company(tiny) as acme:
        headers = (await acme.key(**quota)).headers
        assert (await acme.rig.post("x", headers=headers)).status_code == 200
        reply = await acme.rig.post(["x", [10**6]], headers=headers)  # reading it would give a 400
        assert reply.status_code == 429
        assert ("x-ratelimit-limit-requests" in reply.headers) == ("budget" not in quota)


async def test_a_flex_request_ends_unbilled_when_its_client_leaves_or_its_router_drains(tiny):
    async with company(tiny) as acme:
        own, service = await acme.key(requests_per_minute=1), acme.rig.service
        flex, request = service.models[0].flex, item("x", service_tier="flex")
        assert (await own.run(request)).status_code == 200
        leaving = asyncio.create_task(own.run(request))
        await eventually(lambda: flex.accounts)
        leaving.cancel()
        await eventually(lambda: not flex.accounts)

        service.settings = replace(service.settings, drain_seconds=3600)
        waiting = asyncio.create_task(own.run(request))
        await eventually(lambda: flex.accounts)
        async with asyncio.timeout(30):
            await service.drain()
        assert (await waiting).status_code == 503
        assert (await own.total())["requests"] == 1


async def test_a_flex_request_between_tries_never_starts_once_its_key_is_revoked(tiny, monkeypatch):
    monkeypatch.setattr("router.flex._LONGEST_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr("router.open_calls._LAST_WRITE_SECONDS", 30)
    async with company(tiny) as acme:
        own, service, tries = await acme.key(), acme.rig.service, []
        dispatcher = service.fleet.dispatcher

        def refuse(state, now):
            tries.append(state)
            dispatcher.fail(state, busy())

        with monkeypatch.context() as patch:
            patch.setattr(dispatcher, "_place", refuse)
            waiting = asyncio.create_task(own.run(item("x", service_tier="flex")))
            await eventually(lambda: tries and not dispatcher.requests)
            service.calls.revoke({own.key_id})
        assert (await waiting).status_code == 401


async def test_a_flex_request_wakes_a_group_that_is_scaled_to_zero(tiny):
    spec = group(impatient(tiny), "decode", replicas=0, bounds=Bounds(min=0, max=1))
    async with Rig(spec) as rig:
        waiting, reports = rig.post("x", service_tier="flex"), rig.directory.pressures.values()
        await eventually(lambda: any(own.is_wanted for report in reports for own in report))
        await rig.start("decode-0", spec)
        assert (await waiting).json()["service_tier"] == "flex"
