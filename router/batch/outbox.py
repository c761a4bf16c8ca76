"""The transactional outbox: batch events stay in the database until their webhook accepts them."""

import json
import uuid
from datetime import UTC, datetime
from typing import Any

from blake3 import blake3
from sqlalchemy import Connection, delete, func, insert, select, update

from router.batch.controls import lock_queue
from router.batch.records import Batch
from router.errors import Problem
from router.settings import Settings, Webhook
from router.store.tables import batches, outbox

_UNADDRESSED = ""  # in place of a webhook's id
_ADDRESSED_AT_ONCE = 100
_FAILURES = {
    "failed": (Problem.FAILED, "No request of the batch succeeded."),
    "cancelled": (Problem.CANCELLED, "The batch was cancelled."),
}


def webhook_id(webhook: Webhook) -> str:
    """A webhook's URL may contain a token, so only its hash is stored and logged."""
    return blake3(webhook.url.encode()).hexdigest(16)


def timestamp(seconds: float) -> str:
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def add_events(
    connection: Connection, batch: Batch, webhooks: list[Webhook] | None, now: float
) -> None:
    """A command does not know the cluster's webhooks. With None, `address_events` does the rest."""
    if webhooks is None:
        _insert(connection, _UNADDRESSED, batch, "", now)
    event = "failed" if batch.status in _FAILURES else batch.status
    for webhook in webhooks or ():
        if event in webhook.events and batch.account in (webhook.accounts or [batch.account]):
            body = json.dumps(_event(batch, event, name := webhook_id(webhook), now))
            _insert(connection, name, batch, body, now)


def has_unaddressed_events(connection: Connection) -> bool:
    return bool(connection.scalar(select(outbox.c.id).filter_by(webhook=_UNADDRESSED).limit(1)))


def address_events(connection: Connection, settings: Settings, now: float) -> bool:
    """Replaces unaddressed events by one for each webhook. Returns whether some may be left."""
    lock_queue(connection)
    found = select(outbox.c.id, outbox.c.batch).filter_by(webhook=_UNADDRESSED)
    events = connection.execute(found.limit(_ADDRESSED_AT_ONCE)).all()
    ended = select(batches).where(batches.c.id.in_([event.batch for event in events]))
    for row in connection.execute(ended).all():
        add_events(connection, Batch(**row._asdict()), settings.webhooks, row.ended)
    connection.execute(delete(outbox).where(outbox.c.id.in_([event.id for event in events])))
    return len(events) == _ADDRESSED_AT_ONCE


def due_events(connection: Connection, webhook: str, now: float, count: int) -> list[Any]:
    due = select(outbox).where(outbox.c.webhook == webhook, outbox.c.due <= now)
    return list(connection.execute(due.order_by(outbox.c.due).limit(count)))


def lease_events(connection: Connection, events: list[Any], until: float) -> list[Any]:
    """Returns the events that no other router has leased since they were read."""

    def take(event: Any) -> int:
        unchanged = update(outbox).filter_by(id=event.id, attempts=event.attempts)
        return connection.execute(unchanged.values(due=until, attempts=event.attempts + 1)).rowcount

    return [event for event in sorted(events, key=lambda event: event.id) if take(event)]


def settle_events(connection: Connection, retries: dict[str, float | None]) -> None:
    """`retries` maps an event's id to the time of its next attempt, or to None if delivered."""
    for event, due in sorted(retries.items()):
        change = delete(outbox) if due is None else update(outbox).values(due=due)
        connection.execute(change.where(outbox.c.id == event))


def count_events(connection: Connection) -> int:
    return connection.execute(select(func.count()).select_from(outbox)).scalar_one()


def _insert(connection: Connection, webhook: str, batch: Batch, body: str, now: float) -> None:
    names = {"id": f"msg_{uuid.uuid4().hex}", "webhook": webhook, "batch": batch.id}
    connection.execute(insert(outbox).values(body=body, created=now, due=now, attempts=0, **names))


def _event(batch: Batch, event: str, webhook: str, now: float) -> dict[str, Any]:
    payload: dict[str, Any] = {"requestId": batch.id}
    if batch.status in _FAILURES:
        problem, message = _FAILURES[batch.status]
        payload |= {"message": message, "internalCode": problem.number, "httpCode": problem.status}
    return {
        "type": f"cf.workersAi.model.batch.{event}",
        "source": {"type": "workersAi.model", "modelName": batch.model},
        "payload": payload,
        "metadata": {
            "accountId": batch.account,
            "eventSubscriptionId": webhook,
            "eventSchemaVersion": 1,
            "eventTimestamp": timestamp(now),
        },
    }
