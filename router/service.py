"""Wires up a router's parts, apart from its HTTP and gRPC servers."""

import asyncio
import time
import uuid

from baton.directory import Directory
from baton.names import find_model
from baton.specs import GroupSpec
from router.accounts.authenticator import Authenticator
from router.accounts.budgets import Budgets
from router.accounts.ledger import Ledger
from router.accounts.limits import Limiter
from router.batch.consumer import Consumer
from router.batch.queue import Queue
from router.batch.records import is_repeat
from router.dispatch.counters import by_label
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import ModelRouting
from router.errors import Problem, RequestError
from router.fleet.fleet import Fleet
from router.memory import MemoryBudget
from router.model import Model
from router.open_calls import OpenCalls
from router.placement.cost import CostModel
from router.request import Caller
from router.responses.runner import Runner
from router.responses.storage import Storage
from router.settings import Settings
from router.status import LoadingStatus, Status, group_status, model_totals, worker_status
from router.store.database import Database
from router.telemetry.observer import Observer
from router.thread_pool import ThreadPool, ThreadPools

# Readiness waits this long for the remaining workers, so that early requests can use them all.
_STRAGGLER_SECONDS = 10


class Service:
    def __init__(self, groups: list[GroupSpec], directory: Directory, settings: Settings) -> None:
        self.groups, self.directory, self.settings = groups, directory, settings
        by_model: dict[str, list[GroupSpec]] = {}
        for group in groups:
            by_model.setdefault(group.model.name, []).append(group)
        dispatcher = Dispatcher(uuid.uuid4().hex, map(_routing, by_model.values()))
        self.fleet = Fleet(directory, dispatcher)
        self.database = database = Database(settings.database)
        self.memory = MemoryBudget(settings.memory)
        self.calls = OpenCalls(self.memory, dispatcher)
        self.authenticator = Authenticator(database, settings, self.calls.revoke)
        self.limiter = Limiter(database, self.authenticator.quotas)
        self.ledger, self.queue = Ledger(database), Queue(database, settings)
        self.budgets = Budgets(database, self.authenticator.quotas, self.ledger)
        self.responses = Storage(database, settings.responses)
        self.thread_pools = ThreadPools(ThreadPool(4), ThreadPool(4))
        self.started = int(time.time())
        self.observer = Observer(list(by_model), self.fleet, self.queue.backlogs, directory)
        shared = self.fleet, self.thread_pools, self.memory, self.limiter, self.ledger, self.budgets
        self.models = [Model(own, *shared, self.observer) for own in by_model.values()]
        self._by_name = {n: m for m in self.models for n in (m.spec.name, *m.spec.aliases)}
        self._expected_workers = sum(
            (group.bounds.min if group.bounds else group.replicas) * group.layout.dp
            for group in groups
        )
        self._wait_until: float | None = None
        self.is_stopping = False
        self.consumer: Consumer | None = None  # once the background tasks run
        self.runner: Runner | None = None  # likewise

    async def watch(self) -> None:
        await self.fleet.watch(self._expected_workers)

    async def drain(self) -> None:
        """Refuses new requests, gives the others `drain_seconds`, and writes all usage."""
        self.is_stopping = True
        for model in self.models:
            model.flex.drain()
        parts = [part for part in (self.calls, self.consumer, self.runner) if part]
        try:
            await asyncio.gather(*(part.drain(self.settings.drain_seconds) for part in parts))
        finally:
            await self.ledger.close()

    async def check_batch_budget(self, caller: Caller, idempotency: bytes | None) -> None:
        """A repeated submit costs nothing, and is how a client finds its batch again."""
        if not await self.queue.read_for(caller.account, is_repeat, caller.account, idempotency):
            await self.budgets.check(caller)

    def model(self, name: str | None) -> Model:
        """A request need not name the model of a cluster that has only one."""
        if name is None and len(self.models) == 1:
            return self.models[0]
        if name is None or not (model := find_model(name, self._by_name)):
            served = ", ".join(model.spec.name for model in self.models)
            problem = "`model` is missing" if name is None else f"No such `model`: {name[:200]!r}"
            raise RequestError(Problem.NO_MODEL, f"{problem}. This cluster has {served}.", "model")
        return model

    def can_serve(self, model: Model) -> bool:
        """A model that is scaled to zero counts, since a request starts a worker."""
        decoders = (group for group in self.groups if group.can_decode)
        own = {group.name: group for group in decoders if group.model.name == model.spec.name}
        return bool(model.workers(own)) or any(group.may_sleep for group in own.values())

    def is_ready(self) -> bool:
        """Whether to send requests here. One model's outage must not take the others out."""
        if self.is_stopping or not self.authenticator.has_loaded:
            return False
        if not any(map(self.can_serve, self.models)):
            return False
        if len(self.fleet.workers) >= self._expected_workers:
            self._wait_until = 0
        elif self._wait_until is None:
            self._wait_until = time.monotonic() + _STRAGGLER_SECONDS
        return time.monotonic() >= self._wait_until

    def status(self) -> Status:
        """The totals are those of the last `ClusterMetrics.refresh`."""
        totals, fleet = self.observer.cluster_metrics.totals, self.fleet
        return Status(
            ready=self.is_ready(),
            requests=len(fleet.generations),
            routers=totals.routers,
            **by_label(totals.counts, "", "events", fleet.dispatcher.counts),
            tool_schema_fallbacks=sum(model.tool_schema_fallbacks for model in self.models),
            workers=[worker_status(fleet.workers[name]) for name in sorted(fleet.workers)],
            loading=[LoadingStatus(e.id, e.progress, e.error) for e in fleet.loading.listings],
            groups=[group_status(group, fleet.workers.values()) for group in self.groups],
            totals={m.spec.name: model_totals(totals.counts, m.spec.name) for m in self.models},
        )


def _routing(groups: list[GroupSpec]) -> ModelRouting:
    spec, capacity = groups[0].model, max(group.max_running + group.max_queued for group in groups)
    return ModelRouting(
        spec.name, spec.compatibility_hash, CostModel(spec.targets), spec.failover, capacity
    )
