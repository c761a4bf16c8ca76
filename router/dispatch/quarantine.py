"""Tells a request that kills workers from those that were only beside it."""

from router.dispatch.request_state import RequestState

# A fault that a request causes comes back at the same token, a few beyond the router's log.
_TRIAL_TOKENS = 8
_HEALTHY_SECONDS, _HEALTHY_TOKENS = 60, 64  # an attempt that lasts both clears the earlier losses


class Quarantine:
    """Last tries begin one at a time on each worker. If it is then lost, only that one counts."""

    def __init__(self) -> None:
        self._trials: dict[str, RequestState] = {}  # by worker

    def allows(self, ticket: RequestState, worker: str) -> bool:
        return not (_is_last_try(ticket) and worker in self._trials)

    def placed(self, ticket: RequestState) -> None:
        if _is_last_try(ticket):
            self._trials[ticket.lifecycle.decode] = ticket

    def acquit(self, worker: str) -> bool:
        """Says whether a trial there has just ended."""
        ticket = self._trials.get(worker)
        if ticket and not (_is_on(ticket, worker) and _is_early(ticket)):
            del self._trials[worker]
            return True
        return False

    def charge(self, worker: str, tickets: list[RequestState], now: float) -> None:
        """Takes the requests that were on a worker that is lost."""
        self.acquit(worker)
        trial = self._trials.pop(worker, None)
        for ticket in [trial] if trial else tickets:
            if now - ticket.placed > _HEALTHY_SECONDS and ticket.progress > _HEALTHY_TOKENS:
                ticket.losses = 0
            ticket.losses += 1


def _is_last_try(ticket: RequestState) -> bool:
    return ticket.losses == ticket.rules.failover.max_tries - 1


def _is_early(ticket: RequestState) -> bool:
    return ticket.progress < _TRIAL_TOKENS * ticket.lifecycle.submit.choices


def _is_on(ticket: RequestState, worker: str) -> bool:
    return ticket.lifecycle.is_placed and ticket.lifecycle.decode == worker
