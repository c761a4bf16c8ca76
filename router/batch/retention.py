"""Deletes expired batches, files, events and usage entries, in small transactions."""

import asyncio
import logging
import time
from contextlib import suppress

from sqlalchemy import Column, Connection, Table, delete, select

from router.batch.controls import lock_queue
from router.batch.files import expire_files
from router.batch.leftovers import are_any_due, sweep
from router.batch.queue import Queue
from router.batch.records import Batch
from router.batch.submissions import delete_ended
from router.settings import Settings
from router.store.database import Database, Unavailable
from router.store.tables import batches, outbox, usage

logger = logging.getLogger(__name__)

_DAY = 86_400
_ROWS = 2000  # in one transaction, except that a batch's items are deleted together unless staged
_SWEEP_SECONDS, _PAUSE_SECONDS = 1, 0.1  # SQLite's lock is not fair to waiters


async def enforce_retention(database: Database, settings: Settings) -> None:
    period = min(max(settings.queue.retention_days * _DAY / 4, 0.5), 60)
    has_more = False
    while True:
        await asyncio.sleep(_PAUSE_SECONDS if has_more else period)
        has_more = False
        with suppress(Unavailable):
            has_more = await database.write(expire, settings, time.time(), durable=False)


async def sweep_leftovers(queue: Queue) -> None:
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        with suppress(Unavailable):
            while await queue.read(are_any_due, time.time()):
                await queue.write(sweep, durable=False)
                await asyncio.sleep(_PAUSE_SECONDS)


def expire(connection: Connection, settings: Settings, now: float) -> bool:
    """Returns whether anything was deleted. Daily usage totals never expire."""
    lock_queue(connection)
    oldest, count = now - settings.queue.retention_days * _DAY, 0
    for row in connection.execute(select(batches).where(batches.c.ended < oldest).limit(100)).all():
        delete_ended(connection, Batch(**row._asdict()))
        if (count := count + 1 + row.total) >= _ROWS:
            break
    count += expire_files(connection, now)
    if events := _delete_some(connection, outbox, outbox.c.created, oldest):
        logger.warning("%d events were given up, as their webhooks never took them.", events)
    entries = _delete_some(connection, usage, usage.c.time, now - settings.usage_days * _DAY)
    return bool(count or events or entries)


def _delete_some(connection: Connection, table: Table, time: Column, oldest: float) -> int:
    some = select(table.c.id).where(time < oldest).limit(_ROWS)
    return connection.execute(delete(table).where(table.c.id.in_(some))).rowcount
