import json
import random
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from baton.errors import SetupError
from baton.specs import Targets
from bench.cli import app
from bench.common.agents import Agents
from bench.simulator.cluster import Cluster, meets_targets
from bench.simulator.jobs import Entry, from_agents, from_trace, read_trace
from bench.simulator.policies import ABLATIONS, POLICIES
from bench.simulator.profiles import PROFILES
from router.placement.cost import CostModel

KIMI = PROFILES["kimi-h200"]
AGENTS = Agents(3, 4, system_tokens=8000, result_tokens=2000, output_tokens=40, pause=1)


def run(workload, name="baton", profile=KIMI, workers=4, prefill=2, rate=5):
    policy = (POLICIES | ABLATIONS)[name]
    placer = policy.make(profile, profile.targets, **policy.settings)
    cluster = Cluster(profile, workers, prefill, placer)
    return cluster, cluster.run(workload, rate)


@pytest.mark.parametrize(("inter_token", "moves"), [(0.025, True), (0.014, False)])
def test_streams_leave_a_new_prefill_worker_only_if_their_target_allows_the_pause(
    inter_token, moves, monkeypatch
):
    monkeypatch.setattr("bench.simulator.worker._INITIAL_ERROR", 1)  # so that all get streams
    entries = [Entry(n, 500, 1500, []) for n in range(2)]
    entries += [Entry(16 + n / 8, 30_000, 2, []) for n in range(24)]
    targets = Targets(inter_token=inter_token)
    cluster = Cluster(KIMI, 4, None, CostModel(targets), targets)
    cluster.run(from_trace(entries, KIMI.grain), 2)
    assert sum(view.load.role_changes for view in cluster.views) > 2
    assert (cluster.router.dispatcher.counts["moves"] > 0) == moves
    assert all(meets_targets(cluster.requests[name], KIMI, targets) for name in "01")


@pytest.mark.parametrize("name", POLICIES | ABLATIONS)
def test_a_run_repeats_exactly_and_leaves_nothing_held_and_an_exact_index(name):
    small = replace(KIMI, pool_tokens=40_000, host_tokens=30_000, disk_tokens=90_000)
    workload = from_agents(AGENTS, 4, KIMI.grain, "seed")
    cluster, outcome = run(workload, name, small)
    assert run(workload, name, small)[1] == outcome
    assert len(cluster.requests) == 48
    assert name == "mooncake" or outcome.refused == 0
    assert 0.3 < outcome.hit_rate <= workload.ideal_hit_rate
    for view, worker in zip(cluster.views, cluster.workers.values(), strict=True):
        assert not (view.load.blocks_in_use or view.load.leases or view.promised)
        assert view.cached["device"] == set(worker.scheduler.pool.hashes())


@pytest.mark.parametrize("name", [name for name, own in PROFILES.items() if not own.draft_tokens])
def test_a_request_alone_takes_what_the_profile_says(name):
    profile = PROFILES[name]
    entries = [Entry(0, 1024, 41, [1, 2]), Entry(1, 1024, 41, [1, 3])]
    cluster, outcome = run(from_trace(entries, profile.grain), "baton", profile, 1, 0, rate=0.01)
    rates, first = profile.rates, cluster.requests["0"]
    steps = -(-1024 // profile.decode_step) * rates.seconds_per_step
    assert first.first == pytest.approx(rates.prompt_seconds(0, 1024) + steps, rel=0.01)
    assert outcome.inter_token["p50"] == pytest.approx(rates.step_seconds(1, 1044), rel=0.01)
    assert outcome.hit_rate == 0.25


def test_workers_that_fetch_from_each_other_in_small_pools_never_deadlock():
    profile = PROFILES["smollm-cpu"]
    for seed in range(20):
        draw = random.Random(seed)
        entries = [
            Entry(draw.randrange(9999), 2048, 8, [*[draw.randrange(3)] * draw.randint(1, 3), 9 + n])
            for n in range(12)
        ]
        workload = from_trace(sorted(entries, key=lambda entry: entry.timestamp), 1)
        assert run(workload, "baton", profile, 2, 0, rate=0.5)[1].refused == 0


def test_placement_gets_nearly_every_hit_that_round_robin_loses():
    workload = from_agents(replace(AGENTS, result_tokens=6000), 8, KIMI.grain, "seed")
    ours, blind = (
        run(workload, name, workers=8, prefill=5)[1] for name in ("baton", "round_robin")
    )
    assert ours.hit_rate > 0.95 * workload.ideal_hit_rate > blind.hit_rate


@pytest.mark.slow
def test_the_command_prints_each_policys_goodput(tmp_path):
    lines = [
        {"timestamp": 100 * n, "input_length": 9000, "output_length": 9, "hash_ids": [n % 4]}
        for n in range(60)
    ]
    (trace := tmp_path / "trace.jsonl").write_text(
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))
    )
    flags = ["--trace", trace, "--workers", 2, "--json", "--plot", tmp_path / "plot.svg"]
    results = json.loads(CliRunner().invoke(app, ["simulate", *map(str, flags)]).stdout)
    assert list(results) == list(POLICIES)
    for own in results.values():
        failed = min(rate for rate, share in own["attainment_by_rate"] if share < 0.9)
        assert own["attainment"] >= 0.9
        assert own["goodput"] < failed <= own["goodput"] * 1.03
        assert 0 < own["hit_rate"] <= own["ideal_hit_rate"] == 56 * 512 / (60 * 9000)
    assert "<svg" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("", "too few requests"), ('\n{"timestamp": 0}', "line 2.*input_length"), ("a,b", "line 1")],
)
def test_a_file_that_is_no_trace_is_refused(tmp_path, text, complaint):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(SetupError, match=complaint):
        read_trace(tmp_path / "trace")
