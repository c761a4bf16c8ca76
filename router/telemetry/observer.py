"""A router's telemetry: takes each request's record, and gives the cluster's metrics."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from baton.directory import Directory
from router.fleet.fleet import Fleet
from router.store.database import Unavailable
from router.telemetry.cluster_metrics import ClusterMetrics
from router.telemetry.exporters import exporter_for, resource
from router.telemetry.log import log_request
from router.telemetry.metrics import Backlog, Metric, counted_metrics, fleet_metrics, queue_metrics
from router.telemetry.outages import Complaints, Outages
from router.telemetry.pushing import Pusher
from router.telemetry.record import Record
from router.telemetry.tracing import Tracing, client_trace_id

logger = logging.getLogger(__name__)

_DATABASE_PATIENCE = 2  # a scrape must not fail with the database


class Observer:
    def __init__(
        self,
        models: list[str],
        fleet: Fleet,
        read_backlogs: Callable[[], Awaitable[list[Backlog]]],
        directory: Directory,
    ) -> None:
        self._models, self._fleet, self._read_backlogs = models, fleet, read_backlogs
        self.cluster_metrics = ClusterMetrics(directory, fleet.dispatcher)
        self._tracing: Tracing | None = None
        self._pusher: Pusher | None = None
        self._start_exporters()

    def finish(self, record: Record) -> None:
        record.ended, trace_id = time.monotonic(), None
        if record.operation:
            self.cluster_metrics.count(record)
            trace_id = self._tracing.trace(record) if self._tracing else None
        log_request(record, trace_id or client_trace_id(record))

    async def metrics(self) -> list[Metric]:
        """Of the whole cluster, with the totals of the census's last `refresh`."""
        backlogs, totals, fleet = await self._backlogs(), self.cluster_metrics.totals, self._fleet
        workers = [fleet.workers[name] for name in sorted(fleet.workers)]
        return [
            *counted_metrics(totals.counts, self._models),
            *fleet_metrics(workers, fleet.loading.listings, self._models, totals.routers),
            *queue_metrics(backlogs, self._models),
        ]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.cluster_metrics.run())
            if self._pusher:
                group.create_task(self._push(self._pusher))

    async def close(self) -> None:
        await self.cluster_metrics.leave()
        if self._tracing:
            await asyncio.to_thread(self._tracing.close)

    def _start_exporters(self) -> None:
        spans, metrics = exporter_for("traces"), exporter_for("metrics")
        if not (spans or metrics):
            return
        complaints = Complaints()
        if metrics:
            self._pusher = Pusher(metrics, Outages("metrics", complaints))
        if spans:
            own = resource(self._fleet.dispatcher.name)
            try:
                self._tracing = Tracing(spans, own, Outages("traces", complaints))
            except ValueError as error:
                logger.error("No traces are exported: an OTEL_* variable is wrong: %s", error)

    async def _push(self, pusher: Pusher) -> None:
        """One router sends for all, so that nothing is counted once for each."""
        while True:
            await asyncio.sleep(pusher.interval)
            if (
                not pusher.is_busy
                and await self.cluster_metrics.refresh()
                and self.cluster_metrics.totals.is_first
            ):
                pusher.push(await self.metrics(), self.cluster_metrics.totals.since)

    async def _backlogs(self) -> list[Backlog] | None:
        try:
            async with asyncio.timeout(_DATABASE_PATIENCE):
                return await self._read_backlogs()
        except (Unavailable, TimeoutError):
            return None
