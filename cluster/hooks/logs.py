"""The log that all of a machine's processes append to, as their standard error.

They write to the file itself, so a crash's last words are kept and no process depends on another.
Whichever finds the file too large renames it, and each reopens it within a second.
"""

import fcntl
import io
import logging
import os
import stat
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

MAX_BYTES, BACKUPS = 32 << 20, 4
RAY_MAX_BYTES, RAY_MAX_FILES = 64 << 20, 200  # of Ray's own logs that no process has open
LINE_FORMAT = "%(asctime)s %(levelname)s %(process)d %(name)s: %(message)s"
_CHECK_SECONDS = 1
_STDOUT, _STDERR = 1, 2


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        """Drops what a full disk, a full pipe or a closed terminal does not take."""
        with suppress(OSError):
            rest = memoryview(data)
            while rest and (written := super().write(rest)):
                rest = rest[written:]
        return len(data)


def never_fail_to_print() -> None:
    for name, descriptor in (("stdout", _STDOUT), ("stderr", _STDERR)):
        with suppress(OSError):  # it may be closed
            file = _LossyFile(descriptor, "w", closefd=False)
            encoding = getattr(getattr(sys, name), "encoding", None)
            stream = io.TextIOWrapper(file, encoding, "backslashreplace", write_through=True)
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)


def open_log(path: Path) -> int:
    """Returns a descriptor. Writes to it never wait, even if the path is a container's pipe."""
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o644)


def log_to(path: Path) -> None:
    """Sends this process's standard error there for good, even if the file cannot be made yet."""
    never_fail_to_print()
    logging.raiseExceptions = False  # Ray's handlers would print a traceback for each lost line
    if not path.is_relative_to("/proc") and not path.is_relative_to("/dev"):
        path = path.resolve()  # so that a link's file is rotated, and not the link
    with suppress(OSError):
        _reopen(path)
    threading.Thread(target=_keep_up, args=(path,), name="log", daemon=True).start()


def _keep_up(path: Path) -> None:
    while True:
        time.sleep(_CHECK_SECONDS)
        with suppress(OSError):
            rotate(path)
        with suppress(OSError):
            if not (path.exists() and os.path.samestat(path.stat(), os.fstat(_STDERR))):
                _reopen(path)


def _reopen(path: Path) -> None:
    log = open_log(path)
    os.dup2(log, _STDERR)
    os.close(log)


def rotate(path: Path) -> None:
    """Renames a full log to NAME.1, and so on. That needs no free space."""
    found = path.lstat()
    if not stat.S_ISREG(found.st_mode) or found.st_size < MAX_BYTES:
        return
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(found, path.stat()):  # another process has just done it
            return
        names = [path, *(Path(f"{path}.{number}") for number in range(1, BACKUPS + 1))]
        for number in reversed(range(BACKUPS)):
            with suppress(FileNotFoundError):
                names[number].replace(names[number + 1])


def prune_ray_logs(folder: Path) -> None:
    """Ray rotates each of its files, but never removes those of processes that have ended."""
    files = {}
    for path in folder.rglob("*"):
        with suppress(OSError):
            if stat.S_ISREG((found := path.lstat()).st_mode):
                files[path.resolve()] = found
    if len(files) <= RAY_MAX_FILES and sum(f.st_size for f in files.values()) <= RAY_MAX_BYTES:
        return
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            for file in process.open_files():
                files.pop(Path(file.path), None)
    size = 0
    for count, path in enumerate(sorted(files, key=lambda path: -files[path].st_mtime), 1):
        size += files[path].st_size
        if count > RAY_MAX_FILES or size > RAY_MAX_BYTES:
            with suppress(OSError):
                path.unlink()
