"""Expensive and late grammar masks, through real workers."""

import asyncio
from itertools import count

import pytest

from baton.models.layout import Layout
from baton.specs import GroupSpec
from engine.runner import sampler
from engine.runner.masks.matcher import Matcher
from tests.support.http import eventually
from tests.support.rig import Rig, group
from tests.support.submits import make_submit, prompt

PAIRS = {"response_format": {"type": "regex", "regex": r"(\[name\]=[ab]{1,9};){6}"}}
# Each "x" can be parsed in more ways than the last. Thousands take minutes, in one call.
TRAP = 'start: e\ne: e e | "x" | "y"'


async def test_streams_run_on_beside_a_mask_that_takes_minutes_and_it_ends_with_its_request(tiny):
    async with Rig(group(tiny, "decode")) as rig:
        worker, output = rig.decode, list(b"x" * 1000)
        resumed = make_submit("trap", [1, *output], 1100, grammar=TRAP, outputs={0: output})
        worker.scheduler.submit(resumed, worker.matchers(resumed))
        worker.wake()
        (grammar,) = await eventually(lambda: [g for g in worker.grammars._open if g.is_demoted])
        process = grammar.connection.process
        reply = await rig.post("Hi", max_tokens=200, ignore_eos=False, **PAIRS)
        assert reply.json()["choices"][0]["finish_reason"] == "stop"
        assert grammar.is_working
        worker.scheduler.abort("trap")
        await eventually(lambda: not process.is_running())


async def replies(model, layout):
    spec = group(model, "decode", layout=layout, kv_blocks=9, draft_tokens=8)
    fields = {"max_tokens": 120, "temperature": 1, "seed": 1, "logprobs": 1, "ignore_eos": False}
    async with Rig(spec) as rig:
        posts = [rig.post(prompt(14, n), n=n, **fields | PAIRS) for n in (1, 2)]
        return [reply.json()["choices"] for reply in await asyncio.gather(*posts)]


@pytest.mark.parametrize(
    "layout",
    [Layout(), *(pytest.param(x, marks=pytest.mark.slow) for x in (Layout(2), Layout(1, 2, 2)))],
    ids=str,
)
async def test_late_masks_change_no_reply(kimi, layout, monkeypatch):
    def lose_every_third(samples, *rest):
        for sample in samples:
            sample.mask = sample.mask if next(calls) % 3 else None
        sampler.wait_for_masks(samples, *rest)

    expected, calls = await replies(kimi, layout), count()
    assert {choice["finish_reason"] for reply in expected for choice in reply} == {"stop"}
    monkeypatch.setattr("engine.runner.model_runner.wait_for_masks", lose_every_third)
    assert await replies(kimi, layout) == expected
    monkeypatch.setattr(GroupSpec, "overlaps", True)
    assert await replies(kimi, layout) == expected
    assert next(calls) > 100


async def test_a_worker_counts_as_shared_for_a_while_after_another_account_has_left(
    tiny, monkeypatch
):
    async with Rig(group(tiny, "decode")) as rig:
        worker, waits = rig.decode, []
        for owner in (b"x", b"x", b"y"):
            worker.scheduler.submit(make_submit("one", [1], owner=owner))
            worker.wake()
            await eventually(lambda: worker.scheduler.is_idle)
            waits.append((worker.limit.is_shared, worker.runner.mask_seconds))
        assert waits == [(False, 0.02), (False, 0.02), (True, 0.001)]
        # With nothing else to wake it, the worker must end its rests by itself.
        monkeypatch.setattr(Matcher, "is_slow", True)
        reply = await rig.post("Hi", max_tokens=6, **PAIRS)
        assert (reply.json()["usage"]["completion_tokens"], worker.limit.is_shared) == (6, True)
