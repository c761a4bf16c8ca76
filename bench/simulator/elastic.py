"""Runs the real autoscaling policy on a simulated cluster under a changing load."""

import math
import random
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise
from typing import Any, cast

from baton.hashing import block_hashes, root_hash
from baton.messages import Submit
from baton.specs import Bounds, GroupSpec, ModelSpec, Role, SamplingOptions, Scaling
from bench.common.agents import Turn
from bench.simulator.clock import Clock
from bench.simulator.cluster import meets_targets
from bench.simulator.exchange import Site
from bench.simulator.jobs import OUTPUT_TOKEN, Job, simulated_output
from bench.simulator.network import Network
from bench.simulator.profiles import Profile
from bench.simulator.runners import Counting, Progress
from bench.simulator.worker import FINGERPRINT
from bench.simulator.world import SimulatedRouter, World
from cluster.serve.scaling import ScalingPolicy
from router.chat.replies.output_processor import OutputProcessor
from router.dispatch.pressure import pressures
from router.dispatch.request_state import RequestState

_ROLES: dict[str, Role] = {"prefill": "prefill", "decode": "decode"}
_REPORT_SECONDS = 0.5
_ROOT = root_hash(FINGERPRINT, "")

# Each maps the elapsed share of the run to a share of the peak request rate.
SHAPES: dict[str, Callable[[float], float]] = {
    "steady": lambda time: 0.5,
    "bursts": lambda time: 1 if time * 3 % 1 > 0.7 else 0.25,
    "day": lambda time: 0.55 - 0.45 * math.cos(2 * math.pi * time),
}


@dataclass(frozen=True, kw_only=True)
class Scenario:
    profile: Profile
    shape: Callable[[float], float]
    peak: float  # requests a second
    seconds: float
    start_seconds: float  # for a new worker to start
    bounds: dict[Role, Bounds]
    scaling: Scaling
    seed: int = 0


@dataclass(frozen=True)
class Result:
    requests: int
    attainment: float  # the share that met both targets
    failed: int  # including refusals
    mean_workers: float  # including those that are starting or draining
    turns: int  # how often a group's count changed its direction
    moves: int
    counts: dict[Role, list[tuple[float, int]]]  # each change, with its time


class Elastic:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._clock, profile = scenario, Clock(), scenario.profile
        self._requests: dict[str, Progress] = {}
        self._good = self._failed = 0
        self._next_turns: dict[str, Callable[[], None]] = {}  # starts each open request's next turn
        network = Network(self._clock, profile.rates.seconds_per_read / 4)
        site = Site(profile, network, has_heartbeats=True)
        self._world = World(site, partial(Counting, profile, self._clock, self._requests))
        self._router = SimulatedRouter("router", self._world, self._ended)
        self._counts = {role: [(0.0, bounds.min)] for role, bounds in scenario.bounds.items()}
        self._starting: dict[Role, list[float]] = {role: [] for role in scenario.bounds}
        self._worker_seconds, self._numbers = 0.0, count()
        first: dict[str, int] = {role: bounds.min for role, bounds in scenario.bounds.items()}
        self._policy = ScalingPolicy(_groups(scenario), first, 0)
        for role, bounds in scenario.bounds.items():
            for _ in range(bounds.min):
                self._world.start(role)

    def run(self) -> Result:
        scenario, clock = self._scenario, self._clock
        self._plan_sessions()
        clock.after(_REPORT_SECONDS, self._scale)
        clock.run(scenario.seconds)
        mean_workers = self._worker_seconds / scenario.seconds
        while self._next_turns:
            clock.run(clock.now + 10)
        steps = ([b > a for (_, a), (_, b) in pairwise(own)] for own in self._counts.values())
        return Result(
            requests=len(self._requests),
            attainment=self._good / max(len(self._requests), 1),
            failed=self._failed,
            mean_workers=mean_workers,
            turns=sum(a != b for own in steps for a, b in pairwise(own)),
            moves=self._router.dispatcher.counts["moves"],
            counts=self._counts,
        )

    def _plan_sessions(self) -> None:
        """Draws sessions at the peak rate, and then drops some to fit the load's shape."""
        scenario, agents = self._scenario, self._scenario.profile.agents
        sessions = math.ceil(1.2 * scenario.peak * scenario.seconds / agents.turns) + 10
        drawn = replace(agents, sessions=sessions).draw(str(scenario.seed), scenario.peak)
        draw, system = random.Random(scenario.seed), self._grains(agents.system_tokens)
        for number, session in enumerate(drawn, agents.systems):
            time = session.turns[0].pause / scenario.seconds
            if time < 1 and draw.random() < scenario.shape(time):
                self._pause(number, array("i", [session.system] * system), session.turns)

    def _grains(self, tokens: int) -> int:
        return -(-tokens // self._scenario.profile.grain)

    def _pause(self, session: int, history: "array[int]", turns: list[Turn]) -> None:
        if turns and self._clock.now + turns[0].pause < self._scenario.seconds:
            self._clock.after(turns[0].pause, self._ask, session, history, turns)

    def _ask(self, session: int, history: "array[int]", turns: list[Turn]) -> None:
        grain, name, turn = self._scenario.profile.grain, str(next(self._numbers)), turns[0]
        history.extend([session] * self._grains(turn.new_tokens))
        tokens, output = history.tolist(), simulated_output(turn.output_tokens, grain)
        history.extend([OUTPUT_TOKEN] * output)
        job = Job(tokens, [], len(tokens) * grain, turn.output_tokens)
        self._requests[name] = Progress(job, self._clock.now)
        self._next_turns[name] = partial(self._pause, session, history, turns[1:])
        submit = Submit(request=name, tokens=tokens, root=b"", hashes=[], max_tokens=output)
        hashes = {FINGERPRINT: block_hashes(_ROOT, tokens)}
        processors = [OutputProcessor(lambda _: b"")]
        self._router.begin(self._router.new_request(submit, processors, hashes=hashes))

    def _ended(self, state: RequestState) -> None:
        progress, profile = self._requests[state.id], self._scenario.profile
        if state.log.error:
            self._failed += 1
        else:
            self._router.routing.costs.traffic.finished(progress.job.output_tokens)
            self._good += meets_targets(progress, profile, profile.targets)
        self._next_turns.pop(state.id)()

    def _scale(self) -> None:
        self._clock.after(_REPORT_SECONDS, self._scale)
        dispatcher, now = self._router.dispatcher, self._clock.now
        views, wanted = dispatcher.workers.values(), dispatcher.take_wanted()
        found = pressures(self._router.routing, _ROLES, views, wanted, dispatcher.holding)
        decided = self._policy.decide(found, now)
        for role, changes in self._counts.items():
            if decided[role] != changes[-1][1]:
                changes.append((now, decided[role]))
            self._resize(role, decided[role])
        self._worker_seconds += _REPORT_SECONDS * self._worker_count()

    def _worker_count(self) -> int:
        return len(self._world.alive()) + sum(map(len, self._starting.values()))

    def _resize(self, role: Role, wanted: int) -> None:
        """Like Serve, stops the newest worker first. A new worker waits for a free accelerator."""
        world, starting, now = self._world, self._starting[role], self._clock.now
        while starting and starting[0] <= now:
            starting.pop(0)
            world.start(role)
        serving = [worker for worker in world.alive(role) if worker not in world.draining]
        budget = self._scenario.scaling.accelerators or math.inf
        while len(serving) + len(starting) < wanted and self._worker_count() < budget:
            starting.append(now + self._scenario.start_seconds)
        del starting[max(wanted - len(serving), 0) :]
        for worker in serving[wanted:]:
            world.drain(worker)


def _groups(scenario: Scenario) -> list[GroupSpec]:
    """The policy reads only their roles, bounds and ranks. A worker counts as one accelerator."""
    model = ModelSpec(
        name="",
        folder="",
        architecture=cast(Any, None),
        dtype="bfloat16",
        max_context=0,
        defaults=SamplingOptions(),
        scaling=scenario.scaling,
    )
    unused = "kv_blocks threads step_tokens max_running max_queued transfer_timeout"
    rest: dict[str, Any] = dict.fromkeys(unused.split(), 0)
    return [
        GroupSpec(name=role, role=role, model=model, replicas=bounds.min, bounds=bounds, **rest)
        for role, bounds in scenario.bounds.items()
    ]
