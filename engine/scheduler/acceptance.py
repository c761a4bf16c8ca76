"""Estimates how often the draft model's tokens are accepted, for each stream. Pure."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate, repeat
from operator import mul

from engine.scheduler.sequence import Sequence

_INITIAL_RATE = 0.6
# A stream starts from the worker's rate, which counts as this many trials of its own.
_STREAM_PRIOR_TRIALS, _WORKER_PRIOR_TRIALS = 4, 20
# The share of its trials that each keeps in a step. So a draft model that was dropped for its low
# rate is tried again now and then.
_STREAM_MEMORY, _WORKER_MEMORY = 0.98, 0.999


@dataclass(slots=True)
class _Trials:
    hits: float = 0
    count: float = 0

    def add(self, hits: int, count: int) -> None:
        self.hits, self.count = self.hits + hits, self.count + count

    def fade(self, kept: float) -> None:
        self.hits, self.count = self.hits * kept, self.count * kept

    def rate(self, prior: float, prior_trials: int) -> float:
        return (self.hits + prior * prior_trials) / (self.count + prior_trials)


class Acceptance:
    """A trial is a draft token whose predecessors were all accepted."""

    def __init__(self) -> None:
        self._worker, self._streams = _Trials(), defaultdict[Sequence, _Trials](_Trials)

    @property
    def is_untried(self) -> bool:
        """Whether the worker has had hardly any trials of late."""
        return self._worker.count < 1

    def predict(self, decodes: list[Sequence], depth: int) -> list[list[float]]:
        """Call it once a step. Gives the chance of accepting each of `depth` tokens in a row."""
        self._worker.fade(_WORKER_MEMORY)
        prior, probs = self._worker.rate(_INITIAL_RATE, _WORKER_PRIOR_TRIALS), []
        for decode in decodes:
            (trials := self._streams[decode]).fade(_STREAM_MEMORY)
            rate = trials.rate(prior, _STREAM_PRIOR_TRIALS)
            probs.append(list(accumulate(repeat(rate, depth), mul)))
        return probs

    def record(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        for trials in (self._worker, self._streams[sequence]):
            trials.add(accepted, min(accepted + 1, drafted))

    def finish(self, sequence: Sequence) -> None:
        self._streams.pop(sequence, None)
