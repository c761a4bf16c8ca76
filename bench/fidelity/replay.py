"""Runs a recording's sessions in the simulator, and gives the result as a recording too."""

from msgspec.structs import replace

from baton.hashing import block_hashes
from bench.common.agents import shared_tokens
from bench.common.tracing import Event, Step, tracing
from bench.fidelity.recording import WORKERS, Recording, Turn
from bench.simulator.cluster import Cluster
from bench.simulator.jobs import OUTPUT_TOKEN, ROOT, Job, Workload
from bench.simulator.policies import POLICIES
from bench.simulator.profiles import Profile

_GAP_SECONDS = 10  # added between rounds, so that a slower replay does not run into the next


def replay(real: Recording, profile: Profile, *, coasts: bool) -> Recording:
    """All rounds run on one cluster, so each meets the rates and caches that the others left.

    The simulator's default is `coasts`, but then its events leave out most steps.
    """
    origin = min(turn.sent for turn in real.rounds[0].turns)
    sessions = [(n, turns) for n, each in enumerate(real.rounds) for turns in each.sessions]
    starts = [turns[0].sent - origin + n * _GAP_SECONDS for n, turns in sessions]
    workload = Workload(starts, [jobs_of(turns) for _, turns in sessions], 0, is_closed_loop=True)
    events: list[Event] = []
    with tracing(events.append):
        placer = POLICIES["baton"].make(profile, real.targets)
        cluster = Cluster(profile, WORKERS, real.prefill, placer, real.targets, coasts=coasts)
        cluster.run(workload, 1)
    for step in (event for event in events if isinstance(event, Step)):
        step.began += profile.step_overhead  # which is no part of a real step
    names = {id(progress.job): name for name, progress in cluster.requests.items()}
    jobs = iter(workload.jobs)

    def replayed(turn: Turn) -> Turn:
        progress = cluster.requests[name := names[id(next(jobs))]]
        times = {"sent": progress.arrived, "first": progress.first, "ended": progress.last}
        return replace(turn, request=name, **times)

    rounds = [
        replace(each, sessions=[list(map(replayed, turns)) for turns in each.sessions])
        for each in real.rounds
    ]
    return replace(real, rounds=rounds, events=events)


def jobs_of(turns: list[Turn]) -> list[Job]:
    """A simulated reply is all `OUTPUT_TOKEN`s, so those stand in where the next prompt has it.

    A reply that tokenized differently when it was sent back thus misses the cache here too.
    """
    jobs, real, simulated, ended = [], list[int](), list[int](), turns[0].sent
    for turn in turns:
        kept = shared_tokens(real, turn.prompt)
        tokens, pause = simulated[:kept] + turn.prompt[kept:], turn.sent - ended
        jobs.append(Job(tokens, block_hashes(ROOT, tokens), len(tokens), len(turn.output), pause))
        real, simulated = turn.prompt + turn.output, tokens + [OUTPUT_TOKEN] * len(turn.output)
        ended = turn.ended
    return jobs
