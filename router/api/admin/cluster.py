"""The routes for the cluster's state, its usage and its batch queue."""

import asyncio

from msgspec import Struct
from msgspec.structs import asdict
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from baton.specs import AccountName
from router.accounts.report import Report, UsageQuery
from router.admin import queue as admin_queue
from router.api.accounts import usage_reply
from router.api.admin.changes import actor_of, read_body
from router.api.http.parsing import read_query
from router.api.openapi.document import Operation
from router.api.workers_ai.batches import BatchProgress, BatchQuery, progress_of
from router.batch.controls import Changes, Controls
from router.batch.records import Batch
from router.errors import Problem, RequestError
from router.placement.decisions import Decision
from router.service import Service
from router.status import Status
from router.store.fingerprint import CachedFingerprint
from router.telemetry import prometheus
from router.telemetry.metrics import Backlog


class QueueState(Controls):
    backlogs: list[Backlog]
    undelivered_events: int


class AnyBatchQuery(BatchQuery):
    account: AccountName | None = None


class AnyBatch(BatchProgress, kw_only=True):
    account: str
    key_id: str | None


class AnyBatches(Struct):
    batches: list[AnyBatch]
    has_more: bool


class DatabaseQuery(Struct):
    fingerprint: str | None = None


class DatabaseIdentity(Struct):
    fingerprint: str | None


class Placements(Struct):
    placements: list[Decision]


async def get_metrics(service: Service, http: HttpRequest) -> Response:
    """The whole cluster's metrics, for Prometheus."""
    # Prometheus would mistake stale totals for a counter reset, so the scrape fails instead.
    if not await service.observer.cluster_metrics.refresh():
        raise RequestError(Problem.NO_HEAD, "Ray's head, which has the totals, does not answer.")
    text = await asyncio.to_thread(prometheus.as_text, await service.observer.metrics())
    return Response(text, media_type=prometheus.CONTENT_TYPE)


async def get_status(service: Service, http: HttpRequest) -> Status:
    """The workers, their load, and the cluster's totals."""
    await service.observer.cluster_metrics.refresh()
    return service.status()


async def get_placements(service: Service, http: HttpRequest) -> Placements:
    """This router's latest placement decisions, with their estimates."""
    return Placements(service.fleet.decisions.newest_first())


async def get_all_usage(service: Service, http: HttpRequest) -> Response:
    """Usage and cost, by account, model and day."""
    return await usage_reply(service, http, read_query(http, UsageQuery), lambda report: report)


async def get_queue(service: Service, http: HttpRequest) -> QueueState:
    """The batch queue's controls and backlogs."""
    queue = service.queue
    found, events = await queue.snapshot(), await queue.undelivered_events()
    backlogs = await queue.backlogs(found)
    return QueueState(**asdict(found.controls), backlogs=backlogs, undelivered_events=events)


async def control_queue(service: Service, http: HttpRequest) -> QueueState:
    """Changes the batch queue's controls."""
    changes = await read_body(service, http, Changes)
    await service.queue.write(admin_queue.control_queue, actor_of(service, http), changes)
    service.queue.changed.set()
    return await get_queue(service, http)


async def list_all_batches(service: Service, http: HttpRequest) -> AnyBatches:
    """The batches of all accounts or of one, newest first."""
    query = read_query(http, AnyBatchQuery)
    found = await service.queue.newest(query.account, query.before, query.limit + 1)
    return AnyBatches(list(map(_describe, found[: query.limit])), len(found) > query.limit)


async def get_any_batch(service: Service, http: HttpRequest) -> AnyBatch:
    """The progress of any account's batch."""
    return _describe(await service.queue.find(None, http.path_params["request_id"]))


async def cancel_any_batch(service: Service, http: HttpRequest) -> AnyBatch:
    """Cancels the unfinished items of any account's batch."""
    actor, name = actor_of(service, http), http.path_params["request_id"]
    batch = await service.queue.write(admin_queue.cancel_batch, actor, name, service.settings)
    service.queue.changed.set()
    return _describe(batch)


async def get_database(service: Service, http: HttpRequest) -> DatabaseIdentity:
    """The database's fingerprint. One given in the query needs no key, and is echoed if right."""
    if not (guess := read_query(http, DatabaseQuery).fingerprint):
        http.state.caller = await service.authenticator.identify(http.headers, access="monitor")
    if not hasattr(state := http.app.state, "fingerprint"):
        state.fingerprint = CachedFingerprint(service.database)
    own = await state.fingerprint.get()
    return DatabaseIdentity(own if guess in (None, own) else None)


def _describe(batch: Batch) -> AnyBatch:
    return AnyBatch(**asdict(progress_of(batch)), account=batch.account, key_id=batch.key or None)


OPERATIONS = [
    Operation("/admin/usage", get_all_usage, Report, query=UsageQuery),
    Operation("/admin/queue", get_queue, QueueState),
    Operation("/admin/queue", control_queue, QueueState, Changes, method="PATCH"),
    Operation("/admin/batches", list_all_batches, AnyBatches, query=AnyBatchQuery),
    Operation("/admin/batches/{request_id}", get_any_batch, AnyBatch),
    Operation("/admin/batches/{request_id}/cancel", cancel_any_batch, AnyBatch, method="POST"),
    Operation("/admin/status", get_status, Status),
    Operation("/admin/placements", get_placements, Placements),
    # `baton keys` asks this, and its user may have lost every key.
    Operation(
        "/admin/database", get_database, DatabaseIdentity, query=DatabaseQuery, access="public"
    ),
    Operation("/metrics", get_metrics, str, access="monitor"),
]
