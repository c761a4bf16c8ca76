"""Estimates when sessions return, from the pauses after recent replies. Pure.

It is a life table: a pause that is still open counts against every age that it has passed. So
sessions that never return lower the estimate, and nothing has to decide that they have ended.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate

from baton.messages import Outlook

_AGES = [2 ** (step / 2) for step in range(-4, 25)]  # where intervals end: 0.25 s to 68 minutes
_STARTS = [0, *_AGES[:-1]]
_LIKELY = 0.25  # a session is kept while it has this chance of ever returning
_REFRESH_SECONDS = 1


@dataclass(eq=False, slots=True)
class Absence:
    began: float
    interval: int | None = None  # the one of `_AGES` in which it ended


class ReturnTimes:
    """The pauses after one kind of reply."""

    def __init__(self) -> None:
        self._open: list[float] = []  # when each began, in order
        self._returns = [0] * (len(_AGES) + 1)  # the last counts those that came later still
        self._outlook: Outlook = []
        self._computed_at = -float("inf")

    @property
    def is_known(self) -> bool:
        """Whether the last outlook has anything to keep."""
        return bool(self._outlook)

    def begin(self, now: float) -> Absence:
        self._open.append(now)
        return Absence(now)

    def end(self, pause: Absence, now: float) -> None:
        self.forget(pause)
        pause.interval = bisect_right(_AGES, now - pause.began)
        self._returns[pause.interval] += 1

    def forget(self, pause: Absence) -> None:
        if pause.interval is None:
            del self._open[bisect_left(self._open, pause.began)]
        else:
            self._returns[pause.interval] -= 1

    def outlook(self, now: float) -> Outlook:
        if now - self._computed_at >= _REFRESH_SECONDS:
            self._outlook, self._computed_at = _outlook(self._survival(now)), now
        return self._outlook

    def _survival(self, now: float) -> list[float]:
        """The share of sessions that are still away at age 0, and at each of `_AGES`."""
        away, later = [1.0], sum(self._returns)
        for start, end, returns in zip(_STARTS, _AGES, self._returns, strict=False):
            # One more that stayed away keeps a few samples from looking like certainty.
            at_risk = later + bisect_right(self._open, now - (start + end) / 2) + 1
            away.append(away[-1] * (1 - returns / at_risk))
            later -= returns
        return away


def _outlook(away: list[float]) -> Outlook:
    """At each age, the most returns per second of keeping that any time limit gives.

    That is the Gittins index. It rises towards a tool's usual time, and falls along a heavy tail.
    """
    spans = zip(_STARTS, _AGES, away, away[1:], strict=False)
    waited = [0, *accumulate((end - start) * (a + b) / 2 for start, end, a, b in spans)]
    outlook = []
    for first, age in enumerate(_AGES):
        if away[-1] > (1 - _LIKELY) * away[first]:
            break
        limits = range(first + 1, len(away))
        rates = ((away[first] - away[last]) / (waited[last] - waited[first]) for last in limits)
        outlook.append((age, max(rates)))
    return outlook
