"""Deletes expired batches, events and usage entries, in small transactions."""

import asyncio
import logging
import time
from contextlib import suppress

from sqlalchemy import Column, Connection, Table, delete, select

from router.batch.controls import lock_queue
from router.settings import Settings
from router.store.database import Database, Unavailable
from router.store.tables import batches, items, outbox, usage

logger = logging.getLogger(__name__)

_DAY = 86_400
_ROWS = 2000  # in one transaction, except that a batch's items are always deleted together


async def enforce_retention(database: Database, settings: Settings) -> None:
    period = min(max(settings.queue.retention_days * _DAY / 4, 0.5), 60)
    has_more = False
    while True:
        await asyncio.sleep(0.1 if has_more else period)  # SQLite's lock is not fair to waiters
        has_more = False
        with suppress(Unavailable):
            has_more = await database.write(expire, settings, time.time(), durable=False)


def expire(connection: Connection, settings: Settings, now: float) -> bool:
    """Returns whether anything was deleted. Daily usage totals never expire."""
    lock_queue(connection)
    oldest, count = now - settings.queue.retention_days * _DAY, 0
    ended = select(batches.c.first, batches.c.total).where(batches.c.ended < oldest)
    for first, total in connection.execute(ended.limit(100)).all():
        connection.execute(delete(items).where(items.c.number.between(first, first + total - 1)))
        connection.execute(delete(batches).filter_by(first=first))
        if (count := count + total) >= _ROWS:
            break
    if events := _delete_some(connection, outbox, outbox.c.created, oldest):
        logger.warning("%d events were given up, as their webhooks never took them.", events)
    entries = _delete_some(connection, usage, usage.c.time, now - settings.usage_days * _DAY)
    return bool(count or events or entries)


def _delete_some(connection: Connection, table: Table, time: Column, oldest: float) -> int:
    some = select(table.c.id).where(time < oldest).limit(_ROWS)
    return connection.execute(delete(table).where(table.c.id.in_(some))).rowcount
