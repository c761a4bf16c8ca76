"""Which plans would give a new request its first token in time."""

from collections import Counter
from collections.abc import Iterable

from router.dispatch.request_state import RequestState
from router.placement.cost import UNLOADED, Estimate
from router.placement.plans import Demand
from router.placement.view import WorkerView

_SWAMPED = 0.8  # of the deadline


def in_time(
    ticket: RequestState, estimates: list[Estimate], others: Iterable[RequestState]
) -> list[Estimate]:
    """Only load makes a request late: what an idle worker could not do in time is let in."""
    if ticket.lifecycle.accepted or ticket.is_background:
        return estimates
    rates = estimates[0].placement.supply.worker.load.rates
    unloaded = rates.seconds_per_step + rates.prompt_seconds(0, len(ticket.lifecycle.submit.tokens))
    deadline = max(ticket.rules.costs.targets.deadline, UNLOADED * unloaded)
    if ticket.timeout and ticket.timeout > unloaded:
        deadline = min(deadline, ticket.timeout)
    share = 1.0 if estimates[0].ttft <= deadline else _share_ahead(ticket, others)
    return [each for each in estimates if unloaded + (each.ttft - unloaded) * share <= deadline]


def is_swamped(
    ticket: RequestState, workers: Iterable[WorkerView], others: Iterable[RequestState], now: float
) -> bool:
    """Whether its account's prompts would be late or nearly so, however short or well cached."""
    costs, own = ticket.rules.costs, ticket.rules.workers_of(workers, ticket.groups)
    empty = Demand(1, {worker.info.fingerprint: [] for worker in own})
    wait = min(each.ttft for each in costs.estimates(empty, own, now))
    return wait * _share_ahead(ticket, others) >= _SWAMPED * costs.targets.deadline


def _share_ahead(ticket: RequestState, others: Iterable[RequestState]) -> float:
    """Accounts take turns, so one with few requests passes most of another's many."""
    own = (other for other in others if other.rules is ticket.rules and not other.is_background)
    counts = Counter(other.account for other in own if other is not ticket)
    turns = counts[ticket.account] + 1
    return sum(min(count, turns) for count in counts.values()) / counts.total() if counts else 1
