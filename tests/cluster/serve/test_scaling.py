from itertools import pairwise

import pytest
from msgspec.structs import replace

from baton.directory import Pressure
from baton.models.layout import Layout
from baton.specs import Bounds, Scaling
from bench.simulator.elastic import SHAPES, Elastic, Scenario
from bench.simulator.profiles import PROFILES
from cluster.serve.scaling import ScalingPolicy
from tests.support.rig import group


class Cluster:
    """Drives the policy. Replicas start instantly, unless `hangs` is set."""

    def __init__(self, model, budget=None, ranks=1, **bounds):
        model = replace(model, scaling=Scaling(accelerators=budget, down_seconds=60))
        groups = [
            group(model, role, bounds=Bounds(min=low, max=high), layout=Layout(tp=ranks))
            for role, (low, high) in bounds.items()
        ]
        self.counts = {role: low for role, (low, _) in bounds.items()}
        self.ready, self.history, self.now = self.counts, [self.counts], 0
        self.policy = ScalingPolicy(groups, self.counts, 0)

    def run(self, seconds, wanted=True, hangs=False, **demands):
        for _ in range(2 * seconds):
            self.now += 0.5
            pressures = [
                Pressure("tiny", role, count, demands.get(role, 0), wanted and role == "decode")
                for role, count in self.ready.items()
            ]
            self.counts = self.policy.decide(pressures, self.now)
            self.ready = self.ready if hangs else self.counts
            self.history += [self.counts] * (self.counts != self.history[-1])
        return tuple(self.counts.values())


def test_each_role_follows_its_own_demand_within_its_bounds(tiny):
    cluster = Cluster(tiny, prefill=(1, 3), decode=(2, 8))
    assert cluster.run(60, prefill=9, decode=1) == (3, 2)
    assert cluster.run(50, prefill=0.5, decode=4.5) == (3, 5)
    assert cluster.run(60, prefill=0.5, decode=4.5) == (1, 5)
    assert cluster.run(120, wanted=False) == (1, 2)


def test_a_spike_adds_nothing_and_wavering_demand_does_not_flap(tiny):
    cluster = Cluster(tiny, decode=(1, 8))
    cluster.run(60, decode=0.5)
    assert cluster.run(1, decode=50) == (1,)
    for _ in range(20):
        cluster.run(70, decode=2.3)
        cluster.run(70, decode=1.7)
    assert [counts["decode"] for counts in cluster.history] == [1, 2, 3]


def test_a_queue_that_grows_while_replicas_load_does_not_order_ever_more(tiny):
    assert Cluster(tiny, decode=(1, 99)).run(600, hangs=True, decode=80) == (3,)


def test_an_idle_model_scales_to_zero_and_one_request_starts_only_decode(tiny):
    cluster = Cluster(tiny, prefill=(0, 2), decode=(0, 2))
    assert cluster.run(100, wanted=False) == (0, 0)
    assert cluster.run(1) == (0, 1)
    assert cluster.run(20, prefill=0.6, decode=0.6) == (1, 1)
    assert cluster.run(55, wanted=False) == (1, 1)
    assert cluster.run(60, wanted=False) == (0, 0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_budget_is_never_exceeded_and_shifts_to_the_fuller_role(tiny, ranks):
    cluster = Cluster(tiny, 6 * ranks, ranks, prefill=(1, 9), decode=(1, 9))
    assert cluster.run(100, prefill=9, decode=1) == (5, 1)
    assert cluster.run(100, prefill=1, decode=9) == (1, 5)
    cluster.run(100, prefill=5, decode=5)
    settled = len(cluster.history)
    for _ in range(5):
        cluster.run(50, prefill=5.5, decode=4.5)
        cluster.run(50, prefill=4.5, decode=5.5)
    assert len(cluster.history) <= settled + 1
    assert max(sum(counts.values()) for counts in cluster.history) == 6


def test_without_a_report_from_a_router_nothing_changes(tiny):
    cluster = Cluster(tiny, decode=(0, 8))
    assert cluster.run(100, decode=3) == (3,)
    assert cluster.policy.decide([], 10_000) == {"decode": 3}


def test_on_a_simulated_day_workers_come_and_go_once_and_no_request_fails():
    bounds = dict.fromkeys(("prefill", "decode"), Bounds(max=8))
    kimi = PROFILES["kimi-h200"]
    shape = {"shape": SHAPES["day"], "peak": 8, "seconds": 400, "start_seconds": 5}
    result = Elastic(
        Scenario(profile=kimi, bounds=bounds, scaling=Scaling(down_seconds=30), **shape)
    ).run()
    counts = [count for _, count in result.counts["decode"]]
    assert (counts[0], counts[-1], result.failed) == (1, 1, 0)
    assert max(counts) > 1
    assert sum((b > a) != (c > b) for (a, b), (_, c) in pairwise(pairwise(counts))) == 1
