"""Tells whether two processes use the same database, whatever path or URL each reaches it by.

A fingerprint reveals nothing of the location, and needs nothing stored.
"""

import asyncio
import math
import platform
import time
from contextlib import suppress
from pathlib import Path

from blake3 import blake3
from sqlalchemy import Connection

from router.store.database import Database, Unavailable

_CACHE_SECONDS = 1
# A server that was restored from a backup has the original's ids, but not its start time.
_POSTGRES = (
    "SELECT extract(epoch FROM pg_postmaster_start_time())::text, current_database(), "
    "to_regclass('keys')::oid"
)


def fingerprint_of(database: Database) -> str:
    """Neither creates nor changes the database. Raises `Unavailable`."""
    if not database.is_postgres:
        return _of_file(database.location)
    with database.reading() as connection:
        return _of_server(connection)


class CachedFingerprint:
    """Anyone may ask a router, so all callers share one read a second."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._reading: asyncio.Task[str] | None = None
        self._expires = -math.inf

    async def get(self) -> str:
        database = self._database
        if not database.is_postgres:
            return _of_file(database.location)
        if not self._reading or (self._reading.done() and time.monotonic() > self._expires):
            self._reading = asyncio.create_task(database.read(_of_server))
            self._expires = time.monotonic() + _CACHE_SECONDS
        try:
            return await asyncio.shield(self._reading)
        except Unavailable as error:  # a shared exception would collect every caller's traceback
            raise Unavailable(error.with_traceback(None).reason) from None


def _of_server(connection: Connection) -> str:
    return _digest(*connection.exec_driver_sql(_POSTGRES).one())


def _of_file(path: str) -> str:
    """Containers that share a volume see one device and inode, and their kernel's boot id."""
    machine = platform.node()
    with suppress(OSError):
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
    try:
        file = Path(path).stat()
    except OSError as error:
        raise Unavailable(str(error.strerror)) from None
    return _digest(machine, file.st_dev, file.st_ino)


def _digest(*parts: object) -> str:
    return blake3(repr(parts).encode()).hexdigest(16)
