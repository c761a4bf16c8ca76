"""How long a prompt may pause other streams. Workers keep this bound, and routers plan by it."""

import math

from msgspec import Struct

from baton.rates import Rates

_IDLE_STEPS = 5  # in the default ITL target
_MIN_DEFAULT_TARGET = 0.025
_PAUSE_TARGETS = 3
# A step is planned this many times shorter than the bound, since its time is only an estimate.
# Another worker on the same cores or GPU may start at any moment, and halve this one's speed.
_MARGIN, _SHARED_MARGIN = 1.5, 2
# In lockstep, one worker's attention and another's tokens add up, although each fits alone.
_LOCKSTEP_SHARE = 2 / 3
_USABLE_SLACK = 0.95  # the rest is for contexts that grow, and the last tokens of new prompts
LEAST_SPARE = 0.01  # of a step, that estimates expect streams to spare, since some will end
MIN_PROMPT_SHARE = 1 / 3  # of the decodes' time, so that a full batch cannot stall prompts


class PauseBound(Struct, frozen=True):
    inter_token: float | None = None  # the ITL target, if the cluster file gives one
    shares_hardware: bool = False
    lockstep: bool = False

    def target(self, rates: Rates) -> float:
        return self.inter_token or max(_IDLE_STEPS * rates.seconds_per_step, _MIN_DEFAULT_TARGET)

    def seconds(self, rates: Rates) -> float:
        """The longest pause that a stream should see."""
        return _PAUSE_TARGETS * self.target(rates)

    def ceiling(self, rates: Rates, speedup: float = 1) -> float:
        """The longest step, without its draft tokens, at which streams meet the ITL target.

        Only a target that the operator has set, and that an idle worker can meet, is enforced.
        Doing so costs throughput.
        """
        slack = (self.inter_token or 0) * speedup - rates.seconds_per_step
        slack -= rates.seconds_between_steps
        return rates.seconds_per_step + _USABLE_SLACK * slack if slack > 0 else math.inf

    def margin(self, rates: Rates, speedup: float = 1) -> float:
        """The seconds that each step at the `ceiling` gains on a set target."""
        return (self.ceiling(rates, speedup) - rates.seconds_per_step) * (1 / _USABLE_SLACK - 1)

    def room(self, rates: Rates, decodes: float, waited: float = 0) -> float:
        """The seconds that prompts may add to a step which takes `decodes` seconds without them.

        Streams have already `waited` that long when the step begins.
        """
        margin = _SHARED_MARGIN if self.shares_hardware else _MARGIN
        room = (self.seconds(rates) - waited) / margin - decodes
        return max(room * (_LOCKSTEP_SHARE if self.lockstep else 1), MIN_PROMPT_SHARE * decodes)
