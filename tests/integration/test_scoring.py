"""Prompt log-probabilities. On CPUs they are the same bits however the prompt was run."""

import asyncio

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from baton.messages import Scores
from baton.models.layout import Layout
from baton.specs import GroupSpec
from engine.runner.scoring import SCORED_ROWS
from tests.integration.test_drafts import models  # noqa: F401
from tests.integration.test_failover import forgiving, lost_after_each_token
from tests.integration.test_families import load  # noqa: F401
from tests.support.http import cached, eventually
from tests.support.images import image_part, noise, user
from tests.support.rig import Rig, count_computed, group, paused
from tests.support.submits import prompt

PROMPT = prompt(300)
SCORED = {"echo": True, "logprobs": 2, "max_tokens": 0, "return_tokens_as_token_ids": True}
slow = pytest.mark.slow


async def score(rig, tokens=PROMPT, **fields):
    """Returns each choice's log-probabilities."""
    reply = await rig.post(tokens, **SCORED | fields)
    assert reply.status_code == 200, reply.text
    assert cached(reply.json()) == 0
    return [choice["logprobs"] for choice in reply.json()["choices"]]


async def undisturbed(model, tokens=PROMPT, layout=None, **fields):
    spec = group(replace(model, draft=None), "decode", step_tokens=512, layout=layout or Layout())
    async with Rig(spec) as rig:
        return await score(rig, tokens, **fields)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("smollm3", Layout()),
        pytest.param("smollm3", Layout(tp=2), marks=slow),
        pytest.param("qwen3_5_moe", Layout(dp=2, ep=2), marks=slow),
        pytest.param("deepseek_v32", Layout(tp=2, dcp=2), marks=slow),
        pytest.param("gpt_oss", Layout(), marks=slow),
    ],
    ids=str,
)
async def test_scores_ranks_and_alternatives_match_transformers(load, family, layout):  # noqa: F811
    model = load(family, "float32")
    async with Rig(group(model, "decode", layout=layout, step_tokens=100)) as rig:
        reply = await rig.post(PROMPT, prompt_logprobs=3, max_tokens=1)
    first, *entries = reply.json()["choices"][0]["prompt_logprobs"]
    oracle = AutoModelForCausalLM.from_pretrained(
        model.folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        rows = oracle(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)
    assert first is None
    for token, entry, row in zip(PROMPT[1:], entries, rows, strict=True):
        ranked = row.sort(descending=True).values
        assert {1, 2, 3, entry[str(token)]["rank"]} == {each["rank"] for each in entry.values()}
        for other, found in entry.items():
            assert abs(found["logprob"] - row[int(other)]) < 1e-3
            assert abs(found["logprob"] - ranked[found["rank"] - 1]) < 1e-3


@pytest.mark.parametrize("family", ["smollm3", "qwen3_5", pytest.param("gpt_oss", marks=slow)])
async def test_scores_are_those_of_generation_whatever_is_cached(load, family):  # noqa: F811
    model = load(family)
    async with Rig(group(model, "decode", host_blocks=50), group(model, "prefill")) as rig:
        hot = {"temperature": 2, "seed": 1, "max_tokens": 40, "return_token_ids": True}
        (choice,) = (await rig.post(PROMPT, **SCORED | hot | {"echo": False})).json()["choices"]
        tokens, computed = PROMPT + choice["token_ids"], count_computed(rig)
        (warm,) = await score(rig, tokens)
        assert computed.pop() == 340
        for column in ("tokens", "token_logprobs", "top_logprobs"):
            assert warm[column][300:] == choice["logprobs"][column]
        together = score(rig, tokens, n=2, cache_salt="cold"), score(rig, [tokens, tokens])
        assert await asyncio.gather(*together) == [[warm, warm]] * 2
        assert cached((await rig.post(tokens, cache_salt="cold")).json()) >= 320
    assert [warm] == await undisturbed(model, tokens)


async def test_placement_expects_nothing_from_a_cache_or_a_prefill_worker(tiny):
    async with Rig(group(tiny, "decode"), group(tiny, "prefill")) as rig:
        assert (await rig.post(PROMPT)).headers["x-baton-prefill"] == "prefill-0"
        for tokens in (PROMPT, prompt(300, 1)):
            with paused(rig.decode):
                reply = rig.post(tokens, **SCORED)
                await eventually(lambda: rig.decode.load().running)
                (state,) = rig.service.fleet.dispatcher.requests.values()
                await eventually(lambda state=state: state.accepted)
                assert (state.attempt.planned_hits, state.billed.cached_tokens) == (0, 0)
                assert rig.decode.load().queued_tokens == 300
            assert (await reply).headers["x-baton-prefill"] == "local"
        pinned = await rig.post(PROMPT, headers={"x-baton-prefill": "prefill-0"}, **SCORED)
        assert pinned.json()["error"]["param"] == "x-baton-prefill"


async def test_logits_are_made_for_a_bounded_number_of_rows(tiny):
    async with Rig(group(tiny, "decode", step_tokens=512)) as rig:
        decoder, sizes = rig.decode.runner._model, []
        logits = decoder.logits
        decoder.logits = lambda hidden: sizes.append(len(hidden)) or logits(hidden)
        await score(rig)
        assert (max(sizes), sum(sizes)) == (SCORED_ROWS, 300)


@pytest.mark.parametrize("family", ["smollm3", pytest.param("qwen3_5", marks=slow)])
async def test_a_failover_goes_on_from_the_last_score(load, family):  # noqa: F811
    model, fields = load(family), {"max_tokens": 3, "n": 2, "temperature": 1, "seed": 1}
    async with Rig(group(model, "decode")) as rig:
        with lost_after_each_token(rig, Scores):
            found = await score(rig, **fields)
        assert rig.service.fleet.dispatcher.counts["failovers"] >= 2
    assert found == await undisturbed(model, **fields)


async def test_a_draining_worker_hands_over_a_prompt_that_it_is_scoring(tiny):
    async with Rig(group(forgiving(tiny), "decode", replicas=2)) as rig:
        old, new = rig.workers.values()
        old.policy.split_budget = lambda pending: [
            64 * (old.load().queued_tokens > 200) for _ in pending
        ]
        scoring = asyncio.create_task(score(rig, headers={"x-baton-decode": "decode-0"}))
        await eventually(lambda: 0 < old.load().queued_tokens <= 200)
        computed = count_computed(rig)
        old.commands.drain()
        assert await scoring == await undisturbed(tiny)
        assert (computed.pop(), new.load().blocks_cached) == (300 - 128, 18)


@pytest.mark.parametrize(
    ("kind", "overlaps"),
    [("eagle", True), *(pytest.param(k, k == "mtp", marks=slow) for k in ("mtp", "whole"))],
)
async def test_preemption_drafts_and_overlap_change_no_bit(models, kind, overlaps, monkeypatch):  # noqa: F811
    model, prompts = models[kind], [prompt(60 + 9 * n, n) for n in range(4)]
    fields = {"max_tokens": 40, "temperature": 2, "seed": 3}
    expected = await undisturbed(model, prompts, **fields)
    monkeypatch.setattr(GroupSpec, "overlaps", overlaps)
    async with Rig(group(model, "decode", kv_blocks=12, step_tokens=16, draft_tokens=4)) as rig:
        assert await score(rig, prompts, **fields) == expected
        assert rig.decode.load().preemptions
        assert rig.decode.load().accepted_drafts


async def test_an_images_tokens_have_no_score_and_the_text_after_them_has(kimi):
    async with Rig(group(kimi, "decode")) as rig:

        async def scores(image):
            body = {"messages": [user("a" * 40, image_part(image), "b" * 40)], "max_tokens": 1}
            body |= {"prompt_logprobs": 0, "return_token_ids": True}
            reply = (await rig.http.post("/v1/chat/completions", json=body)).json()
            return reply["prompt_token_ids"], reply["prompt_logprobs"]

        tokens, first = await scores(noise(56, 56))
        unscored = [position for position, entry in enumerate(first) if entry is None]
        start = unscored[1]
        assert unscored == [0, *range(start, start + 4)]
        assert len(set(tokens[start : start + 4])) == 1
        assert await scores(noise(56, 56)) == (tokens, first)
        _, other = await scores(noise(56, 56, 1))
        assert other[:start] == first[:start]
        assert other[start + 4] != first[start + 4]


@slow
@pytest.mark.parametrize(("family", "mtp"), [("qwen3_5", True), ("gpt_oss", False)])
async def test_scoring_beside_ordinary_requests_in_a_crowded_state_pool(load, family, mtp):  # noqa: F811
    """The prompts share prefixes, so checkpoints are taken, awaited and evicted meanwhile."""
    model = load(family, mtp=mtp)
    prompts = [PROMPT[: 70 + 20 * n] + prompt(30, n + 1) for n in range(5)]
    fields = {"max_tokens": 50, "temperature": 2, "seed": 3, "n": 2}
    expected = await undisturbed(model, prompts, **fields)
    sizes = {"kv_blocks": 24, "state_slots": 8, "host_blocks": 40, "draft_tokens": 3}
    async with Rig(group(model, "decode", **sizes), group(model, "prefill")) as rig:
        ordinary = rig.post(prompts, **SCORED | fields | {"echo": False})
        assert await score(rig, prompts, **fields) == expected
        for choice, echoed in zip((await ordinary).json()["choices"], expected, strict=True):
            assert choice["logprobs"]["token_logprobs"] == echoed["token_logprobs"][-50:]
        assert rig.decode.load().preemptions


async def test_an_ordinary_request_does_not_wait_for_its_cached_prefix_to_be_scored(tiny):
    async with Rig(group(tiny, "decode")) as rig:
        await rig.post(PROMPT)
        split = rig.decode.policy.split_budget
        rig.decode.policy.split_budget = lambda pending: [n * (n < 16) for n in pending]
        scoring = asyncio.create_task(score(rig))
        await eventually(lambda: rig.decode.load().running)
        assert cached((await asyncio.wait_for(rig.post(PROMPT), 30)).json()) == 288
        rig.decode.policy.split_budget = split
        rig.decode.wake()
        await scoring
