"""The methods of `baton.v1.Batches`."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import grpc
from grpc.aio import ServicerContext

from baton.v1 import batches_pb2 as pb
from router.api.grpc.calls import Call, handler
from router.api.grpc.items import as_item, as_result
from router.api.grpc.wire import decode
from router.batch.records import DEFAULT_LIST, MAX_LIST, Batch, reading_cost
from router.batch.submissions import Submission, check_count, check_size, idempotency_digest
from router.errors import Problem, RequestError, invalid
from router.limits import MAX_BATCH_VALUES
from router.memory import Reservation
from router.service import Service
from router.thread_pool import checked

_DESCRIPTOR = pb.DESCRIPTOR.services_by_name["Batches"]
SERVICE_NAME = _DESCRIPTOR.full_name
_SMALL_BYTES = 4 << 10


class Batches:
    def __init__(self, service: Service) -> None:
        self._service, self._queue = service, service.queue

    def handler(self) -> grpc.GenericRpcHandler:
        return handler(
            _DESCRIPTOR,
            self._service,
            Submit=self._submit,
            Get=self._get,
            List=self._list,
            Cancel=self._cancel,
            Results=self._results,
        )

    async def _submit(self, call: Call, context: ServicerContext) -> pb.Batch:
        settings = self._service.settings.queue
        check_size(len(call.data), settings)
        key = idempotency_digest(call.metadata.get("idempotency-key"))
        await self._service.check_batch_budget(call.caller, key)

        def prepare() -> Submission:
            proto = decode(call.data, pb.SubmitBatchRequest, MAX_BATCH_VALUES)
            model = self._service.model(proto.model or None)
            model.pools.check(call.caller.account)
            check_count(len(proto.requests), settings)
            items = list(map(as_item, checked(proto.requests)))
            return Submission(call.caller, model.spec.name, "grpc", items, key)

        threads = self._service.thread_pools.background
        submission = await threads.run(prepare, call.caller.account, len(call.data))
        return _summary(await self._queue.submit(submission))

    async def _get(self, call: Call, context: ServicerContext) -> pb.Batch:
        name = _decode_small(call, pb.GetBatchRequest).request_id
        return _summary(await self._queue.find(call.caller.account, name))

    async def _list(self, call: Call, context: ServicerContext) -> pb.ListBatchesResponse:
        query = _decode_small(call, pb.ListBatchesRequest)
        if not 0 < (limit := query.limit or DEFAULT_LIST) <= MAX_LIST:
            raise invalid("limit", f"it should be from 1 to {MAX_LIST:,}")
        found = await self._queue.newest(call.caller.account, query.before, limit + 1)
        batches = map(_summary, found[:limit])
        return pb.ListBatchesResponse(batches=batches, has_more=len(found) > limit)

    async def _cancel(self, call: Call, context: ServicerContext) -> pb.Batch:
        name = _decode_small(call, pb.CancelBatchRequest).request_id
        return _summary(await self._queue.cancel(call.caller.account, name))

    async def _results(self, call: Call, context: ServicerContext) -> None:
        name = _decode_small(call, pb.BatchResultsRequest).request_id
        if not (batch := await self._queue.find(call.caller.account, name)).ended:
            message = f"The batch is still {batch.status}. `Get` gives its progress."
            raise RequestError(Problem.UNFINISHED, message)
        pages = await self._queue.pages(batch)
        memory = Reservation(self._service.memory, batch.account)
        try:
            await memory.resize(reading_cost(pages))
            for page in pages:
                for result in await self._queue.results(batch, page):
                    await context.write(as_result(result, batch.api))
        finally:
            memory.release()


def _decode_small(call: Call, kind: Any) -> Any:
    """Limits the size, because these requests are decoded on the event loop."""
    if len(call.data) > _SMALL_BYTES:
        raise RequestError(Problem.TOO_LARGE, f"This request may have {_SMALL_BYTES:,} bytes.")
    return decode(call.data, kind)


def _summary(batch: Batch) -> pb.Batch:
    counts = {name: getattr(batch, name) for name in ("total", "succeeded", "failed", "cancelled")}
    return pb.Batch(
        request_id=batch.id,
        model=batch.model,
        status=f"STATUS_{batch.status.upper()}",
        usage=asdict(batch.usage),
        created_at=datetime.fromtimestamp(batch.created, UTC),
        ended_at=datetime.fromtimestamp(batch.ended, UTC) if batch.ended else None,
        **counts,
    )
