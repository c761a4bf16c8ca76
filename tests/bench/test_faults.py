"""The production control code, under simulated faults."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from baton.messages import Submit
from baton.specs import Targets
from bench.simulator.clock import Clock
from bench.simulator.exchange import Site
from bench.simulator.faults import run_faults
from bench.simulator.network import Network
from bench.simulator.profiles import PROFILES
from bench.simulator.runners import Exact, undisturbed
from bench.simulator.world import SimulatedRouter, World
from engine.worker.commands import CommandHandler
from kvtransfer.pulls import Pulls
from router.chat.replies.output_processor import OutputProcessor
from router.dispatch.dispatcher import Dispatcher
from router.errors import WorkerLost
from tests.support.submits import prompt


@pytest.mark.slow
def test_every_request_ends_once_and_rightly_and_nothing_is_left_held():
    counts = Counter()
    for seed in range(300):
        verdict = run_faults(seed)
        assert not verdict.problems, f"baton bench faults --first {seed} --seeds 1"
        counts += verdict.counts
    happened = ["failovers", "moves", "aborted", "HTTP 429", "lost with its router"]
    happened += [f"fault: {kind}" for kind in ("crash", "freeze", "partition", "drain")]
    happened += ["transfer: a checksum did not match", "transfer: no progress for 5 s"]
    assert min(counts[name] for name in happened) >= 20


def test_a_seed_replays_exactly_in_another_process():
    script = "from bench.simulator.faults import *; print([run_faults(n) for n in range(8)])"
    env = os.environ | {"PYTHONHASHSEED": "1234"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert printed.strip() == repr([run_faults(seed) for seed in range(8)])


VERIFY = Pulls._verify


@pytest.mark.parametrize(
    ("owner", "name", "broken", "problem"),
    [
        (Pulls, "_verify", lambda s, r, p, ours, _: VERIFY(s, r, p, ours, ours), "differs"),
        (Pulls, "read_ended", lambda *_: None, "holds a block"),
        (CommandHandler, "drain", lambda self: None, "though it drains"),
        (Dispatcher, "lose", lambda self, w, now: self.workers.pop(w.id, None), "never ended"),
    ],
)
def test_the_checks_find_an_injected_bug(monkeypatch, owner, name, broken, problem):
    monkeypatch.setattr(owner, name, broken)
    assert any(problem in line for seed in range(30) for line in run_faults(seed).problems)


class Scene:
    def __init__(self, decodes, runner=Exact, **profile):
        profile = replace(PROFILES["smollm-cpu"], pool_tokens=20_000, **profile)
        self.world = World(Site(profile, Network(Clock(), 0.001), has_heartbeats=True), runner)
        self.clock, self.ended = self.world.clock, {}
        for _ in range(decodes):
            self.world.start("decode")
        self.router = SimulatedRouter("router", self.world, lambda t: self.ended.update({t.id: t}))
        self.clock.run(1)

    def ask(self, name, tokens, timeout=None):
        own = prompt(20, name)
        submit = Submit(request=name, tokens=own, root=b"", hashes=[], max_tokens=tokens)
        processor = OutputProcessor(lambda token: bytes([token]))
        self.router.begin(self.router.new_request(submit, [processor], timeout=timeout))

    def is_right(self, name):
        state = self.ended[name]
        expected = undisturbed(prompt(20, name), 0, 0, state.submit.max_tokens)
        return list(state.log.take_deltas()[0].text.encode()) == expected


def test_a_request_that_kills_workers_fails_after_three_and_its_neighbours_do_not():
    class Fragile(Exact):
        def run(self, span, sequence):
            if sequence.submit.request.startswith("poison") and sequence.num_generated == 10:
                scene.world.alive()[0].process.kill()
                scene.clock.after(5, scene.world.start, "decode")
            return super().run(span, sequence)

    scene = Scene(1, Fragile)
    for name in ("a", "b", "poison", "c", "d"):
        scene.ask(name, 100)
    scene.clock.run(120)
    assert isinstance(scene.ended["poison"].log.error, WorkerLost)
    assert len(scene.world.workers) == 4
    assert all(map(scene.is_right, "abcd"))


@pytest.mark.parametrize(("target", "shares"), [(0.05, range(5, 9)), (0.5, [0])])
def test_long_decodes_migrate_to_a_new_worker_only_if_their_own_is_overloaded(target, shares):
    scene, names = Scene(1, targets=Targets(inter_token=target)), "abcdefghijklmnop"
    for name in names:
        scene.ask(name, 500)
    scene.clock.run(6)
    new = scene.world.start("decode")
    scene.clock.run(16)
    assert new.load().decodes in shares
    scene.clock.run(100)
    assert all(scene.ended[name].attempt_count in (1, 2) for name in names)  # none migrated back
    assert all(map(scene.is_right, names))


@pytest.mark.parametrize("timeout", [None, 5])
def test_a_flood_is_refused_before_tokenizing_unless_only_its_own_timeout_made_it_late(timeout):
    scene = Scene(1, max_running=4, targets=Targets(deadline=30))
    dispatcher, routing = scene.router.dispatcher, scene.router.routing
    while not dispatcher.counts["late_refusals"]:
        scene.clock.run(scene.clock.now + 0.01)
        scene.ask(str(scene.clock.now), 500, timeout)
    assert dispatcher.rejects_early(routing, "") == (timeout is None)
    assert not dispatcher.rejects_early(routing, "another account")
    scene.clock.run(scene.clock.now + 0.25)
    assert not dispatcher.rejects_early(routing, "")


def test_a_request_may_fail_over_to_a_worker_that_was_too_busy_for_it_at_first():
    scene = Scene(2)
    first, second = scene.world.workers
    accept = first.scheduler.submit
    first.scheduler.submit = lambda submit, _: (
        accept(submit) if submit.outputs else first.scheduler._refuse(submit.request, "busy")
    )
    scene.ask("a", 100)
    scene.clock.run(2)
    assert scene.router.dispatcher.requests["a"].attempt_count == 2
    second.process.kill()
    scene.clock.run(10)
    assert scene.is_right("a")
