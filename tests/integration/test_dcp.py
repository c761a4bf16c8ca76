"""Workers whose shards divide the blocks, with real collectives, links and NIXL in one process."""

import asyncio

import msgspec
import pytest
import torch

from baton.hashing import block_hashes, root_hash
from baton.models.layout import Layout
from baton.specs import GroupSpec
from tests.engine.models.test_kimi import PROMPTS
from tests.integration.test_failover import counts, generated, stalled_after
from tests.integration.test_layouts import (
    LONG,
    TOLERANCE,
    assert_same_output,
    count_crossing_bytes,
    held_kv,
    logprobs,
    pair,
)
from tests.integration.test_overlap import REQUESTS
from tests.integration.test_tiers import ask, flip, once, with_disk
from tests.support.http import cached
from tests.support.kimi import oracle_logits
from tests.support.ranks import load_ranks, teacher_force
from tests.support.rig import Rig, group
from tests.support.submits import prompt

TWO, FOUR = Layout(tp=2, dcp=2), Layout(tp=4, dcp=4)
REPEATED = Layout(tp=4, dcp=2)  # for MLA, two shards hold each block
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def gqa(tiny):
    """Two KV heads."""
    return msgspec.structs.replace(tiny, dtype="float32")


@pytest.mark.parametrize(
    "layout",
    [TWO, FOUR, REPEATED, Layout(tp=4, dcp=4, ep=4), Layout(tp=2, dcp=2, ep=4),
     Layout(tp=2, dcp=2, dp=2, ep=4)],
    ids=str,
)  # fmt: skip
def test_kimis_logits_match_transformers(kimi_and_oracle, layout):
    """Each rank's pool is too small for the longest prompt, which has 19 blocks."""
    kimi, oracle = kimi_and_oracle
    runners = load_ranks(kimi, layout, blocks=-(-19 // layout.dcp))
    for first in range(0, len(PROMPTS), layout.dp):
        prompts = PROMPTS[first:][: layout.dp]
        for ours, each in zip(teacher_force(runners, layout, prompts), prompts, strict=True):
            assert (ours - oracle_logits(oracle, *each)).abs().max() < 1e-4


def assert_each_shard_holds_its_blocks(rig, name, layout, expected):
    root = root_hash(rig.service.fleet.workers[name].info.fingerprint, "default")
    table = rig.workers[name].scheduler.pool.match(block_hashes(root, LONG))
    assert len(table) == len(expected)
    for rank, shard in enumerate(rig.shards[name]):
        own = slice(rank % layout.dcp, None, layout.dcp)
        held = shard.runner.memory.part(0)[[block // layout.dcp for block in table[own]]]
        error = (
            torch.from_numpy(held).view(torch.float32) - expected[own, shard.agent.pool.heads[0]]
        )
        assert error.abs().max() < TOLERANCE


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        ("kimi", FOUR, Layout()),
        ("kimi", Layout(tp=2), REPEATED),
        ("gqa", REPEATED, Layout()),
        pytest.param("kimi", TWO, FOUR, marks=slow),
        pytest.param("kimi", FOUR, REPEATED, marks=slow),
        pytest.param("kimi", Layout(), Layout(tp=4, dcp=4, ep=4), marks=slow),
        pytest.param("kimi", Layout(tp=2, dcp=2, ep=2), Layout(tp=4), marks=slow),
        pytest.param("gqa", Layout(), REPEATED, marks=slow),
        pytest.param("gqa", Layout(tp=2), REPEATED, marks=slow),
    ],
    ids=str,
)
async def test_a_hand_over_between_layouts_sends_each_block_once(request, model, prefill, decode):
    spec = request.getfixturevalue(model)
    async with Rig(group(spec, "decode")) as rig:
        expected = logprobs(await rig.post(LONG, logprobs=1))
        ((_, kv),) = held_kv(rig, "decode-0", LONG)
    async with pair(spec, prefill, decode) as rig:
        sizes = count_crossing_bytes(rig)
        await rig.post(LONG[:50])  # so that the transfer begins on a later shard, at block 3
        reply = await rig.post(LONG, logprobs=1)
        assert_same_output(reply, expected)
        load = rig.decode.load()
        assert (reply.headers["x-baton-prefill"], load.failed_transfers) == ("prefill-0", 0)
        assert sum(sizes) == load.kv_bytes_received >= 15 * spec.kv.block_bytes
        assert load.kv_bytes_received <= 18 * spec.kv.block_bytes
        assert_each_shard_holds_its_blocks(rig, "prefill-0", prefill, kv)
        assert_each_shard_holds_its_blocks(rig, "decode-0", decode, kv)


async def test_kimis_reply_after_a_hand_over_matches_transformers(kimi_and_oracle):
    kimi, oracle = kimi_and_oracle
    async with pair(kimi, FOUR, Layout(tp=2, dcp=2, ep=2)) as rig:
        reply = await rig.post(LONG, logprobs=1)
        assert rig.decode.load().kv_bytes_received == 18 * kimi.kv.block_bytes
    tokens = list(LONG)
    for value in logprobs(reply)[1]:
        best = oracle_logits(oracle, tokens, [])[-1].log_softmax(0).max(0)
        assert abs(value - best.values) < TOLERANCE
        tokens.append(int(best.indices))


async def test_the_bits_are_the_same_cold_cached_batched_and_handed_over(kimi):
    tokens = prompt(600)  # each shard has more than one split of keys
    fields = {"logprobs": 2, "temperature": 1, "seed": 3, "max_tokens": 20}
    async with Rig(group(kimi, "decode", layout=TWO, kv_blocks=30, step_tokens=37)) as rig:
        (status,) = (await rig.http.get("/admin/status")).json()["workers"]
        assert status["blocks_total"] == 60
        cold = (await rig.post(tokens, **fields)).json()
        others = [rig.post(tokens[:length], max_tokens=20) for length in (5, 530, 580)]
        warm, *_ = await asyncio.gather(rig.post(tokens, **fields), *others)
    async with pair(kimi, TWO, TWO) as rig:
        remote = await rig.post(tokens, **fields)
        assert rig.decode.load().kv_bytes_received == 37 * kimi.kv.block_bytes
    assert (cached(cold), cached(warm.json())) == (0, 592)
    assert cold["choices"] == warm.json()["choices"] == remote.json()["choices"]


async def test_a_block_that_is_damaged_on_a_later_shard_is_only_a_miss(kimi):
    async with Rig(group(kimi, "decode")) as rig:
        expected = logprobs(await rig.post(LONG, logprobs=1))
    async with pair(kimi, Layout(), TWO) as rig:
        memory = rig.shards["decode-0"][1].runner.memory
        checksums = memory.checksums

        def corrupted(blocks, part):
            memory.blocks[blocks[0], :64] = 255
            return checksums(blocks, part)

        memory.checksums = corrupted
        assert_same_output(await rig.post(LONG, logprobs=1), expected)
        assert (rig.decode.load().failed_transfers, rig.decode.load().kv_bytes_received) == (1, 0)


@pytest.mark.parametrize(
    ("tier", "model", "layout"),
    [("disk", "kimi", TWO), pytest.param("host", "kimi", REPEATED, marks=slow),
     pytest.param("disk", "gqa", REPEATED, marks=slow)],
    ids=str,
)  # fmt: skip
async def test_what_the_shards_evicted_comes_back_from_a_tier(
    request, tmp_path, tier, model, layout
):
    settings = {f"{tier}_blocks": 50, "disk_folder": str(tmp_path), "layout": layout}
    async with Rig(
        group(request.getfixturevalue(model), "decode", kv_blocks=11, **settings)
    ) as rig:
        _, expected = await ask(rig)
        await ask(rig, prompt(330, 1))
        assert await ask(rig) == (320, expected)
        assert rig.decode.load().blocks_loaded >= 19


@slow
async def test_each_shard_keeps_its_own_blocks_on_disk_and_no_other_layout_reads_them(
    kimi, tmp_path
):
    spec, size = with_disk(kimi, tmp_path, layout=TWO), kimi.kv.block_bytes
    _, expected = await once(spec)
    first, second = sorted(tmp_path.rglob("*.blocks"))
    assert (first.stat().st_size, second.stat().st_size) == (11 * size, 10 * size)
    for other in (Layout(tp=2), FOUR):
        assert (await once(with_disk(kimi, tmp_path, layout=other)))[0] == 0
    flip(second, 3 * size + 5)  # that shard's fourth block is the prompt's eighth
    assert await once(spec) == (7 * 16, expected)
    assert await once(spec) == (320, expected)


@slow
async def test_a_stream_whose_worker_is_lost_goes_on_with_the_same_bits(kimi):
    fields = {"logprobs": 1, "temperature": 1, "seed": 5, "max_tokens": 40}
    async with Rig(group(kimi, "decode", layout=TWO, replicas=2)) as rig:
        with stalled_after(rig.workers["decode-0"], 21), stalled_after(rig.workers["decode-1"], 21):
            pending = rig.post(LONG[:70], **fields)
            await generated(rig, 21)
            await rig.stop(next(n for n, w in rig.workers.items() if not w.scheduler.is_idle))
            resumed = (await pending).json()
        assert counts(rig)["failovers"] == 1
        assert resumed["choices"] == (await rig.post(LONG[:70], **fields)).json()["choices"]


@slow
async def test_preemption_drafts_and_overlapped_steps_change_no_reply(kimi, monkeypatch):
    async def run_all(**settings):
        groups = group(kimi, "prefill", layout=TWO), group(kimi, "decode", layout=TWO, **settings)
        async with Rig(*groups) as rig:
            posts = (rig.post(tokens, seed=1, logprobs=1, **fields) for tokens, fields in REQUESTS)
            return [r.json()["choices"] for r in await asyncio.gather(*posts)], rig.decode.load()

    expected, load = await run_all()
    assert (load.preemptions, load.accepted_drafts) == (0, 0)
    for overlaps in (False, True):
        monkeypatch.setattr(GroupSpec, "overlaps", overlaps)
        choices, load = await run_all(kv_blocks=7, draft_tokens=8)
        assert choices == expected
        assert (load.preemptions > 0, load.accepted_drafts > 10) == (True, True)
