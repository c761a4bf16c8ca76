"""Runs one account's heavy work in short steps while other accounts use the worker. Pure.

A step cannot be interrupted, so a new request waits for the one in flight. So the account with the
most work has its prompts cut, and its decodes take turns. It loses little throughput, since a
short step is still many times a step's fixed cost. If the other accounts could fill a step too,
the worker is simply busy, and its steps stay full.
"""

from collections import defaultdict
from dataclasses import dataclass

from baton.messages import Tenant
from baton.pauses import MIN_PROMPT_SHARE, PauseBound
from baton.rates import Rates
from engine.scheduler.calibration import Calibration
from engine.scheduler.sequence import Sequence
from engine.scheduler.step_limit import MIN_TOKENS

_FIXED_COSTS = 10  # in a short step
_DECODE_STEPS = 16  # a decode counts as this many, since it returns in every step
_MAX_STEPS_OUT = 2  # in a row, so that a flow of short prompts starves nobody

Runnable = dict[Sequence, int]  # the tokens that each could compute now


@dataclass
class AccountLimit:
    calibration: Calibration
    bound: PauseBound
    has_several_accounts: bool = False  # that have lately sent interactive requests
    _steps_out: int = 0

    def cut(self, ready: list[Sequence], runnable: Runnable, step_tokens: int) -> Runnable:
        """Returns the heaviest account's sequences with their new counts, which may be 0."""
        if not self.has_several_accounts:
            return {}
        accounts: defaultdict[Tenant, Runnable] = defaultdict(dict)
        for sequence in ready:
            if not sequence.is_background:
                accounts[sequence.tenant][sequence] = runnable[sequence]
        own = max(accounts.values(), key=self._seconds, default={})
        others = [count for each in accounts.values() if each is not own for count in each.values()]
        if sum(others) >= step_tokens:
            return {}
        if max(others, default=0) <= 1 or self._steps_out == _MAX_STEPS_OUT:
            self._steps_out = 0
            return self._short_step(own)
        self._steps_out += 1
        return self._beside_prompt(own)

    def _seconds(self, work: Runnable, decode_steps: int = _DECODE_STEPS) -> float:
        rates = self.calibration.rates
        return sum(
            _added_seconds(rates, sequence, count) * (decode_steps if count == 1 else 1)
            for sequence, count in work.items()
        )

    def _beside_prompt(self, own: Runnable) -> Runnable:
        """Work that needs a cut sits this step out, and so do decodes that miss the ITL target."""
        cut, decodes = self._short_step(own), {s: count for s, count in own.items() if count == 1}
        target = self.bound.target(self.calibration.idle_rates)
        if self._seconds(decodes, 1) > target or not all(cut[decode] for decode in decodes):
            return dict.fromkeys(own, 0)
        return {s: cut[s] if cut[s] == count else 0 for s, count in own.items()}

    def _short_step(self, own: Runnable) -> Runnable:
        rates, cut, spent = self.calibration.rates, dict.fromkeys(own, 0), 0.0
        seconds = _FIXED_COSTS * (self.calibration.shortest_step or rates.seconds_per_step)
        for decode in sorted((s for s in own if own[s] == 1), key=lambda s: s.last_step):
            if spent <= seconds:
                cut[decode] = 1
                spent += _added_seconds(rates, decode, 1)
        seconds = max(seconds - spent, MIN_PROMPT_SHARE * spent)
        for prompt in (s for s in own if own[s] > 1):
            start = prompt.num_computed_tokens
            # Reading or expanding the cached tokens is a fixed cost too.
            room = seconds + _FIXED_COSTS * start * rates.seconds_per_cached_token
            cut[prompt] = max(rates.tokens_within(start, own[prompt], room, room), MIN_TOKENS)
            seconds -= _added_seconds(rates, prompt, cut[prompt])
            if cut[prompt] < own[prompt] or seconds <= 0:
                break
        return cut


def _added_seconds(rates: Rates, sequence: Sequence, count: int) -> float:
    start = sequence.num_computed_tokens
    if count == 1:
        return rates.seconds_per_decode + start * rates.seconds_per_context_token
    return rates.prompt_seconds(start, start + count)
