"""Draft models in a cluster. A mistake only lowers acceptance, so these tests watch the guesses."""

import asyncio

import pytest
import torch
from msgspec.structs import replace

from baton.models.layout import Layout
from baton.specs import GroupSpec
from cluster.config import Model
from cluster.config.draft import Draft
from cluster.planning.models import resolve_model
from engine.kernels.batch import Batch
from engine.kernels.cpu.backend import CpuKernels
from engine.runner.model_runner import ModelRunner
from engine.scheduler.plan import SampleRequest
from tests.integration.test_failover import FORMAT, forgiving, generated, stalled_after
from tests.integration.test_overlap import REQUESTS
from tests.support import drafts
from tests.support.http import cached
from tests.support.images import image_part, noise, user
from tests.support.rig import Rig, group
from tests.support.submits import prompt

KINDS = "eagle", "mla eagle", "mtp", "whole"
PROMPT = prompt(150)
# The shared noise then decides many tokens, so even a random draft is often accepted.
HOT = {"temperature": 2, "seed": 3, "max_tokens": 40}
HAS_MASK = SampleRequest.has_mask.fget


@pytest.fixture(scope="session")
def models(tiny, kimi, tmp_path_factory):
    def drafted(target, source):
        draft = Draft(source=str(source), fixed_tokens=3, quantize="none")
        return forgiving(resolve_model(Model(source=str(target), dtype="float32", draft=draft)))

    new = tmp_path_factory.mktemp
    whole = drafted(tiny.folder, drafts.write_whole_draft(new("whole")))
    same = replace(whole.draft.architecture, shape=whole.architecture, head_size=258)
    return {
        "eagle": drafted(tiny.folder, drafts.write_eagle(new("eagle"), tiny.folder)),
        "mla eagle": drafted(kimi.folder, drafts.write_mla_eagle(new("mla"), kimi.folder)),
        "mtp": drafted(drafts.write_deepseek_with_mtp(new("mtp")), "mtp"),
        "whole": whole,
        "twin": replace(whole, draft=replace(whole.draft, folder=whole.folder, architecture=same)),
    }


def decoders(model, role="decode", **changes):
    return group(model, role, **{"draft_tokens": 8} | changes)


def watch_guesses(rig):
    """Returns a dictionary that gets, for a lone stream's positions, the logits of each guess."""
    found = {}
    for draft in (worker.runner.draft for worker in rig.workers.values()):

        def guess(spans, seconds, draft=draft, guess=draft.guess, logits=draft.model.logits):
            own = []
            draft.model.logits = lambda rows: own.append(logits(rows)) or own[-1].clone()
            last = guess(spans, seconds)
            found.update({spans[0].start: (torch.cat(own), spans[0])} if own else {})
            return last

        draft.guess = guess
    return found


def take(found):
    return {start: found.pop(start) for start in list(found)}


def assert_same(found, expected, tolerance=0):
    """A stream that has moved drafts at other positions for a while."""
    common = found.keys() & expected.keys()
    assert len(common) >= len(expected) * 2 // 3 > 3
    for start in common:
        depth = min(len(found[start][0]), len(expected[start][0]))
        ours, theirs = found[start][0][:depth], expected[start][0][:depth]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def guess_from_scratch(runner, tokens, guesses):
    """Runs both models over the whole sequence, with none of the runner's bookkeeping."""
    model, (target, pool), table = runner.draft.model, runner.pools[-2:], range(1, 20)
    hidden = model.run_target(Batch.of([(tokens[:-1], 0, table)]), target)
    states = hidden[:, hidden.shape[1] - model.state_width :]
    outputs = [model.forward(Batch.of([(tokens, 0, table)]), pool, torch.cat([states[:1], states]))]
    for position, token in enumerate(guesses[:-1], len(tokens)):
        outputs.append(
            model.forward(Batch.of([([token], position, table)]), pool, outputs[-1][-1:])
        )
    return model.logits(torch.cat([output[-1:] for output in outputs]))


@pytest.mark.parametrize("overlaps", [False, True], ids=["serial", "overlapped"])
@pytest.mark.parametrize("kind", KINDS)
async def test_each_guess_is_what_the_models_give_from_scratch(models, kind, overlaps, monkeypatch):
    monkeypatch.setattr(GroupSpec, "overlaps", overlaps)
    async with Rig(decoders(models[kind])) as rig:
        found, extend, tokens = watch_guesses(rig), rig.decode.scheduler._append_output, []

        def logged(sequence, *rest):
            extend(sequence, *rest)
            tokens[:] = sequence.tokens

        rig.decode.scheduler._append_output = logged
        await rig.post(PROMPT, **HOT)
        count = rig.decode.load().drafts["model"]
    assert 5 < count.accepted < count.drafted
    runner = ModelRunner(models[kind], CpuKernels(1))
    runner.attach_pool(20)
    for start, (logits, span) in found.items():
        if start < len(tokens):
            expected = guess_from_scratch(runner, tokens[: start + 1], span.tokens[1:])
            assert torch.equal(logits, expected)


@pytest.mark.parametrize("kind", KINDS)
async def test_guesses_are_the_same_cold_cached_handed_over_and_after_failover(models, kind):
    model = models[kind]
    async with Rig(decoders(model)) as rig:
        found = watch_guesses(rig)
        cold, expected = (await rig.post(PROMPT, **HOT)).json(), take(found)
        reply = await rig.post(PROMPT, **HOT)
        assert (cached(reply.json()), reply.json()["choices"]) == (
            143 + (kind == "whole"),
            cold["choices"],
        )
        assert found.keys() == expected.keys()
        assert_same(take(found), expected)

    async with Rig(decoders(model, "prefill"), decoders(model, replicas=2)) as rig:
        found, workers = watch_guesses(rig), [rig.workers[f"decode-{n}"] for n in range(2)]
        with stalled_after(workers[0], 4), stalled_after(workers[1], 4):
            reply = rig.post(PROMPT, **HOT)
            await generated(rig, 4)
            (name,) = (n for n, w in rig.workers.items() if w in workers and w.load().running)
            assert rig.workers[name].load().kv_bytes_received == 9 * model.kv.block_bytes
            await rig.stop(name)
        assert (await reply).json()["choices"] == cold["choices"]
        assert rig.service.fleet.dispatcher.counts["failovers"] == 1
        assert_same(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "prefill", "decode"),
    [
        ("eagle", Layout(tp=2), Layout()),
        ("eagle", Layout(), Layout(tp=4, dcp=2)),
        ("whole", Layout(), Layout(tp=2)),
        ("whole", Layout(tp=4, dcp=2), Layout(dp=2)),
        ("mla eagle", Layout(tp=2, dcp=2), Layout(dp=2, ep=2)),
        ("mtp", Layout(dp=2, ep=2), Layout(tp=2, dcp=2, ep=2)),
        ("mtp", Layout(tp=2), Layout(tp=2, dp=2, ep=4)),
    ],
    ids=str,
)
async def test_guesses_are_the_same_in_every_layout(models, kind, prefill, decode):
    model = models[kind]
    async with Rig(decoders(model)) as rig:
        expected = watch_guesses(rig)
        await rig.post(PROMPT, **HOT)
    groups = decoders(model, "prefill", layout=prefill), decoders(model, layout=decode)
    async with Rig(*groups) as rig:
        found = watch_guesses(rig)
        await rig.post(PROMPT, **HOT)
        assert sum(worker.load().kv_bytes_received for worker in rig.workers.values())
    assert_same(found, expected, 1e-3)


async def test_the_drafts_kv_comes_back_from_the_disk_tier(models, tmp_path):
    spec = decoders(models["eagle"], disk_blocks=64, disk_folder=str(tmp_path), kv_blocks=16)
    async with Rig(spec) as rig:
        found = watch_guesses(rig)
        await rig.post(PROMPT, **HOT)
        expected = take(found)
        await rig.post(prompt(250, 1), max_tokens=1)
        found.clear()
        assert cached((await rig.post(PROMPT, **HOT)).json()) == 143
        assert rig.decode.load().blocks_loaded == 9
    assert_same(found, expected)


async def run_all(model, layout, kv_blocks=14):
    """The pool is so small that decodes are preempted."""
    async with Rig(decoders(model, layout=layout, kv_blocks=kv_blocks)) as rig:
        posts = (rig.post(tokens, seed=1, logprobs=1, **fields) for tokens, fields in REQUESTS)
        choices = [reply.json()["choices"] for reply in await asyncio.gather(*posts)]
        counts = (worker.load().drafts.get("model") for worker in rig.workers.values())
        return choices, sum(count.accepted for count in counts if count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("eagle", Layout()), ("whole", Layout(tp=2)), ("mtp", Layout(dp=2, ep=2))],
    ids=str,
)
async def test_a_draft_model_changes_no_reply(models, kind, layout, monkeypatch):
    fixed = models[kind]
    chosen = replace(fixed, draft=replace(fixed.draft, fixed_tokens=0))
    expected, _ = await run_all(replace(fixed, draft=None), layout)
    for model, overlaps in ((fixed, False), (chosen, False), (fixed, True), (chosen, True)):
        monkeypatch.setattr(GroupSpec, "overlaps", overlaps)
        choices, accepted = await run_all(model, layout)
        assert (choices, accepted > 0) == (expected, True)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "n": 2},
        {"temperature": 1, "repetition_penalty": 2, "frequency_penalty": 1, "logit_bias": {"9": 3}},
        {"temperature": 1, "ignore_eos": False} | FORMAT,
    ],
    ids=["noise and truncation", "penalties and bias", "a grammar"],
)
async def test_a_draft_that_equals_its_target_is_always_accepted(models, fields):
    model = models["twin"]
    async with Rig(decoders(model)) as rig:
        await rig.post(PROMPT, **{"seed": 1, "max_tokens": 41} | fields)
        count = rig.decode.load().drafts["model"]
    # The last guess may be the stop token, which is counted as the step's own.
    assert 12 < count.drafted <= count.accepted + ("response_format" in fields)


async def test_a_guessed_stop_token_costs_the_next_request_no_compile(models):
    async with Rig(decoders(models["twin"])) as rig:
        for seed in range(6):
            fields = HOT | FORMAT | {"seed": seed, "max_tokens": 200, "ignore_eos": False}
            assert (await rig.post(PROMPT, **fields)).json()["choices"][0][
                "finish_reason"
            ] == "stop"
        assert rig.decode.load().grammars_compiled == 1


async def test_a_late_mask_ends_a_draft_and_counts_as_no_rejection(models, monkeypatch):
    async with Rig(decoders(models["twin"])) as rig:
        fields = {"seed": 1, "temperature": 1, "max_tokens": 200, "ignore_eos": False} | FORMAT
        expected, before = await rig.post(PROMPT, **fields), rig.decode.load().drafts["model"]
        every_third = property(lambda sample: sample.position % 3 and HAS_MASK(sample))
        monkeypatch.setattr(SampleRequest, "has_mask", every_third)
        assert (await rig.post(PROMPT, **fields)).json()["choices"] == expected.json()["choices"]
        after = rig.decode.load().drafts["model"]
    drafted, accepted = after.drafted - before.drafted, after.accepted - before.accepted
    assert 3 < drafted <= min(accepted + 1, before.drafted - 1)


async def test_a_prompt_and_its_reply_may_fill_the_pool(models):
    async with Rig(decoders(models["eagle"], kv_blocks=4)) as rig:
        for length in (32, 48, 63):
            reply = await rig.post(prompt(length), **HOT | {"max_tokens": 64 - length})
            assert reply.json()["usage"]["total_tokens"] == 64
        assert (await rig.post(prompt(64), max_tokens=1)).status_code == 400


async def test_a_draft_model_changes_no_reply_to_an_image(agent_kimi, tmp_path):
    source = drafts.write_mla_eagle(tmp_path, agent_kimi.folder)
    draft = Draft(source=str(source), fixed_tokens=3)
    drafted = resolve_model(Model(source=agent_kimi.folder, max_context=8192, draft=draft))
    body, replies = {"messages": [user(image_part(noise(224, 224)), "What?")]} | HOT, []
    for model in (replace(drafted, draft=None), drafted):
        async with Rig(decoders(model, "prefill"), decoders(model)) as rig:
            replies.append((await rig.http.post("/v1/chat/completions", json=body)).json())
            assert rig.decode.load().images_encoded == 0
            assert ("model" in rig.decode.load().drafts) == bool(model.draft)
    assert replies[0]["choices"] == replies[1]["choices"]
