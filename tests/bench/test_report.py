import asyncio
import json
import random
import re
from contextlib import asynccontextmanager, nullcontext

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from baton.errors import SetupError
from bench.common import agents, texts
from bench.common.limits import Limits, active_bytes, prompt_flops
from bench.common.load import Sample, Target
from bench.common.texts import edit_prompt
from bench.report.command import report
from bench.report.goodput import Latency, Level, goodput, targets_from
from bench.report.workloads import WORKLOADS
from tests.support.rig import Rig, group

TARGETS = Latency(1, 0.1)


def level(rate, good, slow=0, failed=0):
    latencies = [Latency(1, 0.1)] * good + [Latency(0.5, 0.2)] * slow
    return Level(1, len(latencies) / rate, latencies, failed, 1, None)


def test_goodput_lies_where_nine_in_ten_still_meet_both_targets():
    assert goodput([level(1, 10), level(2, 10), level(4, 5, 5)], TARGETS) == pytest.approx(2.4)
    assert goodput([level(1, 5, 5), level(3, 9, 1)], TARGETS) == pytest.approx(3)
    assert goodput([level(3, 10), level(2, 9, 1)], TARGETS) == pytest.approx(3)
    assert goodput([level(1, 5, failed=5)], TARGETS) == 0


def test_targets_count_tokens_and_not_chunks():
    sample = Sample(0, [2, 3], 3, {"completion_tokens": 11})
    assert targets_from([Level.of(1, [sample])]) == pytest.approx((10, 0.5))


def test_an_edit_names_something_that_is_in_its_file():
    for seed in range(100):
        prompt = edit_prompt(random.Random(seed), 2000)
        code, old = re.search(r"(?s)```python\n(.*)```\n\n.* with `(\w+)` renamed", prompt).groups()
        assert (1999 < len(code) < 2400, old in code) == (True, True)


def test_the_limits_know_the_default_model(smol):
    assert active_bytes(smol) == 2 * 134_479_872
    assert prompt_flops(smol, 2048) == pytest.approx(435e9 + 145e9, rel=0.002)
    assert Limits(1).flops("bfloat16", 1) > 0


async def test_a_report_compares_two_servers_and_keeps_their_names_as_text(
    agent_kimi, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(agents, "_PAUSE_SECONDS", (0, 0))
    monkeypatch.setattr(texts, "_GUIDE_CHARACTERS", 100)
    monkeypatch.setattr(agents, "_CODING_TURNS", 2)
    monkeypatch.setattr("bench.report.workloads.PROMPT_TOKENS", 100)  # this vocabulary has no words
    odd = "_<b>$x[b]"
    async with Rig(group(agent_kimi, "decode", kv_blocks=2048, step_tokens=256)) as rig:
        servers = [f"{name}=127.0.0.1:{rig.port}" for name in ("one", odd)]
        await asyncio.to_thread(
            report, servers, tmp_path / "a", "Prompt, agents", 1, most_sessions=2
        )
    works = json.loads((tmp_path / "a/report.json").read_text())["works"]
    first, second = (runs[0] for runs in works["prompt"]["runs"].values())
    assert works["prompt"]["speedup"][odd]["speed"]["median"] == first["speed"] / second["speed"]
    levels = works["agents"]["levels"]["one"]
    assert [(own["sessions"], len(own["latencies"])) for own in levels] == [(1, 2), (2, 4)]
    assert levels[0]["cached_share"] > 0.5
    page = (tmp_path / "a/report.html").read_text()
    assert (page.count("<img"), odd in page, "_&lt;b&gt;$x[b]" in page) == (8, False, True)
    assert "goodput" in capsys.readouterr().out


@asynccontextmanager
async def scripted_peer(chunks, tokens):
    async def reply(request):
        events = [{"choices": [{"delta": {"reasoning": "Hm"}}]}] * chunks
        events += [{"choices": [{"finish_reason": "stop"}], "usage": {"completion_tokens": tokens}}]
        return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in events))

    peer = web.Application()
    peer.router.add_post("/v1/chat/completions", reply)
    async with TestServer(peer) as server:
        yield Target(str(server.make_url("")), model="any")


@pytest.mark.parametrize(
    ("chunks", "tokens", "complaint"), [(3, 256, None), (1, 256, "one chunk"), (3, 9, "9 of 256")]
)
async def test_a_peer_must_stream_all_of_its_reply(chunks, tokens, complaint):
    async with scripted_peer(chunks, tokens) as target:
        with pytest.raises(SetupError, match=complaint) if complaint else nullcontext():
            assert (await WORKLOADS["free"].run(target, random.Random(0)))["output_tokens"] == 256


async def test_a_peer_may_not_cut_an_agents_turn_short(monkeypatch):
    monkeypatch.setattr(agents, "_PAUSE_SECONDS", (0, 0))
    async with scripted_peer(3, 9) as target:
        with pytest.raises(SetupError, match="gave 9 of"):
            await agents.run_coding(target, "Be brief.", 1, "seed")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"work": "fre"}, "--work takes some of free"), ({"servers": ["a=b", "a=c"]}, "Two servers"),
     ({"servers": ["http://me:secret@127.0.0.1"]}, "password"),
     ({"hourly_cost": float("nan")}, "--hourly-cost")],
)  # fmt: skip
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(SetupError, match=message):
        report(**arguments)
