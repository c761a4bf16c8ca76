"""A router's telemetry: logs, counts and traces each request, and serves the cluster's metrics."""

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
from router.telemetry.otlp_metrics import MetricsPusher
from router.telemetry.outages import ExporterLog, Outages
from router.telemetry.record import Record
from router.telemetry.tracing import Tracing, client_trace_id

logger = logging.getLogger(__name__)

_DATABASE_TIMEOUT = 2  # a scrape must not fail with the database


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
        self._pusher: MetricsPusher | None = None
        self._start_exporters()

    def finish(self, record: Record) -> None:
        record.ended, trace_id = time.monotonic(), None
        if record.operation:
            self.cluster_metrics.count(record)
            trace_id = self._tracing.trace(record) if self._tracing else None
        log_request(record, trace_id or client_trace_id(record))
        record.drop_tracebacks()

    async def metrics(self) -> list[Metric]:
        """Returns the cluster's metrics, with the totals of the last `ClusterMetrics.refresh`."""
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
        exporter_log = ExporterLog()
        if metrics:
            self._pusher = MetricsPusher(metrics, Outages("metrics", exporter_log))
        if spans:
            own = resource(self._fleet.dispatcher.name)
            try:
                self._tracing = Tracing(spans, own, Outages("traces", exporter_log))
            except ValueError as error:
                logger.error("No traces are exported: an OTEL_* variable is wrong: %s", error)

    async def _push(self, pusher: MetricsPusher) -> None:
        """Only the leader pushes, since every router's metrics already cover the whole cluster."""
        cluster = self.cluster_metrics
        while True:
            await asyncio.sleep(pusher.interval)
            if not pusher.is_busy and await cluster.refresh() and cluster.totals.is_leader:
                pusher.push(await self.metrics(), cluster.totals.since)

    async def _backlogs(self) -> list[Backlog] | None:
        try:
            async with asyncio.timeout(_DATABASE_TIMEOUT):
                return await self._read_backlogs()
        except (Unavailable, TimeoutError):
            return None
