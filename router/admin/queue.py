"""An admin's changes to the batch queue."""

from sqlalchemy import Connection

from router.admin.actors import Actor
from router.admin.audit import record
from router.batch import submissions
from router.batch.controls import Changes, change_controls, lock_queue
from router.batch.records import Batch, find_batch
from router.settings import Settings


def control_queue(connection: Connection, actor: Actor, changes: Changes, now: float) -> None:
    old = lock_queue(connection)
    who = actor.admit(connection, now)
    change_controls(connection, changes)
    before, after = (
        {name: getattr(row, name) for name in Changes.__struct_fields__}
        for row in (old, lock_queue(connection))
    )
    record(connection, who, "queue.change", before, after, now)


def cancel_batch(
    connection: Connection, actor: Actor, name: str, settings: Settings, now: float
) -> Batch:
    lock_queue(connection)
    who, old = actor.admit(connection, now), find_batch(connection, None, name)
    new = submissions.cancel(connection, None, name, settings, now)
    before, after = ({"batch": each.id, "status": each.status} for each in (old, new))
    owner = {"account": new.account, "key": new.key or None}
    record(connection, who, "batch.cancel", before, after, now, **owner)
    return new
