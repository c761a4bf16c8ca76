"""One seeded run of requests and injected faults, and the invariants that must hold after it."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count

from blake3 import blake3

from baton.messages import Sampling, Submit
from baton.specs import Failover, Role, Targets
from bench.simulator.clock import Clock
from bench.simulator.exchange import Site
from bench.simulator.network import Network, Process
from bench.simulator.profiles import PROFILES
from bench.simulator.runners import VOCABULARY, Exact, undisturbed
from bench.simulator.worker import Worker
from bench.simulator.world import SimulatedRouter, World
from router.chat.detokenizer import Detokenizer
from router.chat.replies.output_processor import OutputProcessor
from router.dispatch.request_state import RequestState
from router.errors import Problem, WorkerLost

_SECONDS = 20  # in which requests and faults come
_LONGEST_FAULT, _SETTLING_SECONDS = 30, 600
_STOP = "z"  # a stop string, which only the router can see


@dataclass
class Verdict:
    seed: int
    faults: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    digest: str = ""  # of when and how each request ended


def run_faults(seed: int) -> Verdict:
    run = _Run(seed)
    try:
        run.finish()
    except Exception as error:
        error.add_note(f"The seed was {seed}.")
        raise
    return run.verdict


class _Run:
    def __init__(self, seed: int) -> None:
        self.verdict = Verdict(seed)
        self._draw = draw = random.Random(seed)
        self._world = World(_site(draw), Exact)
        self._clock, self._network = self._world.clock, self._world.site.network
        roles: list[Role] = ["prefill"] * draw.randint(0, 2)
        for role in roles + ["decode"] * draw.randint(1, 3):
            self._world.start(role)
        self._numbers, self._log = count(), blake3()
        self._routers = [self._new_router() for _ in range(draw.randint(1, 2))]
        self._open: dict[str, RequestState] = {}
        self._prompts = [self._tokens(draw.randint(0, 120)) for _ in range(3)]
        for _ in range(draw.randint(10, 40)):
            self._clock.at(draw.uniform(1, _SECONDS), self._arrive)
        kinds = self._crash, self._freeze, self._partition, self._drain, self._kill_router
        for fault in draw.choices(kinds, (3, 3, 3, 3, 1), k=draw.randint(1, 7)):
            self._clock.at(draw.uniform(1, _SECONDS), fault)

    def finish(self) -> None:
        """Runs until nothing is left held, or until every time-out has had its chance."""
        self._clock.run(_SECONDS + _LONGEST_FAULT)
        while (problems := self._leftovers()) and self._clock.now < _SETTLING_SECONDS:
            self._clock.run(self._clock.now + 5)
        verdict = self.verdict
        verdict.problems += problems
        verdict.digest = self._log.hexdigest(8)
        for router in self._routers:
            verdict.counts.update(router.dispatcher.counts)
        for worker in self._world.workers:
            verdict.counts.update(f"transfer: {reason}" for reason in worker.exchange.failures)

    def _new_router(self) -> SimulatedRouter:
        return SimulatedRouter(f"router-{next(self._numbers)}", self._world, self._ended)

    def _tokens(self, length: int) -> list[int]:
        return self._draw.choices(range(VOCABULARY), k=length)

    def _arrive(self) -> None:
        draw, router = self._draw, self._draw.choice(self._routers)
        session = draw.randrange(len(self._prompts))
        tokens = self._prompts[session][:200] + self._tokens(draw.randint(1, 100))
        if draw.random() < 0.3:
            self._prompts[session] = tokens
        submit = Submit(
            request=f"request-{next(self._numbers)}",
            tokens=tokens,
            root=b"",
            hashes=[],
            max_tokens=draw.choice((1, 10, 40, 120)),
            choices=draw.choice((1, 1, 1, 2, 3)),
            stop_tokens=frozenset([0] if draw.random() < 0.2 else ()),
            sampling=Sampling(seed=draw.getrandbits(32)),
            sessions={b"%d" % session: self._clock.now} if session else {},
            is_background=draw.random() < 0.1,
        )
        stops = [_STOP] if submit.sampling.seed % 3 == 0 else []
        processors = [OutputProcessor(_piece, Detokenizer(stops)) for _ in range(submit.choices)]
        home = router.dispatcher.sessions.home(*submit.sessions)
        self._open[submit.request] = state = router.new_request(submit, processors, home=home)
        router.process.run(router.begin, (state,))
        if draw.random() < 0.1:
            router.process.after(draw.expovariate(1), router.hang_up, submit.request)

    def _ended(self, state: RequestState) -> None:
        error, problems = state.log.error, self.verdict.problems
        outcome = f"HTTP {error.problem.status}" if error else state.log.outcome
        outcome = "returned to the queue" if error and state.is_background else outcome
        self.verdict.counts[outcome] += 1
        self._log.update(ascii((self._clock.now, state.id, outcome, state.usage)).encode())
        if not self._open.pop(state.id, None):
            problems.append(f"{state.id} ended twice")
        if error and not _may_fail(state):
            problems.append(f"{state.id} failed: {error}")
        if not _has_right_text(state):
            problems.append(f"{state.id} differs from an undisturbed run")

    def _victim(self, fault: str) -> Worker | None:
        workers = [w for w in self._world.alive() if w not in self._world.draining]
        if not workers:
            return None
        victim = self._draw.choice(workers)
        self._note(f"{fault} {victim.process.name}")
        return victim

    def _processes(self) -> list[Process]:
        return [w.process for w in self._world.alive()] + [r.process for r in self._routers]

    def _note(self, fault: str) -> None:
        self.verdict.faults.append(f"{self._clock.now:.2f} s: {fault}")
        self.verdict.counts[f"fault: {fault.split()[0]}"] += 1

    def _duration(self) -> float:
        """Some faults are too short to be noticed, and some outlast the links' keep-alive."""
        return self._draw.uniform(0, self._draw.choice((3, 10, _LONGEST_FAULT)))

    def _crash(self) -> None:
        if victim := self._victim("crash"):
            victim.process.kill()
            self._clock.after(self._draw.uniform(1, 8), self._world.start, victim.info.role)

    def _freeze(self) -> None:
        seconds = self._duration()
        victim = self._draw.choice(self._processes())
        self._note(f"freeze {victim.name} for {seconds:.2f} s")
        self._network.freeze(victim, seconds)

    def _partition(self) -> None:
        seconds = self._duration()
        if victim := self._victim(f"partition for {seconds:.2f} s"):
            others = self._processes()
            for other in self._draw.sample(others, self._draw.randint(1, len(others))):
                self._network.partition(victim.process, other, seconds)

    def _drain(self) -> None:
        if victim := self._victim("drain"):
            self._world.drain(victim)
            self._clock.after(self._draw.uniform(0, 3), self._world.start, victim.info.role)
            if self._draw.random() < 0.2:
                self._clock.after(self._draw.uniform(0, 2), victim.process.kill)

    def _kill_router(self) -> None:
        victim = self._routers.pop(self._draw.randrange(len(self._routers)))
        self._note(f"kill {victim.process.name}")
        victim.process.kill()
        self._routers.append(self._new_router())
        for name in [n for n, state in self._open.items() if state.routing is victim.routing]:
            del self._open[name]
            self.verdict.counts["lost with its router"] += 1

    def _leftovers(self) -> list[str]:
        found = [f"{name} never ended" for name in self._open]
        for worker in self._world.alive():
            pools = worker.scheduler.pool, *worker.offload.pools.values()
            held = {
                "a request": not worker.scheduler.is_idle,
                "a block": any(pool.in_use for pool in pools),
                "a lease": worker.exchange.leases,
                "a pull": worker.exchange.pulls,
                "its place, though it drains": worker in self._world.draining,
            }
            found += [f"{worker.process.name} holds {what}" for what, has in held.items() if has]
            for router in self._routers:
                view = router.dispatcher.workers.get(worker.process.name)
                is_true = view and view.cached["device"] == set(pools[0].hashes())
                if not view or not is_true or view.unanswered or view.promised or view.load.running:
                    found.append(f"{router.process.name} is wrong about {worker.process.name}")
        return found


def _site(draw: random.Random) -> Site:
    """Small enough that requests queue, and blocks are evicted and reused."""
    profile = replace(
        PROFILES["smollm-cpu"],
        pool_tokens=draw.choice((480, 960, 4000)),
        host_tokens=draw.choice((0, 0, 1600)),
        max_running=draw.choice((4, 16)),
        prefill_step=64,
        decode_step=32,
        targets=Targets(ttft=draw.choice((2, 3600)), inter_token=draw.choice((0.04, 0.15))),
    )
    network = Network(
        Clock(),
        delay=draw.choice((0.001, 0.02)),
        draw=draw,
        late_share=draw.choice((0, 0.1)),
        late_seconds=10,
        corrupt_share=draw.choice((0, 0.1)),
    )
    return Site(profile, network, transfer_timeout=5, max_queued=16, has_heartbeats=True)


def _may_fail(state: RequestState) -> bool:
    """The batch queue retries a failed item, and a client retries a request that was refused."""
    error = state.log.error
    if state.is_background:
        return True
    if isinstance(error, WorkerLost):
        return state.losses == Failover().max_tries
    return error is not None and error.problem is Problem.BUSY and not state.accepted


def _has_right_text(state: RequestState) -> bool:
    submit, is_whole = state.submit, state.log.outcome == "completed"
    sent = {delta.choice: delta.text for delta in state.log.take_deltas()}
    seed = submit.sampling.seed
    for choice in range(submit.choices):
        tokens = undisturbed(submit.tokens, seed, choice, submit.max_tokens)
        right, text = b"".join(map(_piece, tokens)).decode(), sent.get(choice, "")
        for stop in [_STOP] * (seed % 3 == 0) + [_piece(t).decode() for t in submit.stop_tokens]:
            right = right.partition(stop)[0]
        if text != (right if is_whole else right[: len(text)]):
            return False
    return True


def _piece(token: int) -> bytes:
    return bytes([ord("a") + token])
