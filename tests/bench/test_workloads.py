from dataclasses import replace

import pytest

from bench.simulator.arrivals import Arrivals, schedule
from bench.simulator.clock import Clock
from bench.simulator.family import HALVES, named
from bench.simulator.generate import Kind, Phase, Recipe, generate
from bench.simulator.jobs import from_agents
from bench.simulator.profiles import PROFILES

KIMI = PROFILES["kimi-h200"]
AGENT = Kind(system=2000, message=(500, 2000), output=(20, 200), turns=4, tools=0.8, delegates=0.2)
RECIPE = Recipe([Phase(600, {AGENT: 1})], lead_in=150, lead_out=50, burst=3, longest=30_000)


@pytest.fixture(scope="module")
def agents():
    return generate(RECIPE, "seed", KIMI.grain)


def test_a_seed_fixes_the_workload(agents):
    assert generate(RECIPE, "seed", KIMI.grain) == agents != generate(RECIPE, "other", KIMI.grain)


@pytest.mark.parametrize("rate", [0.1, 3, 12])
def test_scored_requests_arrive_at_the_rate_however_long_sessions_are(agents, rate):
    arrivals = schedule(agents, rate, KIMI, KIMI.targets)
    assert [job.is_scored for _, job in arrivals] == [False] * 150 + [True] * 400 + [False] * 50
    assert 400 / (arrivals[549][0] - arrivals[149][0]) == pytest.approx(rate)


def test_a_turn_extends_and_waits_for_its_predecessor_and_its_subagents(agents):
    times = {id(job.tokens): time for time, job in schedule(agents, 5, KIMI, KIMI.targets)}
    sent = [(jobs, job) for jobs in agents.sessions for job in jobs if id(job.tokens) in times]
    assert any(len(job.after) > 2 for _, job in sent)
    for jobs, job in sent:
        for earlier in (jobs[place] for place in job.after):
            reply = KIMI.targets.ttft + earlier.output_tokens * KIMI.targets.inter_token
            assert times[id(job.tokens)] >= times[id(earlier.tokens)] + reply + job.pause
        if job.after:
            previous, *subagents = (jobs[place] for place in job.after)
            assert job.hashes[: len(previous.hashes)] == previous.hashes
            assert previous.session in (job.session, job.parent)
            assert all(each.parent == job.session and previous.calls_tool for each in subagents)


def test_in_a_closed_loop_a_turn_follows_the_reply():
    workload = from_agents(replace(KIMI.agents, sessions=1, turns=2), 1, KIMI.grain, "seed")
    (first, second), clock, seen = workload.jobs, Clock(), []
    arrivals = Arrivals(workload, 1, KIMI, KIMI.targets, clock, seen.append)
    clock.run(until=1000)
    arrivals.ended(first)
    clock.run(until=1000 + second.pause * 0.99)
    assert (seen, arrivals.scored, arrivals.is_done) == ([first], 2, False)
    clock.run(until=1000 + second.pause)
    arrivals.ended(second)
    assert (seen, arrivals.is_done) == ([first, second], True)


@pytest.mark.parametrize("half", HALVES)
def test_each_half_spans_the_lengths_and_the_reuse(half):
    workloads = [named(name, KIMI.grain, workers=2) for name in HALVES[half]]
    jobs = [job for workload in workloads for job in workload.jobs]
    prompts, outputs = [job.prompt_tokens for job in jobs], [job.output_tokens for job in jobs]
    reuse = [workload.ideal_hit_rate for workload in workloads]
    assert 1000 <= min(prompts) < 1200 < 180_000 < max(prompts) <= 200_000
    assert 20 == min(outputs) < 1950 < max(outputs) <= 2000
    assert 0.18 < min(reuse) < 0.25 < 0.92 < max(reuse) < 0.97
    assert any(job.parent for job in jobs)
