"""The single row of the `queue` table: the queue's lock, and the operator's runtime controls."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType
from sqlalchemy import Connection, select, update

from router.settings import QueueSettings, Rate, Share
from router.store.tables import queue


class Controls(Struct):
    paused: bool
    busy_threshold: float
    items_per_second: float


class Changes(Struct, forbid_unknown_fields=True):
    """Changes apply to all routers and survive a restart. Null restores the configured value."""

    paused: bool | UnsetType = UNSET
    busy_threshold: Share | UnsetType | None = UNSET
    items_per_second: Rate | UnsetType | None = UNSET


def lock_queue(connection: Connection) -> Any:
    return connection.execute(select(queue).with_for_update()).one()


def take_numbers(connection: Connection, count: int) -> int:
    """Locks the queue, and returns the first of `count` keys that nothing else will use."""
    first = lock_queue(connection).next_item
    connection.execute(update(queue).values(next_item=first + count))
    return first


def controls_of(row: Any, settings: QueueSettings) -> Controls:
    def setting(name: str) -> float:
        return getattr(settings if getattr(row, name) is None else row, name)

    return Controls(row.paused, setting("busy_threshold"), setting("items_per_second"))


def change_controls(connection: Connection, changes: Changes) -> None:
    values = {name: getattr(changes, name) for name in changes.__struct_fields__}
    given = {name: value for name, value in values.items() if value is not UNSET}
    connection.execute(update(queue).values(claims_full_at=0, **given))
