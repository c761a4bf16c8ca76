"""Upper bounds on goodput, from the work that no policy can avoid.

A rate is impossible if, in some stretch of the run, that work is more than the workers have time
for. Caches are taken to be unbounded, transfers to be free, and the workers to be evenly loaded.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from baton.specs import Targets
from bench.common.figures import GOOD_SHARE
from bench.simulator.arrivals import schedule
from bench.simulator.jobs import Workload
from bench.simulator.prefixes import PrefixTree
from bench.simulator.profiles import Profile

_EDGES = np.linspace(0, 1, 13)  # stretches begin and end at these quantiles of the requests
_PRECISION = 1.003
_WIDEST = 1024  # a bound counts as 0, or as none, this many times below or above the steady rate


class Bounds(NamedTuple):
    """In requests a second. A workload too short to overload the workers has infinite bounds."""

    bound: float  # for a policy that serves every request
    bound_with_shedding: float  # for any policy, even one that leaves out the costliest tenth
    steady_rate: float  # the bound if the traffic never ended, so that no backlog could grow
    prefill_share: float  # of that work


def bounds(workload: Workload, profile: Profile, workers: int, targets: Targets) -> Bounds:
    work = _Work(workload, profile, workers, targets)
    # Which turns a run sends depends a little on its rate, so the first answer is only a guess.
    steady, prefill_share = work.steady_state(work.steady_state(workers)[0])
    shedding = _highest(work.fits_with_shedding, steady)
    whole = _highest(work.fits, steady) if shedding else 0
    return Bounds(min(whole, shedding), shedding, steady, prefill_share)


def _highest(fits: Callable[[float], bool], guess: float) -> float:
    passed, failed, rate = 0.0, math.inf, guess
    while failed > passed * _PRECISION:
        if not guess / _WIDEST < rate < guess * _WIDEST:
            return failed if passed else 0
        passed, failed = (rate, failed) if fits(rate) else (passed, rate)
        rate = rate * 2 if failed == math.inf else math.sqrt(passed * failed) or rate / 2
    return failed


class _Times(NamedTuple):
    """For each job of the prefix tree. Those that a run does not send arrive at infinity."""

    arrival: np.ndarray
    first_token: np.ndarray  # its deadline
    last_token: np.ndarray
    is_scored: np.ndarray

    def stretches(self, among: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        """Each beginning, with the ends that follow it."""
        deadlines = np.append(self.first_token[among], self.last_token[among])
        ends = np.unique(np.quantile(deadlines, _EDGES))
        for begin in np.unique(
            [self.arrival.min(), *np.quantile(self.arrival[among], _EDGES[:-1])]
        ):
            yield begin, ends[ends > begin]


class _Work:
    """Work is in a worker's seconds. Arrays have an entry for each job of the prefix tree."""

    def __init__(
        self, workload: Workload, profile: Profile, workers: int, targets: Targets
    ) -> None:
        self._workload, self._profile = workload, profile
        self._workers, self._targets = workers, targets
        rates, grain, jobs = profile.rates, profile.grain, workload.jobs
        longest = max(len(job.tokens) for job in jobs)
        self._tree = tree = PrefixTree(jobs, _token_seconds(profile, longest))
        self._places = {id(job.tokens): place for place, job in enumerate(tree.jobs)}
        self._fixed = rates.seconds_per_step + profile.step_overhead

        self._ttft = np.array(
            [profile.ttft_allowed(targets, job.prompt_tokens) for job in tree.jobs]
        )
        decodes = np.array([job.output_tokens - 1 for job in tree.jobs])
        context = np.array([job.prompt_tokens for job in tree.jobs]) + decodes / 2
        tokens_a_step, token_seconds = _decoding(profile, context)
        inter_token = targets.inter_token or 0
        self._stream_seconds = decodes * inter_token
        self._steps = decodes / tokens_a_step
        self._decode = token_seconds * tokens_a_step  # what a stream adds to each of its steps
        room = inter_token * tokens_a_step - self._fixed  # for decodes, in the mean step
        # The others would miss their target even on an idle worker.
        self._is_possible = (self._decode <= room) | (decodes == 0)
        self._room = max(room, self._decode.min())

        # A prompt may share a step with decodes, but these then need shorter steps to make up for
        # it. That saves no step if a full one takes over twice the room, so the two counts add up.
        per_step = max(_step_tokens(profile), 2 * self._room / rates.seconds_per_token)
        self._prompt_steps = tree.computed * grain / per_step
        held = tree.shares(tree.tokens * grain, np.ones(len(jobs), bool))
        self._pool_share = held / profile.pool_tokens

    def steady_state(self, rate: float) -> tuple[float, float]:
        """The rate at which scored requests' mean work fills the workers, and prefill's share."""
        tree, times = self._tree, self._times(rate)
        among = times.is_scored & self._is_possible
        among = among if among.any() else times.is_scored
        is_new = tree.least(times.arrival) >= times.arrival[times.is_scored].min()
        seconds = tree.shares(tree.seconds * is_new, among)
        steps = tree.shares(self._prompt_steps * is_new, among)
        work = self._costs(seconds, steps, self._steps * among).sum(axis=1).max()
        prefill = seconds.sum() + steps.sum() * self._fixed
        return float(self._workers * among.sum() / work), float(prefill / work)

    def fits(self, rate: float) -> bool:
        """Whether every request can be served. Only stretches of half the run or more count, since
        goodput forgives a burst that makes some requests late."""
        tree, times = self._tree, self._times(rate)
        among = np.isfinite(times.arrival) & self._is_possible
        needed_from = tree.least(times.arrival)
        needed_by = tree.least(np.where(among, times.first_token, math.inf))
        half = np.ptp(times.arrival[among]) / 2
        for begin, ends in times.stretches(among):
            for end in ends[ends >= begin + half]:
                is_due = (needed_from >= begin) & (needed_by <= end)
                steps = self._steps_within(times, begin, end) * among
                work = self._costs(0, 0, steps).sum(axis=1) + tree.seconds @ is_due
                work[0] += self._prompt_steps @ is_due * self._fixed
                if work.max() > self._workers * (end - begin):
                    return False
        return True

    def fits_with_shedding(self, rate: float) -> bool:
        """Whether the scored requests can be served, apart from each stretch's costliest."""
        tree, times = self._tree, self._times(rate)
        among = times.is_scored & self._is_possible
        served = math.ceil(GOOD_SHARE * times.is_scored.sum() - 1e-9)
        if served > among.sum():
            return False
        needed_from = tree.least(times.arrival)
        for begin, ends in times.stretches(among):
            seconds = tree.shares(tree.seconds * (needed_from >= begin), among)
            steps = tree.shares(self._prompt_steps * (needed_from >= begin), among)
            for end in ends:
                is_due, decodes = times.first_token <= end, self._steps_within(times, begin, end)
                costs = self._costs(seconds * is_due, steps * is_due, decodes)[:, among]
                work = np.partition(costs, served - 1)[:, :served].sum(axis=1)
                if work.max() > self._workers * (end - begin):
                    return False
        return True

    def _costs(
        self,
        prompt_seconds: np.ndarray | float,
        prompt_steps: np.ndarray | float,
        steps: np.ndarray,
    ) -> np.ndarray:
        """Each job's work, in a row for each limit on a step: time, `max_running` and the pool.

        If streams meet their target, the mean step has at most `room` seconds of decodes. A stream
        with only some of its `steps` in a stretch may take them slowly, and the others quickly.
        """
        paced = np.maximum(2 * steps - self._steps, 0) * self._decode / self._room
        limits = paced + prompt_steps, steps / self._profile.max_running, steps * self._pool_share
        return prompt_seconds + steps * self._decode + np.array(limits) * self._fixed

    def _steps_within(self, times: _Times, begin: float, end: float) -> np.ndarray:
        """The steps that each stream cannot take earlier or later, even on an idle worker."""
        outside = np.maximum(begin - times.arrival, 0) + np.maximum(times.last_token - end, 0)
        return np.maximum(self._steps - outside / self._fixed, 0)

    def _times(self, rate: float) -> _Times:
        arrival, is_scored = np.full(len(self._ttft), math.inf), np.zeros(len(self._ttft), bool)
        for time, job in schedule(self._workload, rate, self._profile, self._targets):
            place = self._places[id(job.tokens)]
            arrival[place], is_scored[place] = time, job.is_scored
        first_token = arrival + self._ttft
        return _Times(arrival, first_token, first_token + self._stream_seconds, is_scored)


def _step_tokens(profile: Profile) -> int:
    return max(profile.prefill_step, profile.decode_step)


def _token_seconds(profile: Profile, count: int) -> np.ndarray:
    """The least that each of a prompt's first `count` simulated tokens can cost."""
    rates, grain, step = profile.rates, profile.grain, _step_tokens(profile)
    positions = np.arange(count) * grain + (grain + 1) / 2
    pair = min(rates.seconds_per_pair, rates.seconds_per_short_pair)
    # A long span pays for the tokens before it, and a short one pays more for each pair.
    cached = min(rates.seconds_per_cached_token / step, rates.seconds_per_short_pair - pair)
    attention = pair * positions + cached * np.maximum(positions - step, 0)
    return grain * (rates.seconds_per_token + attention)


def _decoding(profile: Profile, context: np.ndarray) -> tuple[float, np.ndarray]:
    """The most tokens that a stream expects of a step, and the least that each token can cost."""
    rates = profile.rates
    plain = rates.seconds_per_decode + context * rates.seconds_per_context_token
    per_context = rates.seconds_per_short_pair + rates.seconds_per_draft_context_token
    draft = rates.seconds_per_decode + rates.seconds_per_draft_token + context * per_context
    tokens = np.cumsum(profile.draft_acceptance ** np.arange(profile.draft_tokens + 1.0))
    seconds = [(plain + drafts * draft) / expected for drafts, expected in enumerate(tokens)]
    return tokens[-1], np.min(seconds, axis=0)
