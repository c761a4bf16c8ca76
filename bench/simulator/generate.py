"""Turns a recipe for traffic into a workload. `family.py` has the recipes."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count
from typing import NamedTuple

from baton.blocks import BLOCK_TOKENS
from baton.hashing import block_hashes
from bench.simulator.jobs import OUTPUT_TOKEN, ROOT, Job, Workload, simulated_output

_Range = tuple[int, int]  # of a log-uniform distribution
# Log-normal pauses: the median in seconds, and sigma. One tool call in 30 takes over 15 s.
_TOOL_PAUSE, _PERSON_PAUSE = (1, 1.5), (15, 0.8)
_RECENT_DOCUMENTS = 24  # a session that opens no new document picks one of these
_SUBAGENTS, _SUBAGENT_TURNS = (2, 4), 2.5
_CALM_REQUESTS, _BURST_REQUESTS = (120, 300), (30, 90)
_OPEN_SESSIONS = 0.25  # for each request of a run, at most, that its end leaves unfinished


@dataclass(frozen=True, kw_only=True)
class Kind:
    """One kind of session. Its first prompt is a system prompt, any document, and a message."""

    system: int  # tokens
    systems: int = 4
    document: _Range | None = None
    readers: float = 1  # the mean number of sessions that share a document
    message: _Range
    output: _Range
    turns: float = 1  # the mean of a geometric distribution
    follow_up: _Range = (20, 400)  # a person's later message
    tools: float = 0  # the share of the later turns that bring a tool's result
    result: _Range = (100, 8000)
    delegates: float = 0  # the share of the tool calls that start subagents


class Phase(NamedTuple):
    requests: int
    mix: dict[Kind, float]  # each kind's share of the sessions
    rate: float = 1  # relative to the other phases'


@dataclass(frozen=True)
class Recipe:
    phases: list[Phase]
    lead_in: int
    lead_out: int
    burst: float = 1  # how many times faster requests come in a burst
    longest: int = 200_000  # a session ends before its prompt grows past this


def generate(recipe: Recipe, seed: str, grain: int, size: float = 1) -> Workload:
    """`size` multiplies the number of requests."""
    source = random.Random(seed)
    phases = [phase for phase in recipe.phases for _ in range(round(phase.requests * size))]
    lead_in, lead_out = round(recipe.lead_in * size), round(recipe.lead_out * size)
    starts = _starts(source, [phase.rate for phase in phases], recipe.burst, lead_in, lead_out)
    writer, sessions = _Writer(source, grain, recipe.longest), list[list[Job]]()
    jobs, spare = 0, _OPEN_SESSIONS * len(phases)
    while spare > 0 and len(sessions) < len(phases):
        mix = phases[min(jobs, len(phases) - 1)].mix
        sessions.append(writer.session(source.choices(list(mix), list(mix.values()))[0]))
        spare -= jobs >= len(phases)
        jobs += len(sessions[-1])
    ideal = _ideal_hit_rate([job for own in sessions for job in own], lead_in, grain)
    return Workload(starts, sessions, ideal, lead_in, lead_out)


def _starts(
    source: random.Random, rates: list[float], burst: float, lead_in: int, lead_out: int
) -> list[float]:
    """A Poisson process, in which the scored requests average one a second."""

    def speeds() -> Iterator[float]:
        while True:
            yield from [1] * source.randint(*_CALM_REQUESTS)
            yield from [burst] * source.randint(*_BURST_REQUESTS)

    gaps = [source.expovariate(rate * speed) for rate, speed in zip(rates, speeds(), strict=False)]
    # Every early request opens a session on cold caches. At the full rate they would leave a
    # backlog that no steady state has.
    for index in range(ramp := lead_in // 3):
        gaps[index] *= 2 - index / ramp
    scored = gaps[lead_in : len(gaps) - lead_out]
    mean = sum(scored) / len(scored)
    return [time / mean for time in accumulate(gaps)]


def _ideal_hit_rate(jobs: list[Job], lead_in: int, grain: int) -> float:
    seen = {each for job in jobs[:lead_in] for each in job.hashes}
    blocks = 0
    for job in jobs[lead_in:]:
        ends = job.tokens[BLOCK_TOKENS - 1 :: BLOCK_TOKENS]  # a decode caches the blocks it fills
        owned = zip(job.hashes, ends, strict=True)
        blocks += sum(each in seen or end == OUTPUT_TOKEN for each, end in owned)
        seen.update(job.hashes)
    return blocks * BLOCK_TOKENS * grain / sum(job.prompt_tokens for job in jobs[lead_in:])


class _Text(NamedTuple):
    tokens: list[int] = []
    hashes: list[bytes] = []

    def plus(self, token: int, times: int) -> "_Text":
        tokens, parent = self.tokens + [token] * times, self.hashes[-1] if self.hashes else ROOT
        fresh = block_hashes(parent, tokens[len(self.hashes) * BLOCK_TOKENS :])
        return _Text(tokens, self.hashes + fresh)


class _Writer:
    def __init__(self, source: random.Random, grain: int, longest: int) -> None:
        self._source, self._grain, self._longest = source, grain, longest // grain
        self._numbers = count()
        self._systems: dict[tuple[Kind, int], _Text] = {}
        self._documents: defaultdict[Kind, list[_Text]] = defaultdict(list)

    def session(self, kind: Kind) -> list[Job]:
        jobs: list[Job] = []
        self._converse(jobs, kind, self._extend(self._opening(kind), kind.message))
        return jobs

    def _opening(self, kind: Kind) -> _Text:
        key = kind, self._source.randrange(kind.systems)
        if key not in self._systems:
            self._systems[key] = self._extend(_Text(), (kind.system, kind.system))
        if not kind.document:
            return self._systems[key]
        documents = self._documents[kind]
        if documents and self._source.random() > 1 / kind.readers:
            return self._source.choice(documents[-_RECENT_DOCUMENTS:])
        documents.append(self._extend(self._systems[key], kind.document))
        return documents[-1]

    def _converse(self, jobs: list[Job], kind: Kind, text: _Text, caller: int | None = None) -> int:
        """Appends a session's jobs, and returns its last one's place. A subagent has a `caller`."""
        source, name, pause = self._source, f"session-{next(self._numbers)}", 0.0
        after: tuple[int, ...] = () if caller is None else (caller,)
        parent = None if caller is None else jobs[caller].session
        turns = _SUBAGENT_TURNS if parent else kind.turns
        while True:
            output, place, prompt = self._length(kind.output), len(jobs), text
            is_tool = bool(parent) or source.random() < kind.tools
            reply = prompt.plus(OUTPUT_TOKEN, simulated_output(output, self._grain))
            text = self._extend(reply, kind.result if is_tool else kind.follow_up)
            goes_on = source.random() > 1 / turns and len(text.tokens) < self._longest
            job = Job(*prompt, len(prompt.tokens) * self._grain, output, pause, after, name, parent)
            jobs.append(job._replace(calls_tool=goes_on and is_tool))
            if not goes_on:
                return place
            median, sigma = _TOOL_PAUSE if is_tool else _PERSON_PAUSE
            after, pause = (place,), median * source.lognormvariate(0, sigma)
            if is_tool and not parent and source.random() < kind.delegates:
                subagents = range(source.randint(*_SUBAGENTS))
                tasks = [self._extend(reply, kind.follow_up) for _ in subagents]
                after += tuple(self._converse(jobs, kind, task, place) for task in tasks)
                pause = 0

    def _extend(self, text: _Text, lengths: _Range) -> _Text:
        """Appends new text, which is cut short at the longest prompt."""
        tokens = min(-(-self._length(lengths) // self._grain), self._longest - len(text.tokens))
        return text.plus(next(self._numbers), tokens)

    def _length(self, lengths: _Range) -> int:
        return round(math.exp(self._source.uniform(*map(math.log, lengths))))
