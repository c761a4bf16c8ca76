"""A client cannot tell that a worker was lost or drained."""

import asyncio
import json
import threading
from concurrent.futures import Future
from contextlib import contextmanager

import anthropic
import jsonschema
import openai
import pytest
from msgspec.structs import replace

from baton.messages import Tokens
from baton.specs import Failover, Targets
from tests.integration.test_invariants import EXACT, LONG, choices, pair, reference
from tests.integration.test_tools import ASK, CHAT, TOOLS, TWO_CALLS
from tests.support.batches import Account
from tests.support.http import cached, events, eventually, streamed_text
from tests.support.images import image_part, noise, user
from tests.support.rig import Rig, count_computed, group, paused
from tests.support.scripted import ScriptedRig, kimi_says
from tests.support.submits import prompt

LETTERS = {"logit_bias": dict.fromkeys(b"abc", 100), "temperature": 1, "seed": 5}
SCHEMA = {
    "type": "object",
    "properties": {"sizes": {"type": "array", "items": {"enum": [10, 200]}, "minItems": 5}},
    "required": ["sizes"],
    "additionalProperties": False,
}
SCHEMA["properties"]["sizes"]["maxItems"] = 8
FORMAT = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
}


def forgiving(model):
    return replace(model, failover=Failover(max_tries=1000))


@contextmanager
def lost_after_each_token(rig, kind=Tokens):
    """Closes and reopens the worker's link, which makes the worker forget the request."""
    fleet, receive = rig.service.fleet, rig.service.fleet.dispatcher.receive

    async def follow_again(old, info):
        await asyncio.wait([old])
        await fleet._run_link(info)

    def receive_and_cut(worker, frame, now):
        receive(worker, frame, now)
        if any(isinstance(notice, kind) for notice in frame.notices):
            (old := fleet._link_tasks[worker.id]).cancel()
            fleet._link_tasks[worker.id] = asyncio.create_task(follow_again(old, worker.info))

    fleet.dispatcher.receive = receive_and_cut
    yield
    fleet.dispatcher.receive = receive


@contextmanager
def stalled_after(worker, steps):
    gate, run, done = threading.Event(), worker.runner.run, []

    def counted(spans):
        if len(done) >= steps:
            gate.wait()
        done.extend(span for span in spans[:1] if span.sample)
        return run(spans)

    worker.runner.run = counted
    try:
        yield
    finally:
        gate.set()


async def generated(rig, tokens):
    states = rig.service.fleet.dispatcher.requests.values()
    await eventually(lambda: sum(state.log.generated for state in states) >= tokens)


def counts(rig):
    return rig.service.fleet.dispatcher.counts


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 0.5},
        LETTERS | {"stop": ["abca", "ccb"], "n": 3},
    ],
    ids=["penalties and a limit", "stop strings and choices"],
)
async def test_a_stream_resumes_after_any_token_with_all_its_state(tiny, fields):
    fields = EXACT | fields | {"max_tokens": 40}
    async with Rig(group(forgiving(tiny), "decode")) as rig:
        with lost_after_each_token(rig):
            disturbed = (await rig.post(LONG[:30], **fields)).json()
        expected = (await rig.post(LONG[:30], **fields)).json()
    assert disturbed["choices"] == expected["choices"]
    assert disturbed["usage"] == expected["usage"] | {"prompt_tokens_details": {"cached_tokens": 0}}
    lengths = [len(choice["text"]) for choice in expected["choices"]]
    if "stop" in fields:
        assert len(set(lengths)) > 1
        assert "stop" in [choice["finish_reason"] for choice in expected["choices"]]
    assert counts(rig)["failovers"] >= (max(lengths) - 1 if "stop" in fields else 39)


async def test_draft_tokens_change_no_stream_that_stops_or_is_lost(tiny):
    fields = EXACT | LETTERS | {"stop": ["abcabc"], "n": 3, "max_tokens": 60, "temperature": 0.3}
    text = [*b"abacbb" * 8]
    async with Rig(group(tiny, "decode")) as rig:
        expected = (await rig.post(text, **fields)).json()
    async with Rig(group(forgiving(tiny), "decode", draft_tokens=8)) as rig:
        with lost_after_each_token(rig):
            disturbed = (await rig.post(text, **fields)).json()
        assert rig.decode.load().accepted_drafts > 0
    assert (disturbed["choices"], counts(rig)["failovers"] > 3) == (expected["choices"], True)


async def test_reasoning_an_image_and_half_sent_tool_calls_carry_over(agent_kimi):
    async def deltas():
        messages = [user(image_part(noise(56, 56)), ASK[0]["content"])]
        body = {"messages": messages, "tools": TOOLS, "stream": True, "max_tokens": 400}
        *frames, done = events((await rig.http.post(CHAT, json=body)).text)
        assert done == "[DONE]"
        return [choice["delta"] for frame in frames for choice in frame["choices"]]

    async with ScriptedRig(forgiving(agent_kimi), draft_tokens=0) as rig:  # a token in each frame
        rig.say(kimi_says("Ok", *TWO_CALLS, reasoning="Hm"))
        with lost_after_each_token(rig):
            sent = await deltas()
    calls = [call for delta in sent for call in delta.get("tool_calls", [])]
    for index, (name, arguments) in enumerate(TWO_CALLS):
        own = [call["function"] for call in calls if call["index"] == index]
        assert [part["name"] for part in own if part.get("name")] == [name]
        assert "".join(part["arguments"] for part in own) == arguments
    assert "".join(delta.get("reasoning_content") or "" for delta in sent) == "Hm"
    assert "".join(delta.get("content") or "" for delta in sent) == "Ok"
    assert counts(rig)["failovers"] == len(rig._script) - 1
    assert all(submit.images for submit in rig.submits)


async def test_a_stream_waits_for_a_replacement_and_goes_on_with_its_grammar_and_image(agent_kimi):
    def ask():
        body = {"messages": [user(image_part(noise(56, 56)), "Sizes?")], "seed": 3, "stream": True}
        body |= FORMAT | {"chat_template_kwargs": {"thinking": False}, "max_tokens": 300}
        return asyncio.create_task(rig.http.post(CHAT, json=body))

    async with Rig(spec := group(agent_kimi, "decode")) as rig:
        with stalled_after(rig.decode, 14):
            pending = ask()
            await generated(rig, 14)
            await rig.decode._server.stop(None)
        await rig.restart("decode-0", spec)
        text = streamed_text(events((await pending).text))
        assert rig.decode.load().images_encoded == counts(rig)["failovers"] == 1
        assert text == streamed_text(events((await ask()).text))
    jsonschema.validate(json.loads(text), SCHEMA)


async def test_a_silent_worker_is_dropped_and_the_prompt_is_fetched_not_computed(tiny):
    expected = await reference(tiny, LONG, max_tokens=20)
    watchful = replace(tiny, failover=Failover(silence_seconds=2))
    async with pair(watchful) as rig:
        with stalled_after(rig.decode, 5):
            pending = rig.post(LONG, max_tokens=20, **EXACT)
            await generated(rig, 5)
            await rig.start("decode-1", rig.groups[1])
            commands = rig.decode.commands
            commands.report = commands._reporter.report = lambda *_, **__: None
            computed = count_computed(rig)
            assert await choices(pending) == expected
            assert computed.pop() == 300 % 16 + 19
        assert cached((await pending).json()) == 0


async def test_a_prefill_worker_that_dies_in_a_transfer_harms_no_stream(tiny):
    expected = [await reference(tiny, tokens, max_tokens=60) for tokens in (LONG[:9], LONG)]
    async with pair(tiny) as rig:
        (rank,), reads = rig.shards["decode-0"], []
        rank.agent.read = lambda *_: reads.append(Future()) or reads[-1]
        with stalled_after(rig.decode, 5):
            pending = [rig.post(LONG[:9], max_tokens=60, **EXACT)]
            await generated(rig, 5)
        pending.append(rig.post(LONG, max_tokens=60, **EXACT))
        await eventually(lambda: reads)
        await rig.stop("prefill-0")
        assert [await choices(each) for each in pending] == expected
        reads.pop().set_result(None)  # as NIXL says of a dead process
        await rig.drained()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(rank.failure(), 0.5)
        assert (await rig.http.get("/health")).status_code == 200
        assert (counts(rig)["failovers"], rig.decode.load().failed_transfers) == (0, 1)


async def test_the_prefill_is_cancelled_when_the_decode_worker_is_lost(tiny):
    async with pair(tiny) as rig:
        with paused(rig.prefill):
            pending = rig.post(LONG)
            await eventually(lambda: rig.prefill.load().running and rig.prefill.load().leases)
            await rig.stop("decode-0")
            await eventually(lambda: rig.prefill.scheduler.is_idle)
            await eventually(lambda: not rig.prefill.load().leases)
        await rig.start("decode-1", rig.groups[1])
        assert (await pending).status_code == 200


async def test_a_draining_worker_migrates_its_requests_and_sessions_with_their_kv(tiny):
    fields, session = EXACT | {"max_tokens": 60, "n": 2} | LETTERS, {"x-session-affinity": "a"}
    expected, history = await reference(tiny, LONG, **fields), prompt(200, "session")
    async with Rig(spec := group(tiny, "decode")) as rig:
        await rig.post(history, headers=session)
        old = rig.decode
        with stalled_after(old, 40):
            pending = rig.post(LONG, **fields)
            await generated(rig, 70)
            await rig.start("decode-1", spec)
            computed, drained = count_computed(rig), asyncio.create_task(old.drain())
            assert await choices(pending) == expected
            assert (counts(rig)["moves"], counts(rig)["failovers"]) == (1, 0)
            assert computed.pop() <= 2 * (16 + 25)  # each choice's last block, and its new tokens
            assert (await rig.post("new")).headers["x-baton-decode"] == "decode-1"
            states = [w["state"] for w in (await rig.http.get("/admin/status")).json()["workers"]]
            assert states == ["draining", "ready"]
        await asyncio.wait_for(drained, 30)
        await rig.stop("decode-0")
        assert cached((await rig.post([*history, 65], headers=session)).json()) == 192


async def test_a_request_that_would_miss_its_deadline_is_refused_before_any_prefill(tiny):
    async with pair(replace(tiny, targets=Targets(deadline=1))) as rig:
        with paused(rig.prefill, rig.decode):
            pending = [rig.post(prompt(300, seed)) for seed in range(12)]
            await eventually(lambda: counts(rig)["late_refusals"] >= 3)
            generations = rig.service.fleet.generations
            await eventually(lambda: len(generations) + counts(rig)["late_refusals"] == 12)
            computed = count_computed(rig)
        replies = await asyncio.gather(*pending)
    served = sum(reply.status_code == 200 for reply in replies)
    assert served >= 3
    assert computed.pop() <= served * 307
    for reply in (reply for reply in replies if reply.status_code != 200):
        assert (reply.status_code, "retry-after" in reply.headers) == (429, True)


async def test_a_long_prompt_gets_no_short_one_refused_of_its_own_account_or_another(tiny):
    async with Rig(group(replace(tiny, targets=Targets(deadline=1)), "decode")) as rig:
        large, small = Account.new(rig, "large").headers, Account.new(rig, "small").headers
        await rig.service.authenticator.refresh()
        with paused(rig.decode):
            long = rig.post(prompt(3000), headers=large)
            await eventually(lambda: rig.service.fleet.generations)
            own, other = rig.post("Hi", headers=large), rig.post("Hi", headers=small)
            await eventually(lambda: own.done() or other.done() or rig.decode.load().waiting == 2)
        assert [(await each).status_code for each in (long, own, other)] == [200, 200, 200]


async def test_the_time_outs_of_real_clients_reach_admission(tiny):
    async with Rig(group(tiny, "decode")) as rig:
        dispatcher, seen = rig.service.fleet.dispatcher, []
        start = dispatcher.start
        dispatcher.start = lambda state, now: (seen.append(state.timeout), start(state, now))
        where = {"base_url": f"http://127.0.0.1:{rig.port}", "api_key": "any"}
        body = {"model": "tiny", "messages": ASK, "max_tokens": 1}
        async with openai.AsyncOpenAI(**where | {"base_url": where["base_url"] + "/v1"}) as client:
            await client.chat.completions.create(**body, timeout=17)
        async with anthropic.AsyncAnthropic(**where) as client:
            await client.messages.create(**body, timeout=18)
    assert seen == [17, 18]


async def test_a_flex_request_runs_in_the_background_and_survives_its_workers(tiny):
    async with Rig(group(forgiving(tiny), "decode")) as rig:
        expected = (await rig.post("Hi", **LETTERS)).json()["choices"]
        with lost_after_each_token(rig):
            running = rig.post("Hi", service_tier="flex", **LETTERS)
            (generation,) = await eventually(lambda: list(rig.service.fleet.generations.values()))
            assert (await running).json()["choices"] == expected
        assert (generation.state.is_background, generation.state.attempt_count > 1) == (True, True)
