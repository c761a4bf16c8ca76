"""The asynchronous API, with real workers."""

import asyncio
import json

import grpc
import pytest
from cloudflare import AsyncCloudflare

from baton.specs import GroupSpec
from baton.v1 import batches_pb2 as pb
from baton.v1.batches_pb2_grpc import BatchesStub
from router.batch.claims import claim
from router.settings import QueueSettings
from router.store.database import Unavailable
from tests.support.batches import Account, Receiver, item, items_running, text_of
from tests.support.databases import query
from tests.support.grpc import connected
from tests.support.http import cached, eventually
from tests.support.images import image_part, noise, user
from tests.support.rig import Rig, group, paused
from tests.support.scripted import NAME, kimi_says

SHORT_LEASES = QueueSettings(lease_seconds=1)


def texts(count, seed=""):
    return [f"{seed} request number {number}" for number in range(count)]


async def control(rig, **changes):
    reply = await rig.http.patch("/admin/queue", json=changes)
    assert reply.status_code == 200, reply.text
    return reply.json()


async def test_a_batch_gives_in_order_what_its_requests_would_have_given(tiny, location):
    async with Rig(group(tiny, "prefill"), group(tiny, "decode"), database=location) as rig:
        me, references = Account(rig.http), ["a\0'\"", 7, {"k": [1.5]}]
        good = [item(t, external_reference=r) for t, r in zip("zyx", references, strict=True)]
        bad = [{"max_tokens": 0, "external_reference": "bad"}, "text", item("x" * 5000)]
        await control(rig, paused=True)
        batch = await me.submit([good[0], *bad, good[1], good[2] | {"stream": True}])
        pending = await me.run({"request_id": batch}, "?queueRequest=true")
        assert (pending.status_code, pending.json()["result"]["status"]) == (202, "queued")
        backlog = {"model": "tiny", "account": "default", "requests": 6}
        [found] = (await control(rig, paused=False))["backlogs"]
        assert 0 < found.pop("oldest_seconds") < 60
        assert found == backlog

        result = await me.results(batch)
        assert result.keys() == {"responses", "usage"}
        assert [each["id"] for each in result["responses"]] == list(range(6))
        first, *failed, second, third = result["responses"]
        for request, response in zip(good, (first, second, third), strict=True):
            assert response["external_reference"] == request["external_reference"]
            assert text_of(response) == text_of((await me.run(request)).json())
        assert [(f["success"], f["error"]["code"]) for f in failed] == [
            (False, code) for code in (5006, 5006, 5021)
        ]
        assert failed[0]["external_reference"] == "bad"
        assert result["usage"]["completion_tokens"] == 12
        summary = await me.progress(batch)
        assert [summary[name] for name in ("status", "succeeded", "failed")] == ["succeeded", 3, 3]


async def test_items_have_tools_images_reasoning_and_formats(scripted):
    me = Account(scripted.http, NAME)
    scripted.say(kimi_says("On it.", ("f", {}), reasoning="Hm."))
    rich = {"messages": [user(image_part(noise(56, 56)))], "tools": [{"name": "f"}], "n": 2}
    held = {"prompt": "Hi", "thinking": False, "structured_outputs": {"choice": ["yes"]}}
    called, chosen = await me.responses([rich, held])
    for choice in called["result"]["choices"]:
        message = choice["message"]
        assert (message["reasoning"], message["content"]) == ("Hm.", "On it.")
        assert message["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}
    assert len(called["result"]["choices"]) == 2
    assert any(submit.images for submit in scripted.submits)
    assert text_of(chosen) == "yes"


async def test_cloudflares_client_submits_and_polls(scripted):
    scripted.say("Hello.")
    url = f"http://127.0.0.1:{scripted.port}/client/v4"
    async with AsyncCloudflare(api_token="any", base_url=url) as client:
        body = {"requests": [{"prompt": "Hi", "thinking": False}]}
        result = await client.ai.run(
            NAME, account_id="me", extra_body=body, extra_query={"queueRequest": True}
        )
        poll = {"request_id": result["request_id"]}
        while "responses" not in result:
            result = await client.ai.run(NAME, account_id="me", extra_body=poll)
    assert text_of(result["responses"][0]) == "Hello."


async def test_submits_are_checked_and_text_that_is_broken_stays_in_its_item(tiny):
    limits = QueueSettings(max_batch_items=3, max_batch_size=1024)
    async with Rig(group(tiny, "decode"), queue=limits) as rig:
        me = Account(rig.http)
        for reply, status, words in [
            (me.offer([]), 400, "at least one"),
            (me.run(item("x"), "?queueRequest=true"), 400, "`requests`"),
            (me.run({"requests": [item("x")]}), 400, "queueRequest=true"),
            (me.run({"requests": [item("x")]}, "?queueRequest=maybe"), 400, "queueRequest"),
            (me.offer([{}] * 4), 413, "may have 3 requests"),
            (me.offer([item("x" * 1024)]), 413, "1,024 bytes"),
            (me.run({"request_id": 5}), 400, "request_id"),
            (me.run({"request_id": "\0"}), 404, "no batch"),
            (me.get("/batches", limit=0), 400, "limit"),
            (rig.http.patch("/admin/queue", json={"pause": True}), 400, "pause"),
        ]:
            reply = await reply
            assert (reply.status_code, words in reply.text) == (status, True), reply.text
        assert (await me.run(item("x", request_id="mine"))).status_code == 200
        half = b'{"prompt":"\\ud83d","max_tokens":1,"external_reference":"\\ud83d"}'
        latin = b'{"prompt":"\xe9","external_reference":"\xe9"}'
        for broken, succeeds in ((half, True), (latin, False)):
            own, other = await me.responses(
                b'{"requests":[%b,{"prompt":"a","max_tokens":1}]}' % broken
            )
            assert (own["success"], own["external_reference"]) == (succeeds, "\ufffd")
            assert other["success"]


async def test_batches_are_idempotent_and_can_be_listed_and_cancelled(tiny, location):
    async with Rig(group(tiny, "decode"), database=location, queue=SHORT_LEASES) as rig:
        me = Account(rig.http)
        submits = (me.submit([item("a")], idempotency_key="k") for _ in range(4))
        (first,) = set(await asyncio.gather(*submits))
        await me.results(first)
        assert await me.submit([item("a")], idempotency_key="k") == first
        assert (await me.offer([item("b")], idempotency_key="k")).status_code == 422
        assert (await me.cancel(first)).json()["result"]["status"] == "succeeded"

        second = await me.submit([item("short"), item("endless", 4000, n=16)])
        while not (await me.progress(second))["succeeded"]:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        with paused(rig.decode):
            assert (await me.cancel(second)).json()["result"]["cancelled"] == 1
            await eventually(lambda: not items_running(rig.service))
        kept, dropped = (await me.results(second))["responses"]
        assert (kept["success"], dropped["error"]["code"]) == (True, 3008)
        assert (await me.total())["requests"] == 2

        page = (await me.get("/batches", limit=1)).json()
        assert (page["result"][0]["request_id"], page["result_info"]["has_more"]) == (second, True)
        page = (await me.get("/batches", limit=1, before=second)).json()
        assert (page["result"][0]["request_id"], page["result_info"]["has_more"]) == (first, False)


async def test_two_routers_share_a_batch_and_one_dies_just_after_a_claim(tiny, location):
    async with Rig(group(tiny, "decode"), database=location, queue=SHORT_LEASES) as rig:
        doomed, http = await rig.start_router()
        with paused(rig.decode):
            batch = await Account(http).submit([item(text) for text in texts(300)])
            await eventually(lambda: doomed.fleet.generations)
            await rig.stop_tasks(doomed)
        me = Account(rig.http)
        result = await me.results(batch)
        assert [(r["id"], r["success"]) for r in result["responses"]] == [
            (n, True) for n in range(300)
        ]
        total = await me.total()
        assert (total["requests"], total["output_tokens"]) == (300, 1200)


async def test_a_claim_that_committed_despite_an_error_is_requeued(tiny):
    async with Rig(group(tiny, "decode"), queue=SHORT_LEASES) as rig:
        queue, write = rig.service.queue, rig.service.queue.write

        async def lose_the_answer(job, *arguments, **options):
            if (result := await write(job, *arguments, **options)) and job is claim:
                queue.write = write
                raise Unavailable("the connection closed")
            return result

        queue.write = lose_the_answer
        assert (await Account(rig.http).responses([item("a")]))[0]["success"]
        assert queue.write == write


async def test_items_use_remote_prefill_and_do_not_evict_interactive_blocks(tiny, monkeypatch):
    monkeypatch.setattr(GroupSpec, "shares_hardware", False)
    prefill = group(tiny, "prefill", kv_blocks=200, step_tokens=256)
    async with Rig(prefill, group(tiny, "decode", kv_blocks=200, max_running=2)) as rig:
        me, pool = Account(rig.http), rig.decode.scheduler.pool
        await me.run(item("p" * 640))
        interactive, received = set(pool.hashes()), rig.decode.load().kv_bytes_received
        await me.responses(
            [item(letter * 640 + question) for letter in "abcdef" for question in "xy"]
        )
        assert rig.decode.load().kv_bytes_received > 3 * received > 0
        assert interactive <= set(pool.hashes())


async def test_an_item_outlives_its_worker_and_waits_while_there_is_none(tiny):
    async with Rig(spec := group(tiny, "decode")) as rig:
        me, request = Account(rig.http), item("long", 400)
        expected = text_of((await me.run(request)).json())
        batch = await me.submit([request])
        await eventually(
            lambda: any(own.usage.completion_tokens for own in items_running(rig.service))
        )
        await rig.restart("decode-0", spec)
        assert text_of((await me.results(batch))["responses"][0]) == expected
        assert (await me.total())["output_tokens"] == 800


async def test_items_yield_to_an_interactive_request_and_lose_no_token(tiny):
    async with Rig(group(tiny, "decode", max_running=2, kv_blocks=64)) as rig:
        me, requests = Account(rig.http), [item(text, 400) for text in texts(2)]
        expected = [text_of((await me.run(request)).json()) for request in requests]
        batch = await me.submit(requests)
        await eventually(
            lambda: sum(x.usage.completion_tokens > 0 for x in items_running(rig.service)) == 2
        )
        reply = await me.run(item("p" * 900, options={"rejectIfBusy": True}))
        assert reply.status_code == 200
        assert rig.decode.load().preemptions and not (await me.progress(batch))["succeeded"]
        result = await me.results(batch)
        assert list(map(text_of, result["responses"])) == expected
        assert result["usage"]["completion_tokens"] == 800


async def test_nothing_is_claimed_while_interactive_load_keeps_a_worker_over_the_threshold(tiny):
    async with Rig(group(tiny, "decode", max_running=4)) as rig:
        me = Account(rig.http)
        await control(rig, busy_threshold=0.4)
        interactive = rig.post("a", n=2, max_tokens=4000)
        await eventually(lambda: rig.service.fleet.workers["decode-0"].load.running == 2)
        with paused(rig.decode):
            assert rig.service.status().workers[0].busy == 0.5
            batch = await me.submit([item("x")])
            await asyncio.sleep(0.7)
            assert (await me.progress(batch))["status"] == "queued"
            await control(rig, busy_threshold=None)
            await eventually(lambda: items_running(rig.service))
        await me.results(batch)
        assert not interactive.done(), "the item ran beside the interactive request"
        interactive.cancel()


async def test_a_shared_prefix_is_computed_once_though_the_pool_holds_few(tiny):
    async with Rig(group(tiny, "decode", max_running=4, kv_blocks=100)) as rig:
        prompts = [letter * 640 + str(number) for number in range(6) for letter in "abcdef"]
        responses = await Account(rig.http).responses([item(text) for text in prompts])
        assert sum(cached(each["result"]) for each in responses) == 30 * 640


async def test_an_account_with_few_items_does_not_wait_out_one_with_many(tiny):
    async with Rig(group(tiny, "decode", max_running=4)) as rig:
        big, small = Account.new(rig, "big"), Account.new(rig, "small")
        await rig.service.authenticator.refresh()
        flood = await big.submit([item(text, 16) for text in texts(2000)])
        await small.responses([item(text, 16) for text in texts(8)])
        assert (await big.cancel(flood)).json()["result"]["succeeded"] < 500


async def test_events_are_signed_and_retried_until_accepted(tiny, location):
    with Receiver(500, 302) as receiver:
        async with Rig(
            group(tiny, "decode"), database=location, webhooks=[receiver.webhook]
        ) as rig:
            me = Account(rig.http)
            good, bad = await me.submit([item("a"), {}]), await me.submit([{}])
            await eventually(lambda: len(receiver.events) == 4)
            await eventually(lambda: not query(location, "SELECT * FROM outbox"))
    assert len(receiver.offered) == 6
    assert set(receiver.kinds(good)) == {"queued", "succeeded"}
    assert set(receiver.kinds(bad)) == {"queued", "failed"}
    (failed,) = (event for event in receiver.events.values() if event["type"].endswith("failed"))
    assert failed["source"] == {"type": "workersAi.model", "modelName": "tiny"}
    assert failed["payload"].keys() == {"requestId", "message", "internalCode", "httpCode"}
    assert failed["metadata"]["accountId"] == "default"


async def test_grpc_and_http_have_the_same_batches(scripted):
    scripted.say("Hello.")
    me = Account(scripted.http, NAME)
    chat = {"messages": [{"role": "ROLE_USER", "content": [{"text": "Hi"}]}], "thinking": False}
    given = pb.SubmitBatchRequest(requests=[{"request": chat, "external_reference": 'é"'}, {}])
    async with connected(scripted) as channel:
        stub, key = BatchesStub(channel), [("idempotency-key", "k")]

        async def results(name):
            return [each async for each in stub.Results(pb.BatchResultsRequest(request_id=name))]

        await control(scripted, paused=True)
        name = (await stub.Submit(given, metadata=key)).request_id
        assert (await stub.Submit(given, metadata=key)).request_id == name
        for call, code in [
            (results(name), "FAILED_PRECONDITION"),
            (stub.Get(pb.GetBatchRequest(request_id="other")), "NOT_FOUND"),
            (stub.Submit(pb.SubmitBatchRequest()), "INVALID_ARGUMENT"),
            (stub.Submit(pb.SubmitBatchRequest(requests=[{}]), metadata=key), "ALREADY_EXISTS"),
        ]:
            with pytest.raises(grpc.aio.AioRpcError) as refusal:
                await call
            assert refusal.value.code().name == code
        doomed = pb.CancelBatchRequest(request_id=(await stub.Submit(given)).request_id)
        assert (await stub.Cancel(doomed)).status == pb.Batch.STATUS_CANCELLED
        await control(scripted, paused=False)

        as_json = (await me.results(name))["responses"][0]
        assert as_json["result"]["choices"][0]["message"]["content"] == [{"text": "Hello."}]
        good, bad = await results(name)
        assert good.external_reference == as_json["external_reference"] == 'é"'
        assert good.response.choices[0].message.content[0].text == "Hello."
        assert (bad.id, bad.error.code, bad.HasField("external_reference")) == (1, 5006, False)
        ended = await stub.Get(pb.GetBatchRequest(request_id=name))
        assert (ended.succeeded, ended.failed, ended.HasField("ended_at")) == (1, 1, True)
        assert ended.usage.completion_tokens == good.response.usage.completion_tokens

        other = await me.submit([{"prompt": "Hi", "thinking": False, "external_reference": 7}])
        (response,) = (await me.results(other))["responses"]
        (result,) = await results(other)
        assert (result.external_reference, json.loads(result.json)) == ("7", response["result"])
        page = await stub.List(pb.ListBatchesRequest(limit=2))
        assert [each.request_id for each in page.batches] == [other, doomed.request_id]
        assert page.has_more
