import pytest

from bench.common.figures import measure, speedups
from bench.common.load import Sample, Target, run_load
from bench.common.workload import Workload
from tests.support.rig import Rig, group


def test_figures_of_a_known_run():
    usage = {
        "prompt_tokens": 40,
        "completion_tokens": 3,
        "prompt_tokens_details": {"cached_tokens": 10},
    }
    samples = [
        Sample(0, [1, 1.5, 2], 2, usage),
        Sample(1, [4, 4.5, 6], 6, usage),
        Sample(1, [], 2, error="HTTP 429"),
    ]
    figures = measure(samples)
    assert (figures["output_tokens_per_second"], figures["ttft_p50_ms"]) == (1, 2000)
    assert (figures["inter_token_p50_ms"], figures["cached_share"]) == (500, 0.25)
    assert figures["failed"] == 1


def test_a_speed_up_is_taken_pair_by_pair_and_above_one_is_faster():
    def run(seconds):
        return measure([Sample(0, [seconds], seconds, {"completion_tokens": 1})])

    found = speedups([run(1), run(10), run(1)], [run(2), run(30), run(4)])
    for name in ("ttft_p50_ms", "output_tokens_per_second"):
        assert found[name] == pytest.approx({"median": 3, "min": 2, "max": 4})


@pytest.mark.parametrize("api", ["completions", "chat"])
async def test_prompts_are_cold_unless_shared(tiny, api):
    async with Rig(group(tiny, "decode")) as rig:
        target = Target(f"127.0.0.1:{rig.port}/v1/", api)
        cold = measure(await run_load(target, Workload(2, 4, 100, 5), "a", 60))
        shared = measure(await run_load(target, Workload(1, 4, 100, 5, 90), "b", 60))
    assert (cold["output_tokens"], cold["failed"], cold["cached_share"]) == (5, 0, 0)
    assert shared["cached_share"] > 0.6
