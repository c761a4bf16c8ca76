"""The operator's routes."""

import asyncio

from msgspec.structs import asdict
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from router.accounts.report import UsageQuery
from router.api.accounts import usage_response
from router.api.http.delivery import json_response
from router.api.http.parsing import parse, read_bytes, read_query
from router.batch.controls import Changes, Controls
from router.errors import Problem, RequestError
from router.service import Service
from router.telemetry import prometheus
from router.telemetry.metrics import Backlog


class QueueState(Controls):
    backlogs: list[Backlog]
    undelivered_events: int


class Admin:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self) -> list[Route]:
        return [
            Route("/metrics", self.metrics),
            Route("/admin/status", self.status),
            Route("/admin/placements", self.placements),
            Route("/admin/usage", self.usage),
            Route("/admin/queue", self.queue, methods=["GET", "PATCH"]),
        ]

    async def metrics(self, http: HttpRequest) -> Response:
        observer = self._service.observer
        if not await observer.cluster_metrics.refresh():  # older totals would be taken for a reset
            raise RequestError(
                Problem.NO_HEAD, "Ray's head, which has the totals, does not answer."
            )
        text = await asyncio.to_thread(prometheus.as_text, await observer.metrics())
        return Response(text, media_type=prometheus.CONTENT_TYPE)

    async def status(self, http: HttpRequest) -> Response:
        await self._service.observer.cluster_metrics.refresh()
        return json_response(self._service.status())

    async def placements(self, http: HttpRequest) -> Response:
        return json_response({"placements": self._service.fleet.decisions.newest_first()})

    async def usage(self, http: HttpRequest) -> Response:
        return await usage_response(self._service, read_query(http, UsageQuery))

    async def queue(self, http: HttpRequest) -> Response:
        queue = self._service.queue
        if http.method == "PATCH":
            await queue.control(parse(await read_bytes(http), Changes))
        found, events = await queue.snapshot(), await queue.undelivered_events()
        backlogs = await queue.backlogs(found)
        return json_response(
            QueueState(**asdict(found.controls), backlogs=backlogs, undelivered_events=events)
        )
