"""Separates a request that crashes workers from the requests that only shared its batch.

A lost worker counts against each of its requests. A request on its last try starts a trial, and
a worker runs one trial at a time. If the worker is lost during a trial, only that request fails.
"""

from router.dispatch.request_state import RequestState
from router.placement.cost import Estimate

# A crash that a request causes recurs at the same token, which is just beyond the token log.
_TRIAL_TOKENS = 8
_HEALTHY_SECONDS, _HEALTHY_TOKENS = 60, 64  # an attempt that exceeds both clears earlier losses


class Quarantine:
    def __init__(self) -> None:
        self._trials: dict[str, RequestState] = {}  # by worker

    def allowed(self, state: RequestState, plans: list[Estimate]) -> list[Estimate]:
        taken = self._trials if _is_last_try(state) else {}
        return [plan for plan in plans if plan.placement.decode.id not in taken]

    def placed(self, state: RequestState) -> None:
        if _is_last_try(state):
            self._trials[state.attempt.decode] = state

    def release(self, worker: str) -> bool:
        """Ends the worker's trial, and returns True, if the request has passed it or has left."""
        if not (state := self._trials.get(worker)):
            return False
        if state.runs_on(worker) and state.attempt_tokens < _TRIAL_TOKENS * state.submit.choices:
            return False
        del self._trials[worker]
        return True

    def count_loss(self, worker: str, running: list[RequestState], now: float) -> None:
        self.release(worker)
        trial = self._trials.pop(worker, None)
        for state in [trial] if trial else running:
            seconds = now - state.attempt.began
            if seconds > _HEALTHY_SECONDS and state.attempt_tokens > _HEALTHY_TOKENS:
                state.losses = 0
            state.losses += 1


def _is_last_try(state: RequestState) -> bool:
    return state.losses == state.routing.failover.max_tries - 1
