"""The loops that a router runs besides answering requests."""

import asyncio
import logging
from functools import partial

from router.api.batches.items import item_parsers
from router.api.grpc.items import read_grpc_item
from router.api.responses.background import run_background
from router.api.workers_ai.items import read_http_item
from router.batch.consumer import Consumer
from router.batch.notifier import Notifier
from router.batch.retention import enforce_retention, sweep_leftovers
from router.dispatch.pressure import pressures
from router.responses.runner import Runner
from router.service import Service

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 0.5


async def run_background_tasks(service: Service) -> None:
    """Ends only by failing or being cancelled."""
    database, settings = service.database, service.settings
    names, attempt = {m.spec.name for m in service.models}, partial(run_background, service)
    service.runner = Runner(service.responses, names, settings.queue.lease_seconds, attempt)
    parsers = item_parsers(service) | {"http": read_http_item, "grpc": read_grpc_item}
    service.consumer = consumer = Consumer(service.queue, service.models, parsers)
    async with asyncio.TaskGroup() as group:
        group.create_task(service.watch())
        group.create_task(service.authenticator.watch())
        group.create_task(service.ledger.run())
        group.create_task(service.observer.run())
        group.create_task(consumer.run())
        group.create_task(service.responses.run())
        group.create_task(service.runner.run())
        for model in service.models:
            group.create_task(model.next_turns.run())
        group.create_task(enforce_retention(database, settings))
        group.create_task(sweep_leftovers(service.queue))
        if any(spec.bounds for spec in service.groups):
            group.create_task(_report_pressure(service, consumer))
        for webhook in settings.webhooks:
            group.create_task(Notifier(database, webhook, settings.queue.lease_seconds).run())


async def _report_pressure(service: Service, consumer: Consumer) -> None:
    dispatcher = service.fleet.dispatcher
    while True:
        await asyncio.sleep(_REPORT_SECONDS)
        wanted, found = dispatcher.take_wanted(), []
        for model in service.models:
            name = model.spec.name
            wanted |= {(m, model.pools.groups(acct)) for m, acct in consumer.backlog if m == name}
            wanted |= {(name, model.pools.groups(account)) for account in model.flex.accounts}
            roles = {group.name: group.role for group in service.groups if group.model.name == name}
            views = dispatcher.workers.values()
            found += pressures(model.routing, roles, views, wanted, dispatcher.holding)
        try:
            await asyncio.to_thread(service.directory.report, dispatcher.name, found)
        except Exception as error:  # the head may be restarting
            logger.warning("The directory cannot be reached: %r", error)
