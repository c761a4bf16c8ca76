"""Placement on real workers: what is computed twice, and which worker gets the work."""

import asyncio
from collections import Counter

import pytest

from tests.support.http import cached, eventually
from tests.support.rig import Rig, count_computed, group, overloaded, paused
from tests.support.submits import prompt

PLAIN = {"max_tokens": 9, "logit_bias": {"65": 100}}  # every token of the reply is "A"


def session(name):
    return {"headers": {"x-session-affinity": name}}


async def evict_everything(rig):
    await rig.drained()
    for worker in rig.workers.values():
        pool = worker.scheduler.pool
        pool.unpin(pool.take(pool.size))
        worker.wake()
    await eventually(
        lambda: not any(v.cached["device"] for v in rig.service.fleet.workers.values())
    )


@pytest.mark.parametrize("way", ["header", "no header", "host", "disk"])
async def test_a_tool_loop_never_computes_its_history_again(tiny, tmp_path, way):
    tiers = {f"{way}_blocks": 999, "disk_folder": str(tmp_path)} if way in ("host", "disk") else {}
    groups = group(tiny, "prefill", replicas=2), group(tiny, "decode", replicas=3, **tiers)
    async with Rig(*groups) as rig:
        computed, history, prefills = count_computed(rig), [], set()
        for turn in range(10):
            added = prompt(20 if turn % 3 == 2 else 150, turn)
            reply = await rig.post(
                history + added, **PLAIN, **session("s") if way == "header" else {}
            )
            assert computed.pop() - len(added) - 8 <= 16  # the reply's last token was never run
            assert len(history) - cached(reply.json()) <= 16
            history += added + [65] * 9
            prefills.add(reply.headers["x-baton-prefill"])
            await (evict_everything(rig) if tiers else rig.drained())
        assert "local" in prefills
        assert len(prefills) > 1
        assert not any(worker.load().failed_transfers for worker in rig.workers.values())


@pytest.mark.parametrize("prefill", [0, 2])
async def test_a_burst_through_two_routers_computes_a_new_prefix_once(tiny, prefill):
    groups = group(tiny, "prefill", replicas=prefill), group(tiny, "decode", replicas=3)
    async with Rig(*groups) as rig:
        (other, http), computed = await rig.start_router(), count_computed(rig)
        with paused(*rig.workers.values()):
            posts = [rig.post(prompt(1600) + prompt(10, 1), max_tokens=1)]
            await eventually(lambda: any(view.promised for view in other.fleet.workers.values()))
            posts += [
                rig.post(
                    prompt(1600) + prompt(10, seed), max_tokens=1, http=(rig.http, http)[seed % 2]
                )
                for seed in range(2, 13)
            ]
            await eventually(
                lambda: len(rig.service.fleet.generations) + len(other.fleet.generations) == 12
            )
        assert {reply.status_code for reply in await asyncio.gather(*posts)} == {200}
        assert computed.pop() == 1600 + 12 * 10


async def test_a_session_holds_across_routers_and_leaves_an_overloaded_worker_with_its_kv(tiny):
    async with Rig(group(tiny, "decode", replicas=2)) as rig:
        (_, other), key = await rig.start_router(), rig.session_key("s")
        rig.service.fleet.sessions.settle({key: 0}, "decode-1")
        # Too short to be cached, so only the session can bring the second there.
        replies = [await rig.post("Hi", http=http, **session("s")) for http in (rig.http, other)]
        assert [reply.headers["x-baton-decode"] for reply in replies] == ["decode-1"] * 2

        await rig.post(prompt(400), **session("s"))
        async with overloaded(rig, "decode-1"):
            moved = await rig.post(prompt(410), http=other, **session("s"))
            assert (moved.headers["x-baton-decode"], cached(moved.json())) == ("decode-0", 400)
        await rig.drained()
        assert (await rig.post("Hi", **session("s"))).headers["x-baton-decode"] == "decode-0"


async def test_a_restarted_worker_is_credited_with_nothing(tiny):
    async with Rig(spec := group(tiny, "decode")) as rig:
        await rig.post(prompt(200))
        workers = rig.service.fleet.workers
        assert len(workers["decode-0"].cached["device"]) == 12
        await rig.restart("decode-0", spec)
        assert workers["decode-0"].cached["device"] == set()
        await rig.post(prompt(40, 1))  # its events are numbered from the start again
        await rig.drained()
        assert workers["decode-0"].cached["device"] == set(rig.decode.scheduler.pool.hashes())


async def test_a_new_router_learns_what_workers_hold(tiny):
    async with Rig(group(tiny, "decode", replicas=2, host_blocks=99)) as rig:
        home = (await rig.post(prompt(200), **session("s"))).headers["x-baton-decode"]
        await rig.drained()
        service, http = await rig.start_router()
        assert len(service.fleet.workers[home].cached["host"]) == 12
        for length, found in ((400, 192), (600, 400)):
            reply = await rig.post(prompt(length), http=http, **session("s"))
            assert cached(reply.json()) == found
            decision = (await http.get("/admin/placements")).json()["placements"][0]
            chosen, other = decision["candidates"]
            assert decision["home"] == chosen["decode"] == home
            assert chosen["found_tokens"] == found
            assert chosen["cost"] == pytest.approx(sum(chosen["terms"].values()))
            assert (other["fetch_from"], other["terms"]["affinity"] > 0) == (home, True)


SYSTEM = bytes(prompt(600)).decode()
ROUTES = {
    "/v1/completions": lambda text: {"prompt": text},
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 2},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 16},
    "/client/v4/accounts/me/ai/run/tiny": lambda text: {"prompt": text},
}


async def test_a_shared_prefix_pins_no_route_to_one_worker(tiny):
    async with Rig(group(tiny, "decode", replicas=4)) as rig:
        for path, body in ROUTES.items():
            bodies = [{"model": "tiny", "max_tokens": 2} | body(f"{SYSTEM}{n}") for n in range(25)]
            await rig.http.post(path, json=bodies.pop())
            with paused(*rig.workers.values()):
                posts = [asyncio.create_task(rig.http.post(path, json=own)) for own in bodies]
                await eventually(lambda: len(rig.service.fleet.generations) == 24)
            served = Counter(r.headers["x-baton-decode"] for r in await asyncio.gather(*posts))
            assert max(served.values()) <= 8, (path, served)


async def test_one_overloaded_worker_costs_the_others_no_hits(tiny):
    async with Rig(group(tiny, "decode", replicas=3)) as rig:
        for index in (1, 2):
            rig.service.fleet.sessions.settle({rig.session_key(str(index)): 0}, f"decode-{index}")
            await rig.post(prompt(320, index), **session(str(index)))
        await rig.drained()
        async with overloaded(rig, "decode-0"):
            for index in (1, 2):
                reply = await rig.post(prompt(330, index))
                assert reply.headers["x-baton-decode"] == f"decode-{index}"
                assert cached(reply.json()) == 320
