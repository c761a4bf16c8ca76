"""Requests for the simulator, from a trace in Mooncake's format or from the agent workload."""

from array import array
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from baton.errors import SetupError
from baton.hashing import block_hashes
from bench.common.agents import Agents

ROOT = bytes(16)
OUTPUT_TOKEN = -1  # the only token that a simulated model generates
_TRACE_BLOCK = 512
_Length = Annotated[int, Meta(ge=0, le=1 << 24)]


class Job(NamedTuple):
    """One request. `tokens` are simulated tokens (see `Profile`), and the counts are real ones."""

    tokens: list[int]
    hashes: list[bytes]
    prompt_tokens: int
    output_tokens: int
    pause: float = 0.0  # after the jobs that it waits for have ended
    after: tuple[int, ...] = ()  # those jobs, by their places in its list in `Workload.sessions`
    session: str | None = None
    parent: str | None = None  # the session that started this one, if it is a subagent's
    calls_tool: bool = False  # whether its reply ends in a tool call
    is_scored: bool = True


@dataclass(frozen=True)
class Workload:
    """Each session lists its jobs and its subagents'. `arrivals.py` decides when they arrive."""

    starts: list[float]  # of each request, at an average of one a second
    sessions: list[list[Job]]
    ideal_hit_rate: float  # of a single unbounded cache
    # The first and last requests only load the cluster, so that the others meet a steady state.
    lead_in: int = 0
    lead_out: int = 0
    is_closed_loop: bool = False  # `starts` are the sessions', and a turn waits for the last reply

    @property
    def jobs(self) -> list[Job]:
        return [job for jobs in self.sessions for job in jobs]


class Entry(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e18)]  # in ms
    input_length: _Length
    output_length: _Length
    hash_ids: list[int]


def read_trace(path: Path) -> list[Entry]:
    try:
        lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    entries, decoder = [], msgspec.json.Decoder(Entry, strict=False)
    for number, line in enumerate(lines, 1):
        try:
            entries += [decoder.decode(line)] if line.strip() else []
        except (msgspec.DecodeError, UnicodeError) as error:
            message = f"{path}, line {number}, is not a Mooncake request: {error}."
            raise SetupError(message) from None
    if len(entries) < 2:
        raise SetupError(f"{path} has too few requests.")
    return sorted(entries, key=lambda entry: entry.timestamp)


def from_trace(entries: list[Entry], grain: int) -> Workload:
    numbers: dict[object, int] = {}
    sessions, ideal = [], 0
    for index, entry in enumerate(entries):
        length = max(entry.input_length, 1)
        seen = len(list(takewhile(numbers.__contains__, entry.hash_ids)))
        ideal += min(seen * _TRACE_BLOCK, length)
        # Blocks that the trace gives no id for are unique to this request.
        own = ((index, block) for block in range(len(entry.hash_ids), -(-length // _TRACE_BLOCK)))
        ids = [numbers.setdefault(name, len(numbers)) for name in (*entry.hash_ids, *own)]
        tokens = [number for number in ids for _ in range(_TRACE_BLOCK // grain)]
        sessions.append([_job(tokens[: -(-length // grain)], length, max(entry.output_length, 1))])
    first, span = entries[0].timestamp, entries[-1].timestamp - entries[0].timestamp
    starts = [(e.timestamp - first) / span * len(entries) if span else 0 for e in entries]
    return Workload(starts, sessions, ideal / sum(jobs[0].prompt_tokens for jobs in sessions))


def from_agents(agents: Agents, workers: int, grain: int, seed: str) -> Workload:
    """The sessions that `bench.common.agents` sends to real servers, in the same closed loop."""
    agents = replace(agents, sessions=agents.sessions * workers)
    starts, sessions, new, systems = [], [], 0, set()
    for number, session in enumerate(agents.draw(seed, rate=1), agents.systems):
        history, jobs = array("i", [session.system] * -(-agents.system_tokens // grain)), []
        new += (session.system not in systems) * len(history)
        systems.add(session.system)
        for turn in session.turns:
            history.extend([number] * (added := -(-turn.new_tokens // grain)))
            job = _job(history.tolist(), len(history) * grain, turn.output_tokens)
            jobs.append(job._replace(pause=turn.pause))
            history.extend([OUTPUT_TOKEN] * simulated_output(turn.output_tokens, grain))
            new += added
        starts.append(session.turns[0].pause)
        sessions.append(jobs)
    ideal = 1 - new / sum(len(job.tokens) for jobs in sessions for job in jobs)
    return Workload(starts, sessions, ideal, is_closed_loop=True)


def simulated_output(tokens: int, grain: int) -> int:
    """The first simulated token stands for one real token, and each later one for `grain`."""
    return 1 + -(-(tokens - 1) // grain)


def _job(tokens: list[int], prompt_tokens: int, output_tokens: int) -> Job:
    return Job(tokens, block_hashes(ROOT, tokens), prompt_tokens, output_tokens)
