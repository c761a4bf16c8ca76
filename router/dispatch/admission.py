"""Admission control: refuses a new request whose first token would miss its deadline."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from router.dispatch.request_state import RequestState
from router.placement.cost import Estimate
from router.placement.plans import PlacementRequest
from router.placement.view import WorkerView

_IDLE_MARGIN = 2  # for more steps and a transfer, so that an idle cluster refuses no prompt
_SATURATED = 0.8  # of the deadline


class _Shares(NamedTuple):
    """The shares of an estimate's waits that fair queueing between accounts leaves to a request."""

    room: float = 1
    prefill: float = 1

    def ttft(self, estimate: Estimate, held: float, idle: float = 0) -> float:
        held = held if estimate.is_late else 0
        room = max(min(estimate.wait, estimate.ttft - idle), 0)
        return idle + (room + held) * self.room + (estimate.ttft - idle - room) * self.prefill


def within_deadline(
    state: RequestState, estimates: list[Estimate], others: Iterable[RequestState], held: float
) -> list[Estimate]:
    """Returns the plans that meet the TTFT deadline, which grows with a long prompt's prefill.

    A plan that cannot start on time would first wait `held` seconds for the held requests.
    """
    if state.accepted or state.is_background:
        return estimates
    rates = estimates[0].placement.prefix.worker.load.rates
    idle_ttft = rates.seconds_per_step + rates.prompt_seconds(0, len(state.submit.tokens))
    targets = state.routing.costs.targets
    deadline = max(targets.deadline, max(targets.ttft_multiple, _IDLE_MARGIN) * idle_ttft)
    if state.timeout and state.timeout > idle_ttft:
        deadline = min(deadline, state.timeout)
    is_quick = _Shares().ttft(estimates[0], held) <= deadline
    shares = _Shares() if is_quick else _shares_ahead(state, others)
    return [each for each in estimates if shares.ttft(each, held, idle_ttft) <= deadline]


def is_saturated(
    state: RequestState,
    workers: Iterable[WorkerView],
    others: Iterable[RequestState],
    held: float,
    now: float,
) -> bool:
    """Whether even a one-token prompt of this account would be late, or nearly so."""
    costs, own = state.routing.costs, state.routing.workers_of(workers, state.groups)
    shortest = PlacementRequest(
        1, {worker.info.fingerprint: [] for worker in own}, account=state.account
    )
    shares = _shares_ahead(state, others)
    wait = min(shares.ttft(each, held) for each in costs.estimates(shortest, own, now))
    return wait >= _SATURATED * costs.targets.deadline


def _shares_ahead(state: RequestState, others: Iterable[RequestState]) -> _Shares:
    """Accounts take turns at batch slots, and at prefill, where a long prompt takes many turns."""
    own = (other for other in others if other.routing is state.routing and not other.is_background)
    requests, tokens = Counter[str](), Counter[str]()
    for other in (other for other in own if other is not state):
        requests[other.account] += 1
        tokens[other.account] += 0 if other.log.generated else len(other.submit.tokens)
    by_tokens = _share(tokens, tokens[state.account] + len(state.submit.tokens))
    by_requests = _share(requests, requests[state.account] + 1)
    return _Shares(by_requests, min(by_requests, by_tokens))


def _share(amounts: Counter[str], rounds: int) -> float:
    total = amounts.total()
    return sum(min(amount, rounds) for amount in amounts.values()) / total if total else 1
