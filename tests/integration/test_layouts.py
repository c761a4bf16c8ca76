"""Prefill and decode groups of several ranks: real links, collectives and NIXL in one process."""

import asyncio
import re
import threading
import time
from itertools import product

import msgspec
import pytest
import torch

from baton.hashing import block_hashes, root_hash
from baton.models.layout import Layout
from baton.specs import Targets
from tests.support.http import cached, eventually
from tests.support.images import image_part, noise, user
from tests.support.rig import Rig, group, impatient, paused
from tests.support.submits import prompt

LONG = prompt(300)  # 18 blocks are transferred
PAIRS = list(product([1, 2, 4], repeat=2))
TOLERANCE = 1e-4  # float32 sums, taken in another order


def pair(model, prefill, decode):
    return Rig(group(model, "prefill", layout=prefill), group(model, "decode", layout=decode))


def logprobs(reply):
    assert reply.status_code == 200, reply.text
    (choice,) = reply.json()["choices"]
    found = choice["logprobs"]
    values = found.get("token_logprobs") or [entry["logprob"] for entry in found["content"]]
    return choice.get("text") or choice["message"]["content"], torch.tensor(values)


def assert_same_output(reply, expected):
    text, values = logprobs(reply)
    assert text == expected[0]
    assert (values - expected[1]).abs().max() < TOLERANCE


def held_kv(rig, name, tokens):
    """Each shard's heads, and its copy of the prompt's blocks as [block, head, value]."""
    root = root_hash(rig.service.fleet.workers[name].info.fingerprint, "default")
    blocks = rig.workers[name].scheduler.pool.match(block_hashes(root, tokens))
    assert len(blocks) == len(tokens) // 16
    return [
        (
            rank.agent.pool.heads[0],
            torch.from_numpy(rank.runner.memory.part(0)[blocks]).view(torch.float32),
        )
        for rank in rig.shards[name]
    ]


def count_crossing_bytes(rig):
    """Returns a list that fills with the size of each NIXL read from the prefill worker."""
    sizes, theirs = [], {rank.agent.pool for rank in rig.shards["prefill-0"]}
    for rank in rig.shards["decode-0"]:

        def counted(pool, runs, blocks, extents=rank.runner.memory.extents):
            found = extents(pool, runs, blocks)
            sizes.append(int(found[:, 1].sum()) * (pool in theirs))
            return found

        rank.runner.memory.extents = counted
    return sizes


@pytest.fixture(params=["two KV heads", "latent"])
def model(request, tiny, kimi):
    return kimi if request.param == "latent" else msgspec.structs.replace(tiny, dtype="float32")


@pytest.mark.slow
@pytest.mark.parametrize(("prefill", "decode"), PAIRS)
async def test_kv_and_output_do_not_depend_on_tp(model, prefill, decode):
    async with Rig(group(model, "decode")) as rig:
        expected = logprobs(await rig.post(LONG, logprobs=1))
        ((_, kv),) = held_kv(rig, "decode-0", LONG)
    async with pair(model, Layout(tp=prefill), Layout(tp=decode)) as rig:
        sizes = count_crossing_bytes(rig)
        reply = await rig.post(LONG, logprobs=1)
        assert_same_output(reply, expected)
        load = rig.decode.load()
        assert (reply.headers["x-baton-prefill"], load.failed_transfers) == ("prefill-0", 0)
        assert sum(sizes) == load.kv_bytes_received == 18 * model.kv.block_bytes
        for name in ("prefill-0", "decode-0"):
            for heads, own in held_kv(rig, name, LONG):
                assert (own - kv[:, heads]).abs().max() < TOLERANCE


async def test_a_prefill_step_ends_only_when_every_shard_has_written_its_kv(tiny):
    async with Rig(group(tiny, "decode", layout=Layout(tp=2))) as rig:
        expected = (await rig.post(LONG[:65], logprobs=1)).json()["choices"]
    async with pair(tiny, Layout(tp=2), Layout(tp=2)) as rig:
        last = rig.shards["prefill-0"][1].runner._model.layers[-1].attention
        write_kv = last.write_kv
        last.write_kv = lambda *inputs: time.sleep(1) or write_kv(*inputs)
        reply = await rig.post(LONG[:65], logprobs=1)
        assert rig.decode.load().kv_bytes_received == 4 * tiny.kv.block_bytes
        assert reply.json()["choices"] == expected


def ask(rig, *parts, **fields):
    body = {"messages": [user(*parts)], "max_tokens": 6, "temperature": 0, "logprobs": True}
    return rig.http.post("/v1/chat/completions", json=body | {"ignore_eos": True} | fields)


@pytest.mark.slow
@pytest.mark.parametrize(("prefill", "decode"), PAIRS)
async def test_different_images_never_share_kv(kimi, prefill, decode):
    # The text fills two blocks and a bit, and the images of 80 tokens begin in the third.
    questions = [("x" * 30, image_part(noise(280, 224, seed)), "y" * 20) for seed in range(3)]
    expected = []
    for question in questions:
        async with Rig(group(kimi, "decode")) as rig:
            expected.append(logprobs(await ask(rig, *question)))
    assert (expected[0][1] - expected[1][1]).abs().max() > 100 * TOLERANCE
    async with pair(kimi, Layout(tp=prefill), Layout(tp=decode)) as rig:
        for index, question in enumerate(questions):
            reply = await ask(rig, *question)
            assert_same_output(reply, expected[index])
            assert reply.headers["x-baton-prefill"] == "prefill-0"
            assert cached(reply.json()) == (32 if index else 0)
        again = await ask(rig, *questions[1])
        assert_same_output(again, expected[1])
        assert (cached(again.json()), encodings(rig)) == (128, (3, 0))


def encodings(rig):
    return rig.prefill.load().images_encoded, rig.decode.load().images_encoded


async def test_an_image_is_encoded_once_though_it_spans_steps_and_ends_past_the_last_block(kimi):
    image = image_part(noise(280, 364))  # tokens 6 to 136 of 138; blocks are transferred up to 128
    async with Rig(group(kimi, "decode")) as rig:
        expected = (await ask(rig, image, n=3)).json()["choices"]
        assert rig.decode.load().images_encoded == 1
    async with pair(kimi, Layout(), Layout()) as rig:
        for hits in (0, 128):
            reply = (await ask(rig, image, n=3)).json()
            assert (reply["usage"]["prompt_tokens"], cached(reply)) == (138, hits)
            assert (reply["choices"], encodings(rig)) == (expected, (1, 0))


async def test_an_image_that_ends_in_a_generated_block_is_part_of_its_hash(kimi):
    async with Rig(group(kimi, "decode")) as rig:
        for seed in range(2):  # one token each, followed by the same forced output
            await ask(rig, image_part(noise(28, 28, seed)), max_tokens=10, logit_bias={65: 100})
        assert len(rig.decode.scheduler.pool.hashes()) == 2


async def test_a_copy_between_shards_is_checked_too(kimi):
    async with Rig(group(kimi, "decode")) as rig:
        expected = logprobs(await rig.post(LONG, logprobs=1))
    async with pair(kimi, Layout(), Layout(tp=2)) as rig:
        memory = rig.shards["decode-0"][1].runner.memory
        checksums = memory.checksums

        def corrupted(blocks, part):
            memory.blocks[blocks[0], :64] = 255
            return checksums(blocks, part)

        memory.checksums = corrupted
        assert_same_output(await rig.post(LONG, logprobs=1), expected)
        assert (rig.decode.load().failed_transfers, rig.decode.load().kv_bytes_received) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(dp=2), Layout(dp=2, ep=2), Layout(2, 2, 4)], ids=str)
async def test_each_data_parallel_rank_is_a_worker_with_its_own_cache(kimi, layout):
    prompts = [prompt(120 + 7 * seed, seed) for seed in range(6)]
    fields = {"logprobs": 2, "max_tokens": 12}
    patient = msgspec.structs.replace(kimi, targets=Targets(ttft=60))  # so all wait for prefill
    async with pair(patient, layout, layout) as rig:
        assert len(rig.service.status().workers) == 4
        together = await asyncio.gather(*(rig.post(tokens, **fields) for tokens in prompts))
        workers = [reply.headers["x-baton-decode"] for reply in together]
        assert set(workers) == {"decode-0-dp0", "decode-0-dp1"}
        assert all(reply.headers["x-baton-prefill"] != "local" for reply in together)
        for tokens, worker in zip(prompts, workers, strict=True):
            again = await rig.post(tokens, **fields)
            assert (again.headers["x-baton-decode"], cached(again.json()) > 100) == (worker, True)
    # In one layout the bits are the same: batched or alone, beside busy ranks or idle ones.
    async with Rig(group(kimi, "decode", layout=layout, step_tokens=37)) as rig:
        for tokens, reply in zip(prompts, together, strict=True):
            assert (await rig.post(tokens, **fields)).json()["choices"] == reply.json()["choices"]


async def test_four_ranks_give_the_same_bits_alone_and_in_a_batch(kimi):
    prompts = [prompt(20 + seed, seed) for seed in range(5)]
    async with Rig(group(kimi, "decode", layout=Layout(tp=4))) as rig:
        alone = [(await rig.post(tokens, logprobs=2)).json()["choices"] for tokens in prompts]
    async with Rig(group(kimi, "decode", layout=Layout(tp=4))) as rig:
        with paused(rig.decode):
            pending = [rig.post(tokens, logprobs=2) for tokens in prompts]
            await eventually(lambda: len(rig.decode.scheduler._requests) == 5)
        assert [reply.json()["choices"] for reply in await asyncio.gather(*pending)] == alone


async def test_idle_workers_in_lockstep_run_no_steps(kimi):
    async with Rig(group(kimi, "decode", layout=Layout(dp=2, ep=2))) as rig:
        steps = {name: [] for name in rig.workers}
        for name, worker in rig.workers.items():

            def counted(spans, run=worker.runner.run, log=steps[name]):
                log.append(len(spans))
                return run(spans)

            worker.runner.run = counted
        await rig.post(prompt(10), max_tokens=5)
        await asyncio.sleep(0.3)
        assert sorted(steps.values()) == [[0] * 5, [1] * 5]


@pytest.mark.parametrize("stuck", ["first shard", "second shard", "NIXL"])
async def test_a_rank_that_answers_but_is_stuck_fails_its_replica(kimi, stuck):
    async with Rig(group(impatient(kimi), "decode", layout=Layout(tp=2), step_timeout=2)) as rig:
        first, second = rig.shards["decode-0"]
        gate = threading.Event()
        if stuck == "NIXL":
            second.agent._jobs.put(gate.wait)
        else:
            victim = first if stuck == "first shard" else second
            victim.runner.compute = lambda *step: gate.wait() and None
        pending = rig.post(prompt(10), max_tokens=None)
        try:
            reason = await asyncio.wait_for((second if stuck == "NIXL" else first).failure(), 30)
        finally:
            gate.set()
        assert re.search("NIXL" if stuck == "NIXL" else "step_timeout|Timed out", reason)
        await rig.stop("decode-0")
        assert (await pending).status_code == 503


async def test_an_image_that_never_ends_fails_its_replica_at_last(kimi):
    async with Rig(group(kimi, "decode", layout=Layout(tp=2), step_timeout=2)) as rig:
        rig.decode.runner.images.encoding_since = time.monotonic() - 21
        assert "an image has taken over the 20 s" in await rig.shards["decode-0"][0].failure()
        await rig.stop("decode-0")


async def test_a_slow_image_delays_no_decode_and_trips_no_time_out(kimi):
    settings = {"layout": Layout(dp=2, ep=2), "step_timeout": 2, "transfer_timeout": 2}
    async with Rig(group(kimi, "prefill", **settings), group(kimi, "decode", **settings)) as rig:
        gate, towers = threading.Event(), [worker.runner.images for worker in rig.workers.values()]
        for tower in towers:
            tower._encode = lambda image, encode=tower._encode: gate.wait() and encode(image)
        slow = asyncio.ensure_future(ask(rig, image_part(noise(280, 364))))
        try:
            await eventually(lambda: any(tower.encoding_since for tower in towers))
            assert (await rig.post(LONG)).status_code == 200
            await asyncio.sleep(3.5)
        finally:
            gate.set()
        assert (await slow).status_code == 200
        assert sum(tower.encoded for tower in towers) == 1


async def test_images_that_overflow_the_cache_are_still_encoded_once(kimi, monkeypatch):
    monkeypatch.setattr("engine.runner.images.IMAGE_CACHE_BYTES", 8 * 2 * 16 * 64 * 4)  # two tails
    async with Rig(group(kimi, "decode", step_tokens=16)) as rig:
        await asyncio.gather(*(ask(rig, image_part(noise(560, 560, seed))) for seed in range(2)))
        assert rig.decode.load().images_encoded == 2


async def test_another_question_about_a_cached_image_does_not_encode_it(kimi):
    image = image_part(noise(420, 420))
    async with pair(kimi, Layout(), Layout()) as rig:
        await ask(rig, image, "A question that runs on well past the block where it begins?")
        reply = await ask(rig, image, "Colour?")
        assert (cached(reply.json()), encodings(rig)) == (224, (1, 0))


async def test_an_image_that_will_not_encode_fails_only_its_request(kimi):
    async with Rig(group(kimi, "decode")) as rig:
        rig.decode.runner.images._encode = lambda image: 1 / 0
        reply = await ask(rig, image_part(noise(28, 28)))
        assert (reply.status_code, "could not be encoded" in reply.text) == (500, True)
        assert (await ask(rig, "Hi")).status_code == 200


async def test_a_router_holds_only_so_many_pixels(kimi, monkeypatch):
    async with Rig(group(kimi, "decode")) as rig:
        # An account may hold three quarters of the budget: the first image, and no more.
        per_byte = rig.service.memory.size * 0.7 // (56 * 56 * 3)
        monkeypatch.setattr("router.model.prompt_cost", lambda _, pixels: int(pixels * per_byte))
        with paused(rig.decode):
            first = asyncio.ensure_future(ask(rig, image_part(noise(56, 56))))
            await eventually(lambda: rig.service.fleet.generations)
            assert (await ask(rig, image_part(noise(28, 28)))).status_code == 429
        await first
        assert (await ask(rig, image_part(noise(28, 28)))).status_code == 200
