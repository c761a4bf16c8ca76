"""Runs a `RoleBalancer` for each `auto` group that has workers. Pure."""

from collections.abc import Iterable, Iterator

from baton.messages import SetRole
from router.dispatch.holding import Holding
from router.dispatch.request_state import ModelRouting
from router.placement.roles import RoleBalancer
from router.placement.view import WorkerView


class Balancing:
    """For one model."""

    def __init__(self, routing: ModelRouting, holding: Holding) -> None:
        self._routing, self._holding = routing, holding
        self._balancers: dict[str, RoleBalancer] = {}

    def tick(self, workers: Iterable[WorkerView], now: float) -> Iterator[tuple[str, SetRole]]:
        auto = [worker for worker in workers if worker.info.role == "auto"]
        for group in dict.fromkeys(worker.info.group for worker in auto):
            if own := self._routing.workers_of(auto, {group}):
                balancer = self._balancers.setdefault(group, RoleBalancer())
                held = self._holding.backlog(self._routing, group, now)
                for worker, role in balancer.changes(own, self._routing.costs, held, now):
                    yield worker.id, SetRole(role)
