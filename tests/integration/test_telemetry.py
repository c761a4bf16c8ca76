"""Traces, totals, metrics and log lines, from real workers and routers."""

import asyncio
import json
import logging
from collections import Counter

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from router.accounts.keys import create_key
from tests.support.grpc import connected
from tests.support.http import eventually
from tests.support.otlp import Collector, number
from tests.support.rig import Rig, group, paused
from tests.support.submits import prompt

REMOTE = {"x-baton-prefill": "prefill-0", "x-baton-decode": "decode-0"}
RUN = "/client/v4/accounts/default/ai/run/tiny"
PARENT = "1" * 16


@pytest.fixture
def collector(request, monkeypatch):
    own = {
        "OTEL_BSP_SCHEDULE_DELAY": "20",
        "OTEL_METRIC_EXPORT_INTERVAL": "100",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-token=open%20sesame",
        "OTEL_SERVICE_NAME": "mine",
    }
    with Collector(getattr(request, "param", "http/protobuf")) as found:
        for name, value in (found.environment | own).items():
            monkeypatch.setenv(name, value)
        yield found


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.DEBUG, "router")
    return lambda: [
        json.loads(r.getMessage()) for r in caplog.records if r.name == "router.requests"
    ]


def parent(digit):
    return {"traceparent": f"00-{digit * 32}-{PARENT}-01"}


async def trace(collector, digit):
    """The root, and all spans by name. The root is the last to be sent."""
    await eventually(lambda: [s for s in collector.spans(digit * 32) if s.parent == PARENT])
    *spans, root = collector.spans(digit * 32)
    by_id, named = {span.id: span for span in (root, *spans)}, {}
    for span in spans:
        assert by_id[span.parent].start <= span.start <= span.end <= by_id[span.parent].end
        named.setdefault(span.name, []).append(span)
    return root, named


async def scrape(http):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples]
    return lambda name, **labels: sum(
        s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
    )


async def test_a_trace_shows_each_attempt_and_how_its_blocks_came(tiny, collector, lines):
    async with Rig(group(tiny, "prefill"), group(tiny, "decode", replicas=2)) as rig:
        reply = await rig.post(prompt(200), headers=REMOTE | parent("a"))
        root, spans = await trace(collector, "a")
        assert {name: len(own) for name, own in spans.items()} == dict.fromkeys(
            ["router", "attempt", "prefill", "transfer", "decode"], 1
        )
        (prefill,), (transfer,), (decode,) = spans["prefill"], spans["transfer"], spans["decode"]
        assert prefill.start < transfer.start < transfer.end <= decode.start < decode.end
        assert prefill.facts["baton.worker.id"] == transfer.facts["baton.transfer.source"]
        assert transfer.facts["baton.transfer.bytes"] == rig.decode.load().kv_bytes_received > 0
        assert (root.name, root.resource["service.name"]) == ("text_completion tiny", "mine")
        assert {
            "gen_ai.usage.input_tokens": 200,
            "gen_ai.usage.output_tokens": 8,
            "gen_ai.response.finish_reasons": ["length"],
            "http.route": "/v1/completions",
            "baton.request.id": reply.headers["x-request-id"],
        }.items() <= root.facts.items()
        (line,) = lines()
        assert (line["request_id"], line["trace_id"]) == (reply.headers["x-request-id"], "a" * 32)
        assert collector.headers[0]["x-token"] == "open sesame"

        rig.decode.exchange._shards.read = lambda *_: asyncio.sleep(0)  # a read that fails
        with paused(rig.decode):
            post = rig.post(prompt(200, "other"), headers=REMOTE | parent("b"))
            await eventually(lambda: rig.service.fleet.generations)
            (state,) = rig.service.fleet.dispatcher.requests.values()
            await eventually(lambda: "decode-0" in state.timeline.attempts[0].starts)
            await rig.decode._server.stop(grace=None)
        assert (await post).status_code == 200
        root, spans = await trace(collector, "b")
        attempts = [(s.facts["baton.worker.id"], s.error) for s in spans["attempt"]]
        assert attempts == [("decode-0", "the worker was lost"), ("decode-1", "")]
        assert (spans["transfer"][0].error, root.error) == ("the read failed", "")
        total = await scrape(rig.http)
        assert total("baton_failovers_total") == 1
        assert total("baton_transfers_total", outcome="failed") == 1


async def test_draft_tokens_are_counted_once_by_two_routers_and_outlive_their_worker(tiny):
    async def copy(worker):
        body = {"max_tokens": 40, "logit_bias": {7: 100}, "headers": {"x-baton-decode": worker}}
        assert (await rig.post([7] * 40, **body)).status_code == 200

    async with Rig(group(tiny, "decode", replicas=2, draft_tokens=8)) as rig:
        await copy("decode-0")
        await rig.http.get("/metrics")
        _, http = await rig.start_router()
        await copy("decode-1")
        workers = (await rig.http.get("/admin/status")).json()["workers"]
        counts = [worker["drafts"]["context"] for worker in workers]
        assert [own["accepted"] for own in counts] == [w["accepted_drafts"] for w in workers]
        assert all(own["accepted"] for own in counts)
        sums = {name: sum(own[name] for own in counts) for name in ("drafted", "accepted")}
        await rig.decode._server.stop(grace=None)
        await eventually(lambda: len(rig.service.fleet.workers) == 1)
        for client in (http, rig.http):
            total = await scrape(client)
            assert total("baton_drafted_tokens_total", source="context") == sums["drafted"]
            assert total("baton_accepted_drafts_total") == sums["accepted"]
        assert (await http.get("/admin/status")).json()["totals"]["tiny"]["drafts"][
            "context"
        ] == sums


@pytest.mark.parametrize("collector", ["grpc"], indirect=True)
async def test_totals_are_the_clusters_at_any_router_and_outlive_one(tiny, collector):
    async with Rig(group(tiny, "decode", replicas=2)) as rig:
        other, http = await rig.start_router()
        for client, worker in ((rig.http, "decode-0"), (http, "decode-0"), (http, "decode-1")):
            await rig.post(prompt(200), http=client, headers={"x-baton-decode": worker})
        await rig.post(prompt(9), http=http, logit_bias={10**6: 1})
        counts = other.observer.cluster_metrics.counters["tiny"].counts
        await eventually(lambda: counts["requests", "refused"])
        await rig.http.get("/metrics")
        status = (await http.get("/admin/status")).json()
        totals = status["totals"]["tiny"]
        assert (await rig.http.get("/admin/status")).json()["totals"] == status["totals"]
        assert status["routers"] == 2
        assert totals["requests"] == {"completed": 3, "aborted": 0, "failed": 0, "refused": 1}
        assert totals["tokens"] == {"input": 600, "cached_input": 384, "output": 24}
        assert totals["cached_by_tier"] == {"device": 192, "peer": 192, "host": 0, "disk": 0}
        assert [sum(totals[name]["counts"]) for name in ("ttft", "inter_token")] == [3, 21]

        def exported():
            found = [m for _, m in collector.exports() if number(m["baton.requests"]) == 4]
            return found[-1] if found else None

        metrics = await eventually(exported)
        assert number(metrics["baton.kv.blocks"]) == 2 * 512
        assert metrics["gen_ai.server.time_to_first_token"].histogram.data_points[0].count == 3
        assert other.observer._pusher._thread is None  # only one of them sends

        await rig.drained()
        await rig.stop_tasks(rig.service)
        await rig.service.observer.close()
        await eventually(lambda: other.observer._pusher._thread)
        await eventually(lambda: number(collector.exports()[-1][1]["baton.routers"]) == 1)
        assert len({json.dumps(resource) for resource, _ in collector.exports()}) == 1
        rig.service, rig.http = await rig.start_router()
        assert (await rig.http.get("/admin/status")).json()["totals"] == status["totals"]
        assert len(rig.directory.snapshot_keys()) == 4  # one for each router, and the archive

        rig.directory.snapshot_keys = None
        assert (await http.get("/metrics")).status_code == 503
        assert (await http.get("/admin/status")).json()["totals"] == status["totals"]


async def test_tokens_loaded_from_a_tier_are_counted_as_its_hits(tiny):
    async with Rig(group(tiny, "decode", kv_blocks=16, host_blocks=64)) as rig:
        for seed in ("first", "second", "first"):
            reply = await rig.post(prompt(230, seed))
            await rig.drained()
        total, usage = await scrape(rig.http), reply.json()["usage"]
        from_host = total("baton_cached_tokens_total", tier="host")
        assert from_host == 16 * rig.decode.offload.blocks_loaded
        assert total("baton_cached_tokens_total") == usage["prompt_tokens_details"]["cached_tokens"]
        assert total("baton_kv_blocks", tier="host") == 64 > rig.decode.offload.blocks_loaded > 0


async def test_each_request_has_one_line_with_no_prompt_or_key(tiny, collector, lines, caplog):
    private = "my private words"
    async with Rig(group(tiny, "decode")) as rig, connected(rig) as channel:
        secret = await rig.service.database.write(create_key, "default", 0)
        await rig.service.authenticator.refresh()
        rig.http.headers["authorization"] = f"Bearer {secret}"
        body = {"messages": [{"role": "user", "content": private}], "max_tokens": 2}
        odd = b'a"b\\n\x85{'
        for path, sent, headers in [
            ("/v1/chat/completions", body, {"x-request-id": odd}),
            ("/v1/messages", body | {"model": private}, {}),
            ("/v1/chat/completions", body, {"authorization": f"Bearer {secret}0"}),
            (f"/{private}", body, {}),
            (f"{RUN}?queueRequest=true", {"requests": [body]}, {}),
        ]:
            await rig.http.post(path, json=sent, headers=headers)
        assert (await rig.http.get("/metrics")).status_code == 403
        await rig.http.get("/v1/models")

        chat = pb.ChatRequest(messages=[{"role": "ROLE_USER", "content": [{"text": private}]}])
        chat.max_tokens = 2
        metadata = {"authorization": f"Bearer {secret}"} | parent("c")
        reply = await InferenceStub(channel).Chat(chat, metadata=list(metadata.items()))
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await InferenceStub(channel).Chat(chat)
        root, spans = await trace(collector, "c")
        assert root.facts["baton.request.id"] == reply.id
        assert spans["prefill"][0].facts["baton.prefill.local"]

        with paused(rig.decode):
            post = rig.post(private)
            await eventually(lambda: rig.decode.load().running)
            post.cancel()
            await eventually(lambda: any(line["outcome"] == "aborted" for line in lines()))
        await eventually(lambda: len(lines()) >= 10)

    assert Counter(
        (x["protocol"], x.get("status"), x.get("error"), x["outcome"]) for x in lines()
    ) == {
        ("http", 200, None, "completed"): 1,
        ("http", 404, "model_not_found", "refused"): 1,
        ("http", 401, "invalid_api_key", "refused"): 1,
        ("http", 404, "unknown_url", "refused"): 1,
        ("http", 202, None, "completed"): 1,
        ("http", 403, "forbidden", "refused"): 1,
        ("http", None, None, "aborted"): 1,
        ("batch", None, None, "completed"): 1,
        ("grpc", None, None, "completed"): 1,
        ("grpc", None, "invalid_api_key", "refused"): 1,
    }
    ids = {line["request_id"] for line in lines()}
    assert {odd.decode("latin-1"), refusal.value.trailing_metadata()["x-request-id"]} <= ids
    traced = {line["trace_id"] for line in lines() if "trace_id" in line}
    assert len(traced) == 7
    assert traced == {span.trace for span in collector.spans()}
    told = caplog.text + repr(collector.received)
    assert "private" not in told
    assert secret.rpartition("_")[2] not in told
