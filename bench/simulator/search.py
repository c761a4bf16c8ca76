"""Finds a policy's goodput at its best split and settings, in as few runs as it can."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bench.common.figures import GOOD_SHARE
from bench.simulator.cluster import Outcome

_PRECISION = 1.03  # between the highest rate that passed and the lowest that failed
_STEP = _PRECISION - 1e-6  # so that rounding leaves no bracket a hair too wide
_WIDEST = 64  # a search gives up this many times above or below its first rate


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

    def runs(self, setup: Setup) -> list[Outcome]:
        return [outcome for _, outcome in sorted(self._runs[setup].items())]

    def best(self, setup: Setup, rate: float) -> Setup:
        """The setup with the highest goodput. `setup` and `rate` are guesses."""
        lowest, highest = rate / _WIDEST, rate * _WIDEST
        # Runs that fail end early, so the split is corrected before any rate is sought.
        while not self.passes(setup, rate):
            moved = self._moved(setup, _way(own := self._at(setup, rate)))
            if self._at(moved, rate).attainment <= own.attainment:
                break
            setup = moved
        while (rate := self._bracket(setup, rate, lowest, highest)) < math.inf:
            challenger = self.best_at(setup, rate, enough=GOOD_SHARE)
            if not self.passes(challenger, rate):
                break
            setup = challenger
        return setup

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

    def _bracket(self, setup: Setup, rate: float, lowest: float, highest: float) -> float:
        """Returns a rate that failed just above one that passed, or else the last one tried."""
        passed, failed, moves = None, None, 0
        while True:
            if self.passes(setup, rate):
                passed = self._at(setup, rate)
            else:
                failed = self._at(setup, rate)
            if passed and failed:
                if failed.rate <= passed.rate * _PRECISION:
                    return failed.rate
                rate = _between(passed, failed)
                continue
            # Strides grow, in case attainment says little about how far off the goodput is.
            stride = _stride(self._at(setup, rate)) ** max(1, 2 ** (moves - 2))
            if not lowest < rate < highest:
                return rate if failed else math.inf
            rate, moves = min(max(rate * stride, lowest), highest), moves + 1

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


def _stride(outcome: Outcome) -> float:
    """The factor for the next rate, when all runs so far have passed, or all have failed."""
    if outcome.attainment >= GOOD_SHARE:
        return _STEP ** (1 if outcome.attainment < 0.96 else 2 if outcome.attainment < 0.99 else 4)
    # Small steps down are the cheaper, since only a run that passes goes on to the end.
    return _STEP ** -(1 if outcome.attainment > 0.6 else 2 if outcome.attainment > 0.4 else 4)


def _between(passed: Outcome, failed: Outcome) -> float:
    """Interpolates the logarithm of the misses, and aims just above so that one run may remain."""
    low, high = (math.log(max(1 - each.attainment, 0.01)) for each in (passed, failed))
    share = min(max((math.log(1 - GOOD_SHARE) - low) / (high - low), 0.25), 0.75)
    rate = passed.rate * (failed.rate / passed.rate) ** share * math.sqrt(_STEP)
    return min(max(rate, passed.rate * _STEP), max(failed.rate / _STEP, passed.rate * _STEP))
