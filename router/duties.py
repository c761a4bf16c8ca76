"""All that a router does besides answering requests."""

import asyncio

from router.api.grpc.items import read_grpc_item
from router.api.workers.items import read_http_item
from router.batch.notifier import Notifier
from router.batch.puller import Puller
from router.batch.retention import keep_tidy
from router.service import Service


async def run_duties(service: Service) -> None:
    """Ends only by failing or being cancelled."""
    database, settings = service.database, service.settings
    puller = Puller(service.queue, service.models, {"http": read_http_item, "grpc": read_grpc_item})
    async with asyncio.TaskGroup() as group:
        group.create_task(service.watch())
        group.create_task(service.gate.watch())
        group.create_task(service.ledger.run())
        group.create_task(puller.run())
        group.create_task(keep_tidy(database, settings))
        for webhook in settings.webhooks:
            group.create_task(Notifier(database, webhook, settings.queue.lease_seconds).run())
