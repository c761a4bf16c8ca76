"""Connects to a SQLite file, even on a full disk.

A database in WAL mode keeps an index of its log in a `-shm` file, which the first connection must
allocate. So on a full disk, a database that no process has open cannot even be read as usual.
"""

import os
import random
import sqlite3
import time
from contextlib import suppress
from pathlib import Path


def connect(path: str, lock_seconds: float) -> sqlite3.Connection:
    return _open(_uri(path), lock_seconds, "NORMAL")


def connect_alone(path: str, lock_seconds: float) -> sqlite3.Connection:
    """Needs no room on the disk. It locks everyone else out, so close it after one transaction.

    In exclusive mode, SQLite keeps the log's index in memory.
    """
    if not Path(f"{Path(path).resolve()}-wal").exists():
        # Not even an empty log could be made, and without one nobody can change the file.
        return _open(_uri(path) + "?immutable=1", 0, "NORMAL")
    deadline = time.monotonic() + lock_seconds
    while True:
        try:
            # SQLite's own wait would keep a shared lock, so that two waiters would deadlock.
            return _open(_uri(path), 0, "EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(random.uniform(0.001, 0.02))
        with suppress(sqlite3.OperationalError):  # the lock's holder may have found room
            return connect(path, 0)


def lacks_room(error: BaseException | None, path: str) -> bool:
    """SQLite reports a full disk in several ways, of which only one says so."""
    name = getattr(error, "sqlite_errorname", "")
    if name in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE"):
        return True
    if name.startswith(("SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")):
        with suppress(OSError):
            disk = os.statvfs(path)
            return not disk.f_bavail or bool(disk.f_files and not disk.f_favail)
    return False


def _uri(path: str) -> str:
    return Path(path).absolute().as_uri()


def _open(uri: str, lock_seconds: float, locking: str) -> sqlite3.Connection:
    # The driver's own BEGIN would take the write lock late, and fail instead of waiting.
    connection = sqlite3.connect(
        uri, lock_seconds, isolation_level=None, check_same_thread=False, uri=True
    )
    try:
        connection.execute(f"PRAGMA locking_mode = {locking}")
        connection.execute("PRAGMA schema_version").fetchall()  # opens the log and its index
    except sqlite3.Error:
        connection.close()
        raise
    return connection
