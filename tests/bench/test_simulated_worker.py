from dataclasses import replace

import pytest
from msgspec import structs

from baton.hashing import block_hashes
from baton.messages import Abort, Resync, SetRole, Submit, Tokens
from baton.specs import Targets
from bench.simulator.clock import Clock
from bench.simulator.exchange import Site
from bench.simulator.jobs import OUTPUT_TOKEN, ROOT, Job, simulated_output
from bench.simulator.network import Network
from bench.simulator.profiles import PROFILES
from bench.simulator.runners import Counting, Progress
from bench.simulator.worker import Worker
from router.placement.plans import Placement, PrefixSource
from router.placement.view import WorkerView

KIMI = replace(PROFILES["kimi-h200"], pool_tokens=200_000, host_tokens=0)
RATES = KIMI.rates


class Rig:
    """Workers with the test as their router. Lengths are in real tokens."""

    def __init__(self, profile=KIMI, roles=("decode",), **site):
        self.profile, self.clock, self.requests = profile, Clock(), {}
        self.outputs, self.submits = {}, {}
        site = Site(profile, Network(self.clock, 0.0005), **site)
        runner = Counting(profile, self.clock, self.requests)
        self.workers = [Worker(str(n), role, site, runner) for n, role in enumerate(roles)]
        for worker in self.workers:
            worker.handle(self, Resync())

    def send(self, frame):
        self.load = frame.load
        for notice in frame.notices:
            if isinstance(notice, Tokens):
                self.outputs[notice.request][notice.position :] = notice.tokens

    def ask(self, prompt, output, *, at=0.0, on=0, prefill=None, after=()):
        self.clock.run(at)
        name, grain = str(len(self.requests)), self.profile.grain
        tokens = [*after, *[int(name)] * (prompt // grain)]
        job = Job(tokens, block_hashes(ROOT, tokens), len(tokens) * grain, output)
        self.requests[name], self.outputs[name] = Progress(job, at), []
        count = simulated_output(output, grain)
        submit = Submit(request=name, tokens=tokens, root=ROOT, hashes=job.hashes, max_tokens=count)
        self.submits[name], decode = submit, WorkerView(self.workers[on].info)
        computes = decode if prefill is None else WorkerView(self.workers[prefill].info)
        for view, command in Placement(decode, PrefixSource(computes, 0)).commands(submit):
            self.workers[int(view.id)].handle(self, command)
        return self.requests[name]

    def finish(self):
        self.clock.run(self.clock.now + 1000)
        assert not any(worker.scheduler.pool.in_use for worker in self.workers)
        return list(self.requests.values())


def ttft(progress):
    return progress.first - progress.arrived


def itl(progress):
    return (progress.last - progress.first) / (progress.generated - 1)


def mixed(profile, **site):
    rig = Rig(profile, ("decode", "decode", "prefill"), **site)
    for n in range(16):
        prompt, output = 32 * (20 + 37 * n % 130), 30 + 53 * n % 170
        rig.ask(prompt, output, at=0.11 * n, on=n % 2, prefill=2 if n % 3 else None)
    rig.finish()
    return rig


@pytest.mark.parametrize("changes", [{}, {"dp": 2}, {"shares_hardware": True, "contention": 0.3}])
def test_coasting_gives_the_times_of_planning_every_step(changes):
    fast, exact = (mixed(replace(KIMI, **changes), coasts=coasts) for coasts in (True, False))
    for ours, theirs in zip(fast.requests.values(), exact.requests.values(), strict=True):
        assert ttft(ours) == pytest.approx(ttft(theirs), abs=2 * RATES.seconds_per_step)
        assert itl(ours) == pytest.approx(itl(theirs), rel=0.03)
    assert fast.outputs == exact.outputs


def test_a_request_that_arrives_among_coasting_steps_waits_only_for_the_one_in_progress():
    rig = Rig()
    rig.ask(1024, 2000)
    late = rig.ask(64, 2, at=5)
    rig.finish()
    own = RATES.step_seconds(1, 1500) + RATES.prompt_seconds(0, 64)
    assert own < ttft(late) < own + RATES.step_seconds(1, 1500)


def test_the_load_counts_decodes_that_coast():
    rig = Rig()
    for _ in range(3):
        rig.ask(3200, 2000)
    rig.clock.run(5)
    rig.workers[0].handle(rig, SetRole("decode"))
    assert (rig.load.running, rig.load.decodes) == (3, 3)
    generated = 5 / RATES.step_seconds(3, 10_000)
    assert rig.load.context_tokens * 32 == pytest.approx(3 * (3200 + generated), rel=0.02)


def test_a_decode_that_coasts_is_preempted_when_the_pool_is_full_and_still_ends():
    rig = Rig(replace(KIMI, pool_tokens=4096))
    for _ in range(2):
        rig.ask(1024, 1500)
    assert [progress.generated for progress in rig.finish()] == [1500, 1500]
    assert rig.load.preemptions


def test_a_stream_that_is_moved_goes_on_from_where_it_had_coasted_to():
    rig = Rig(roles=("decode", "decode"))
    progress = rig.ask(1024, 1000)
    rig.clock.run(9)
    rig.workers[0].handle(rig, Abort("0"))
    assert progress.generated == pytest.approx(9 / RATES.step_seconds(1, 1400), rel=0.01)
    submit, output = rig.submits["0"], rig.outputs["0"][:]
    resumed = structs.replace(submit, tokens=submit.tokens + output, outputs={0: output})
    resumed.hashes = block_hashes(ROOT, resumed.tokens)
    rig.workers[1].handle(rig, resumed)
    rig.finish()
    assert len(rig.outputs["0"]) == submit.max_tokens
    assert itl(progress) == pytest.approx(RATES.step_seconds(1, 1500), rel=0.02)


def test_the_prefill_worker_computes_a_prompts_last_partial_block():
    rig = Rig(roles=("decode", "prefill"))
    progress = rig.ask(1024 + 480, 2, prefill=1)
    assert rig.workers[0].load().queued_tokens == 1
    rig.finish()
    computed = [worker.load().prompt_seconds for worker in rig.workers]
    assert computed[0] == 0
    assert computed[1] > RATES.prompt_seconds(0, 1024 + 448)
    assert progress.computed == 1024 + 480


def test_a_turn_computes_only_what_it_adds_to_its_history():
    rig = Rig()
    first = rig.ask(1280, 129)
    history = first.job.tokens + [OUTPUT_TOKEN] * simulated_output(129, 32)
    second = rig.ask(96, 2, at=10, after=history)
    rig.finish()
    assert second.computed == 96


def test_a_span_is_long_from_192_real_tokens():
    for tokens in (160, 192):
        grained = KIMI.grained_rates.prompt_seconds(1000, 1000 + tokens // 32)
        assert grained == pytest.approx(RATES.prompt_seconds(32_000, 32_000 + tokens), rel=0.01)
        rig = Rig()
        first = rig.ask(32_256, 1)
        second = rig.ask(tokens, 1, at=10, after=first.job.tokens)
        rig.finish()
        expected = RATES.seconds_per_step + RATES.prompt_seconds(32_256, 32_256 + tokens)
        assert ttft(second) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("dp", "is_slowed"), [(1, False), (2, True)])
def test_in_lockstep_a_stream_is_as_slow_as_the_busiest_worker(dp, is_slowed):
    rig = Rig(replace(KIMI, dp=dp), ("decode", "decode"))
    for _ in range(20):
        rig.ask(4096, 1500, on=1)
    lone = rig.ask(64, 100, at=8)
    rig.finish()
    busy, idle = RATES.step_seconds(20, 20 * 4500), RATES.step_seconds(1, 100)
    assert itl(lone) == pytest.approx(busy if is_slowed else idle, rel=0.01)
    assert bool(rig.workers[0].info.lockstep) == is_slowed


def test_with_dcp_the_fullest_shard_counts():
    rig = Rig(replace(KIMI, dcp=8))
    rig.ask(9 * 512 - 256, 20)
    rig.clock.run(0.01)
    assert rig.load.blocks_in_use == 16


def test_drafts_speed_up_a_lone_stream_and_are_dropped_when_they_are_too_seldom_right():
    eagle, times = replace(PROFILES["kimi-h200-eagle"], host_tokens=0), []
    for acceptance in (eagle.draft_acceptance, 0.02):
        rig = Rig(replace(eagle, draft_acceptance=acceptance))
        rig.ask(1024, 1000)
        times.append(itl(rig.finish()[0]))
    plain = RATES.step_seconds(1, 1524)
    drafting = plain + 3 * (RATES.seconds_per_decode + eagle.rates.seconds_per_draft_pass)
    assert times == pytest.approx([drafting / 2.49, plain], rel=0.01)


def test_an_auto_worker_fills_its_steps_until_it_has_a_stream():
    rig = Rig(roles=("auto",), targets=Targets(inter_token=None))
    alone = rig.ask(8192, 300)
    beside = rig.ask(8192, 2, at=1)
    rig.finish()
    compute = RATES.prompt_seconds(0, 8192)
    assert ttft(alone) == pytest.approx(compute + RATES.seconds_per_step, rel=0.01)
    assert ttft(beside) > compute + 16 * RATES.seconds_per_step


def test_workers_on_shared_cores_slow_each_other_only_while_both_step():
    shared = replace(KIMI, contention=0.5, step_overhead=0.002, router_delay=0.1)
    rig, step = Rig(shared, ("decode", "decode")), RATES.step_seconds(1, 200) + 0.002
    long, short = rig.ask(32, 400), rig.ask(32, 100, on=1)
    rig.finish()
    assert itl(short) == pytest.approx(1.5 * step, rel=0.01)
    assert long.last == pytest.approx(0.1 + (100 * 1.5 + 300) * step, rel=0.01)
