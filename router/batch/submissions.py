"""Submits, cancels and deletes batches."""

import uuid
from dataclasses import dataclass, replace
from typing import NamedTuple

from blake3 import blake3
from sqlalchemy import Connection, delete, func, insert, select, update

from router.accounts.keys import revoked_among
from router.batch.controls import lock_queue, take_numbers
from router.batch.leftovers import discard
from router.batch.outbox import add_events
from router.batch.records import Api, Batch, find_batch
from router.errors import Problem, RequestError, invalid
from router.request import Caller
from router.settings import QueueSettings, Settings, Webhook
from router.store.database import add_to, insert_many
from router.store.tables import backlogs, batches, files, items, tasks
from router.thread_pool import checked

_PREFIX_BYTES = 512  # items whose first bytes match are assumed to share a cacheable prefix
_RETRY_AFTER_SECONDS = 30


class Item(NamedTuple):
    body: bytes
    reference: bytes | None  # JSON
    prompt: bytes  # any serialization that puts a shared prefix first


@dataclass
class Submission:
    caller: Caller
    model: str
    api: Api
    items: list[Item]
    idempotency: bytes | None

    def __post_init__(self) -> None:
        """Hashes and sorts here, so that the slow work is not done under the queue's lock."""
        self.size = sum(len(item.body) for item in self.items)
        contents = blake3(f"{self.model}\0{self.api}".encode())
        hash_items(contents, self.items)
        self.contents = contents.digest()
        lane = f"{self.caller.account}\0{self.model}\0".encode()
        digests = (blake3(lane + item.prompt[:_PREFIX_BYTES]).digest(7) for item in self.items)
        self.prefixes = [int.from_bytes(digest) for digest in checked(digests)]
        self.order = sorted(range(len(self.items)), key=lambda index: self.items[index].prompt)


def hash_items(contents: blake3, some: list[Item]) -> None:
    for item in checked(some):
        contents.update(b"%d " % len(item.body)).update(item.body).update(item.reference or b"")


def idempotency_digest(key: str | None) -> bytes | None:
    return blake3(key.encode(errors="replace")).digest() if key else None


def check_count(count: int, settings: QueueSettings) -> None:
    if not count:
        raise invalid("requests", "it needs at least one request")
    if count > (most := batch_items(settings)):
        message = f"A batch may have {most:,} requests, and this has {count:,}. Split it."
        raise RequestError(Problem.TOO_LARGE, message, "requests")


def batch_items(settings: QueueSettings) -> int:
    return min(settings.max_batch_items, settings.max_queued_items)


def batch_bytes(settings: QueueSettings) -> int:
    return min(int(settings.max_batch_size), int(settings.max_queued_size))


def check_size(size: int, settings: QueueSettings) -> None:
    if size > batch_bytes(settings):
        message = f"A batch may have {batch_bytes(settings):,} bytes, and this has more. Split it."
        raise RequestError(Problem.TOO_LARGE, message, "requests")


def submit(connection: Connection, new: Submission, settings: Settings, now: float) -> Batch:
    caller, account, count = new.caller, new.caller.account, len(new.items)
    first = take_numbers(connection, count)
    check_key(connection, caller)
    if earlier := find_duplicate(connection, account, new.idempotency, new.contents):
        return earlier
    check_quota(connection, account, count, new.size, settings.queue)
    batch = Batch(
        *(first, str(uuid.uuid4()), account, new.model, caller.key, new.api),
        *("queued", count, now),
        idempotency=new.idempotency,
        contents=new.contents,
    )
    connection.execute(insert(batches).values(vars(batch)))
    rows = ((n, item.reference, item.body) for n, item in enumerate(new.items, first))
    insert_many(connection, items.c["number", "reference", "body"], rows)
    shared = first, batch.model, account, 0
    task_rows = (
        (task_id, first + i, new.prefixes[i], len(new.items[i].body), *shared)
        for task_id, i in enumerate(new.order, first)
    )
    columns = tasks.c["turn", "item", "prefix", "size", "batch", "model", "account", "strikes"]
    insert_many(connection, columns, task_rows)
    add_to_backlog(connection, batch, count, new.size)
    add_events(connection, batch, settings.webhooks, now)
    return batch


def cancel(
    connection: Connection, account: str | None, name: str, settings: Settings, now: float
) -> Batch:
    lock_queue(connection)
    batch = find_batch(connection, account, name)
    return batch if batch.ended else cancel_unfinished(connection, batch, settings.webhooks, now)


def cancel_unfinished(
    connection: Connection, batch: Batch, webhooks: list[Webhook] | None, now: float
) -> Batch:
    """Keeps existing results. Routers stop the running items at their next poll."""
    span = batch.first, batch.first + batch.total - 1
    own = tasks.c.turn.between(*span)
    count, size = connection.execute(select(func.count(), func.sum(tasks.c.size)).where(own)).one()
    if batch.endpoint:  # its other tasks can be found only through its lane, which now closes
        begun = tasks.c.holder.is_not(None) | (tasks.c.strikes != 0)
        ended = items.c.number.in_(select(tasks.c.item).where(own, begun))
        connection.execute(update(items).where(ended).values(body=None))
        connection.execute(delete(tasks).where(own, begun))
        discard(connection, "tasks", batch.first, batch.total)
    else:
        connection.execute(delete(tasks).where(own))
        unfinished = items.c.number.between(*span), items.c.body.is_not(None)
        connection.execute(update(items).where(*unfinished).values(body=None))
    add_to_backlog(connection, batch, -count, -size)
    return save_batch(connection, replace(batch, status="cancelled", ended=now), webhooks)


def delete_ended(connection: Connection, batch: Batch) -> None:
    connection.execute(delete(batches).filter_by(first=batch.first))
    if not batch.endpoint:
        own = items.c.number.between(batch.first, batch.first + batch.total - 1)
        connection.execute(delete(items).where(own))
    elif batch.total:
        connection.execute(delete(files).filter_by(first=batch.first))
        discard(connection, "batch", batch.first, batch.total)


def delete_batch(connection: Connection, account: str, name: str, now: float) -> None:
    lock_queue(connection)
    if not (batch := find_batch(connection, account, name)).ended:
        raise RequestError(Problem.INVALID, "The batch has not ended. Cancel it first.")
    delete_ended(connection, batch)


def save_batch(connection: Connection, batch: Batch, webhooks: list[Webhook] | None) -> Batch:
    """Adds an ended batch's final event in the same transaction, so both commit or neither."""
    connection.execute(update(batches).where(batches.c.first == batch.first).values(vars(batch)))
    if batch.ended:
        add_events(connection, batch, webhooks, batch.ended)
    return batch


def add_to_backlog(connection: Connection, batch: Batch, count: int, size: int) -> None:
    lane = {"account": batch.account, "model": batch.model}
    add_to(connection, backlogs, [lane | {"tasks": count, "size": size}])
    if count < 0:
        connection.execute(delete(backlogs).filter_by(**lane, tasks=0))


def check_key(connection: Connection, caller: Caller) -> None:
    if revoked_among(connection, [caller.key]):  # since the router last loaded the keys
        raise RequestError(Problem.NO_KEY, "The API key has been revoked.")


def find_duplicate(
    connection: Connection, account: str, key: bytes | None, contents: bytes
) -> Batch | None:
    if key is None:
        return None
    same = select(batches).filter_by(account=account, idempotency=key)
    if (row := connection.execute(same).first()) and row.contents != contents:
        message = f"This Idempotency-Key was used for the batch {row.id}, which has other requests."
        raise RequestError(Problem.KEY_REUSED, message)
    return Batch(**row._asdict()) if row else None


def check_quota(
    connection: Connection, account: str, more_items: int, more_bytes: int, settings: QueueSettings
) -> None:
    rows = connection.execute(select(backlogs).filter_by(account=account)).all()
    count, size = sum(row.tasks for row in rows), sum(row.size for row in rows)
    most_items, most_bytes = settings.max_queued_items, int(settings.max_queued_size)
    if count + more_items > most_items or size + more_bytes > most_bytes:
        message = (
            f"An account may have {most_items:,} requests and {most_bytes:,} bytes queued, and "
            f"this one has {count:,} and {size:,} already. Submit again once some have ended."
        )
        raise RequestError(Problem.QUEUE_FULL, message, retry_after=_RETRY_AFTER_SECONDS)
