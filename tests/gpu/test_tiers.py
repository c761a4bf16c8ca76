import pytest

from tests.support.http import cached
from tests.support.rig import Rig, group
from tests.support.submits import prompt

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_what_the_gpu_evicted_comes_back_from_a_tier(kimi, check_greedy, tmp_path, tier):
    tiers = {f"{tier}_blocks": 50, "disk_folder": str(tmp_path)}
    async with Rig(group(kimi, "decode", device="cuda", kv_blocks=22, **tiers)) as rig:
        for seed in (0, 1, 0):
            reply = await rig.post(prompt(330, seed), logprobs=0)
            await rig.drained()
        assert cached(reply.json()) == 320
        check_greedy(prompt(330), reply)
