"""Runs the workloads against each server in turn, and gathers the results as plain data."""

import asyncio
import random
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from baton.errors import SetupError
from baton.specs import ModelSpec
from bench.common.agents import run_coding
from bench.common.figures import GOOD_SHARE, Figures, spread
from bench.common.limits import Limits, active_bytes, prompt_flops
from bench.common.load import GREEDY, Target, checked
from bench.common.texts import system_prompt
from bench.report.goodput import SCALES, Latency, Level, goodput, targets_from
from bench.report.workloads import PROMPT_TOKENS, WORKLOADS

AGENTS = "agents"
_SPEEDS = "speed", "speed_with_prefill"


@dataclass
class Comparison:
    servers: dict[str, Target]  # the first is compared with each of the others
    runs: int
    seed: str
    most_sessions: int
    on_run: Callable[[str], None]  # called `runs` times for each workload and server
    roofline: tuple[Limits, ModelSpec] | None = None

    def warm_up(self) -> None:
        for target in self.servers.values():
            asyncio.run(checked(target, [GREEDY | {"prompt": "Hello", "max_tokens": 16}], 1))

    def measure(self, work: str) -> dict[str, Any]:
        if work == AGENTS:
            return self._agents()
        runs: dict[str, list[Figures]] = {name: [] for name in self.servers}
        for run, name in self._alternate(WORKLOADS[work].title):
            before, draw = self._limit(work), random.Random(f"{self.seed}/{work}/{run}")
            figures = asyncio.run(WORKLOADS[work].run(self.servers[name], draw))
            if before and (after := self._limit(work)):
                figures["limit"] = limit = (before + after) / 2
                figures["share_of_limit"] = (figures["speed"] or 0) / limit
            runs[name].append(figures)
        return {"title": WORKLOADS[work].title, **_compared(runs, _SPEEDS)}

    def _alternate(self, title: str) -> Iterator[tuple[int, str]]:
        """Reverses the order of the servers on every other run, so that drift cancels out."""
        for run in range(self.runs):
            for name in list(self.servers)[:: -1 if run % 2 else 1]:
                self.on_run(f"{title}: {name}")
                yield run, name

    def _limit(self, work: str) -> float | None:
        """The roofline in tokens a second, from FLOP/s for prefill or bandwidth for decode."""
        if not self.roofline:
            return None
        limits, spec = self.roofline
        if work == "prompt":
            return PROMPT_TOKENS * limits.flops(spec.dtype) / prompt_flops(spec, PROMPT_TOKENS)
        return limits.bandwidth(9) / active_bytes(spec) if work == "free" else None

    def _agents(self) -> dict[str, Any]:
        title, names = "Agent workload, goodput", list(self.servers)
        peer = names[:2][-1]
        unloaded = [self._level(peer, 1, f"unloaded/{run}") for run in range(self.runs)]
        if not any(level.latencies for level in unloaded):
            raise SetupError(f"{self.servers[peer].url} failed every request of a lone session.")
        targets = targets_from(unloaded)
        sweeps: dict[str, list[list[Level]]] = {name: [] for name in names}
        for run, name in self._alternate(title):
            sweeps[name].append(self._sweep(name, run, targets))
        runs = {name: [_goodputs(each, targets) for each in own] for name, own in sweeps.items()}
        levels = {
            name: [
                asdict(level) | {"rate": level.rate, "attainment": level.attainment(targets)}
                for sweep in own
                for level in sweep
            ]
            for name, own in sweeps.items()
        }
        found = {"title": title, "targets": targets._asdict(), "targets_from": peer}
        return found | {"levels": levels} | _compared(runs, tuple(SCALES))

    def _sweep(self, name: str, run: int, targets: Latency) -> list[Level]:
        """Doubles the sessions until even the loosest targets are missed."""
        levels, loosest = [self._level(name, 1, str(run))], targets.times(max(SCALES.values()))
        while (count := 2 * levels[-1].sessions) <= self.most_sessions:
            if count > 4 and levels[-1].attainment(loosest) < GOOD_SHARE:  # lower levels are noisy
                break
            levels.append(self._level(name, count, str(run)))
        return levels

    def _level(self, name: str, count: int, run: str) -> Level:
        seed, target = f"{self.seed}/{AGENTS}/{run}", self.servers[name]
        system = system_prompt(random.Random(seed))
        return Level.of(count, asyncio.run(run_coding(target, system, count, f"{seed}/{count}")))


def _goodputs(levels: list[Level], targets: Latency) -> Figures:
    figures: Figures = {scale: goodput(levels, targets.times(by)) for scale, by in SCALES.items()}
    return figures | {"last_attainment": levels[-1].attainment(targets)}


def _compared(runs: dict[str, list[Figures]], speeds: tuple[str, ...]) -> dict[str, Any]:
    """Ratios are taken run by run, and say how many times faster the first server was."""
    first, *others = runs

    def ratios(other: str, figure: str) -> list[float | None]:
        pairs = ((a[figure], b[figure]) for a, b in zip(runs[first], runs[other], strict=True))
        return [a / b if a is not None and b else None for a, b in pairs]

    known = runs[first][0]
    return {
        "summary": {
            name: {figure: spread([run[figure] for run in own]) for figure in known}
            for name, own in runs.items()
        },
        "speedup": {
            other: {figure: spread(ratios(other, figure)) for figure in speeds if figure in known}
            for other in others
        },
        "runs": runs,
    }
