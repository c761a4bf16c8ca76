"""Text completions as evaluation harnesses call them: lists of prompts, echoes and tokenizing."""

import asyncio
from importlib.metadata import version

import openai
import pytest
from msgspec.structs import replace

from baton.specs import Targets
from router.accounts.limits import Limiter
from router.errors import Problem, RequestError
from router.placement.traffic import Traffic
from tests.support.http import cached, events, eventually
from tests.support.rig import Rig, count_computed, group, impatient, paused
from tests.support.submits import prompt

HOT = {"temperature": 1, "seed": 2, "n": 2, "echo": True, "logprobs": 1}
COLUMNS = "tokens", "token_logprobs", "top_logprobs", "text_offset"


@pytest.fixture
async def rig(tiny):
    async with Rig(group(impatient(tiny), "decode")) as rig:
        yield rig


async def test_a_list_gives_what_its_prompts_give_alone_whole_or_streamed(rig):
    prompts = ["café \N{SNOWMAN}", prompt(70), "x"]
    alone = [(await rig.post(each, **HOT)).json() for each in prompts]
    choices = [choice for reply in alone for choice in reply["choices"]]
    expected = [choice | {"index": index} for index, choice in enumerate(choices)]
    whole = (await rig.post(prompts, **HOT)).json()
    assert whole["choices"] == expected
    for kind in ("prompt_tokens", "completion_tokens"):
        assert whole["usage"][kind] == sum(reply["usage"][kind] for reply in alone)

    *chunks, done = events((await rig.post(prompts, stream=True, **HOT)).text)
    assert (done, chunks[-1]["usage"]) == ("[DONE]", whole["usage"])
    assert len({chunk["id"] for chunk in chunks}) == 1
    for choice in expected:
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        found = [part["logprobs"] for part in own if part["logprobs"]]
        joined = {name: [x for part in found for x in part[name]] for name in COLUMNS}
        assert (joined, own[-1]["finish_reason"]) == (choice["logprobs"], "length")
    counts = rig.service.observer.cluster_metrics.counters["tiny"].counts
    await eventually(lambda: counts["tokens", "input"] == 3 * whole["usage"]["prompt_tokens"])


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK calls this route legacy
async def test_an_echo_has_no_score_for_its_first_token_and_offsets_into_its_text(rig):
    client = openai.AsyncOpenAI(base_url=str(rig.http.base_url.join("/v1")), api_key="any")
    async with client:
        ask = {"model": "tiny", "echo": True, "logprobs": 2, "logit_bias": {"33": 100}}
        reply = await client.completions.create(prompt="aéb", max_tokens=2, **ask)
        by_id = await client.completions.create(prompt=[*"aéb".encode()], max_tokens=2, **ask)
    (choice,) = reply.choices
    found = choice.logprobs
    assert (choice.text, found.text_offset) == ("aéb!!", [0, 1, 1, 2, 3, 4])
    assert found.tokens == ["a", "\\xc3", "\\xa9", "b", "!", "!"]
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    assert {len(top) for top in found.top_logprobs[1:]} == {2}
    assert by_id.choices == reply.choices


async def test_an_echo_lists_the_stop_token_since_harnesses_drop_the_last_entry(rig):
    fields = {"max_tokens": 1, "ignore_eos": False, "logit_bias": {"257": 100}, "logprobs": 1}
    (choice,) = (await rig.post("abc", echo=True, **fields)).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("abc", "stop")
    assert len(choice["logprobs"]["token_logprobs"]) == 3 + 1
    assert (await rig.post("abc", **fields)).json()["choices"][0]["logprobs"] is None
    fields |= {"logit_bias": {"33": 100}, "stop": "!"}
    (choice,) = (await rig.post("abc", echo=True, **fields)).json()["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("abc", [*"abc!"])


async def test_a_request_for_no_output_counts_as_started_for_placement(rig, monkeypatch):
    """Otherwise the measured time to a first token would grow for as long as such requests come."""
    started = []
    monkeypatch.setattr(Traffic, "started", lambda self: started.append(self))
    reply = await rig.post(["a", "b"], max_tokens=0, max_new_tokens=3, n=3)
    assert (reply.json()["usage"]["completion_tokens"], len(started)) == (0, 2)


async def test_with_no_output_a_prompt_may_fill_the_context_and_is_cached(tiny):
    short = replace(tiny, max_context=320)
    async with Rig(group(short, "decode"), group(short, "prefill")) as rig:
        reply = (await rig.post(prompt(320), max_tokens=0, n=2, return_token_ids=True)).json()
        assert [(c["text"], c["finish_reason"]) for c in reply["choices"]] == [("", "length")] * 2
        assert (reply["usage"]["total_tokens"], reply["prompt_token_ids"]) == (320, prompt(320))
        assert cached((await rig.post(prompt(300))).json()) == 288
        (one,) = (await rig.post("a", max_tokens=0, echo=True, logprobs=0)).json()["choices"]
        assert (one["text"], one["logprobs"]["token_logprobs"]) == ("a", [None])
        for length, most in ((321, 0), (320, 1)):
            error = (await rig.post(prompt(length), max_tokens=most)).json()["error"]
            assert error["code"] == "context_length_exceeded"


async def test_a_bad_request_is_refused_before_any_prompt_runs(rig):
    computed, long = count_computed(rig), prompt(1000)
    for field, prompts, fields in (
        ("prompt[1]", ["a", ""], {}),
        ("prompt[2]", ["a", "b", [10**6]], {}),
        ("prompt[1]", ["a", "b" * 10**5], {"stream": True}),
        ("prompt", ["a", 1], {}),
        ("prompt", ["a"] * 1025, {"n": 2}),
        ("logprobs", [long] * 96, {"echo": True, "logprobs": 20}),
        ("prompt_logprobs", long, {"prompt_logprobs": 20, "n": 96}),
        ("prompt_logprobs", "a", {"prompt_logprobs": 1, "stream": True}),
        ("min_tokens", "a", {"max_tokens": 0, "min_tokens": 1}),
    ):
        reply = await rig.post(prompts, **fields)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    assert computed.pop() == 0


async def test_what_a_reply_shows_of_its_prompts_is_reserved_from_the_routers_memory(tiny):
    async with Rig(group(tiny, "decode"), memory=4 << 20) as rig:
        for prompts in (prompt(1000), [prompt(500)] * 2):
            assert (await rig.post(prompts, prompt_logprobs=1)).status_code == 200
            assert (await rig.post(prompts, prompt_logprobs=20)).status_code == 413
        for field in ("echo", "return_token_ids"):
            shown = {field: True, "max_tokens": 0}
            assert (await rig.post(["a" * 500] * 16, **shown)).status_code == 200
            assert (await rig.post(["a" * 500] * 16, n=128, **shown)).status_code == 413


async def test_a_list_waits_for_the_room_that_it_has_taken_itself(tiny):
    hasty = replace(tiny, targets=Targets(ttft=0.05, deadline=0.05))
    async with Rig(group(hasty, "decode", max_running=2, max_queued=1)) as rig:
        prompts = [prompt(40, n) for n in range(12)]
        apart = await asyncio.gather(*map(rig.post, prompts))
        assert 429 in {reply.status_code for reply in apart}
        await eventually(lambda: not rig.service.fleet.dispatcher._saturated)
        reply = await rig.post(prompts, cache_salt="cold")
        assert [choice["index"] for choice in reply.json()["choices"]] == [*range(12)]


async def test_a_list_waits_for_its_rate_limit(rig, monkeypatch):
    admit, calls = Limiter.admit, []

    async def limited(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise RequestError(Problem.LIMITED, "Over the limit.", retry_after=0)
        await admit(*arguments)

    monkeypatch.setattr(Limiter, "admit", limited)
    assert len((await rig.post(["a", "b"])).json()["choices"]) == 2
    assert len(calls) == 3


@pytest.mark.parametrize("ending", ["disconnect", "failure", "time-out"])
async def test_a_list_ends_as_a_whole(rig, ending):
    dispatcher = rig.service.fleet.dispatcher
    with paused(rig.decode):
        reply = rig.post([prompt(5, n) for n in range(100)], max_tokens=999, stream=True)
        await eventually(lambda: len(dispatcher.requests) > 3)
        error = RequestError(Problem.FAILED if ending == "failure" else Problem.TIMED_OUT, "No.")
        if ending == "disconnect":
            reply.cancel()
        elif ending == "failure":
            dispatcher.fail([*dispatcher.requests.values()][2], error)
        else:
            (call,) = rig.service.calls._open
            call.stop(error)
        if ending != "disconnect":
            assert events((await reply).text)[-1]["error"]["code"] == error.problem.code
        await eventually(lambda: not dispatcher.requests)
    await rig.drained()


async def test_the_tokenizer_and_the_version_are_served(rig):
    info = (await rig.http.get("/tokenizer_info")).json()
    text = f"café{info['eos_token']}"
    tokens = (await rig.http.post("/tokenize", json={"prompt": text})).json()["tokens"]
    assert (len(tokens), "messages" in info["chat_template"]) == (6, True)
    assert (await rig.http.post("/detokenize", json={"tokens": tokens})).json() == {"prompt": text}
    assert (await rig.http.post("/detokenize", json={"tokens": []})).json() == {"prompt": ""}
    refused = await rig.http.post("/detokenize", json={"tokens": [-1]})
    assert refused.json()["error"]["param"] == "tokens"
    assert (await rig.http.get("/version")).json() == {"version": version("baton-serve")}
