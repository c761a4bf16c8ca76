"""Finds a policy's goodput at its best split and settings, in as few runs as it can."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bench.common.figures import GOOD_SHARE
from bench.simulator.cluster import Outcome

_PRECISION = 1.03  # between the highest rate that passed and the lowest that failed
_STEP = _PRECISION - 1e-6  # so that rounding leaves no bracket a hair too wide
_WIDEST = 64  # a search gives up this many times above or below its first rate
_LARGE_STEP, _LARGEST_STEP = 1.15, 4  # factors from one rate to the next
# The odds of a miss grow with about this power of the rate, once a cluster is nearly saturated.
_FIRST_SLOPE, _LEAST_SLOPE, _MOST_SLOPE = 12, 0.25, 40


class Setup(NamedTuple):
    prefill: int | None  # None lets the workers choose their roles
    settings: tuple[tuple[str, Any], ...]

    def with_setting(self, name: str, value: Any) -> "Setup":
        return self._replace(settings=tuple(sorted((dict(self.settings) | {name: value}).items())))


class Search:
    """Brackets one setup's goodput, and then looks for another that passes where it failed.

    `run` may give up on a run that cannot pass. The worse a setup is, the less it then costs.
    """

    def __init__(
        self,
        run: Callable[[float, Setup], Outcome],
        splits: list[int],
        choices: dict[str, tuple],
    ) -> None:
        """`splits` are the numbers of prefill workers to try, and `choices` the settings."""
        self._run, self._splits, self._choices = run, splits, choices
        self._runs: dict[Setup, dict[float, Outcome]] = {}
        self._slope: float = _FIRST_SLOPE

    def runs(self, setup: Setup) -> list[Outcome]:
        return [outcome for _, outcome in sorted(self._runs[setup].items())]

    def best(self, setup: Setup, rate: float) -> Setup:
        """The setup with the highest goodput. `setup` and `rate` are guesses."""
        lowest, highest, split_at = rate / _WIDEST, rate * _WIDEST, math.inf
        while True:
            own, (passed, failed) = self._at(setup, rate), self._bracket(setup)
            if passed and not failed and passed.rate >= highest:
                return setup
            if failed and failed.rate <= (passed.rate * _PRECISION if passed else lowest):
                setup, last = self.best_at(setup, rate := failed.rate, enough=GOOD_SHARE), setup
                if not self.passes(setup, rate):
                    return last
                continue
            following = min(max(self._next_rate(setup), lowest), highest)
            # Runs that fail end early, so the split is corrected before the rate falls far,
            # and again each time that the rate has halved.
            if not passed and following * _LARGE_STEP < rate < split_at / 2:
                moved = self._moved(setup, _way(own))
                if self._at(moved, rate).attainment > own.attainment:
                    setup = moved
                    continue
                split_at = rate
            rate = following

    def best_at(self, setup: Setup, rate: float, enough: float = 1) -> Setup:
        """The setup with the highest attainment at `rate`, or the first that has `enough`."""
        best = self._climb(setup, rate, enough)
        if self._at(best, rate).attainment >= enough or len(self._splits) < 2:
            return best
        # Having no prefill workers is unlike having few, and may need other settings.
        if self._has_failed_below(other := self._other_kind(best), rate):
            return best
        other = self._climb(other, rate, enough)
        return max(best, other, key=lambda each: self._at(each, rate).attainment)

    def passes(self, setup: Setup, rate: float) -> bool:
        return self._at(setup, rate).attainment >= GOOD_SHARE

    def _at(self, setup: Setup, rate: float) -> Outcome:
        runs = self._runs.setdefault(setup, {})
        if rate not in runs:
            runs[rate] = self._run(rate, setup)
        return runs[rate]

    def _has_failed_below(self, setup: Setup, rate: float) -> bool:
        return any(own < rate and not self.passes(setup, own) for own in self._runs.get(setup, ()))

    def _bracket(self, setup: Setup) -> tuple[Outcome | None, Outcome | None]:
        """The run with the highest rate that passed, and the next above it, which failed."""
        runs = self.runs(setup)
        end = max((n for n, run in enumerate(runs, 1) if run.attainment >= GOOD_SHARE), default=0)
        return runs[end - 1] if end else None, runs[end] if end < len(runs) else None

    def _next_rate(self, setup: Setup) -> float:
        """Aims just above where the runs so far put the goodput, so that one run may remain."""
        runs, (passed, failed) = self.runs(setup), self._bracket(setup)
        pair = [passed, failed] if passed and failed else runs[:2] if failed else runs[-2:]
        if len(pair) == 2:  # otherwise the last setup's slope is the best guess
            rise = _log_odds(pair[1].attainment) - _log_odds(pair[0].attainment)
            slope = rise / math.log(pair[1].rate / pair[0].rate)
            self._slope = min(max(slope, _LEAST_SLOPE), _MOST_SLOPE)
        nearest = pair[0] if failed else pair[-1]
        factor = math.exp((_log_odds(GOOD_SHARE) - _log_odds(nearest.attainment)) / self._slope)
        rate = nearest.rate * min(max(factor, 1 / _LARGEST_STEP), _LARGEST_STEP) * math.sqrt(_STEP)
        low, high = passed.rate if passed else 0, failed.rate if failed else math.inf
        # A curve with a cliff misleads the estimate, so a wide bracket is cut well inside.
        margin = max(_STEP, (high / low) ** 0.2) if passed and failed else _STEP
        return max(min(rate, high / margin), low * margin)

    def _climb(self, setup: Setup, rate: float, enough: float) -> Setup:
        while (own := self._at(setup, rate)).attainment < enough:
            fresh = (n for n in self._neighbours(setup, own) if not self._has_failed_below(n, rate))
            better = (each for each in fresh if self._at(each, rate).attainment > own.attainment)
            if not (found := next(better, None)):
                break
            setup = found
        return setup

    def _neighbours(self, setup: Setup, outcome: Outcome) -> Iterator[Setup]:
        way = _way(outcome)
        for steps in (way * max(len(self._splits) // 12, 1), way, -way):
            yield self._moved(setup, steps)
        # The other split may work only with a setting that makes no difference to this one.
        for base in (setup, self._moved(setup, way)):
            for name, values in self._choices.items():
                yield from (base.with_setting(name, value) for value in values)

    def _moved(self, setup: Setup, steps: int) -> Setup:
        if not setup.prefill or len(self._splits) < 2:
            return setup
        place = min(max(self._splits.index(setup.prefill) + steps, 1), len(self._splits) - 1)
        return setup._replace(prefill=self._splits[place])

    def _other_kind(self, setup: Setup) -> Setup:
        if setup.prefill:
            return setup._replace(prefill=0)
        split = [each for each in self._runs if each.prefill]
        return split[-1] if split else setup._replace(prefill=self._splits[1])


def _way(outcome: Outcome) -> int:
    """Late first tokens most often want a prefill worker, though they may be waiting for KV."""
    return 1 if outcome.missed_ttft > outcome.missed_inter_token else -1


def _log_odds(attainment: float) -> float:
    """Of a miss. Shares near 0 or 1 say little, so they are moved inwards."""
    misses = min(max(1 - attainment, 0.005), 0.9)
    return math.log(misses / (1 - misses))
