"""Runs agent sessions on a real cluster of two workers, and records all that a replay needs."""

import asyncio
import random
import sys
import time
from dataclasses import replace
from itertools import count
from statistics import mean, median
from typing import Literal

from msgspec import Struct

from baton.blocks import BLOCK_TOKENS
from baton.specs import Targets
from bench.common.agents import Agents, filler_script, run_scripts
from bench.common.load import GREEDY, Sample, Target, checked, succeeded
from bench.common.traced import traced
from bench.common.tracing import Event
from bench.common.workload import words
from bench.simulator.profiles import PROFILES
from cluster.client import fetch_status
from cluster.config import DEFAULT_MODEL

Load = Literal["steady", "saturated"]

# The workload is this profile's, with its times scaled to the machine's speed.
PROFILE, WORKERS = PROFILES["smollm-cpu"], 2
# Requests a second. At the second, all sessions start at once and the cluster sets the pace.
RATES: dict[Load, float] = {"steady": 2, "saturated": 1000}
BACKLOG_PACE = 12  # the default on CPUs
_TOKEN_BYTES = 23_040
_PROBE_TOKENS = 256


class Turn(Struct):
    request: str
    sent: float
    first: float
    ended: float
    prompt: list[int]
    output: list[int]


class Round(Struct):
    load: Load
    calibrates: bool  # the profile is fitted to such rounds, and compared on the others
    sessions: list[list[Turn]]

    @property
    def turns(self) -> list[Turn]:
        return [turn for session in self.sessions for turn in session]


class Recording(Struct):
    prefill: int  # of the workers
    pool_tokens: int
    targets: Targets
    # The decode workers' own measurements of transfers, after the first calibration rounds.
    seconds_per_read: float
    seconds_per_peer_block: float
    rounds: list[Round]
    events: list[Event]

    @property
    def label(self) -> str:
        return "Prefill + decode" if self.prefill else "Two decode workers"

    def compared(self, load: Load) -> list[Round]:
        return [each for each in self.rounds if each.load == load and not each.calibrates]


def record(prefill: int, seconds: float, sessions: int) -> Recording:
    """Compared rounds and calibration rounds alternate for about `seconds`."""
    # Either layout has the same room on its decode side.
    blocks = PROFILE.pool_tokens * WORKERS // (WORKERS - prefill) // BLOCK_TOKENS
    common = {"threads": 1, "kv_memory": blocks * BLOCK_TOKENS * _TOKEN_BYTES}
    roles = {"prefill": prefill, "decode": WORKERS - prefill}
    groups = [common | {"role": role, "replicas": n} for role, n in roles.items() if n]
    groups[-1] |= {"backlog_pace": BACKLOG_PACE}
    wanted = {"ttft": PROFILE.targets.ttft, "inter_token": PROFILE.targets.inter_token}
    with traced({"source": DEFAULT_MODEL, "targets": wanted, "groups": groups}) as cluster:
        scale, numbers = asyncio.run(_time_scale(Target(cluster.url))), count()
        agents = replace(PROFILE.agents, sessions=sessions, pause=PROFILE.agents.pause * scale)
        target = Target(cluster.url, "chat", DEFAULT_MODEL, fields={"return_token_ids": True})

        def run(load: Load, *, calibrates: bool) -> Round:
            ran = _run(target, agents, f"fidelity/{next(numbers)}", RATES[load] / scale)
            ttft = median(turn.first - turn.sent for turns in ran for turn in turns)
            print(f"{load}: TTFT p50 {ttft:.3f} s" + calibrates * ", calibration", file=sys.stderr)
            return Round(load, calibrates, ran)

        rounds = [run(load, calibrates=True) for load in RATES]
        decodes = [w for w in fetch_status(cluster.url)["workers"] if w["role"] == "decode"]
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            rounds += [run(load, calibrates=False) for load in RATES]
            rounds.append(run("saturated", calibrates=True))  # since the machine's speed drifts
        read, block = (mean(w["rates"][name] for w in decodes) for name in ("trip", "link"))
        pool_tokens = decodes[0]["blocks_total"] * BLOCK_TOKENS
        return Recording(
            prefill, pool_tokens, PROFILE.targets, read, block, rounds, cluster.events()
        )


async def _time_scale(target: Target) -> float:
    """How long a prompt takes here, beside the profile's time. It also warms the cluster up."""
    draw, fields = random.Random("probe"), GREEDY | {"max_tokens": 4}
    bodies = [fields | {"prompt": words(draw, _PROBE_TOKENS)} for _ in range(5)]
    chat = fields | {"messages": [{"role": "user", "content": "Hello"}]}
    await checked(replace(target, api="chat"), [chat] * WORKERS, WORKERS)
    ttft = median(sample.ttft for sample in await checked(target, bodies, 1))
    return ttft / PROFILE.rates.prompt_seconds(0, _PROBE_TOKENS)


def _run(target: Target, agents: Agents, seed: str, rate: float) -> list[list[Turn]]:
    sessions = enumerate(agents.draw(seed, rate))
    scripts = [filler_script(s, n, agents.system_tokens, seed) for n, s in sessions]
    turns = [_turn(sample) for sample in succeeded(asyncio.run(run_scripts(target, scripts)))]
    return [turns[first : first + agents.turns] for first in range(0, len(turns), agents.turns)]


def _turn(sample: Sample) -> Turn:
    times = sample.sent, sample.arrivals[0], sample.ended
    return Turn(sample.request, *times, sample.prompt_ids, sample.output_ids)
