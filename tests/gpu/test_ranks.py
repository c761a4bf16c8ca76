"""Two ranks with real NCCL, also inside CUDA graphs. They share one GPU, so NCCL uses sockets."""

import pytest

from baton.models.layout import Layout
from tests.support.processes import spawn_ranks
from tests.support.rig import Rig, group
from tests.support.submits import prompt

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(dp=2, ep=2)], ids=str)
async def test_ranks_give_what_transformers_does(kimi, check_greedy, layout):
    spec = group(kimi, "decode", device="cuda", layout=layout, step_tokens=16)
    async with Rig(spec, make=spawn_ranks) as rig:
        for prompts in ([prompt(5)], [prompt(length, length) for length in (70, 3, 33)]):
            replies = [await r for r in [rig.post(tokens, logprobs=0) for tokens in prompts]]
            for tokens, reply in zip(prompts, replies, strict=True):
                check_greedy(tokens, reply)
