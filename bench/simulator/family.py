"""The named workloads. Constants may be chosen on the tuning half, and never on the other.

Each is sized for `WORKERS` workers of `kimi-h200`. Its lead-in lasts longer than a stream does at
the highest rate that those can serve, and sessions are short beside a run.
"""

from bench.common.agents import Agents
from bench.simulator.generate import Kind, Phase, Recipe, generate
from bench.simulator.jobs import Workload

WORKERS = 8

_EXTRACTION = Kind(system=2100, systems=16, message=(500, 30_000), output=(20, 120))
_REASONING = Kind(system=2200, message=(1000, 24_000), output=(1000, 2000))
_QUESTIONS = Kind(
    system=500, document=(30_000, 199_000), readers=6, message=(50, 1000), output=(50, 600)
)
_CODING = Kind(
    system=14_000,
    document=(15_000, 120_000),
    readers=4,
    message=(300, 6000),
    output=(40, 700),
    turns=5,
    tools=0.95,
    delegates=0.06,
)
_CHAT = Kind(system=600, message=(400, 4000), output=(50, 600), turns=1.5)
_FILE_CHAT = Kind(system=600, message=(10_000, 120_000), output=(100, 1200), turns=2.5)

_RETRIEVAL = Kind(system=4200, systems=8, message=(4000, 32_000), output=(20, 400))
_WRITING = Kind(system=900, message=(100, 3000), output=(300, 1200))
_REWRITING = Kind(
    system=1000, document=(8000, 50_000), readers=2, message=(100, 2000), output=(800, 2000)
)
_REVIEW = Kind(
    system=2000,
    document=(60_000, 195_000),
    readers=2,
    message=(100, 3000),
    output=(20, 300),
    turns=1.5,
)
_RESEARCH = Kind(
    system=6000,
    message=(4000, 40_000),
    output=(60, 900),
    turns=3,
    tools=0.9,
    result=(1000, 25_000),
    delegates=0.25,
)
_OPERATOR = Kind(
    system=20_000,
    systems=8,
    document=(20_000, 150_000),
    readers=5,
    message=(200, 3000),
    output=(20, 300),
    turns=4,
    tools=0.85,
    result=(200, 5000),
    delegates=0.03,
)

_SUMMARIES = Kind(
    system=1600, document=(15_000, 70_000), readers=1.4, message=(50, 500), output=(20, 150)
)
_ANSWERS = Kind(system=1600, message=(500, 6000), output=(900, 2000))


def _steady(requests: int, mix: dict[Kind, float], burst: float = 1) -> Recipe:
    return Recipe([Phase(requests, mix)], requests * 3 // 10, requests * 3 // 20, burst)


def _hours(requests: int, summaries: float) -> Phase:
    """A summary is about 2.3 times the work of an answer, so the rate keeps the work even."""
    mix = {_SUMMARIES: summaries, _ANSWERS: 1 - summaries}
    return Phase(requests, mix, rate=1 / (1 + 1.3 * summaries))


HALVES = {
    "tuning": {
        "extraction": _steady(2500, {_EXTRACTION: 1}, burst=3),
        "reasoning": _steady(2200, {_REASONING: 1}),
        "documents": _steady(1400, {_QUESTIONS: 1}),
        "coding": _steady(2200, {_CODING: 1}),
        "chat": _steady(2200, {_CHAT: 0.6, _FILE_CHAT: 0.4}, burst=2),
    },
    "held-out": {
        "retrieval": _steady(2000, {_RETRIEVAL: 1}, burst=2),
        "writing": _steady(2000, {_WRITING: 0.4, _REWRITING: 0.6}),
        "review": _steady(1000, {_REVIEW: 1}),
        "research": _steady(2000, {_RESEARCH: 1}, burst=3),
        "operator": _steady(2500, {_OPERATOR: 1}),
    },
}
# Batches of summaries at night and at midday, and people's questions in the morning and the
# afternoon. The four phases last about equally long, with a mix between them.
_DAY = Recipe(
    [
        _hours(1100, 0.95),
        _hours(300, 0.4),
        _hours(1700, 0.02),
        _hours(300, 0.4),
        _hours(800, 0.95),
        _hours(300, 0.4),
        _hours(1500, 0.02),
    ],
    lead_in=200,
    lead_out=300,
)
RECIPES = HALVES["tuning"] | HALVES["held-out"] | {"day": _DAY}


def named(name: str, grain: int, workers: int = WORKERS) -> Workload:
    return generate(RECIPES[name], name, grain, workers / WORKERS)


def steady_agents(agents: Agents, longest: int, grain: int, workers: int, seed: str) -> Workload:
    """A profile's agents, with about the same mean lengths, as a steady flow of sessions."""

    def around(mean: int) -> tuple[int, int]:
        return max(mean // 4, 1), mean * 5 // 2

    result, output = around(agents.result_tokens), around(agents.output_tokens)
    kind = Kind(
        system=agents.system_tokens,
        systems=agents.systems,
        message=result,
        output=output,
        turns=agents.turns,
        tools=1,
        result=result,
    )
    requests = 2 * agents.sessions * agents.turns
    recipe = Recipe([Phase(requests, {kind: 1})], requests * 2 // 5, requests // 10, 1, longest)
    return generate(recipe, seed, grain, workers)
