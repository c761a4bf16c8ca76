"""`role: auto` against fixed roles, on a load that shifts: `python -m bench.roles`.

Each layout has two workers of one thread. A round has a phase of long cold prompts with short
outputs, and then one of short prompts with long outputs. A probe on a cluster of its own sets the
rates and targets. All layouts run throughout, so each bears the others' idle cost.
Exits with 1 if a request failed under `role: auto`.
"""

import argparse
import asyncio
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from statistics import median
from typing import Any, NamedTuple

from baton.specs import Targets
from bench.common.figures import Figures, cell, percentile, spread
from bench.common.launched import launched
from bench.common.load import GREEDY, Sample, Target, checked, connect, send_at
from bench.common.workload import words
from cluster.config import DEFAULT_MODEL
from cluster.hardware.machine import reserve_ports

_AUTO, _SPLIT, _DECODE = "auto", "1 prefill + 1 decode", "2 decode"
_LAYOUTS = {_AUTO: {"auto": 2}, _SPLIT: {"prefill": 1, "decode": 1}, _DECODE: {"decode": 2}}
_LONG_PROMPT, _SHORT_OUTPUT, _SHORT_PROMPT, _LONG_OUTPUT = 512, 12, 16, 80
_TARGET_STEPS = 2.5  # the ITL target, in steps of one stream
_TARGET_PROMPTS = 2  # the TTFT target, in long prompts. Those get `ttft_multiple`, as in routers
# In workers: what the prompts of the first phase need, and the streams of the second at the target.
_PROMPT_LOAD, _OUTPUT_LOAD = 0.8, 1.6
_PROBE_STREAMS, _PROBES = 28, 3  # on each worker, about as many as the target allows
_POLL_SECONDS = 0.25


class Phase(NamedTuple):
    name: str
    prompt_tokens: int
    output_tokens: int
    rate: float  # requests a second
    ttft: float  # the most that is on time


@dataclass(frozen=True)
class Speed:
    """A worker's seconds while the other is as busy, as a client sees them."""

    step: float  # with one stream
    stream: float  # for each further one
    prompt: float  # for a long one

    @property
    def targets(self) -> dict[str, float]:
        return {"ttft": _TARGET_PROMPTS * self.prompt, "inter_token": _TARGET_STEPS * self.step}

    def phases(self) -> list[Phase]:
        spare = 1 - (self.step - self.stream) / self.targets["inter_token"]  # of a step
        request = _LONG_OUTPUT * self.stream + self.prompt * _SHORT_PROMPT / _LONG_PROMPT
        prompts = _PROMPT_LOAD / self.prompt, Targets().ttft_multiple * self.prompt
        outputs = _OUTPUT_LOAD * spare / request, self.targets["ttft"]
        return [
            Phase("long prompts", _LONG_PROMPT, _SHORT_OUTPUT, *prompts),
            Phase("long outputs", _SHORT_PROMPT, _LONG_OUTPUT, *outputs),
        ]


class Poll(NamedTuple):
    time: float  # since the round began
    roles: tuple[str, ...]
    stray_streams: int  # that are still on prefill workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=8, help="the length of a phase")
    options = parser.parse_args()
    with _cluster(_LAYOUTS[_DECODE], {}) as target:
        speed = asyncio.run(_probe(target))
    print(speed, f"Targets: {speed.targets}", *speed.phases(), sep="\n", flush=True)
    runs: defaultdict[str, list[Figures]] = defaultdict(list)
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        clusters = (_cluster(roles, speed.targets) for roles in _LAYOUTS.values())
        targets = dict(zip(_LAYOUTS, threads.map(stack.enter_context, clusters), strict=True))
        for name, target in targets.items():  # so that the workers have measured their rates
            print(f"Warming up {name}", file=sys.stderr)
            asyncio.run(_round(target, speed, options.seconds / 6, "warm-up"))
        for index in range(options.rounds):
            for name in (_SPLIT, _AUTO, _DECODE) if index % 2 else (_DECODE, _AUTO, _SPLIT):
                figures, polls = asyncio.run(
                    _round(targets[name], speed, options.seconds, str(index))
                )
                runs[name].append(figures)
                cells = (
                    f"{key} {value:.3g}" for key, value in figures.items() if value is not None
                )
                print(f"Round {index}, {name}: {', '.join(cells)}", flush=True)
                if name == _AUTO:
                    print(*timeline(polls, speed.phases(), options.seconds), sep="\n", flush=True)
    _summarize(runs)
    sys.exit(any(run["failed"] for run in runs[_AUTO]))


@contextmanager
def _cluster(roles: dict[str, int], targets: dict[str, float]) -> Iterator[Target]:
    common = {"threads": 1, "kv_memory": "512MiB"}
    groups = [common | {"role": role, "replicas": count} for role, count in roles.items()]
    model = {"source": DEFAULT_MODEL, "targets": targets, "groups": groups}
    with launched(["--grpc-port", str(reserve_ports(1)[0])], model=model) as (_, url):
        yield Target(url, model=DEFAULT_MODEL)


def _body(draw: random.Random, prompt_tokens: int, output_tokens: int) -> dict[str, Any]:
    return GREEDY | {"prompt": words(draw, prompt_tokens), "max_tokens": output_tokens}


async def _probe(target: Target) -> Speed:
    draw = random.Random("probe")

    async def run(count: int, streams: int, *lengths: int) -> list[Sample]:
        return await checked(target, [_body(draw, *lengths) for _ in range(count)], streams)

    async def step(streams: int) -> float:
        samples = await run(2 * streams, 2 * streams, _SHORT_PROMPT, _LONG_OUTPUT)
        # From the middle, when no prompt is left and no stream has ended.
        middles = (s.arrivals[len(s.arrivals) // 4 : -len(s.arrivals) // 4] for s in samples)
        return median((times[-1] - times[0]) / (len(times) - 1) for times in middles)

    await run(2, 2, _SHORT_PROMPT, _SHORT_OUTPUT)  # the first requests load code
    probes = [(await step(1), await step(_PROBE_STREAMS)) for _ in range(_PROBES)]
    alone, full = map(median, zip(*probes, strict=True))
    prompt = median(sample.ttft for sample in await run(6, 2, _LONG_PROMPT, 1))
    if full <= alone:
        sys.exit("The machine's speed varies too much to measure.")
    return Speed(alone, (full - alone) / (_PROBE_STREAMS - 1), prompt)


async def _round(
    target: Target, speed: Speed, seconds: float, seed: str
) -> tuple[Figures, list[Poll]]:
    draw, phases, bodies = random.Random(seed), [], []
    for number, phase in enumerate(speed.phases()):
        for _ in range(max(round(phase.rate * seconds), 1)):
            body = _body(draw, phase.prompt_tokens, phase.output_tokens)
            bodies.append(((number + draw.random()) * seconds, body))
            phases.append(phase)
    load = asyncio.create_task(send_at(target, bodies))
    polls, samples = await _watch(target, load), await load
    by_phase = defaultdict(list)
    for phase, sample in zip(phases, samples, strict=True):
        by_phase[phase].append(sample)
        if sample.error:
            print(f"A request failed: {sample.error}", file=sys.stderr)
    inter_token = speed.targets["inter_token"]
    good = {phase: _on_time(own, phase.ttft, inter_token) for phase, own in by_phase.items()}
    figures: Figures = {
        "within both": sum(good.values()) / len(samples),
        "requests": len(samples),
        "failed": sum(sample.error is not None for sample in samples),
    }
    for phase, own in by_phase.items():
        name, served = phase.name, [sample for sample in own if sample.error is None]
        figures[f"{name} within both"] = good[phase] / len(own)
        for label, values in (
            ("TTFT", [1000 * sample.ttft for sample in served]),
            ("ITL", [1000 * sample.mean_itl for sample in served]),
        ):
            figures |= {f"{name} {label} p{p} ms": percentile(values, p / 100) for p in (50, 90)}
    return figures, polls


def _on_time(samples: list[Sample], ttft: float, inter_token: float) -> int:
    return sum(s.error is None and s.ttft <= ttft and s.mean_itl <= inter_token for s in samples)


async def _watch(target: Target, load: asyncio.Task) -> list[Poll]:
    """Every layout is polled, so that each bears the cost."""
    now, polls = asyncio.get_running_loop().time, []
    began = now()
    async with connect(target, 60) as session:
        while not load.done():
            async with session.get(f"{target.url}/admin/status", raise_for_status=True) as reply:
                workers = sorted((await reply.json())["workers"], key=lambda each: each["id"])
            stray = sum(each["streams"] for each in workers if each["role"] == "prefill")
            polls.append(Poll(now() - began, tuple(each["role"] for each in workers), stray))
            await asyncio.wait([load], timeout=_POLL_SECONDS)
    return polls


def timeline(polls: list[Poll], phases: list[Phase], seconds: float) -> Iterator[str]:
    """A line for each set of roles. A change is complete once no prefill worker has a stream."""
    for number, (roles, group) in enumerate(groupby(polls, key=lambda poll: poll.roles)):
        own = list(group)
        began, line = own[0].time, f"  {own[0].time:5.1f} s: {' + '.join(roles)}"
        if number:
            phase = min(int(began / seconds), len(phases) - 1)
            line += f", {began - phase * seconds:.1f} s into the {phases[phase].name}"
            done = next((poll.time for poll in own if not poll.stray_streams), None)
            line += ", never complete" if done is None else f", complete in {done - began:.1f} s"
        yield line


def _summarize(runs: dict[str, list[Figures]]) -> None:
    for name, own in runs.items():
        print(f"{name}, median (range) of {len(own)} rounds")
        for key in own[0]:
            print(f"  {key}: {cell(spread([run[key] for run in own]))}")
    for name in _SPLIT, _DECODE:
        pairs = zip(runs[_AUTO], runs[name], strict=True)
        gains = [100 * ((a["within both"] or 0) - (b["within both"] or 0)) for a, b in pairs]
        print(f"Within both targets, auto less {name}, in points: {cell(spread([*gains]))}")


if __name__ == "__main__":
    main()
