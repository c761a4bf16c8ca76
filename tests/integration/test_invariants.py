"""Rules that other systems have been reported to break. Every rig must end with nothing held."""

import asyncio
from concurrent.futures import Future

import msgspec
import pytest

from tests.support.http import cached, events, eventually, streamed_text
from tests.support.models import END
from tests.support.rig import Rig, group, paused
from tests.support.submits import prompt

LONG = prompt(300)  # 19 blocks
EXACT = {"logprobs": 2}  # equal log-probabilities mean equal bits, not merely the same best token


def pair(model, prefill=None, decode=None):
    return Rig(group(model, "prefill", **prefill or {}), group(model, "decode", **decode or {}))


async def reference(model, tokens, **fields):
    """The output of one worker, with no cache and no faults."""
    async with Rig(group(model, "decode")) as rig:
        return (await rig.post(tokens, **EXACT | fields)).json()["choices"]


async def choices(pending):
    reply = await pending
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def delay_reads(rank):
    """Returns a list that fills with functions, each of which lets one delayed read happen."""
    held, read = [], rank.agent.read

    def delayed(*arguments):
        result = Future()
        held.append(
            lambda: read(*arguments).add_done_callback(lambda f: result.set_result(f.result()))
        )
        return result

    rank.agent.read = delayed
    return held


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 1.2, "seed": 7, "top_p": 0.9, "top_k": 50, "min_p": 0.01,
          "repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2}],
    ids=["greedy", "seeded"],
)  # fmt: skip
async def test_output_is_identical_however_it_is_served(tiny, sampling):
    fields = EXACT | sampling | {"max_tokens": 70}
    expected = await reference(tiny, LONG, **fields)
    async with pair(tiny) as rig:
        remote = await rig.post(LONG, **fields)
        assert remote.headers["x-baton-prefill"] == "prefill-0"
        assert rig.decode.load().kv_bytes_received == 18 * tiny.kv.block_bytes
        warm = await rig.post(LONG, **fields)
        assert (warm.headers["x-baton-prefill"], cached(warm.json())) == ("local", 288)
        assert remote.json()["choices"] == warm.json()["choices"] == expected
    async with Rig(group(tiny, "decode", kv_blocks=27, threads=1, step_tokens=37)) as rig:
        with paused(rig.decode):  # so that all are batched, and ours is the one preempted
            others = [rig.post(prompt(20, seed), max_tokens=150) for seed in (1, 2, 3)]
            await eventually(lambda: len(rig.decode.scheduler._requests) == 3)
            ours = rig.post(LONG, **fields)
            await eventually(lambda: len(rig.decode.scheduler._requests) == 4)
        assert await choices(ours) == expected
        assert rig.decode.load().preemptions > 0
        await asyncio.gather(*others)


async def test_blocks_cross_while_prefill_is_still_running(tiny):
    async with pair(tiny) as rig:
        run, steps = rig.prefill.runner.run, []
        loop = asyncio.get_running_loop()

        def second_step_waits_for_the_first_blocks(spans):
            steps.append(spans)
            if len(steps) == 2:
                arrived = eventually(lambda: rig.decode.load().kv_bytes_received)
                asyncio.run_coroutine_threadsafe(arrived, loop).result()
            return run(spans)

        rig.prefill.runner.run = second_step_waits_for_the_first_blocks
        await choices(rig.post(LONG))
        assert (len(steps), rig.decode.load().failed_transfers) == (5, 0)


async def test_an_abort_frees_the_decode_worker_though_prefill_never_answers(tiny):
    async with pair(tiny, decode={"kv_blocks": 24}) as rig:
        views = rig.service.fleet.workers.values()
        with paused(rig.prefill):
            for seed in range(3):  # a leak would fill the pool on the second round
                pending = rig.post(prompt(300, seed))
                await eventually(lambda: rig.decode.load().blocks_in_use == 19)
                pending.cancel()
                await eventually(lambda: rig.decode.load().blocks_in_use == 0, seconds=10)
                # Otherwise the router, still seeing that prompt queued, keeps the next one local.
                await eventually(lambda: not any(v.load.queued_tokens for v in views))


async def test_a_refusal_frees_the_prefill_worker(tiny):
    async with pair(tiny, decode={"max_running": 1, "max_queued": 0}) as rig:
        with paused(rig.decode):
            first = rig.post(prompt(5))
            await eventually(lambda: rig.decode.load().running)
            handle, late = rig.decode.commands.handle, []
            rig.decode.commands.handle = lambda *command: late.append(command)
            refused = rig.post(LONG)
            await eventually(lambda: late and len(rig.prefill.scheduler.pool.hashes()) == 18)
            rig.decode.commands.handle = handle
            handle(*late[0])
            assert (await refused).status_code == 429
            assert (rig.prefill.load().blocks_in_use, rig.prefill.load().leases) == (0, 0)
        await first


@pytest.mark.slow
@pytest.mark.parametrize("renewed", [True, False])
async def test_a_lease_holds_while_needed_and_is_never_used_after_expiry(tiny, renewed):
    expected = await reference(tiny, LONG)
    prefill = {"kv_blocks": 30, "transfer_timeout": 3}
    async with pair(tiny, prefill, {"max_running": 1, "transfer_timeout": 3}) as rig:
        if not renewed:  # below, the reader also misses the expiry, so it still reads
            rig.prefill.exchange.leases.renew = lambda *_: None
        with paused(rig.decode):
            first = rig.post(prompt(5))
            await eventually(lambda: rig.decode.load().running)
            queued = rig.post(LONG, **EXACT)
            await eventually(lambda: len(rig.decode.exchange.pulls._pulls) == 1)
            pull = next(iter(rig.decode.exchange.pulls._pulls.values()))
            await eventually(lambda: pull.final)
            receive = rig.decode.exchange.pulls.receive
            rig.decode.exchange.pulls.receive = lambda *_: None
            await asyncio.sleep(4.5)
            pool = rig.prefill.scheduler.pool
            assert pool.in_use == (18 if renewed else 0)
            reused = pool.take(pool.size - pool.in_use)
            rig.prefill.runner.memory.blocks[reused] = 0x3F
            pool.unpin(reused)
            rig.decode.exchange.pulls.receive = receive
        assert await choices(queued) == expected
        assert rig.decode.load().kv_bytes_received == renewed * 18 * tiny.kv.block_bytes
        await first


async def test_a_late_write_cannot_reach_the_next_request(tiny):
    other = prompt(25, seed=9)
    expected = await reference(tiny, other, max_tokens=40)
    async with pair(tiny, decode={"kv_blocks": 24}) as rig:
        held = delay_reads(rig.shards["decode-0"][0])
        aborted = rig.post(LONG)
        await eventually(lambda: held)
        aborted.cancel()
        await eventually(lambda: not rig.decode.load().running)
        quarantined = rig.decode.load().blocks_in_use
        assert quarantined > 0
        await choices(rig.post(other))  # leaves its first block in the cache
        held[0]()
        await eventually(lambda: not rig.decode.load().blocks_in_use)
        again = await rig.post(other, max_tokens=40, **EXACT)
        assert (cached(again.json()), again.json()["choices"]) == (16, expected)


@pytest.mark.parametrize("router_knows", [True, False])
async def test_a_prompt_larger_than_the_prefill_pool_is_answered(tiny, router_knows):
    expected = await reference(tiny, LONG)
    async with pair(tiny, prefill={"kv_blocks": 17}) as rig:
        if not router_knows:
            view = rig.service.fleet.workers["prefill-0"]
            view.info = msgspec.structs.replace(view.info, blocks_total=100)
        reply = await rig.post(LONG, **EXACT)
        assert reply.headers["x-baton-prefill"] == ("local" if router_knows else "prefill-0")
        assert reply.json()["choices"] == expected


@pytest.mark.parametrize("fault", ["corrupt", "stopped", "stuck"])
async def test_a_failed_transfer_is_only_slower(tiny, fault):
    expected = await reference(tiny, LONG)
    async with pair(tiny, decode={"transfer_timeout": 2 if fault == "stuck" else 60}) as rig:
        checksums = rig.decode.runner.memory.checksums

        def flip_a_bit_then_check(blocks, part):
            rig.decode.runner.memory.part(part)[blocks[-1], -1, 1] ^= 0x40
            return checksums(blocks, part)

        if fault == "corrupt":
            rig.decode.runner.memory.checksums = flip_a_bit_then_check
            reply = await rig.post(LONG, **EXACT)
        else:
            with paused(rig.prefill):
                pending = rig.post(LONG, **EXACT)
                await eventually(lambda: rig.prefill.load().leases)
                if fault == "stopped":
                    await rig.prefill._server.stop(None)
                reply = await pending
        assert (reply.json()["choices"], cached(reply.json())) == (expected, 0)
        assert rig.decode.load().failed_transfers == 1


async def test_only_the_matching_part_of_a_session_is_reused(tiny):
    edited = [*LONG[:100], 33 if LONG[100] != 33 else 34, *LONG[101:], *prompt(20, 1)]
    expected = await reference(tiny, edited)
    async with pair(tiny) as rig:
        await rig.post(LONG, headers={"x-session-affinity": "s"})
        reply = (await rig.post(edited, headers={"x-session-affinity": "s"}, **EXACT)).json()
        assert (cached(reply), reply["choices"]) == (96, expected)


async def test_every_choice_gets_its_blocks_and_finishes(tiny):
    fields = {"n": 4, "temperature": 1, "seed": 3}
    expected = await reference(tiny, LONG, **fields)
    assert len({str(choice["logprobs"]) for choice in expected}) == 4
    async with pair(tiny, decode={"kv_blocks": 80}) as rig:
        pending = [rig.post(prompt(300, seed), **EXACT | fields) for seed in range(10)]
        replies = await asyncio.gather(*pending)
        assert replies[0].json()["choices"] == expected
        assert all(reply.json()["usage"]["completion_tokens"] == 32 for reply in replies)
        remote = sum(reply.headers["x-baton-prefill"] != "local" for reply in replies)
        assert rig.decode.load().kv_bytes_received == remote * 18 * tiny.kv.block_bytes > 0


async def test_transferred_blocks_are_not_reported_as_cached(tiny):
    tokens = prompt(320)
    async with pair(tiny, decode={"kv_blocks": 21}) as rig:
        assert cached((await rig.post(tokens)).json()) == 0
        assert cached((await rig.post(tokens)).json()) == 319  # warm on both
        await rig.post(prompt(325, seed=1))
        reply = await rig.post(tokens)  # now warm only on the prefill worker
        assert (reply.headers["x-baton-prefill"], cached(reply.json())) == ("local", 319)
        assert rig.service.fleet.decisions.newest_first()[0].candidates[0].fetch_from == "prefill-0"


async def test_the_first_token_after_a_hand_off_is_like_any_other(tiny):
    replies = []
    for rig in (Rig(group(tiny, "decode")), pair(tiny)):
        async with rig:
            replies.append(await rig.post(LONG, logit_bias={END: 100}, ignore_eos=False))
    assert [reply.headers["x-baton-prefill"] for reply in replies] == ["local", "prefill-0"]
    for reply in (reply.json() for reply in replies):
        assert (reply["choices"][0]["finish_reason"], reply["choices"][0]["text"]) == ("stop", "")
        assert reply["usage"]["completion_tokens"] == 1


async def test_a_request_without_text_cannot_break_the_router(tiny):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    async with pair(tiny) as rig:
        for empty in ("", [], [[]], [""]):
            assert (await rig.post(empty)).status_code == 400
        for content, status in (([image], 400), ("", 200), ([], 200)):
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
            assert (await rig.http.post("/v1/chat/completions", json=body)).status_code == status
        await choices(rig.post("still serving"))


async def test_streamed_text_equals_whole_text(tiny):
    # Samples among the bytes of "é漢", so characters are split over tokens or left broken.
    bias = dict.fromkeys("é漢ab".encode(), 100)
    fields = {"logit_bias": bias, "temperature": 2, "seed": 1, "max_tokens": 600}
    async with pair(tiny) as rig:
        whole = (await choices(rig.post("x", **fields)))[0]["text"]
        assert "é" in whole
        stop = whole[40:43]
        for stops, expected in (
            (None, whole),
            ([stop], whole[: whole.index(stop)]),
            (stop + "z", whole),
        ):
            frames = events((await rig.post("x", stream=True, stop=stops, **fields)).text)
            assert streamed_text(frames) == expected
            assert (await choices(rig.post("x", stop=stops, **fields)))[0]["text"] == expected


async def test_a_prefill_pool_that_leases_have_filled_keeps_nobody_waiting(tiny):
    expected = await reference(tiny, LONG)
    async with pair(tiny, {"kv_blocks": 30}, {"transfer_timeout": 600}) as rig:
        pool = rig.prefill.scheduler.pool
        leased = pool.take(20)  # as for a request that is queued on another decode worker
        reply = await asyncio.wait_for(rig.post(LONG, **EXACT), 60)
        pool.unpin(leased)
        rig.prefill._changed()
        assert (reply.headers["x-baton-prefill"], reply.json()["choices"]) == (
            "prefill-0",
            expected,
        )
