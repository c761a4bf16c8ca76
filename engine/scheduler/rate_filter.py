"""A Kalman filter for the logarithms of rates, of which each measured time is a weighted sum. Pure.

It remembers which mixes of work it has seen. So a step that differs from the usual one corrects
the rate that makes the difference, even if that rate is only a small part of the step.
"""

import math

import numpy as np

_PRIOR = 0.25  # the variance of a first estimate
_MAX_ERROR = 1.0  # as a logarithm, so that one stalled step does little harm
_FIRST_NOISE, _LEAST_NOISE, _NOISE_GAIN = 0.05, 1e-10, 0.1
# How far rates may drift from one time to the next, as shares of the noise. Other work on the
# machine slows them all alike, and this value corrects about a fifth of each such error.
_COMMON_DRIFT, _OWN_DRIFT = 0.05, 0.002


class RateFilter:
    def __init__(self, count: int) -> None:
        self._covariance = _PRIOR * np.eye(count)
        self._noise = _FIRST_NOISE  # the variance of a time's error, as measured

    def factors(self, parts: list[float], seconds: float) -> list[float]:
        """Takes each rate's part of the predicted time, and returns what to multiply them by."""
        expected = sum(parts)
        error = max(-_MAX_ERROR, min(_MAX_ERROR, math.log(seconds / expected)))
        self._noise = noise = max(
            self._noise + _NOISE_GAIN * (error**2 - self._noise), _LEAST_NOISE
        )
        shares, covariance = np.array(parts) / expected, self._covariance
        is_used = shares > 0
        may_drift = is_used & (covariance.diagonal() < _PRIOR)
        covariance += noise * (
            _COMMON_DRIFT * np.outer(is_used, is_used) + _OWN_DRIFT * np.diag(may_drift)
        )
        spread = covariance @ shares
        gain = spread / (shares @ spread + noise)
        covariance -= np.outer(gain, spread)
        return np.exp(np.clip(gain * error, -_MAX_ERROR, _MAX_ERROR)).tolist()
