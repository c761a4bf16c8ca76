"""Fits a simulator profile to the calibration rounds: to their steps and the router's delay."""

from dataclasses import replace
from itertools import pairwise
from statistics import median

import numpy as np

from baton.rates import Rates
from bench.common.tracing import Step
from bench.fidelity.phases import Trace
from bench.fidelity.recording import BACKLOG_PACE, PROFILE, Recording
from bench.simulator.profiles import Profile

_SLOWDOWNS = np.arange(0, 1.01, 0.02)  # those that are tried


def fit_profile(recording: Recording) -> Profile:
    trace = Trace(recording.events)
    turns = [turn for each in recording.rounds if each.calibrates for turn in each.turns]
    steps = trace.steps_of(turns)
    (step, decode, context, token, pair), contention = fit_steps(steps)
    rates = Rates(
        seconds_per_step=step,
        seconds_per_decode=decode,
        seconds_per_context_token=context,
        seconds_per_cached_token=context,
        seconds_per_token=token,
        seconds_per_pair=pair,
        seconds_per_short_pair=pair,
        seconds_per_read=recording.seconds_per_read,
        seconds_per_peer_block=recording.seconds_per_peer_block,
    )
    return replace(
        PROFILE,
        label="SmolLM2-135M on workers of one thread, fitted to this machine",
        rates=rates,
        pool_tokens=recording.pool_tokens,
        targets=recording.targets,
        shares_hardware=True,
        contention=contention,
        backlog_pace=BACKLOG_PACE,
        step_overhead=_between_steps(steps),
        router_delay=median(trace.phases(turn).router for turn in turns),
    )


def fit_steps(steps: list[Step]) -> tuple[list[float], float]:
    """Returns the rates of `_amounts`, and the share that another worker's step adds to a step."""
    amounts = np.array([_amounts(step) for step in steps], float)
    seconds, beside = np.array([step.seconds for step in steps]), _overlaps(steps)
    # A step's variance grows with its length. Weights from its own time would bias the rates low.
    weights = 1 / np.sqrt(amounts @ _non_negative(amounts, seconds))
    fits = []
    for slowdown in _SLOWDOWNS:
        # Beside another worker, a step gets 1 / (1 + slowdown) of its speed.
        slowed = amounts * (weights / (1 - beside * slowdown / (1 + slowdown)))[:, None]
        rates = _non_negative(slowed, seconds * weights)
        error = np.square(slowed @ rates - seconds * weights).sum()
        fits.append((error, rates.tolist(), float(slowdown)))
    return min(fits)[1:]


def _amounts(step: Step) -> tuple[int, ...]:
    """CPUs compute long and short spans in the same way."""
    work = step.work
    context = work.context + work.short_context + work.long_context
    return 1, work.decodes, context, work.tokens, work.short_pairs + work.long_pairs


def _overlaps(steps: list[Step]) -> np.ndarray:
    """The share of each step during which the other worker was in a step too."""
    began, ended = np.array([(step.began, step.ended) for step in steps]).T
    workers = np.array([step.worker for step in steps])

    def share(step: Step) -> float:
        common = np.minimum(ended, step.ended) - np.maximum(began, step.began)
        return common[workers != step.worker].clip(0).sum() / step.seconds

    return np.array([share(step) for step in steps])


def _non_negative(amounts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Least squares, without the columns whose rates would be negative."""
    rates, kept = np.zeros(amounts.shape[1]), list(range(amounts.shape[1]))
    while (found := np.linalg.lstsq(amounts[:, kept], seconds)[0]).min() < 0:
        del kept[int((found * amounts[:, kept].mean(0)).argmin())]
    rates[kept] = found
    return rates


def _between_steps(steps: list[Step]) -> float:
    """The median leaves out the sleeps for `backlog_pace`, which the simulator has of its own."""
    pairs = pairwise(sorted(steps, key=lambda step: (step.worker, step.began)))
    return median(b.began - a.ended for a, b in pairs if {*a.decodes} & {*b.decodes})
