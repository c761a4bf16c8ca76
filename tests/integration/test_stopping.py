"""Draining, revoking and losing a router: which streams end, and what is billed for them."""

import asyncio
import time
from contextlib import asynccontextmanager, closing
from decimal import Decimal

import pytest
from grpc import StatusCode
from msgspec.structs import replace

from baton.specs import Price
from baton.v1 import inference_pb2, inference_pb2_grpc
from cluster.routers import Probe, drain_routers, probe_routers
from router.accounts.keys import id_of, revoke_key
from router.accounts.usage import Entry, record
from router.control import control_socket
from router.request import Caller, Usage
from router.settings import CONTROL_VARIABLE
from router.store.database import Database
from tests.support.batches import Account, item
from tests.support.databases import make_key, query
from tests.support.grpc import connected
from tests.support.http import events, eventually
from tests.support.rig import Rig, group, impatient, paused

LONG = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True}


@pytest.fixture
def priced(tiny):
    return replace(impatient(tiny), price=Price(input=Decimal(1), output=Decimal(1)))


@asynccontextmanager
async def held_midway(rig, *requests):
    """Pauses the worker once each request has output. Yields their states, in no order."""
    fleet = rig.service.fleet

    def states():
        found = [each.state for each in fleet.generations.values() if each.state.log.generated]
        return len(found) == len(requests) and found

    found = await eventually(states)
    with paused(rig.decode):
        yield found


def stored(rig):
    columns = "outcome, output_tokens, output_price"
    return [tuple(row) for row in query(rig.settings.database, f"SELECT {columns} FROM usage")]


def daily(rig):
    columns = "requests, output_tokens, output_price"
    return [tuple(r) for r in query(rig.settings.database, f"SELECT {columns} FROM daily_usage")]


async def test_a_drain_refuses_new_requests_finishes_the_others_and_writes_their_usage(
    priced, tmp_path_factory, monkeypatch
):
    monkeypatch.setenv(CONTROL_VARIABLE, str(folder := tmp_path_factory.mktemp("c")))
    async with Rig(group(priced, "decode")) as rig, control_socket(rig.service):
        with paused(rig.decode):
            stream = rig.post("Hi", stream=True, max_tokens=30)
            await eventually(lambda: rig.service.fleet.generations)
            assert await asyncio.to_thread(probe_routers, folder, 30) == [Probe(True, 1, 1)]
            drain = asyncio.create_task(asyncio.to_thread(drain_routers, folder, 60))
            await eventually(lambda: rig.service.is_stopping)
            refused = await rig.post("Hi")
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "2")
            gets = [await rig.http.get(path) for path in ("/health", "/admin/status")]
            assert ([reply.status_code for reply in gets], drain.done()) == ([503, 200], False)
        assert await drain == [Probe(False, 1, 0)]
        assert stored(rig) == [("completed", 30, "1")]
        assert events((await stream).text)[-1] == "[DONE]"


async def test_at_the_end_of_a_drain_a_stream_pays_for_what_it_got_and_a_whole_reply_is_free(
    priced,
):
    async with Rig(group(priced, "decode"), drain_seconds=0.1) as rig:
        usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        stream, whole = rig.post(**LONG | usage, stream=True), rig.post(**LONG)
        async with held_midway(rig, stream, whole):
            await rig.service.drain()
        *_, last, failure = events((await stream).text)
        assert (failure["error"]["code"], (await whole).status_code) == ("router_stopping", 503)
        bills = {price: tokens for _, tokens, price in stored(rig)}
        assert bills.keys() == {"0", "1"}
        assert bills["1"] >= last["usage"]["completion_tokens"] > 0


async def test_a_streams_usage_is_stored_as_it_goes_and_counted_once(priced, location, monkeypatch):
    monkeypatch.setattr("router.accounts.ledger.CHECKPOINT_SECONDS", 0.05)
    async with Rig(group(priced, "decode"), database=location) as rig:
        stream = rig.post("Hi", stream=True, max_tokens=300)
        async with held_midway(rig, stream) as (state,):
            await eventually(lambda: stored(rig) == [("unfinished", state.log.generated, "1")])
            assert 0 < daily(rig)[0][1] < 300
        await stream
        await eventually(lambda: stored(rig) == [("completed", 300, "1")])
        assert daily(rig) == [(1, 300, "1")]


async def test_a_stream_that_fails_after_a_checkpoint_is_still_free(priced, location):
    async with Rig(group(priced, "decode"), database=location) as rig:
        stream = rig.post(**LONG, stream=True)
        async with held_midway(rig, stream) as (state,):
            rig.service.ledger.checkpoint()
            await rig.service.ledger.flush()
            assert [price for *_, price in daily(rig)] == ["1"]
        await rig.stop("decode-0")
        assert "error" in events((await stream).text)[-1]
        await rig.service.ledger.flush()
        assert daily(rig) == [(1, state.log.generated, "0")]


async def test_revoking_a_key_stops_its_streams_and_no_others(priced):
    async with Rig(group(priced, "decode")) as rig, connected(rig) as channel:
        secret = make_key(rig.settings.database, "acme")
        leaked, kept = Account(rig.http, "tiny", "acme", secret), Account.new(rig, "acme")
        await rig.service.authenticator.refresh()
        stream = rig.post(**LONG, stream=True, headers=leaked.headers)
        whole = asyncio.create_task(leaked.run(item("Hi", 4000)))
        user = {"role": "ROLE_USER", "content": [{"text": "Hi"}]}
        request = inference_pb2.ChatRequest(messages=[user], max_tokens=3000, ignore_eos=True)
        stub = inference_pb2_grpc.InferenceStub(channel)
        call = stub.StreamChat(request, metadata=list(leaked.headers.items()))
        other = asyncio.create_task(kept.run(item("Hi", 400)))
        async with held_midway(rig, stream, whole, call, other):
            with closing(Database(rig.settings.database)) as database, database.writing() as own:
                revoke_key(own, id_of(secret), time.time())
            assert "revoked" in events((await stream).text)[-1]["error"]["message"]
            assert (await whole).status_code == 401
            with pytest.raises(Exception, match="revoked"):
                [chunk async for chunk in call]
            assert await call.code() == StatusCode.UNAUTHENTICATED
        assert (await other).status_code == 200
        await rig.service.ledger.flush()
        assert [(requests, price) for requests, _, price in daily(rig)] == [(4, "1")]


async def test_a_requests_own_time_limit_ends_it_with_an_error_in_json(tiny):
    async with Rig(group(tiny, "decode")) as rig:
        with paused(rig.decode):
            reply = await rig.post("Hi", headers={"x-request-timeout-seconds": "0.5"})
        assert (reply.status_code, reply.json()["error"]["code"]) == (408, "request_timeout")


async def test_one_models_outage_fails_only_its_own_health(tiny):
    other = group(replace(tiny, name="other"), "decode", name="second")
    async with Rig(group(tiny, "decode"), other) as rig:

        async def health(*names):
            replies = [await rig.http.get("/health", params={"model": name}) for name in names]
            return [(reply.status_code, reply.json()["status"]) for reply in replies]

        assert await health("", "other") == [(200, "ok")] * 2
        await rig.stop("second-0")
        await eventually(lambda: len(rig.service.fleet.workers) == 1)
        expected = [(200, "degraded"), (200, "ok"), (503, "unavailable")]
        assert await health("", "tiny", "other") == expected
        unknown = await rig.http.get("/health?model=x")
        assert (unknown.status_code, "tiny" in unknown.text) == (400, False)
        await rig.stop("decode-0")
        await eventually(lambda: not rig.service.fleet.workers)
        assert await health("") == [(503, "unavailable")]


def test_a_checkpoint_that_commits_late_or_twice_changes_nothing(location):
    def entry(outcome, tokens, day=0):
        used = Usage(10, 0, tokens)
        return Entry("id", 86_400 * day, Caller(), "tiny", "sync", outcome, None, used)

    writes = [("unfinished", 5), ("unfinished", 3), ("aborted", 7, 1), ("unfinished", 6)]
    for write, total in zip([*writes, writes[2]], [5, 5, 7, 7, 7], strict=True):
        with closing(Database(location)) as database, database.writing() as connection:
            record(connection, [entry(*write)])
        found = query(location, "SELECT day, requests, output_tokens FROM daily_usage")
        assert list(map(tuple, found)) == [("1970-01-01", 1, total)]
