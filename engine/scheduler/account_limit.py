"""Runs one account's heavy work in short steps while other accounts use the worker. Pure.

A step cannot be interrupted, so a new request waits for the one in flight. So the account with the
most work has its prompts cut, and its decodes take turns. A short step is still many times a
step's fixed cost, which bounds the loss in throughput. If the other accounts could fill a step too,
or take more of the time than that one does, the worker is simply busy, and its steps stay full.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from baton.messages import Tenant
from baton.pauses import MIN_PROMPT_SHARE, PauseBound
from baton.rates import Rates
from engine.scheduler.background import Shares
from engine.scheduler.calibration import Calibration
from engine.scheduler.sequence import Sequence
from engine.scheduler.step_limit import MIN_TOKENS

_FIXED_COSTS = 10  # in a short step
_DECODE_STEPS = 16  # a decode counts as this many, since it returns in every step
_MAX_OWED = 2  # short steps, by which others' prompts may get ahead of the heaviest account
_SLOW_DECODES = 1.5  # ITL targets

Runnable = dict[Sequence, int]  # the tokens that each could compute now


@dataclass
class AccountLimit:
    calibration: Calibration
    bound: PauseBound
    has_several_accounts: bool = False  # that have lately sent interactive requests
    _heaviest: Runnable = field(default_factory=dict)  # its work, for the step being planned
    _owed: float = 0  # seconds

    def cut(self, ready: list[Sequence], runnable: Runnable, step_tokens: int) -> Runnable:
        """Returns sequences of the heaviest account with their new counts, which may be 0."""
        # In lockstep, a short step would still last as long as a peer's full one.
        if self.bound.lockstep or not self.has_several_accounts:
            self._heaviest = {}
            return {}
        accounts: defaultdict[Tenant, Runnable] = defaultdict(dict)
        for sequence in ready:
            is_resuming = sequence.is_streaming and runnable[sequence] > 1
            if not (sequence.is_background or is_resuming):
                accounts[sequence.tenant][sequence] = runnable[sequence]
        self._heaviest = heaviest = max(accounts.values(), key=self._seconds, default={})
        others = [n for each in accounts.values() if each is not heaviest for n in each.values()]
        if not heaviest or sum(others) >= step_tokens:
            return {}
        if max(others, default=0) <= 1:
            return self._short_step(heaviest)
        return {} if self._owed > _MAX_OWED * self._step_seconds else self._beside_prompt(heaviest)

    def record(self, shares: Shares) -> None:
        """Takes the interactive sequences of the step that `cut` was last called for."""
        rates, change = self.calibration.rates, 0.0
        for sequence, count in shares if self._heaviest else ():
            sign = -1 if sequence in self._heaviest else count > 1
            change += sign * _added_seconds(rates, sequence, count)
        owed = min(self._owed, _MAX_OWED * self._step_seconds) if self._heaviest else 0
        self._owed = max(owed + change, 0)

    @property
    def _step_seconds(self) -> float:
        calibration = self.calibration
        return _FIXED_COSTS * (calibration.shortest_step or calibration.rates.seconds_per_step)

    def _seconds(self, work: Runnable, decode_steps: int = _DECODE_STEPS) -> float:
        rates = self.calibration.rates
        return sum(
            _added_seconds(rates, sequence, count) * (decode_steps if count == 1 else 1)
            for sequence, count in work.items()
        )

    def _beside_prompt(self, work: Runnable) -> Runnable:
        """Work that needs a cut sits this step out, and so do decodes far over the ITL target."""
        cut, decodes = self._short_step(work), {s: count for s, count in work.items() if count == 1}
        target = _SLOW_DECODES * self.bound.target(self.calibration.idle_rates)
        if self._seconds(decodes, 1) > target or not all(cut[decode] for decode in decodes):
            return dict.fromkeys(work, 0)
        return {s: cut[s] if cut[s] == count else 0 for s, count in work.items()}

    def _short_step(self, work: Runnable) -> Runnable:
        rates, cut, spent = self.calibration.rates, dict.fromkeys(work, 0), 0.0
        seconds = self._step_seconds
        for decode in sorted((s for s in work if work[s] == 1), key=lambda s: s.last_step):
            if spent <= seconds:
                cut[decode] = 1
                spent += _added_seconds(rates, decode, 1)
        seconds = max(seconds - spent, MIN_PROMPT_SHARE * spent)
        for prompt in (s for s in work if work[s] > 1):
            start = prompt.num_computed_tokens
            # Reading or expanding the cached tokens is a fixed cost too.
            room = seconds + _FIXED_COSTS * start * rates.seconds_per_cached_token
            cut[prompt] = max(rates.tokens_within(start, work[prompt], room, room), MIN_TOKENS)
            seconds -= _added_seconds(rates, prompt, cut[prompt])
            if cut[prompt] < work[prompt] or seconds <= 0:
                break
        return cut


def _added_seconds(rates: Rates, sequence: Sequence, count: int) -> float:
    start = sequence.num_computed_tokens
    if count == 1:
        return rates.seconds_per_decode + start * rates.seconds_per_context_token
    return rates.prompt_seconds(start, start + count)
