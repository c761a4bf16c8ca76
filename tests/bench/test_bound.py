import math
from dataclasses import replace

import pytest

from baton.rates import Rates
from baton.specs import Targets
from bench.simulator.bound import bounds
from bench.simulator.compare import Trial
from bench.simulator.generate import Kind, Phase, Recipe, generate
from bench.simulator.jobs import Entry, from_trace
from bench.simulator.policies import POLICIES
from bench.simulator.profiles import PROFILES

KIMI = PROFILES["kimi-h200"]
# A block of 512 prompt tokens takes 0.1 s, a decode 1 ms, and a step 10 ms more.
PLAIN = replace(
    KIMI,
    rates=Rates(seconds_per_step=0.01, seconds_per_decode=0.001, seconds_per_token=0.1 / 512),
    prefill_step=5120,
    grain=32,
    targets=Targets(ttft=100, inter_token=0.02),
)
TARGETS = Targets(ttft=1, ttft_multiple=0.05, inter_token=0.02)
BLOCK = 0.101  # with its share of a step


def bounds_of(requests, profile=PLAIN, targets=TARGETS, times=None):
    """Each request is its blocks and its output tokens."""
    entries = [
        Entry(time, 512 * len(blocks), output, blocks)
        for time, (blocks, output) in zip(times or range(len(requests)), requests, strict=True)
    ]
    return bounds(from_trace(entries, profile.grain), profile, 1, targets)


def test_a_shared_prefix_counts_once_and_the_last_deadline_adds_time():
    found = bounds_of([([0, 1, 2, 10 + n], 1) for n in range(200)])
    assert found.bound == pytest.approx(200 / (203 * BLOCK - 1), rel=0.005)
    assert found.bound_with_shedding == pytest.approx(200 / (0.9 * 203 * BLOCK - 1), rel=0.005)


def test_shedding_leaves_out_the_costliest():
    requests = [([10 * n + k for k in range(1 if n % 10 else 9)], 1) for n in range(200)]
    found = bounds_of(requests)
    assert found.steady_rate == pytest.approx(1 / (1.8 * BLOCK))
    assert found.bound_with_shedding == pytest.approx(200 / (180 * BLOCK - 1), rel=0.005)


def test_attention_counts_from_where_a_prompt_leaves_the_others():
    rates = Rates(0.01, 0.001, 0, 1e-4, seconds_per_pair=1e-6, seconds_per_short_pair=1e-6)
    found = bounds_of([([0, 1], 1), ([0, 2], 1)], replace(PLAIN, rates=rates))
    work = rates.prompt_seconds(0, 512) + 2 * rates.prompt_seconds(512, 1024) + 0.003
    assert found.steady_rate == pytest.approx(2 / work)


@pytest.mark.parametrize(
    ("changes", "decoding"),
    [
        ({}, 100 * (0.001 + 0.01 / 10) + 0.001),  # ten streams fill a step of 20 ms
        ({"max_running": 4}, 100 * (0.001 + 0.01 / 4)),
        ({"pool_tokens": 1024}, 100 * (0.001 + 0.01 / 2)),
        # Two tokens a step cost 2 ms, and leave 30 ms of a step of 40 ms for 15 streams.
        ({"draft_tokens": 1, "draft_acceptance": 1}, 50 * (0.002 + 0.01 / 15) + 0.001),
    ],
)
def test_streams_pay_for_the_steps_that_they_need(changes, decoding):
    found = bounds_of([([n], 101) for n in range(100)], replace(PLAIN, **changes))
    assert found.steady_rate == pytest.approx(1 / (0.1 + decoding))


def test_a_busy_phase_must_be_served_near_its_time():
    times = [n if n < 120 else 9 * n - 960 for n in range(240)]  # half of them in a tenth
    found = bounds_of([([n], 1) for n in range(240)], times=times)
    seconds = (120 - 24) * BLOCK - 1
    assert found.bound_with_shedding == pytest.approx(240 / (10 * seconds), rel=0.02)


def test_the_bounds_are_0_if_an_idle_step_is_too_slow_and_infinite_for_a_few_requests():
    requests = [([n], 5) for n in range(5)]
    assert bounds_of(requests, targets=Targets(ttft=1, inter_token=0.0105))[:2] == (0, 0)
    assert bounds_of(requests)[:2] == (math.inf, math.inf)


def test_a_simulated_cluster_comes_near_the_bound_and_does_not_pass_it():
    kind = Kind(system=4000, message=(4000, 30_000), output=(20, 100), turns=2, tools=1)
    workload = generate(Recipe([Phase(120, {kind: 1})], 0, 0), "seed", KIMI.grain)
    trial = Trial(KIMI, workload, 2, Targets(ttft=4, ttft_multiple=10, inter_token=0.05), prefill=0)
    assert trial.run(POLICIES["baton"], trial.bounds.steady_rate * 0.6).attainment >= 0.9
    for name in ("baton", "mooncake"):
        assert trial.run(POLICIES[name], trial.bounds.bound_with_shedding).attainment < 0.9
