"""How much of a step background work may take. Pure: the time comes in as ticks."""

import math

from engine.scheduler.calibration import Calibration
from engine.scheduler.sequence import Sequence

_LEAST_SHARE = 0.05  # of the time. Only if people leave less is it added to their streams' steps
_LONGEST_LEAD = 10  # seconds for which time that it had to itself counts towards that share
_BEFORE_A_PROMPT = 0.15  # of a usual prompt's time, which is what a newcomer may have to wait out
_QUIET_SECONDS = 10  # without people, before steps are as long as they can be


class BackgroundBudget:
    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self.is_crowded = False  # another worker on the same cores or GPU is serving people
        self._quiet = math.inf
        self._prompt_seconds: float | None = None
        self._lead = 0.0  # the seconds that it has had beyond its least share
        self._rest = 0.0  # until it may encode another image beside people
        self._saved = 0.0  # so that a token which is too dear for one step runs in a later one

    def expect(self, start: int, end: int) -> None:
        """A person's prompt has come, of which these tokens are not cached."""
        seconds = self._calibration.rates.prompt_seconds(start, end)
        usual = seconds if self._prompt_seconds is None else self._prompt_seconds
        self._prompt_seconds, self._quiet = usual + (seconds - usual) / 8, 0

    def tick(self, seconds: float, *, has_people: bool) -> None:
        self._quiet = 0 if has_people or self.is_crowded else self._quiet + seconds
        self._rest = max(self._rest - seconds, 0)
        self._lead = max(min(self._lead, _LEAST_SHARE * _LONGEST_LEAD) - _LEAST_SHARE * seconds, 0)

    def may_encode(self, *, has_people: bool) -> bool:
        return not (self._rest and (has_people or self.is_crowded))

    def encoded(self, seconds: float) -> None:
        self._rest = seconds / _LEAST_SHARE

    def cut(
        self, taken: list[tuple[Sequence, int]], wanted: list[tuple[Sequence, int]], tokens: int
    ) -> list[tuple[Sequence, int]]:
        """What background work gets of `wanted`, beside people's `taken`, in at most `tokens`."""
        if (self._lead and (taken or self.is_crowded)) or any(share > 1 for _, share in taken):
            return []
        budget = seconds = self._budget(taken) + self._saved
        given = []
        for sequence, share in wanted:
            each = self._token_seconds(sequence, share)
            if (share := int(min(share, tokens, seconds / each if each else share))) > 0:
                given.append((sequence, share))
                tokens, seconds = tokens - share, seconds - share * each
        self._saved = budget if tokens and not given else 0
        if taken:
            return given
        given = given or [(wanted[0][0], 1)]  # or there would be no later step
        work = sum(share * self._token_seconds(sequence, share) for sequence, share in given)
        self._lead += self._calibration.rates.seconds_per_step + work
        return given

    def _budget(self, taken: list[tuple[Sequence, int]]) -> float:
        rates = self._calibration.rates
        if taken:
            context = sum(sequence.planned for sequence, _ in taken)
            return _LEAST_SHARE * rates.step_seconds(len(taken), context)
        if self._quiet >= _QUIET_SECONDS and not self.is_crowded:
            return math.inf
        return max(_BEFORE_A_PROMPT * (self._prompt_seconds or 0), rates.seconds_per_step / 2)

    def _token_seconds(self, sequence: Sequence, share: int) -> float:
        rates, start = self._calibration.rates, sequence.planned
        if share == 1:
            return rates.seconds_per_decode + rates.seconds_per_context_token * start
        return rates.prompt_seconds(start, start + share) / share
