"""Cancels the batches of revoked keys.

A key may have too many for one transaction. Submits, claims and acks therefore check the key too,
so that nothing starts or is billed meanwhile.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import Connection, select

from router.accounts.keys import keys_revision_of, revoke_key
from router.batch.controls import lock_queue
from router.batch.outbox import address_events, has_unaddressed_events
from router.batch.queue import Queue
from router.batch.records import batch_at
from router.batch.submissions import cancel_unfinished
from router.store.database import Database, Unavailable
from router.store.tables import batches, keys

_POLL_SECONDS = 0.5
_BATCHES, _ITEMS = 50, 10_000  # in one transaction, except that a batch is cancelled whole
_PAUSE_SECONDS = 0.1  # between transactions, since SQLite's lock is not fair to waiters


def revoke(database: Database, key: str) -> int:
    """Revokes a key, and returns the number of its unfinished batches. Needs no router."""
    with database.writing() as connection:
        lock_queue(connection)  # so a submit is either among those found, or sees the revocation
        revoke_key(connection, key, time.time())
        found = doomed_batches(connection, key)
        left = _cancel_some(connection, found, time.time())
    with suppress(Unavailable):  # the key is revoked, so routers will cancel the rest
        while left:
            time.sleep(_PAUSE_SECONDS)
            with database.writing() as connection:
                left = _cancel_some(connection, left, time.time())
    return len(found)


async def cancel_doomed(queue: Queue, key: str | None = None) -> None:
    """Cancels the unfinished batches of one revoked key, or of all."""
    left = await queue.read(doomed_batches, key)
    while left:
        left = await queue.write(_cancel_some, left)
        queue.changed.set()
        await asyncio.sleep(_PAUSE_SECONDS)


async def enforce_revocations(queue: Queue) -> None:
    """Cancels what a `revoke` that was interrupted has left, or one by an earlier release."""
    seen = None
    while True:
        with suppress(Unavailable):
            revision, has_events = await queue.read(_survey)
            if revision != seen:
                await cancel_doomed(queue)
            seen = revision
            while has_events:
                has_events = await queue.write(address_events, queue.settings)
                await asyncio.sleep(_PAUSE_SECONDS)
        await asyncio.sleep(_POLL_SECONDS)


def _survey(connection: Connection) -> tuple[int, bool]:
    return keys_revision_of(connection), has_unaddressed_events(connection)


def doomed_batches(connection: Connection, key: str | None) -> Sequence[int]:
    """The unfinished batches of one revoked key, or of all. The oldest, which run, come first."""
    revoked = [key] if key else select(keys.c.id).where(keys.c.revoked.is_not(None))
    unfinished = select(batches.c.first).where(batches.c.ended.is_(None))
    return sorted(connection.scalars(unfinished.where(batches.c.key.in_(revoked))))


def _cancel_some(connection: Connection, firsts: Sequence[int], now: float) -> Sequence[int]:
    """Returns those that are left for the next transaction."""
    lock_queue(connection)
    done = items = 0
    while done < min(len(firsts), _BATCHES) and items < _ITEMS:
        if (batch := batch_at(connection, firsts[done])) and not batch.ended:
            cancel_unfinished(connection, batch, None, now)
            items += batch.total
        done += 1
    return firsts[done:]
