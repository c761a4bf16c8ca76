"""Stopping batches, by revocation, by an admin or by a drain; and sharing a router between them."""

import asyncio
import json
import time
from contextlib import ExitStack, closing
from decimal import Decimal

import pytest
from msgspec.structs import replace

from baton.specs import Price
from router.accounts.keys import id_of, revoke_key
from router.batch.acks import settle
from router.batch.attempt import Attempt
from router.batch.consumer import Consumer
from router.batch.revocation import revoke
from router.batch.submissions import Item, Submission, submit
from router.errors import busy
from router.request import Caller
from router.settings import Settings
from router.store.database import Database, Unavailable
from tests.integration.test_outages import filled, small_disk
from tests.support.batches import Account, Receiver, item, items_running
from tests.support.databases import make_key, query
from tests.support.http import eventually
from tests.support.rig import Rig, group, paused


async def accounts(rig, *names):
    made = [Account.new(rig, name, is_admin=name == "root") for name in names]
    await rig.service.authenticator.refresh()
    return made


def stall(rig, account):
    """Holds the account's items before they reach a worker, until the gate is set."""
    (model,), gate, stalled = rig.service.models, asyncio.Event(), []

    async def start_later(request, record, start=model.start):
        if request.caller.account == account:
            stalled.append(request)
            await gate.wait()
        return await start(request, record)

    model.start = start_later
    return gate, stalled


@pytest.fixture
def consumers(monkeypatch):
    """Those of the routers that the test starts."""
    made, run = [], Consumer.run
    monkeypatch.setattr(Consumer, "run", lambda self: made.append(self) or run(self))
    return made


async def test_revoking_a_key_stops_its_items_and_no_other_keys(tiny, location):
    with Receiver() as receiver:
        settings = {"database": location, "webhooks": [receiver.webhook]}
        async with Rig(group(tiny, "decode"), **settings) as rig:
            leaked, kept = await accounts(rig, "acme", "acme")
            with paused(rig.decode):
                own = await kept.submit([item("mine")])
                await eventually(lambda: items_running(rig.service))
                doomed = await leaked.submit([item(str(number)) for number in range(300)])
                await eventually(lambda: len(items_running(rig.service)) > 1)
                await asyncio.to_thread(revoke, rig.service.database, leaked.key_id)
                await eventually(lambda: len(items_running(rig.service)) == 1)
            assert (await kept.results(own))["responses"][0]["success"]
            assert (await kept.progress(doomed))["cancelled"] == 300
            assert (await kept.total())["requests"] == 1
            await eventually(lambda: "failed" in receiver.kinds(doomed))


async def test_a_router_cancels_the_batches_that_a_revocation_has_left(tiny, location):
    async with Rig(group(tiny, "decode"), database=location) as rig:
        leaked, root = await accounts(rig, "acme", "root")
        await rig.http.patch("/admin/queue", json={"paused": True}, headers=root.headers)
        await leaked.submit([item("x")])
        await rig.service.database.write(revoke_key, leaked.key_id, time.time())
        await eventually(lambda: query(location, "SELECT status FROM batches") == [("cancelled",)])


async def test_only_an_admin_lists_and_cancels_other_accounts_batches(tiny, location):
    async with Rig(group(tiny, "decode"), database=location) as rig:
        a, b, root = await accounts(rig, "a", "b", "root")

        async def admin(path, method="GET", caller=root, **given):
            url = f"/admin/batches{path}"
            return await rig.http.request(method, url, params=given, headers=caller.headers)

        async def listed(**given):
            page = (await admin("", **given)).json()
            return [each["request_id"] for each in page["batches"]], page["has_more"]

        await rig.http.patch("/admin/queue", json={"paused": True}, headers=root.headers)
        first, second, third = [await own.submit([item("x")]) for own in (a, b, a)]
        assert await listed(limit=2) == ([third, second], True)
        assert await listed(limit=2, before=second) == ([first], False)
        assert await listed(account="a") == ([third, first], False)
        for call, status in [
            (admin("", caller=a), 403),
            (admin(f"/{second}", caller=a), 403),
            (admin(f"/{second}/cancel", "POST", caller=a), 403),
            (a.cancel(second), 404),
            (root.run({"request_id": second}), 404),  # results are the account's alone
            (admin("/other"), 404),
            (admin("", account="\0"), 400),
        ]:
            assert (await call).status_code == status
        owner = {"account": "b", "key_id": b.key_id}
        assert (await admin(f"/{second}")).json() == await b.progress(second) | owner
        assert (await admin(f"/{second}/cancel", "POST")).json()["status"] == "cancelled"
        assert (await b.progress(second))["cancelled"] == 1


async def test_a_drain_finishes_running_items_and_leaves_the_queue(tiny, location, consumers):
    async with Rig(group(tiny, "decode", max_running=2), database=location) as rig:
        me = Account(rig.http)
        with paused(rig.decode):
            batch = await me.submit([item(str(number)) for number in range(50)])
            running = consumers[0]._running.values()
            await eventually(lambda: sum(attempt.is_generating for attempt, _ in running) == 2)
            drain = asyncio.create_task(consumers[0].drain(3600))
            await asyncio.sleep(0)
        await drain
        assert (await me.progress(batch))["succeeded"] == 2
        assert query(location, "SELECT count(*) FROM usage") == [(2,)]
        assert query(location, "SELECT DISTINCT holder, strikes FROM tasks") == [(None, 0)]


async def test_a_drain_gives_back_what_does_not_end_in_time(tiny, location, consumers):
    async with Rig(group(tiny, "decode"), database=location) as rig:
        me = Account(rig.http)
        with paused(rig.decode):
            batch = await me.submit([item("x")])
            await eventually(lambda: items_running(rig.service))
            await consumers[0].drain(0.05)
            assert not items_running(rig.service)
            assert query(location, "SELECT holder, strikes FROM tasks") == [(None, 0)]
        await rig.start_router()
        assert (await me.results(batch))["responses"][0]["success"]
        assert (await me.total())["requests"] == 1


async def test_a_router_that_starts_on_a_full_disk_serves_and_loses_nothing(tiny, tmp_path):
    with small_disk(tmp_path, "4m"), ExitStack() as outage:
        key = make_key(location := str(tmp_path / "baton.db"), "acme")
        with closing(Database(location)) as database, database.writing() as connection:
            body = Item(json.dumps(item("before")).encode(), None, b"")
            given = Submission(Caller("acme", id_of(key)), "tiny", "http", [body], None)
            batch = submit(connection, given, Settings(database=location), time.time()).id
        outage.enter_context(filled(tmp_path))
        async with Rig(group(tiny, "decode"), database=location) as rig:
            me = Account(rig.http, "tiny", "acme", key)
            assert (await me.run(item("during"))).status_code == 200
            assert (await me.progress(batch))["status"] == "queued"
            refused = await me.offer([item("refused")])
            assert (refused.status_code, "has a full disk" in refused.text) == (503, True)
            outage.close()
            assert (await me.results(batch))["responses"][0]["success"]
            assert (await me.total())["requests"] == 2


async def test_items_that_are_slow_to_prepare_hold_up_no_other_account(tiny, monkeypatch):
    monkeypatch.setattr("router.batch.consumer._PLACING_SECONDS", 3600)
    async with Rig(group(tiny, "decode", max_running=4)) as rig:
        slow, quick = await accounts(rig, "slow", "quick")
        gate, stalled = stall(rig, "slow")
        batch = await slow.submit([item(text) for text in "abcdef"])
        await eventually(lambda: len(stalled) == 4)
        assert all(each["success"] for each in await quick.responses([item(t) for t in "xyz"]))
        gate.set()
        await slow.results(batch)


async def test_decoded_items_and_pages_of_results_are_in_the_routers_budget(tiny, monkeypatch):
    monkeypatch.setattr("router.batch.attempt._BACKOFF_SECONDS", 0.02)
    async with Rig(group(tiny, "decode"), memory=256 << 20) as rig:
        me, budget = Account(rig.http), rig.service.memory
        gate, stalled = stall(rig, "default")
        await rig.http.patch("/admin/queue", json={"paused": True})
        bulky = item("x", padding=[0] * 400_000, external_reference="r" * 1_000_000)  # 58 MiB
        batches = [await me.submit([bulky]) for _ in range(3)]
        await rig.http.patch("/admin/queue", json={"paused": False})
        leased = "SELECT count(*) FROM batches WHERE status = 'running'"
        await eventually(
            lambda: len(stalled) == 2 and query(rig.settings.database, leased) == [(3,)]
        )
        assert 100 << 20 < budget.size - budget.free <= budget.size / 2
        gate.set()
        for batch in batches:
            assert (await me.results(batch))["responses"][0]["success"]

        held, read = [], rig.service.queue.results
        rig.service.queue.results = lambda *page: (
            held.append(budget.size - budget.free) or read(*page)
        )
        await me.results(batches[0])
        assert held[0] > 3_000_000
        await eventually(lambda: budget.free == budget.size)


async def test_an_item_waits_out_a_router_that_is_short_of_memory(tiny, monkeypatch):
    monkeypatch.setattr("router.batch.attempt._BACKOFF_SECONDS", 0)
    async with Rig(group(tiny, "decode")) as rig:
        (model,), refusals = rig.service.models, [busy() for _ in range(12)]

        async def refuse(request, record, start=model.start):
            if refusals:
                raise refusals.pop()
            return await start(request, record)

        model.start, me = refuse, Account(rig.http)
        assert (await me.responses([item("x")]))[0]["success"]
        assert (refusals, (await me.total())["requests"]) == ([], 1)


async def test_an_item_that_the_router_fails_after_its_worker_ended_is_free(tiny, monkeypatch):
    monkeypatch.setattr(Attempt, "_render", None)
    priced = replace(tiny, price=Price(input=Decimal(1), output=Decimal(1)))
    async with Rig(group(priced, "decode")) as rig:
        me = Account(rig.http)
        assert (await me.responses([item("x")]))[0]["error"]["code"] == 5001
        total = await me.total()
        assert (total["output_tokens"], total["cost"]) == (4, "0")


async def test_an_account_claims_no_more_bodies_than_its_share(tiny, monkeypatch):
    monkeypatch.setattr("router.batch.consumer.BODY_BYTES", 70_000)
    monkeypatch.setattr("router.batch.consumer._PLACING_SECONDS", 0)
    async with Rig(group(tiny, "decode")) as rig:
        big, small = await accounts(rig, "big", "small")
        gate, stalled = stall(rig, "big")
        batch = await big.submit([item(text, padding="x" * 10_000) for text in "abcdefgh"])
        await eventually(lambda: len(stalled) >= 3)
        assert (await small.responses([item("x")]))[0]["success"]
        assert len(stalled) == 3
        gate.set()
        assert all(each["success"] for each in (await big.results(batch))["responses"])


async def test_unwritten_results_are_bounded_and_none_is_lost(tiny, monkeypatch, consumers):
    monkeypatch.setattr("router.batch.ack_buffer.RESULT_BYTES", 100)
    monkeypatch.setattr("router.batch.ack_buffer._RETRY_SECONDS", 0.01)
    monkeypatch.setattr("router.batch.attempt._INLINE_TOKENS", 4)
    async with Rig(group(tiny, "decode")) as rig:
        queue, write, me = rig.service.queue, rig.service.queue.write, Account(rig.http)

        async def refuse_results(job, *arguments, **options):
            if job is settle:
                raise Unavailable("its disk is full")
            return await write(job, *arguments, **options)

        queue.write = refuse_results
        batch = await me.submit([item(text, tokens) for text in "abc" for tokens in (4, 5)])
        await eventually(lambda: sum(bool(s.log.ended) for s in items_running(rig.service)) == 5)
        await eventually(lambda: consumers[0]._acks.pending)
        assert len(consumers[0]._acks.pending) == 1
        queue.write = write
        assert all(each["success"] for each in (await me.results(batch))["responses"])
        assert (await me.total())["output_tokens"] == 27
