"""Overlapped steps, as on GPUs, and draft tokens. CPU kernels are exact, so no output changes."""

import asyncio

import pytest

from baton.models.layout import Layout
from baton.specs import GroupSpec
from engine.scheduler.plan import PENDING_TOKEN
from tests.support.rig import Rig, group
from tests.support.submits import prompt

LETTERS = {"type": "array", "items": {"enum": ["a", "bc"]}, "minItems": 4, "maxItems": 6}
REQUESTS = [
    (prompt(150), {"max_tokens": 40}),
    (prompt(15), {"max_tokens": 1}),
    (prompt(30, 1), {"max_tokens": 60, "temperature": 1, "n": 2}),
    (prompt(9, 2), {"max_tokens": 50, "repetition_penalty": 1.5, "frequency_penalty": 1}),
    (prompt(9, 3), {"max_tokens": 99, "temperature": 1, "ignore_eos": False,
                    "logit_bias": {"257": 4}}),
    (prompt(9, 4), {"max_tokens": 99, "temperature": 1, "ignore_eos": False, "response_format":
                    {"type": "json_schema", "json_schema": {"name": "x", "schema": LETTERS}}}),
    (prompt(9, 5), {"max_tokens": 90, "temperature": 1, "presence_penalty": 0.5,
                    "frequency_penalty": 0.02, "logit_bias": {"97": 12, "98": 9}}),
]  # fmt: skip


async def run_all(model, layout, draft_tokens=0):
    """Runs all the requests in a pool so small that decodes are preempted."""
    groups = [
        group(model, "prefill", layout=layout),
        group(model, "decode", layout=layout, kv_blocks=14, draft_tokens=draft_tokens),
    ]
    async with Rig(*groups) as rig:
        batches = []
        for worker in rig.workers.values():
            send = worker.runner.broadcast
            worker.runner.broadcast = lambda b, rows, send=send: (batches.append(b), send(b, rows))
        posts = (rig.post(tokens, seed=1, logprobs=1, **fields) for tokens, fields in REQUESTS)
        choices = [reply.json()["choices"] for reply in await asyncio.gather(*posts)]
        accepted = sum(worker.load().accepted_drafts for worker in rig.workers.values())
        return choices, sum(batch.tokens.count(PENDING_TOKEN) for batch in batches), accepted


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(), Layout(tp=2), Layout(dp=2, ep=2)], ids=str)
async def test_overlapped_steps_and_draft_tokens_give_the_same_replies(kimi, layout, monkeypatch):
    expected, pending, accepted = await run_all(kimi, layout)
    assert (pending, accepted) == (0, 0)
    assert [choices[0]["finish_reason"] for choices in expected[-3:-1]] == ["stop", "stop"]
    choices, _, accepted = await run_all(kimi, layout, 8)
    assert choices == expected
    assert accepted > 30
    monkeypatch.setattr(GroupSpec, "overlaps", True)
    choices, pending, _ = await run_all(kimi, layout)
    assert (choices, pending > 100) == (expected, True)
    choices, _, accepted = await run_all(kimi, layout, 8)
    assert (choices, accepted > 20) == (expected, True)
