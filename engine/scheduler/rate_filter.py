"""A Kalman filter for the logarithms of rates, of which each measured time is a weighted sum. Pure.

It remembers which mixes of work it has seen. So a step that differs from the usual one corrects
the rate that makes the difference, even if that rate is only a small part of the step.
"""

import math
from operator import mul

_PRIOR = 0.25  # the variance of a first estimate
_MAX_ERROR = 1.0  # as a logarithm, so that one stalled step does little harm
_FIRST_NOISE, _LEAST_NOISE, _NOISE_GAIN = 0.05, 1e-10, 0.1
# How far rates may drift from one time to the next, as shares of the noise. Other work on the
# machine slows them all alike, and this value corrects about a fifth of each such error.
_COMMON_DRIFT, _OWN_DRIFT = 0.05, 0.002


class RateFilter:
    def __init__(self, count: int) -> None:
        # Lists, since numpy takes several times as long for so few numbers.
        self._covariance = [[_PRIOR * (i == j) for j in range(count)] for i in range(count)]
        self._noise = _FIRST_NOISE  # the variance of a time's error, as measured

    def factors(self, parts: list[float], seconds: float) -> list[float]:
        """Takes each rate's part of the predicted time, and returns what to multiply them by."""
        expected = sum(parts)
        error = _limited(math.log(seconds / expected))
        self._noise = noise = max(
            self._noise + _NOISE_GAIN * (error**2 - self._noise), _LEAST_NOISE
        )
        shares, covariance = [part / expected for part in parts], self._covariance
        used = [index for index, share in enumerate(shares) if share > 0]
        for index in used:
            row = covariance[index]
            row[index] += noise * _OWN_DRIFT * (row[index] < _PRIOR)
            for other in used:
                row[other] += noise * _COMMON_DRIFT
        spread = [sum(map(mul, row, shares)) for row in covariance]
        variance = sum(map(mul, shares, spread)) + noise
        for row, own in zip(covariance, spread, strict=True):
            for index, other in enumerate(spread if own else ()):
                row[index] -= own * other / variance
        return [math.exp(_limited(own / variance * error)) for own in spread]


def _limited(error: float) -> float:
    return max(-_MAX_ERROR, min(_MAX_ERROR, error))
