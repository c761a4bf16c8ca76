"""The HTTP routes: reply shapes, bad input, overload, and clients that stall or disconnect."""

import asyncio
import json
import socket

import msgspec
import pytest

from baton.specs import SamplingOptions
from router.api.http import delivery
from router.limits import MAX_BODY_BYTES
from tests.support.http import events, eventually, streamed_text
from tests.support.rig import Rig, group, impatient, paused
from tests.support.submits import prompt

RUN = "/client/v4/accounts/me/ai/run/tiny"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 5, "ignore_eos": True}
LETTERS = {"logit_bias": dict.fromkeys(range(97, 123), 100), "seed": 5}


@pytest.fixture
async def rig(tiny):
    async with Rig(group(tiny, "decode")) as rig:
        yield rig


async def test_the_run_route_wraps_a_chat_completion_and_ends_streams_with_totals(rig):
    whole = (await rig.http.post(RUN, json=HELLO | LETTERS)).json()
    assert (whole["success"], whole["errors"], whole["messages"]) == (True, [], [])
    assert "response" not in whole["result"]
    reply = await rig.http.post(RUN, json=HELLO | LETTERS | {"stream": True})
    assert reply.headers["content-type"] == "text/event-stream"
    opening, *_, finish, usage, tail, done = frames = events(reply.text)
    assert opening["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert (finish["choices"][0]["delta"], finish["choices"][0]["finish_reason"]) == ({}, "length")
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 5)
    assert (tail, done) == ({"response": "", "usage": usage["usage"]}, "[DONE]")
    assert streamed_text(frames) == whole["result"]["choices"][0]["message"]["content"]


@pytest.mark.parametrize("asked", [True, False])
async def test_a_chat_stream_always_has_usage_and_choices(rig, asked):
    body = HELLO | {"stream": True, "n": 2, "stream_options": {"include_usage": asked}}
    *frames, done = events(
        (await rig.http.post(f"/client/v4/accounts/me/ai{CHAT}", json=body)).text
    )
    assert [("usage" in frame) for frame in frames] == [False] * (len(frames) - 1) + [True]
    assert (frames[-1]["choices"] == []) == asked
    assert (frames[-1]["usage"]["completion_tokens"], done) == (10, "[DONE]")
    assert sum(bool(c["finish_reason"]) for frame in frames for c in frame["choices"]) == 2


@pytest.mark.parametrize("path", [CHAT, TEXT, RUN])
async def test_continuous_usage_counts_the_tokens_sent_so_far_in_every_chunk(rig, path):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = HELLO | LETTERS | {"stream": True, "stream_options": options, "max_tokens": 30}
    body |= {"prompt": "hi"} if path == TEXT else {}
    *frames, _ = events((await rig.http.post(path, json=body)).text)
    counts = [frame["usage"]["completion_tokens"] for frame in frames]
    assert counts == [len(streamed_text(frames[: end + 1])) for end in range(len(frames))]
    assert counts[-1] == 30


async def test_logprobs_have_both_shapes(rig):
    body = HELLO | LETTERS | {"logprobs": True, "top_logprobs": 3}
    choice = (await rig.http.post(CHAT, json=body)).json()["choices"][0]
    entries = choice["logprobs"]["content"]
    assert (
        bytes(byte for e in entries for byte in e["bytes"]).decode() == choice["message"]["content"]
    )
    assert all(len(e["top_logprobs"]) == 3 and e["logprob"] < 0 for e in entries)
    choice = (await rig.post("hi", logprobs=1, **LETTERS)).json()["choices"][0]
    assert "".join(choice["logprobs"]["tokens"]) == choice["text"]
    assert choice["logprobs"]["text_offset"] == list(range(8))


async def test_prompt_forms_and_tokenize_agree(rig):
    tokens = (await rig.http.post("/tokenize", json=HELLO)).json()
    assert tokens["count"] == len(tokens["tokens"]) == 20
    for body, count in (({"prompt": "hi"}, 20), ({"prompt": "hi", "raw": True}, 2)):
        reply = await rig.http.post(RUN, json=body | {"max_tokens": 1})
        assert reply.json()["result"]["usage"]["prompt_tokens"] == count
    texts = {(await rig.post(p)).json()["choices"][0]["text"] for p in ("hi", ["hi"], [104, 105])}
    assert len(texts) == 1
    assert (await rig.post("hi", echo=True)).json()["choices"][0]["text"] == "hi" + texts.pop()


async def test_the_output_cap_is_clamped_to_the_context(rig):
    reply = (await rig.post(prompt(4090), max_tokens=10**30)).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
        4096,
        "length",
    )


async def test_a_request_overrides_the_models_defaults(tiny):
    defaults = SamplingOptions(temperature=0, max_tokens=6)
    async with Rig(group(msgspec.structs.replace(tiny, defaults=defaults), "decode")) as rig:
        unset = {"temperature": None, "max_tokens": None, "logprobs": 0}
        first, second, hot = [
            (await rig.post("hi", **unset | extra)).json() for extra in ({}, {}, {"temperature": 2})
        ]
        assert first["choices"] == second["choices"] != hot["choices"]
        assert first["usage"]["completion_tokens"] == 6


async def test_bodies_as_clients_write_them_are_accepted(rig):
    text = json.dumps(HELLO | {"top_p": None, "stop": [], "tools": [], "unheard_of": {"a": 1}})
    bodies = [
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        text.replace('"max_tokens": 5', '"max_tokens": 5.0').encode(),
        text.replace('"hi"', r'"half an emoji \ud83d"').encode(),
        text.replace('"hi"', '[{"type": "text", "text": "hi"}]').encode(),
    ]
    for body in bodies:
        reply = await rig.http.post(CHAT, content=body, headers={"content-type": "text/plain"})
        assert reply.json()["usage"]["completion_tokens"] == 5


BAD_FIELDS = [
    ("messages", []), ("messages", "hi"), ("messages", None), ("messages", [{"content": "hi"}]),
    ("messages", [{"role": "wizard", "content": "hi"}]), ("messages", [{"role": "user"}]),
    ("messages", [{"role": "user", "content": 5}]), ("temperature", -1), ("temperature", 2.5),
    ("temperature", "hot"), ("top_p", 1.5), ("top_k", -2), ("top_k", 1.5), ("top_k", 2**40),
    ("min_p", 2), ("repetition_penalty", 0), ("frequency_penalty", 3), ("presence_penalty", -3),
    ("max_tokens", 0), ("max_completion_tokens", -1), ("n", 0), ("n", 129), ("seed", "x"),
    ("stop", 5), ("stop", [""]), ("stop", ["a"] * 33), ("logit_bias", {"1": 101}),
    ("logit_bias", {"x": 1}), ("logit_bias", {"258": 1}), ("logit_bias", {"-1": 1}),
    ("top_logprobs", 21), ("top_logprobs", 2), ("stream", "yes"), ("model", "other"),
    ("tools", [{"type": "function"}]), ("response_format", {"type": "yaml"}),
    ("chat_template_kwargs", {"a": json.loads("[" * 100 + "]" * 100)}),
]  # fmt: skip


async def test_bad_input_gets_a_400_that_names_the_field_and_disturbs_nobody(rig):
    expected = (await rig.post("hi", logprobs=0)).json()["choices"]
    with paused(rig.decode):
        bystander = rig.post("hi", logprobs=0)
        for field, value in BAD_FIELDS:
            reply = await rig.http.post(CHAT, json=HELLO | {"stream": True, field: value})
            assert reply.status_code == 400, (field, value)
            error = reply.json()["error"]
            assert error["param"].startswith(field), error
            assert field in error["message"] == reply.json()["errors"][0]["message"]
        for body in (b"", b"{", b"[]", b"\xff\xfe\xfd", b'{"temperature": NaN}', b"[" * 100_000):
            reply = await rig.http.post(RUN, content=body)
            assert (reply.status_code, reply.json()["success"]) == (400, False)
        for bad in ([258], [-1], ["a", [258]], [1, "a"], [10**30]):
            assert (await rig.post(bad)).json()["error"]["param"].startswith("prompt")
    assert (await bystander).json()["choices"] == expected


async def test_limits_and_unknown_names_have_their_own_codes(rig):
    async def refusal(path, **options):
        reply = await rig.http.post(path, **options)
        return reply.status_code, reply.json()["errors"][0]["code"]

    for length in (4096, 5_000_000):
        long = {"messages": [{"role": "user", "content": "a" * length}]}
        assert await refusal(RUN, json=long) == (413, 5021)
        error = (await rig.http.post(CHAT, json=long)).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert "maximum context length is 4096 tokens" in error["message"]
    assert await refusal(CHAT, content=b" " * (MAX_BODY_BYTES + 1)) == (413, 3006)
    assert await refusal(CHAT, content=b"[" + b"[]," * 600_000 + b"[]]") == (413, 3006)
    assert await refusal(RUN + "-other", json=HELLO) == (400, 5007)
    assert (await refusal("/v2/nothing"))[0] == 404
    assert (await refusal("/health"))[0] == 405


async def test_overload_gets_429_with_retry_after(tiny):
    async with Rig(group(tiny, "decode", max_running=2, max_queued=3)) as rig:
        with paused(rig.decode):
            pending = [rig.post("hi") for _ in range(12)]
            await eventually(lambda: sum(task.done() for task in pending) == 7)
        replies = await asyncio.gather(*pending)
    refused = [reply for reply in replies if reply.status_code == 429]
    assert (len(refused), sum(reply.status_code == 200 for reply in replies)) == (7, 5)
    assert all(
        int(r.headers["retry-after"]) > 0 and r.json()["errors"][0]["code"] == 3040 for r in refused
    )


async def test_a_silent_stream_sends_comments(rig, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.1)
    with paused(rig.decode):
        async with rig.http.stream("POST", CHAT, json=HELLO | {"stream": True}) as reply:
            lines = (line async for line in reply.aiter_lines() if line)
            assert [(await anext(lines))[:5] for _ in range(3)] == ["data:", ": kee", ": kee"]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_disconnect_frees_the_blocks(rig, stream):
    with paused(rig.decode):
        pending = rig.post("hi", max_tokens=4000, stream=stream)
        await eventually(lambda: rig.decode.load().running)
        pending.cancel()
        await eventually(lambda: not rig.decode.load().running)


async def test_a_reader_that_stalls_delays_nobody_and_holds_no_blocks(rig):
    fields = {"prompt": "hi", "stream": True, "max_tokens": 3000, "n": 4, "logprobs": 20}
    body = json.dumps(fields | {"ignore_eos": True}).encode()
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", rig.port))
        stalled.sendall(b"POST %b HTTP/1.1\r\nhost: localhost\r\n" % TEXT.encode())
        stalled.sendall(b"content-length: %d\r\n\r\n%b" % (len(body), body))
        await eventually(lambda: rig.decode.load().running)
        await eventually(lambda: not rig.decode.load().blocks_in_use, seconds=120)
        assert (await rig.post("hi")).status_code == 200
        assert len(rig.service.fleet.generations) == 1  # still unread


async def test_a_worker_that_is_not_replaced_ends_streams_with_an_error_and_no_done(tiny):
    async with Rig(group(impatient(tiny), "decode")) as rig:
        with paused(rig.decode):
            streamed, whole = rig.post("hi", stream=True), rig.post("hi")
            generations = rig.service.fleet.generations.values()
            await eventually(lambda: sum(g.state.accepted for g in generations) == 2)
            await rig.decode._server.stop(None)
            assert events((await streamed).text)[-1]["error"]["type"] == "server_error"
            assert (await whole).status_code == 503
        assert (await rig.post("hi")).status_code == 503
        assert (await rig.http.get("/health")).status_code == 503


async def test_a_session_returns_to_its_worker_and_a_burst_spreads(tiny):
    async with Rig(group(tiny, "decode", replicas=2)) as rig:
        with paused(rig.workers["decode-0"]), paused(rig.workers["decode-1"]):
            burst = [rig.post("hi", headers={"x-session-affinity": str(i)}) for i in range(6)]
            await eventually(lambda: len(rig.service.fleet.generations) == 6)
        homes = [reply.headers["x-baton-decode"] for reply in await asyncio.gather(*burst)]
        assert set(homes) == {"decode-0", "decode-1"}
        for session, home in enumerate(homes):
            reply = await rig.post("other", headers={"x-session-affinity": str(session)})
            assert reply.headers["x-baton-decode"] == home
